"""Exploration that a collector adds: noise on actions, and noise that a policy holds."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor

from trl_components.actions.scale import action_bounds
from trl_components.errors import InputError

Scale = float | Sequence[float] | Callable[[int], float]
"""A deviation, the least and the most from which each episode draws its own, or a function that
gives it from the steps so far."""


class ActionNoise:
    """Gaussian noise, in shares of half the action range."""

    def __init__(self, scale: Scale, space: Space) -> None:
        self._schedule, self._factor = scale if callable(scale) else None, 1.0
        scale = 1.0 if callable(scale) else scale
        ends = list(scale) if isinstance(scale, Sequence) else [scale, scale]
        if len(ends) != 2 or not 0 <= ends[0] <= ends[1]:
            raise InputError(
                "exploration_noise is one number or [least, most], and cannot be negative, but it "
                f"is {scale}."
            )
        self._least, self._most = ends
        self.is_on, self.varies = self._most > 0, self._least < self._most
        if self.is_on:
            low, high = action_bounds(space)
            self._deviation = self._most * (high - low).numpy() / 2

    def move_to(self, frames: int) -> None:
        if self._schedule is not None:
            self._factor = self._schedule(frames)
            if not self._factor >= 0:
                raise InputError(f"exploration_noise cannot be {self._factor}.")

    def draw(self, generator: np.random.Generator, count: int) -> np.ndarray:
        """At the largest scale."""
        unit = generator.standard_normal((count, *self._deviation.shape))
        return self._factor * self._deviation * unit

    def shares(self, generator: np.random.Generator, count: int) -> np.ndarray:
        """New episodes' scales, as factors of what `draw` gives."""
        shape = (count, *[1] * self._deviation.ndim)
        return generator.uniform(self._least / self._most, 1, shape)


class HeldNoise:
    """Standard normal vectors. Each environment keeps its own for k steps, as in FlashSAC.

    The chance of k is in proportion to 1 / k^2, up to `longest`.
    """

    def __init__(self, longest: int, space: Space, count: int) -> None:
        chances = np.arange(1, longest + 1) ** -2.0
        self._chances = chances / chances.sum()
        self._values = np.zeros((count, action_bounds(space)[0].numel()), np.float32)
        self._left = np.zeros(count, np.int64)

    def next(self, generator: np.random.Generator) -> Tensor:
        if count := (is_over := self._left == 0).sum():
            self._values[is_over] = generator.standard_normal((count, self._values.shape[1]))
            self._left[is_over] = 1 + generator.choice(len(self._chances), count, p=self._chances)
        self._left -= 1
        return torch.tensor(self._values)

    def state_dict(self) -> dict[str, Tensor]:
        return {"values": torch.tensor(self._values), "left": torch.tensor(self._left)}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self._values, self._left = (state[name].numpy().copy() for name in ("values", "left"))
