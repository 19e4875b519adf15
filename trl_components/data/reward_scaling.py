"""Scaling rewards by the size of the returns that they add up to."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from trl_components.errors import InputError
from trl_components.process import distributed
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
        limit: also keep c at the largest return over `limit` or above, so that returns fit a
            support of plus and minus `limit`. Values look past a time limit, so an episode that
            is cut after t steps counts with its sum over 1 - gamma^t.
    """

    def __init__(self, gamma: float, *, limit: float | None = None) -> None:
        if not 0 <= gamma <= 1 or (limit is not None and limit <= 0):
            raise InputError(
                f"gamma must lie in [0, 1] and limit above 0, not {gamma} and {limit}."
            )
        self._gamma, self._limit = gamma, limit or math.inf
        self._start(_HOST, {"returns": torch.zeros(0), "moments": [0.0] * 4})

    def _start(self, device: torch.device, state: Mapping[str, Any]) -> None:
        # Each environment has a row: G, and the share of the horizon that G covers. A G that
        # comes alone counts as whole.
        latest = state["returns"].double()
        latest = latest if latest.ndim == 2 else torch.stack([latest, torch.ones_like(latest)], 1)
        self._device, options = device, (self._gamma, self._limit, latest, state["moments"])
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
        # Without a discount, what follows a time limit has no finite sum.
        is_final = following.get("terminated", done) if self._gamma < 1 else done
        mask = workspace.get(MASK, None)
        is_real = torch.ones_like(done) if mask is None else mask.reshape(-1, length)
        if rewards.device != self._device:
            self._start(rewards.device, self.state_dict())
        self._returns.add(rewards, done, is_final.reshape(-1, length), is_real)

    def scale(self, batch: TensorDictBase) -> TensorDictBase:
        factor = self._returns.factor
        for key in _REWARDS:
            if (rewards := batch.get(key, None)) is not None:
                factor = moved(factor, rewards.device) if isinstance(factor, Tensor) else factor
                batch.set(key, rewards * factor)
        return batch

    def state_dict(self) -> dict[str, Any]:
        """Each environment's sums, and of all G their number, mean, squared deviations and peak."""
        return self._returns.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._start(self._device, state)

    def go_on_from(self, state: Mapping[str, Any]) -> None:
        """Take another scaler's statistics, without its open episodes."""
        self.load_state_dict({**state, "returns": torch.zeros(0)})


class _HostReturns:
    """In Python's numbers, which for a round of ten steps take a twentieth of torch's time."""

    def __init__(
        self, gamma: float, limit: float, latest: Tensor, moments: Sequence[float]
    ) -> None:
        self._gamma, self._limit, self._latest = gamma, limit, latest.tolist()
        self._count, self._mean, self._squares, self._largest = moments

    @property
    def factor(self) -> float:
        deviation = math.sqrt(max(self._squares, 0.0) / max(self._count, 1.0))
        size = max(deviation, self._largest / self._limit)
        return 1 / size if size > _ROUNDING * self._largest else 1.0

    def add(self, rewards: Tensor, done: Tensor, is_final: Tensor, is_real: Tensor) -> None:
        if len(self._latest) != len(rewards):
            self._latest = [(0.0, 0.0)] * len(rewards)
        count = total = squares = largest = 0.0
        gamma, columns = self._gamma, (x.tolist() for x in (rewards, done, is_final, is_real))
        for row, steps in enumerate(zip(*columns, strict=True)):
            value, covered = self._latest[row]
            for reward, ended, final, counts in zip(*steps, strict=True):
                if not counts:
                    continue
                value, covered = reward + gamma * value, 1 - gamma + gamma * covered
                if ended:
                    largest = largest if final else max(largest, abs(value / covered))
                    value, covered = reward, 1 - gamma
                deviation, largest = value - self._mean, max(largest, abs(value))
                count, total, squares = count + 1, total + deviation, squares + deviation**2
            self._latest[row] = value, covered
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
        self,
        gamma: float,
        limit: float,
        latest: Tensor,
        moments: Sequence[float],
        device: torch.device,
    ) -> None:
        self._gamma, self._limit, self._latest = gamma, limit, moved(latest, device)
        self._set(*moved(torch.tensor(moments, dtype=torch.float64), device))

    def _set(self, count: Tensor, mean: Tensor, squares: Tensor, largest: Tensor) -> None:
        self._moments = torch.stack([count, mean, squares, largest])
        size = (squares.clamp(min=0) / count.clamp(min=1)).sqrt().maximum(largest / self._limit)
        self.factor = size.reciprocal().where(size > _ROUNDING * largest, 1).float()

    def add(self, rewards: Tensor, done: Tensor, is_final: Tensor, is_real: Tensor) -> None:
        rewards = rewards.detach().double()
        earned = torch.stack([rewards, torch.full_like(rewards, 1 - self._gamma)], -1)
        if len(self._latest) != len(rewards):
            self._latest = torch.zeros_like(earned[:, 0])
        discounts = (self._gamma * (~done).double()).where(is_real, 1)
        sums = _running_sums(self._latest, earned.where(is_real[..., None], 0), discounts)
        returns, self._latest = sums[:, 1:, 0], sums[:, -1].clone()
        ending, covered = (earned + self._gamma * sums[:, :-1]).unbind(-1)
        ending = (ending / covered).where(done & is_real & ~is_final, 0)
        peak = returns.abs().maximum(ending.abs()).max()
        count, mean, squares, largest = self._moments
        deviations = (returns - mean) * is_real
        # A row for each process, so that one sum also brings each one's peak.
        rows = returns.new_zeros(distributed.world_size(), 4)
        own = is_real.sum(), deviations.sum(), deviations.square().sum(), peak
        rows[distributed.rank()] = torch.stack(own)
        added, total, added_squares, _ = distributed.total(rows).sum(0)
        shift = total / (count + added).clamp(min=1)
        squares = squares + added_squares - total * shift
        self._set(count + added, mean + shift, squares, largest.maximum(rows[:, 3].max()))

    def state_dict(self) -> dict[str, Any]:
        return {"returns": self._latest, "moments": self._moments.tolist()}


def _running_sums(first: Tensor, terms: Tensor, discounts: Tensor) -> Tensor:
    """[N, T + 1, K]: `first`, then at each step its term plus the discounted sum before it."""
    sums = torch.cat([first[:, None], terms], 1)
    discounts = torch.cat([torch.zeros_like(discounts[:, :1]), discounts], 1)[..., None]
    span = 1
    while span < sums.shape[1]:  # Each pass doubles the number of steps in each sum.
        later = discounts[:, span:]
        sums[:, span:].add_(later * sums[:, :-span])
        later.copy_(later * discounts[:, :-span])
        span *= 2
    return sums
