import sys
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec
from gymnasium.utils.env_checker import check_env

from benchmarks.first_touch import FirstTouch
from trl_components.collectors import GymCollector, evaluate
from trl_components.envs import Vocabulary, make_env
from trl_components.envs.make import wrapped
from trl_components.envs.pixels import Camera
from trl_components.errors import InputError


def test_the_vocabulary_ignores_case_and_punctuation_and_survives_unseen_words():
    vocabulary, loaded = Vocabulary(max_length=4), Vocabulary()
    vocabulary.add(["Don't touch «CAFÉ»!"])
    loaded.load_state_dict(vocabulary.state_dict())
    assert loaded.encode("dont  TOUCH, cafe\u0301").tolist() == [3, 4, 2, 0]
    assert loaded.encode("touch zebra").tolist() == [4, 1, 0, 0]


def test_text_past_the_limits_is_an_error():
    vocabulary = Vocabulary(max_length=2, max_words=2)
    with pytest.raises(InputError, match="has 3 words, and the limit is 2"):
        vocabulary.encode("one two three")
    with pytest.raises(InputError, match="more than 2 distinct"):
        vocabulary.add(["one two", "three"])


@pytest.mark.parametrize("name", ["trl/Catch-v0", "trl/LanguageReach-v0"])
def test_built_in_tasks_follow_gymnasiums_interface(name):
    env = make_env(name, render_mode="rgb_array")
    check_env(env.unwrapped)
    assert env.unwrapped.render().shape == (160, 160, 3)


@pytest.mark.parametrize("objects", [2, 3, 6])
def test_only_the_named_object_pays_and_the_others_are_named_in_hindsight(objects):
    env, said = make_env("trl/LanguageReach-v0", objects=objects), []
    for target in range(objects):
        observation, done = env.reset(seed=4)[0], False
        while not done:
            thing = observation["observation"][2:].reshape(objects, 7)[target]
            observation, reward, done, _, info = env.step(thing[:2] / np.abs(thing[:2]).max())
        name = " ".join(np.array(["red", "green", "blue", "circle", "square"])[thing[2:] == 1])
        assert info.get("hindsight_instruction", observation["instruction"]) == f"reach the {name}"
        said.append((reward, info["is_success"]))
    assert sorted(said) == [(0, False)] * (objects - 1) + [(1, True)]


def test_atari_trains_on_lives_and_is_scored_on_whole_raw_games():
    collector = GymCollector(
        "ALE/Alien-v5", frames_per_batch=450, seed=0, terminal_info_key="lost_life"
    )
    workspace = collector.collect()
    assert workspace["pixels"].shape[2:] == (4, 84, 84) and workspace["next", "reward"].max() >= 10
    assert workspace["next", "terminated"].sum() > len(collector.pop_episodes())
    assert make_env("ALE/Alien-v5").unwrapped.ale.getFloat("repeat_action_probability") == 0
    assert evaluate("ALE/Alien-v5", None, episodes=1).episodes[0].length > 400


def test_a_minatar_episode_depends_on_its_seed_alone():
    env = make_env("MinAtar/Breakout-v1", sticky_action_prob=0.9)
    boards = []
    for previous in (1, 2):
        env.reset(seed=0)
        env.unwrapped.game.last_action = env.unwrapped.action_set[previous]
        env.reset(seed=1)
        boards.append(env.step(0)[0])
    assert np.array_equal(*boards)


def test_without_lanro_gym_the_error_gives_an_install_that_keeps_gymnasium(monkeypatch):
    monkeypatch.setitem(sys.modules, "lanro_gym", None)
    with pytest.raises(InputError, match="pip install --no-deps lanro-gym"):
        make_env("PandaNLReach2HI-v0")


def test_first_touch_overrides_what_lanros_task_draws_at_each_reset():
    class Drawing(gym.Wrapper):
        task = SimpleNamespace()

        def reset(self, **options):
            self.task.ep_hindsight_instruction = False
            return super().reset(**options)

    env = FirstTouch(Drawing(make_env("Pendulum-v1")))
    for seed in range(2):
        observation = env.reset(seed=seed)[0]
        assert Drawing.task.ep_hindsight_instruction
        assert (observation == make_env("Pendulum-v1").reset(seed=seed)[0]).all()


class Timed(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)

    def __init__(self, max_episode_steps=5):
        self.limit, self.time = max_episode_steps, 0

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        self.time += 1
        return 0, 1.0, False, self.time == self.limit, {}


def passing_on(**kwargs):
    return Timed(**kwargs)


def pendulum_as_it_is():
    return gym.make("Pendulum-v1", max_episode_steps=5)


def test_an_environments_own_time_limit_never_wins_in_silence(monkeypatch):
    def length(name, limit):
        env = make_env(f"{__name__}:{name}", max_episode_steps=limit)
        env.reset()
        return next(x for x in range(1, 99) if env.step(env.action_space.sample())[3])

    monkeypatch.setitem(gym.registry, "Timed-v0", EnvSpec("Timed-v0", f"{__name__}:Timed"))
    assert length("Timed", 8) == length("passing_on", 8) == length("Timed-v0", 8) == 8
    assert length("pendulum_as_it_is", 3) == 3
    with pytest.raises(ValueError, match="its own time limit of 5 steps"):
        length("pendulum_as_it_is", 8)


def test_a_wrapper_that_hides_the_action_mask_is_named():
    def masked():
        env = gym.Wrapper(make_env("CartPole-v1"))
        env.observation_space = gym.spaces.Dict(
            observation=env.observation_space, action_mask=gym.spaces.MultiBinary(2)
        )
        return env

    keeps, hides = (
        "gymnasium.wrappers:RecordEpisodeStatistics",
        "gymnasium.wrappers:FlattenObservation",
    )
    with pytest.warns(UserWarning) as said:
        wrapped(masked, None, 1, Camera.of("", {}, False, 84), [(keeps, {}), (hides, {})], 1)
    assert [str(x.message).split(" out of")[0] for x in said] == [f"{hides} takes action_mask"]
