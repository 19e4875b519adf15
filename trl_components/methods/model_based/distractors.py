"""Observation dimensions that have nothing to do with the task."""

from typing import Any

import gymnasium as gym
import numpy as np

from trl_components.errors import InputError


class Distractors(gym.Wrapper):
    """Appends `count` dimensions that follow x' = sin(3 W x), for one fixed rotation W.

    They are deterministic, so a model is tempted to learn them, and nonlinear, so that costs it
    capacity. A model would simply give up on white noise.
    """

    def __init__(self, env: gym.Env, count: int) -> None:
        super().__init__(env)
        space = env.observation_space
        if not isinstance(space, gym.spaces.Box) or len(space.shape) != 1:
            raise InputError(f"Distractors extend flat vectors, not {space}.")
        self._mixing = 3 * np.linalg.qr(np.random.default_rng(0).standard_normal((count, count)))[0]
        low, high = np.append(space.low, -np.ones(count)), np.append(space.high, np.ones(count))
        self.observation_space = gym.spaces.Box(low, high, dtype=np.float64)

    def reset(self, **options: Any) -> tuple[Any, dict]:
        observation, info = self.env.reset(**options)
        self._state = self.np_random.uniform(-1, 1, len(self._mixing))
        return np.append(observation, self._state), info

    def step(self, action: Any) -> Any:
        observation, *outcome = self.env.step(action)
        self._state = np.sin(self._mixing @ self._state)
        return np.append(observation, self._state), *outcome
