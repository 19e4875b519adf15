"""Scaling rewards by the size of the returns that they add up to."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDictBase

from trl_components import distributed
from trl_components.errors import InputError
from trl_components.spaces import STEP_REWARDS

_REWARDS = (("next", "reward"), STEP_REWARDS)


class RewardScaler:
    """Gives a `ReplayBuffer`'s samples the reward r / c. What is stored stays raw.

    At each step G = gamma (1 - done) G + r, for each environment. c is the standard deviation of
    all G so far, over all processes.

    Args:
        limit: also keep c at the largest |G| over `limit` or above, so that returns fit a support
            of plus and minus `limit`.
    """

    def __init__(self, gamma: float, *, limit: float | None = None) -> None:
        if not 0 <= gamma <= 1 or (limit is not None and limit <= 0):
            raise InputError(
                f"gamma must lie in [0, 1] and limit above 0, not {gamma} and {limit}."
            )
        self._gamma, self._limit = gamma, limit
        self._returns: list[float] = []
        self._count = self._mean = self._squares = self._largest = 0.0

    @property
    def factor(self) -> float:
        """1 / c. It is 1 while all G are equal, as they are before the first sparse reward."""
        deviation = math.sqrt(max(self._squares, 0.0) / max(self._count, 1.0))
        size = max(deviation, self._largest / self._limit if self._limit else 0.0)
        return 1 / size if size > 1e-6 * self._largest else 1.0

    def observe(self, workspace: TensorDictBase) -> None:
        """Count steps [..., time]. Each row goes on from the same row of the workspace before."""
        following, length = workspace["next"], workspace.shape[-1]
        rewards, done = (following[x].reshape(-1, length).tolist() for x in ("reward", "done"))
        if len(self._returns) != len(rewards):
            self._returns = [0.0] * len(rewards)
        count = total = squares = largest = 0.0
        for row, steps in enumerate(zip(rewards, done, strict=True)):
            value = self._returns[row]
            for reward, ended in zip(*steps, strict=True):
                value = reward + (0.0 if ended else self._gamma * value)
                deviation, largest = value - self._mean, max(largest, abs(value))
                count, total, squares = count + 1, total + deviation, squares + deviation**2
            self._returns[row] = value
        *sums, peaks = zip(*distributed.gather((count, total, squares, largest)), strict=True)
        count, total, squares = map(sum, sums)
        self._count += count
        self._mean += total / self._count
        self._squares += squares - total**2 / self._count
        self._largest = max(self._largest, *peaks)

    def scale(self, batch: TensorDictBase) -> TensorDictBase:
        factor = self.factor
        for key in _REWARDS:
            if (rewards := batch.get(key, None)) is not None:
                batch.set(key, rewards * factor)
        return batch

    def state_dict(self) -> dict[str, Any]:
        moments = [self._count, self._mean, self._squares, self._largest]
        return {"returns": torch.tensor(self._returns, dtype=torch.float64), "moments": moments}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._returns = state["returns"].tolist()
        self._count, self._mean, self._squares, self._largest = state["moments"]
