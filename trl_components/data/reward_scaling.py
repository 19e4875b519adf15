"""Scaling rewards by the size of the returns that they add up to."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from trl_components import distributed
from trl_components.errors import InputError
from trl_components.spaces import MASK, STEP_REWARDS
from trl_components.tensordicts import has_float64, moved

_REWARDS = (("next", "reward"), STEP_REWARDS)
_HOST = torch.device("cpu")
_ROUNDING = 1e-6
"""A deviation below this share of the largest return counts as none."""


class RewardScaler:
    """Gives a `ReplayBuffer`'s samples the reward r / c. What is stored stays raw.

    At each step G = gamma (1 - done) G + r, for each environment. c is the standard deviation of
    all G so far, over all processes. It is worked out where the rewards are, so nothing waits.

    Args:
        limit: also keep c at the largest |G| over `limit` or above, so that returns fit a support
            of plus and minus `limit`.
    """

    def __init__(self, gamma: float, *, limit: float | None = None) -> None:
        if not 0 <= gamma <= 1 or (limit is not None and limit <= 0):
            raise InputError(
                f"gamma must lie in [0, 1] and limit above 0, not {gamma} and {limit}."
            )
        self._gamma, self._limit = gamma, limit or math.inf
        self._start(_HOST, {"returns": torch.zeros(0), "moments": [0.0] * 4})

    def _start(self, device: torch.device, state: Mapping[str, Any]) -> None:
        self._device, options = device, (self._gamma, self._limit, state)
        is_there = device != _HOST and has_float64(device)
        self._returns = _DeviceReturns(*options, device) if is_there else _HostReturns(*options)

    @property
    def factor(self) -> float:
        """1 / c. It is 1 while all G are equal, as they are before the first sparse reward."""
        return float(self._returns.factor)

    def observe(self, workspace: TensorDictBase) -> None:
        """Count steps [..., time]. Each row goes on from the same row of the workspace before.

        Steps that a `("collector", "mask")` leaves out are skipped.
        """
        following, length = workspace["next"], workspace.shape[-1]
        rewards, done = (following[x].reshape(-1, length) for x in ("reward", "done"))
        mask = workspace.get(MASK, None)
        if rewards.device != self._device:
            self._start(rewards.device, self.state_dict())
        self._returns.add(rewards, done, None if mask is None else mask.reshape(-1, length))

    def scale(self, batch: TensorDictBase) -> TensorDictBase:
        factor = self._returns.factor
        for key in _REWARDS:
            if (rewards := batch.get(key, None)) is not None:
                factor = moved(factor, rewards.device) if isinstance(factor, Tensor) else factor
                batch.set(key, rewards * factor)
        return batch

    def state_dict(self) -> dict[str, Any]:
        """Each environment's G, and of all G their number, mean, squared deviations and peak."""
        return self._returns.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._start(self._device, state)


class _HostReturns:
    """In Python's numbers, which for a round of ten steps take a twentieth of torch's time."""

    def __init__(self, gamma: float, limit: float, state: Mapping[str, Any]) -> None:
        self._gamma, self._limit, self._latest = gamma, limit, state["returns"].tolist()
        self._count, self._mean, self._squares, self._largest = state["moments"]

    @property
    def factor(self) -> float:
        deviation = math.sqrt(max(self._squares, 0.0) / max(self._count, 1.0))
        size = max(deviation, self._largest / self._limit)
        return 1 / size if size > _ROUNDING * self._largest else 1.0

    def add(self, rewards: Tensor, done: Tensor, mask: Tensor | None) -> None:
        if len(self._latest) != len(rewards):
            self._latest = [0.0] * len(rewards)
        count = total = squares = largest = 0.0
        is_real = torch.ones_like(done) if mask is None else mask
        for row, steps in enumerate(
            zip(*(x.tolist() for x in (rewards, done, is_real)), strict=True)
        ):
            value = self._latest[row]
            for reward, ended, counts in zip(*steps, strict=True):
                if counts:
                    value = reward + (0.0 if ended else self._gamma * value)
                    deviation, largest = value - self._mean, max(largest, abs(value))
                    count, total, squares = count + 1, total + deviation, squares + deviation**2
            self._latest[row] = value
        *sums, peaks = zip(*distributed.gather((count, total, squares, largest)), strict=True)
        count, total, squares = map(sum, sums)
        self._count += count
        self._mean += total / max(self._count, 1.0)
        self._squares += squares - total**2 / max(self._count, 1.0)
        self._largest = max(self._largest, *peaks)

    def state_dict(self) -> dict[str, Any]:
        moments = [self._count, self._mean, self._squares, self._largest]
        return {"returns": torch.tensor(self._latest, dtype=torch.float64), "moments": moments}


class _DeviceReturns:
    """The same in tensor operations, none of which reads a value."""

    def __init__(
        self, gamma: float, limit: float, state: Mapping[str, Any], device: torch.device
    ) -> None:
        self._gamma, self._limit, self._latest = gamma, limit, moved(state["returns"], device)
        self._set(*moved(torch.tensor(state["moments"], dtype=torch.float64), device))

    def _set(self, count: Tensor, mean: Tensor, squares: Tensor, largest: Tensor) -> None:
        self._moments = torch.stack([count, mean, squares, largest])
        size = (squares.clamp(min=0) / count.clamp(min=1)).sqrt().maximum(largest / self._limit)
        self.factor = size.reciprocal().where(size > _ROUNDING * largest, 1).float()

    def add(self, rewards: Tensor, done: Tensor, mask: Tensor | None) -> None:
        is_real = torch.ones_like(done) if mask is None else mask
        returns = rewards.detach().double().where(is_real, 0)
        discounts = (self._gamma * (~done).double()).where(is_real, 1)
        if len(self._latest) == len(returns):
            returns[:, 0].add_(discounts[:, 0] * self._latest)
        span = 1
        while span < returns.shape[1]:  # Each pass doubles the number of steps in each G.
            later = discounts[:, span:]
            returns[:, span:].add_(later * returns[:, :-span])
            later.copy_(later * discounts[:, :-span])
            span *= 2
        self._latest = returns[:, -1].clone()
        count, mean, squares, largest = self._moments
        deviations = (returns - mean) * is_real
        # A row for each process, so that one sum also brings each one's peak.
        rows = returns.new_zeros(distributed.world_size(), 4)
        sums = is_real.sum(), deviations.sum(), deviations.square().sum()
        rows[distributed.rank()] = torch.stack([*sums, returns.abs().max()])
        added, total, added_squares, _ = distributed.total(rows).sum(0)
        shift = total / (count + added).clamp(min=1)
        squares = squares + added_squares - total * shift
        self._set(count + added, mean + shift, squares, largest.maximum(rows[:, 3].max()))

    def state_dict(self) -> dict[str, Any]:
        return {"returns": self._latest, "moments": self._moments.tolist()}
