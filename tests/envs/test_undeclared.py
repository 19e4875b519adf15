"""Wrappers that learn from earlier episodes without saying so, and others that resemble them."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from torchrl.envs import GymEnv, Transform, TransformedEnv

from tests.helpers import arguments, refusal, train
from trl_components.envs.statistics.undeclared import check_declared
from trl_components.errors import InputError


class Mean:
    def __init__(self):
        self.value, self.count = 0.0, 0

    def add(self, x):
        self.count += 1
        self.value = self.value + (x - self.value) / self.count
        return x - self.value


class Centres(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.mean = Mean()

    def observation(self, observation):
        return self.mean.add(observation)


class CentresRewards(gym.Wrapper):
    total = 1.0

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        self.total += abs(reward)
        return observation, reward / self.total, *rest


class CentresVectors(gym.vector.VectorObservationWrapper):
    mean = 0.0

    def observations(self, observations):
        self.mean = 0.9 * self.mean + 0.1 * observations.mean(0)
        return observations - self.mean


class CentresTensors(Transform):
    def __init__(self):
        super().__init__(["observation"], ["observation"])
        self.register_buffer("mean", torch.zeros(3))

    def _apply_transform(self, observation):
        return observation - self.mean.lerp_(observation, 0.1)


class StartsLate(Centres):
    def observation(self, observation):
        centred = super().observation(observation)
        return centred if self.mean.count > 100 else observation


class Intended(Centres):
    learns_from = ()


class ForgetsAtReset(Centres):
    def reset(self, **options):
        self.mean = Mean()
        return super().reset(**options)


class Noisy(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.random, self.episodes = np.random.default_rng(), 0

    def reset(self, **options):
        self.episodes += 1
        return super().reset(**options)

    def observation(self, observation):
        own = self.random.normal() if observation[0] > 0 else 0
        return observation + self.episodes * own + np.random.normal()


def pendulum():
    return gym.make("Pendulum-v1")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Centres(pendulum()), "Centres changes observations by"),
        (lambda: StartsLate(pendulum()), "StartsLate changes observations by"),
        (lambda: gym.wrappers.TransformObservation(pendulum(), Mean().add, None), "changes obs"),
        (lambda: CentresRewards(gym.make("CartPole-v1")), "CentresRewards changes rewards by"),
        (lambda: Noisy(CentresRewards(pendulum())), "CentresRewards changes rewards by"),
        (lambda: gym.wrappers.NormalizeReward(Centres(pendulum())), "Centres changes obs"),
        (lambda: CentresVectors(gym.make_vec("Pendulum-v1", 2)), "CentresVectors changes obs"),
        (lambda: gym.make_vec("Pendulum-v1", 2, wrappers=[Centres]), "Centres changes obs"),
        (lambda: TransformedEnv(GymEnv("Pendulum-v1"), CentresTensors()), "CentresTensors changes"),
    ],
)
def test_a_layer_that_learns_is_refused(make, message):
    with pytest.raises(InputError, match=message):
        check_declared(make())


def test_a_run_is_refused_before_it_writes_unless_evaluation_leaves_the_wrapper_out(
    tmp_path, capsys
):
    wrappers = f"env.wrappers=[{__name__}:CentresRewards]"
    assert "RunningStatistics" in refusal(capsys, arguments("sac", tmp_path / "run", wrappers))
    assert not (tmp_path / "run").exists()
    assert train("sac", tmp_path / "run", f"{wrappers} eval.env.wrappers=[]")["updates"] > 0


def test_counters_noise_memory_within_an_episode_and_a_declaration_are_accepted(tmp_path):
    names = ",".join(f"{__name__}:{x}" for x in ("Intended", "ForgetsAtReset", "Noisy"))
    assert train("sac", tmp_path / "a", f"env.wrappers=[{names}]")["updates"] > 0
    names = f"gymnasium.wrappers:NormalizeObservation,{names.partition(',')[2]}"
    assert train("sac", tmp_path / "b", f"env.wrappers=[{names}]")["updates"] > 0
