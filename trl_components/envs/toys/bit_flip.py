"""Flipping bits, the task that hindsight was first shown on (Andrychowicz et al. 2017)."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class BitFlip(gym.Env):
    """Make a string of bits equal to the goal, within as many flips as it has bits.

    Each step pays -1, but for the one that reaches the goal, which pays 0 and ends the episode.
    """

    def __init__(self, bits: int = 10) -> None:
        self._bits, self.action_space = bits, spaces.Discrete(bits)
        goals = {key: spaces.MultiBinary(bits) for key in ("achieved_goal", "desired_goal")}
        self.observation_space = spaces.Dict(goals)  # type: ignore[arg-type]

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self._state = self._goal = self.np_random.integers(2, size=self._bits, dtype=np.int8)
        while (self._state == self._goal).all():
            self._state = self.np_random.integers(2, size=self._bits, dtype=np.int8)
        self._steps = 0
        return self._observation(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        self._state[action] ^= 1
        self._steps += 1
        reached = bool(self.compute_terminated(self._state, self._goal, {}))
        is_late = not reached and self._steps >= self._bits
        return self._observation(), reached - 1.0, reached, is_late, {"is_success": reached}

    def compute_terminated(
        self, achieved: np.ndarray, desired: np.ndarray, info: Any
    ) -> np.ndarray:
        return (achieved == desired).all(-1)

    def compute_reward(self, achieved: np.ndarray, desired: np.ndarray, info: Any) -> np.ndarray:
        return self.compute_terminated(achieved, desired, info) - 1.0

    def _observation(self) -> dict[str, np.ndarray]:
        return {"achieved_goal": self._state.copy(), "desired_goal": self._goal.copy()}
