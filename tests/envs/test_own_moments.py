"""What a wrapper's own `RunningMeanStd` is taken to scale."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers.utils import RunningMeanStd

from tests.chooser import SPACES, Chooser
from trl_components.collectors import evaluate
from trl_components.envs.statistics.normalizers import Normalizers
from trl_components.envs.statistics.undeclared import check_declared
from trl_components.errors import InputError


def holding(base, shape):
    env = type("Own", (base,), {})(gym.make("Pendulum-v1"))
    env.moments = RunningMeanStd(shape=shape)
    return env


@pytest.mark.parametrize(
    ("base", "shape", "source"),
    [
        (gym.RewardWrapper, (1,), "rewards"),
        (gym.ObservationWrapper, (), "observations"),
        (gym.Wrapper, (), "rewards"),
        (gym.Wrapper, (1,), "rewards"),
        (gym.Wrapper, (3,), "observations"),
    ],
)
def test_the_wrappers_kind_counts_before_the_shape(base, shape, source):
    (layer,) = Normalizers(holding(base, shape)).statistics()
    assert layer["learns_from"] == [source]


def test_one_number_that_grows_into_an_observation_is_refused():
    normalizers = Normalizers(env := holding(gym.Wrapper, ()))
    env.moments.update(np.zeros((1, 3)))
    with pytest.raises(InputError, match="began as one number"):
        normalizers.statistics()


def test_moments_that_copies_share_learn_again_after_an_evaluation():
    pooled = RunningMeanStd(shape=(3,))

    def make():
        env = holding(gym.Wrapper, ())
        env.moments = pooled
        return env

    evaluate(make, None, episodes=2, num_envs=2)
    pooled.update(np.ones((5, 3)))
    assert pooled.count == pytest.approx(5, abs=0.01)


@pytest.mark.parametrize("group", [lambda x: {"angle": x}, lambda x: [x]])
def test_moments_in_a_group_are_kept_beside_those_of_rewards(group):
    trained, fresh, envs = RunningMeanStd(shape=(3,)), RunningMeanStd(shape=(3,)), []
    trained.update(np.full((5, 3), 7.0))
    for moments in (trained, fresh):
        envs.append(holding(gym.Wrapper, ()))
        envs[-1].seen = group(moments)
    statistics = Normalizers(envs[0]).statistics()
    assert statistics[0]["learns_from"] == ["observations", "rewards"]
    with Normalizers(envs[1]).held(statistics):
        fresh.update(np.zeros((5, 3)))
        assert fresh.mean == pytest.approx(7, abs=1e-3)


def test_moments_do_not_excuse_other_statistics_of_their_wrapper():
    class Centred(gym.Wrapper):
        mean = 0.0

        def step(self, action):
            observation, *rest = self.env.step(action)
            self.mean = 0.99 * self.mean + 0.01 * observation
            return observation - self.mean, *rest

    env = Centred(gym.make("Pendulum-v1"))
    env.moments = RunningMeanStd()
    with pytest.raises(InputError, match="Centred changes observations"):
        check_declared(env)


@pytest.mark.parametrize("holds_env", [False, True])
def test_statistics_inside_the_innermost_environment_are_refused(holds_env):
    outer, inner = (type("Adapter", (gym.Env,), {})() for _ in range(2))
    outer.sims, inner.owner, inner.sim = [inner], outer, gym.make("Pendulum-v1")
    check_declared(outer)
    inner.sim = gym.wrappers.NormalizeObservation(inner.sim) if holds_env else RunningMeanStd()
    with pytest.raises(InputError, match=r"Adapter\.sim keeps running statistics"):
        check_declared(outer)
    inner.learns_from = []
    check_declared(outer)


@pytest.mark.parametrize("name", SPACES)
def test_the_search_for_statistics_plays_only_legal_moves(name):
    class Centred(gym.ObservationWrapper):
        mean = 0.0

        def observation(self, observation):
            self.mean = 0.99 * self.mean + 0.01 * observation
            return observation - self.mean

    with pytest.raises(InputError, match="Centred changes observations"):
        check_declared(Centred(Chooser(name, masked=True)))  # It fails on an illegal move.


@pytest.mark.parametrize("flags", [2, 5], ids=["a mask", "a plain input"])
@pytest.mark.parametrize("is_batch", [False, True])
def test_an_entry_called_action_mask_does_not_end_the_search(flags, is_batch):
    class Centred(gym.ObservationWrapper):
        mean = 0.0

        def observation(self, observation):
            self.mean = 0.99 * self.mean + 0.01 * observation
            return {"x": observation - self.mean, "action_mask": np.ones(flags, np.int8)}

    def make():
        env = Centred(gym.make("CartPole-v1"))
        entries = {"x": env.observation_space, "action_mask": gym.spaces.MultiBinary(flags)}
        env.observation_space = gym.spaces.Dict(entries)
        return env

    with pytest.raises(InputError, match="Centred changes observations"):
        check_declared(gym.vector.SyncVectorEnv([make] * 2) if is_batch else make())
