"""An environment far from zero, and each place in which statistics of it can be kept."""

import copy
import dataclasses
import warnings
from collections.abc import Callable

import gymnasium as gym
import numpy as np
import torch
from gymnasium import wrappers
from gymnasium.spaces import Box
from gymnasium.vector import SyncVectorEnv, VectorWrapper
from torchrl import envs as transforms
from torchrl.envs import Compose, GymWrapper, SerialEnv, Transform, TransformedEnv

from trl_components.protocols import Scaling

LENGTH = 10
PLAYED = []
"""Each step of every `Gauge` in this process: what it showed, the action, and the reward."""


class Gauge(gym.Env):
    """It shows `centre` plus noise, and pays for an action that follows the noise."""

    observation_space, action_space = Box(-np.inf, np.inf, (2,)), Box(-1, 1, (1,))

    def __init__(self, centre=30.0):
        self.centre = centre

    def _draw(self):
        self.noise = self.np_random.normal(size=2)
        self.shown = np.float32(self.centre + 4 * self.noise)
        return self.shown.copy()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self._draw(), {}

    def step(self, action):
        self.time, reward = self.time + 1, -20 * float(action[0] - np.tanh(self.noise[0])) ** 2
        PLAYED.append((self.shown, float(action[0]), reward))
        return self._draw(), reward, False, self.time == LENGTH, {}


class AsTensors(VectorWrapper):
    def observation_scaling(self):
        return {}

    def reset(self, **arguments):
        return torch.as_tensor(self.env.reset(**arguments)[0]), {}

    def step(self, actions):
        return *map(torch.as_tensor, self.env.step(actions.numpy())[:4]), {}


class Centring:
    """A user's own statistics: it takes off the mean, and divides rewards by the largest."""

    learns_from, frozen = ("observations", "rewards"), False

    def statistics(self):
        return {"total": self.total, "count": self.count, "largest": self.largest}

    def load_statistics(self, statistics):
        assert type(statistics["total"]) is type(self.total)
        self.total, self.count = statistics["total"], statistics["count"]
        self.largest = statistics["largest"]

    def observation_scaling(self):
        return {"observation": Scaling(mean=self.total / max(self.count, 1), low=-6, high=6)}

    def centred(self, observation):
        if not self.frozen:
            self.total += observation
            self.count += 1
        return (observation - self.total / self.count).clip(-6, 6)

    def shrunk(self, reward):
        if not self.frozen:
            self.largest = max(self.largest, abs(float(reward)))
        return reward / self.largest


class OwnWrapper(Centring, gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.total, self.count, self.largest = np.zeros(2, np.float32), 0, 1.0

    def reset(self, **options):
        observation, info = self.env.reset(**options)
        return self.centred(observation), info

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return self.centred(observation), self.shrunk(reward), *rest


class OwnTransform(Centring, Transform):
    def __init__(self):
        super().__init__(["observation", "reward"], ["observation", "reward"])
        self.total, self.count, self.largest = torch.zeros(2), 0, 1.0

    def _reset(self, given, shown):
        return shown.set("observation", self.centred(shown["observation"]))

    def _step(self, given, shown):
        return self._reset(given, shown).set("reward", self.shrunk(shown["reward"]))


def clipped(env, bound=2.0):
    return wrappers.TransformObservation(env, lambda x: np.clip(x, -bound, bound), None)


def single(env):
    return wrappers.NormalizeReward(clipped(wrappers.NormalizeObservation(env)))


def vector(env):
    pair = SyncVectorEnv([lambda: copy.deepcopy(env)] * 2)
    return wrappers.vector.NormalizeReward(wrappers.vector.NormalizeObservation(pair))


def inside_vector(env):
    return SyncVectorEnv([lambda: single(copy.deepcopy(env))] * 2)


def tensors(env):
    return AsTensors(vector(env))


def inside_torchrl(env):
    return TransformedEnv(GymWrapper(single(env)), transforms.InitTracker())


def _vecnorm_v2():
    return transforms.VecNormV2(["observation", "reward"], decay=1.0)


def vecnorm_v2(env):
    return TransformedEnv(GymWrapper(env), _vecnorm_v2())


def batched_vecnorm_v2(env):
    pair = SerialEnv(2, lambda: GymWrapper(copy.deepcopy(env)))
    pair.start()
    clip = transforms.ClipTransform(["observation"], low=-2.0, high=2.0)
    with warnings.catch_warnings(action="ignore"):
        return TransformedEnv(pair, Compose(_vecnorm_v2(), clip))


def vecnorm(env):
    with warnings.catch_warnings(action="ignore"):
        return TransformedEnv(GymWrapper(env), transforms.VecNorm(decay=1.0))


def own_transform(env):
    return TransformedEnv(GymWrapper(env), OwnTransform())


def _of_gymnasium(values):
    return values["mean"], np.sqrt(values["var"] + 1e-8), values["count"]


def _of_vecnorm_v2(values):
    mean, squares, count = (values[f"{x}/observation"] for x in ("loc", "var", "count"))
    return mean, np.sqrt(squares - mean**2), count


def _of_vecnorm(values):
    total, squares, count = (values[f"observation_{x}"] for x in ("sum", "ssq", "count"))
    return total / count, np.sqrt(squares / count - (total / count) ** 2), count.item()


def _of_own(values):
    return values["total"] / values["count"], 1.0, values["count"]


@dataclasses.dataclass
class Place:
    wrapper: str | None
    read: Callable | None
    """From what it stores to a mean, a deviation and a count."""
    bound: float = np.inf
    envs: int = 1

    @property
    def settings(self):
        scaled = f"env.wrappers=[{__name__}:{self.wrapper}]" if self.wrapper else "normalize=true"
        return f"env.id={__name__}:Gauge env.num_envs={self.envs} {scaled}"

    def moments(self, policy):
        if self.wrapper is None:
            own = policy.actor.encoder.normalizer.moments[0]
            return own.mean.numpy(), own.std.numpy(), own.count.item()
        (values,) = policy.observation_statistics
        return self.read(values)

    def by_hand(self, policy, raw):
        """What `policy.act` takes."""
        if self.wrapper is None:
            return raw
        mean, deviation, _ = self.moments(policy)
        scaled = np.clip((raw - mean) / deviation, -self.bound, self.bound)
        return self.shown(policy, scaled)

    def shown(self, policy, values):
        return values if isinstance(policy.observation_space, Box) else {"observation": values}


PLACES = {
    "network": Place(None, None),
    "wrapper": Place("single", _of_gymnasium, bound=2),
    "vector wrapper": Place("vector", _of_gymnasium, envs=2),
    "wrappers inside a vector": Place("inside_vector", _of_gymnasium, bound=2, envs=2),
    "under tensors": Place("tensors", _of_gymnasium, envs=2),
    "wrapper inside TorchRL": Place("inside_torchrl", _of_gymnasium, bound=2),
    "VecNormV2": Place("vecnorm_v2", _of_vecnorm_v2),
    "VecNormV2 on a batch": Place("batched_vecnorm_v2", _of_vecnorm_v2, bound=2, envs=2),
    "VecNorm": Place("vecnorm", _of_vecnorm),
    "own wrapper": Place("OwnWrapper", _of_own, bound=6),
    "own transform": Place("own_transform", _of_own, bound=6),
}


def fixed(env):
    constants = transforms.ObservationNorm(30.0, 2.0, ["observation"], standard_normal=True)
    return TransformedEnv(GymWrapper(env), constants)


def bare(env):
    return GymWrapper(env)
