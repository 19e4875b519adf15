"""Gymnasium's normalising wrappers, whose statistics are part of a run's state."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import wrappers
from gymnasium.vector import VectorEnv, VectorWrapper

Statistics = list[dict[str, Any]]

_OF_REWARDS = (wrappers.NormalizeReward, wrappers.vector.NormalizeReward)
_OF_OBSERVATIONS = (wrappers.NormalizeObservation, wrappers.vector.NormalizeObservation)


class _Tap(gym.Wrapper):
    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        self.reward = np.array(result[1])
        return result


class _VectorTap(VectorWrapper):
    def step(self, actions: Any) -> Any:
        result = self.env.step(actions)
        self.reward = np.array(result[1])
        return result


class Normalizers:
    """Those around one environment, which may be a vector environment."""

    def __init__(self, env: gym.Env | VectorEnv) -> None:
        self._find(env)

    def move_to(self, env: gym.Env) -> None:
        """Go on with the same statistics in an environment that may have been made anew."""
        state = self.state()
        self._find(env)
        self.restore(state)

    def _find(self, env: gym.Env | VectorEnv) -> None:
        chain = list(_wrappers(env))
        self._of_rewards = [x for x in chain if isinstance(x, _OF_REWARDS)]
        self._of_observations = [x for x in chain if isinstance(x, _OF_OBSERVATIONS)]
        self.tap: Any = None
        """If rewards are normalised, its `reward` is the latest raw one."""
        if self._of_rewards:
            innermost: Any = self._of_rewards[-1]
            if not isinstance(innermost.env, _Tap | _VectorTap):
                innermost.env = (_VectorTap if isinstance(env, VectorEnv) else _Tap)(innermost.env)
            self.tap = innermost.env

    def of_observations(self) -> Statistics:
        return [_copied(wrapper.obs_rms) for wrapper in self._of_observations]

    @contextlib.contextmanager
    def held(self, of_observations: Statistics) -> Iterator[None]:
        """Inside, observations are normalised by these statistics, and nothing learnt stays."""
        if of_observations and len(of_observations) != len(self._of_observations):
            warnings.warn(
                f"The policy was trained under {len(of_observations)} NormalizeObservation "
                f"wrappers, and this environment has {len(self._of_observations)}, so it sees "
                "other numbers. Keep those wrappers, in eval.env.wrappers too.",
                stacklevel=1,
            )
        state, updating = self.state(), [x.update_running_mean for x in self._of_observations]
        try:
            for wrapper, stored in zip(self._of_observations, of_observations, strict=False):
                vars(wrapper.obs_rms).update(_copied(stored))
                wrapper.update_running_mean = False
            yield
        finally:
            self.restore(state)
            for wrapper, was in zip(self._of_observations, updating, strict=True):
                wrapper.update_running_mean = was

    def state(self) -> Statistics:
        if not self._of_rewards and not self._of_observations:
            return []
        rewards = [
            {**_copied(wrapper.return_rms), "sum": getattr(wrapper, _sum_name(wrapper)).copy()}
            for wrapper in self._of_rewards
        ]
        return self.of_observations() + rewards

    def restore(self, state: Statistics) -> None:
        for wrapper, stored in zip(self._of_observations + self._of_rewards, state, strict=False):
            stored = _copied(stored)
            if "sum" in stored:
                setattr(wrapper, _sum_name(wrapper), stored.pop("sum"))
                vars(wrapper.return_rms).update(stored)  # type: ignore[union-attr]
            else:
                vars(wrapper.obs_rms).update(stored)  # type: ignore[union-attr]


def _wrappers(env: Any) -> Iterator[Any]:
    while isinstance(env, gym.Wrapper | VectorWrapper):
        yield env
        env = env.env


def _sum_name(wrapper: object) -> str:
    return "accumulated_reward" if isinstance(wrapper, VectorEnv) else "discounted_reward"


def _copied(moments: object) -> dict[str, Any]:
    values = moments if isinstance(moments, dict) else vars(moments)
    return {name: x if type(x) is float else np.array(x) for name, x in values.items()}
