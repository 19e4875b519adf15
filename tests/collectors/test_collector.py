import functools
import io
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from tensordict.nn import TensorDictModule
from torch import nn

from tests.helpers import box
from tests.toys import Counter, Faulty, Talker
from trl_components.collectors import Episode, GymCollector, evaluate
from trl_components.errors import InputError, NonFiniteError, RunError
from trl_components.modules import DeterministicActor, RainbowNetwork, SquashedGaussianActor


def pairs(workspace):
    return torch.cat([workspace["observation"], workspace["next", "observation"]], -1).tolist()


def constant(value):
    return TensorDictModule(lambda x: torch.full((len(x), 1), value), ["observation"], ["action"])


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("kind", ["sync", "wrapped", "async"])
def test_no_transition_crosses_a_reset(mode, kind):
    makers = [Counter, functools.partial(Counter, limit=2, terminates=True)]
    if kind == "async":
        env = AsyncVectorEnv(makers, autoreset_mode=mode, context="fork")
    else:
        env = SyncVectorEnv(makers, autoreset_mode=mode)
    env = VectorWrapper(env) if kind == "wrapped" else env
    collector = GymCollector(env, None, frames_per_batch=2, total_frames=8, info_keys=["count"])
    workspace = torch.cat(list(collector), 1)
    collector.shutdown()
    assert pairs(workspace) == [[[0, 1], [1, 2], [2, 3], [0, 1]], [[0, 1], [1, 2], [0, 1], [1, 2]]]
    assert workspace["next", "truncated"].squeeze(-1).tolist() == [[0, 0, 1, 0], [0, 0, 0, 0]]
    assert workspace["next", "terminated"].squeeze(-1).tolist() == [[0, 0, 0, 0], [0, 1, 0, 1]]
    assert workspace["next", "info", "count"].tolist() == [[1, 2, 3, 1], [1, 2, 1, 2]]
    assert workspace["collector", "traj_ids"].tolist() == [[0, 0, 0, 3], [1, 1, 2, 2]]


@pytest.mark.parametrize("subprocesses", [False, True])
def test_a_factory_gives_the_same_pairs_even_if_it_reuses_its_arrays(subprocesses):
    factory = functools.partial(Counter, reuses_arrays=True)
    collector = GymCollector(factory, frames_per_batch=8, num_envs=2, subprocesses=subprocesses)
    assert pairs(collector.collect()) == [[[0, 1], [1, 2], [2, 3], [0, 1]]] * 2
    assert collector.pop_episodes() == [Episode(3.0, 3, None)] * 2
    assert collector.pop_episodes() == []
    collector.shutdown()


def test_a_native_vector_environment_stores_no_reset_step():
    env = gym.make_vec("CartPole-v1", 3, vectorization_mode="vector_entry_point")
    workspace = GymCollector(env, None, frames_per_batch=600, seed=0).collect()
    assert (workspace["next", "reward"] == 1).all()
    going_on = ~workspace["next", "done"][:, :-1, 0]
    assert torch.equal(
        workspace["next", "observation"][:, :-1][going_on],
        workspace["observation"][:, 1:][going_on],
    )


def pendulum(**options):
    options = {"frames_per_batch": 300, "num_envs": 2, "seed": 1, **options}
    return GymCollector("Pendulum-v1", None, **options)


def test_seeds_repeat_and_differ():
    first, second, other = pendulum().collect(), pendulum().collect(), pendulum(seed=2).collect()
    assert (first == second).all()
    assert len(torch.cat([first, other])["observation"][:, 0].unique(dim=0)) == 4


@pytest.mark.parametrize("subprocesses", [False, True])
def test_a_stored_state_continues_mid_episode(subprocesses):
    reference, file = pendulum(), io.BytesIO()
    collector = pendulum(subprocesses=subprocesses)
    for _ in range(2):
        assert (collector.collect() == reference.collect()).all()
    torch.save(collector.state_dict(), file)
    collector.set_seed(9)
    collector.collect()
    collector.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert (collector.collect() == reference.collect()).all()
    assert collector.pop_episodes() == reference.pop_episodes()
    collector.shutdown()


class Unseeded(gym.ObservationWrapper):
    def observation(self, observation):
        return observation + np.random.default_rng().random()


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (lambda: Unseeded(Counter()), "did not give the stored"),
        (lambda: SyncVectorEnv([Counter]), "own resetting"),
    ],
)
def test_an_episode_that_cannot_be_replayed_is_restarted_with_a_warning(env, message):
    collector = GymCollector(env, None, frames_per_batch=2)
    collector.collect()
    with pytest.warns(match=message):
        collector.load_state_dict(collector.state_dict())
    workspace = collector.collect()
    assert workspace["observation"][0, 0] < 1 and workspace["collector", "traj_ids"][0, 0] == 1


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_warm_up_and_noisy_actions_stay_inside_the_bounds(dtype):
    space = spaces.Box(np.array([-1, 0, 10.1], dtype), np.array([1, 0.1, 20], dtype), dtype=dtype)
    options = {"frames_per_batch": 400, "init_random_frames": 200, "exploration_noise": 2.0}
    env = Counter(dtype=dtype, action_space=space)  # It checks every action.
    workspace = GymCollector(env, DeterministicActor(box(1), space), **options).collect()[0]
    assert workspace["observation"].dtype == workspace["action"].dtype == torch.float32
    assert (workspace["action"][:200, 2] < 20).all() and (workspace["action"][200:, 2] == 20).any()


def test_a_policy_may_act_in_bfloat16():
    given = iter([0.25, 8.0])
    policy = TensorDictModule(
        lambda x: torch.full((len(x), 1), next(given), dtype=torch.bfloat16),
        ["observation"],
        ["action"],
    )
    workspace = GymCollector(Counter(action_space=box(1, 2)), policy, frames_per_batch=2).collect()
    assert workspace["action"].flatten().tolist() == [0.25, 2]


def test_exploration_noise_is_a_share_of_half_the_range():
    env = Counter(action_space=box(1, 10))
    collector = GymCollector(
        env, constant(0.0), frames_per_batch=2000, exploration_noise=0.1, seed=0
    )
    assert collector.collect()["action"].std().item() == pytest.approx(1.0, abs=0.06)


def test_the_policy_explores_with_its_live_weights():
    actor = SquashedGaussianActor(box(1), box(1, 0.1), hidden=[])
    collector = GymCollector(Counter(limit=1), actor, frames_per_batch=20)
    assert len(collector.collect()["action"].unique()) == 20
    actor.net[0].bias.data[:] = torch.tensor([50.0, -9.0])
    assert (collector.collect()["action"] == 0.1).all()


def test_acting_leaves_batch_norm_statistics_alone():
    net = nn.Sequential(nn.BatchNorm1d(1), nn.Tanh())
    GymCollector(
        Counter, TensorDictModule(net, ["observation"], ["action"]), frames_per_batch=5
    ).collect()
    assert net[0].num_batches_tracked == 0 and net[0].training


def test_discrete_actions_keep_their_start():
    env = Counter(action_space=spaces.Discrete(3, start=-1))
    network = RainbowNetwork(box(1), env.action_space, hidden=[4], sigma0=9)
    workspace = GymCollector(env, network, frames_per_batch=200, init_random_frames=100).collect()
    assert set(env.seen[:100]) == set(env.seen[100:]) == {-1, 0, 1}
    assert workspace["action"][0].tolist() == env.seen
    with pytest.raises(InputError, match="from -1 to 1"):
        GymCollector(env, constant(2), frames_per_batch=1).collect()


def test_each_environment_keeps_its_own_changing_instruction():
    texts = [["Go LEFT!", "go left", "now stop."], ["pick red", "pick blue", "pick blue"]]
    env = SyncVectorEnv([functools.partial(Talker, own) for own in texts])
    collector = GymCollector(env, None, frames_per_batch=4)
    following = collector.collect()["next", "instruction"]
    read = [[collector.vocabulary.decode(ids) for ids in row] for row in following]
    assert read == [["go left", "now stop"], ["pick blue", "pick blue"]]


def test_a_lost_life_ends_the_trajectory_but_not_the_game():
    class Lives(gym.Wrapper):
        def step(self, action):
            *outcome, info = self.env.step(action)
            return *outcome, {"lost_life": info["count"] == 2}

    collector = GymCollector(
        Lives(Counter(4)), None, frames_per_batch=4, terminal_info_key="lost_life"
    )
    workspace = collector.collect()
    assert pairs(workspace) == [[[0, 1], [1, 2], [2, 3], [3, 4]]]
    assert workspace["next", "terminated"].flatten().tolist() == [0, 1, 0, 0]
    assert workspace["collector", "traj_ids"].tolist() == [[0, 0, 1, 1]]
    assert collector.pop_episodes() == [Episode(4.0, 4, None)]


@pytest.mark.parametrize(
    ("fault", "error", "text"),
    [("crash", RunError, "worker process died"), ("raise", ValueError, "broke")],
)
def test_a_failed_worker_is_an_error_and_not_a_hang(fault, error, text):
    collector = GymCollector(
        functools.partial(Faulty, fault, 3), frames_per_batch=9, subprocesses=True
    )
    with pytest.raises(error, match=text):
        next(iter(collector))


@pytest.mark.parametrize("fault", ["observation", "reward"])
def test_a_non_finite_value_is_named_with_its_step(fault):
    with pytest.raises(NonFiniteError, match=f"{fault}.* not finite at step 5"):
        GymCollector(Faulty(fault, 5), frames_per_batch=9).collect()


def test_bad_arguments_are_named():
    with pytest.raises(InputError, match="multiple of the 2"):
        GymCollector(Counter, frames_per_batch=3, num_envs=2)
    with pytest.raises(InputError, match="finite bounds"):
        GymCollector(Counter(action_space=box(1, np.inf)), frames_per_batch=1)
    with pytest.raises(InputError, match="TensorDictModule"):
        GymCollector(Counter, nn.Linear(1, 1), frames_per_batch=1)
    with pytest.raises(InputError, match="no 'missing'"):
        GymCollector(Counter, frames_per_batch=1, info_keys=["missing"]).collect()


@pytest.mark.parametrize("mode", AutoresetMode)
def test_evaluation_does_not_favour_short_episodes(mode):
    env = SyncVectorEnv([lambda: Counter(1), lambda: Counter(10)], autoreset_mode=mode)
    assert evaluate(env, constant(0.0), episodes=4).mean_return == 5.5


def test_evaluation_plays_the_same_episodes_on_any_number_of_environments():
    state = torch.get_rng_state()
    one, three = (evaluate("Pendulum-v1", constant(0.0), episodes=4, num_envs=n) for n in (1, 3))
    assert one == three and len(set(one.episodes)) == 4
    assert torch.equal(torch.get_rng_state(), state)


def test_evaluation_of_an_endless_environment_stops_at_the_cap():
    with pytest.warns(match="2 of 2 evaluation episodes were cut at the cap of 25"):
        assert evaluate(Counter(limit=-1), None, episodes=2, max_steps=25).mean_return == 25


def test_the_collector_imports_no_training_code():
    code = "import sys, trl_components.collectors; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not loaded & {
        f"trl_components.{name}" for name in ("objectives", "training", "runs", "assembly")
    }


@pytest.mark.parametrize("num_envs", [1, 2])
def test_policy_actions_are_clipped_and_never_infinite(num_envs):
    def first_action(value):
        space = spaces.Box(-0.5, np.inf, (1,))
        env = functools.partial(Counter, action_space=space)
        collector = GymCollector(env, constant(value), frames_per_batch=2, num_envs=num_envs)
        return collector.collect()["action"][0, 0].item()

    assert [first_action(value) for value in (-3.0, 0.25, 8.0)] == [-0.5, 0.25, 8]
    for value in (np.inf, np.nan):
        with pytest.raises(NonFiniteError, match="action is not finite"):
            first_action(value)


class Slipping(gym.ActionWrapper):
    def action(self, action):
        return self.env.action_space.sample()


def slipping():
    return gym.wrappers.RescaleAction(Slipping(gym.make("Pendulum-v1")), -1.0, 1.0)


@pytest.mark.parametrize("make", [slipping, lambda: gym.vector.SyncVectorEnv([slipping])])
def test_the_seed_decides_what_an_environment_samples_from_its_spaces(make):
    same, again, other = (
        GymCollector(make, frames_per_batch=5, seed=x).collect() for x in (1, 1, 2)
    )
    assert (same == again).all() and (same["next", "reward"] != other["next", "reward"]).all()


def test_episodes_beyond_those_that_are_kept_are_not_dropped_in_silence(monkeypatch):
    for module in ("gym_collector", "players.array_player"):
        monkeypatch.setattr(f"trl_components.collectors.{module}.MAX_UNREAD", 3)
    collector = GymCollector(
        lambda: gym.make("Pendulum-v1", max_episode_steps=2), frames_per_batch=8
    )
    collector.collect()
    with pytest.warns(match="Only the latest 3 episodes"):
        assert len(collector.pop_episodes()) == 3
