"""A small game played from pixels."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Catch(gym.Env):
    """A ball falls down a square board. Catching it with the paddle pays 1, and missing it -1.

    Args:
        size: the side of the board, in pixels.
        continuous: steer with one number in [-1, 1], in place of left, stay and right.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 5}  # noqa: RUF012

    def __init__(
        self, size: int = 5, continuous: bool = False, render_mode: str | None = None
    ) -> None:
        self._size, self._continuous, self.render_mode = size, continuous, render_mode
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(3)
        self.observation_space = spaces.Box(0, 255, (1, size, size), np.uint8)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self._row, self._column = 0, int(self.np_random.integers(self._size))
        self._paddle = self._size // 2
        return self._board(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        move = round(1.49 * float(action[0])) if self._continuous else int(action) - 1
        self._paddle = min(max(self._paddle + move, 0), self._size - 1)
        self._row += 1
        landed, caught = self._row == self._size - 1, self._paddle == self._column
        reward = (1.0 if caught else -1.0) if landed else 0.0
        return self._board(), reward, landed, False, {"is_success": landed and caught}

    def _board(self) -> np.ndarray:
        board = np.zeros((1, self._size, self._size), np.uint8)
        board[0, self._row, self._column] = board[0, -1, self._paddle] = 255
        return board

    def render(self) -> Any:
        return np.kron(self._board()[0][..., None], np.ones((32, 32, 3), np.uint8))
