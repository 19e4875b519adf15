"""What a wrapper's own `RunningMeanStd` is taken to scale."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers.utils import RunningMeanStd

from trl_components.collectors import evaluate
from trl_components.envs.statistics.normalizers import Normalizers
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
