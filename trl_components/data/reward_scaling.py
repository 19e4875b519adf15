"""Scaling rewards by the size of the returns that they add up to."""

import math
from collections.abc import Mapping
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
        self.tensor = torch.ones(())
        """`factor`, where samples are scaled. On a device, it is changed in place."""
        self._start(_HOST, {"returns": torch.zeros(0), "moments": [0.0] * 4})

    def _start(self, device: torch.device, state: Mapping[str, Any]) -> None:
        # Each environment has a row: G, and the share of the horizon that G covers. A G that
        # comes alone counts as whole.
        latest = state["returns"].double()
        latest = latest if latest.ndim == 2 else torch.stack([latest, torch.ones_like(latest)], 1)
        self._latest = moved(latest, device)
        self._set(*moved(torch.tensor(state["moments"], dtype=torch.float64), device))

    def _set(self, count: Tensor, mean: Tensor, squares: Tensor, largest: Tensor) -> None:
        self._moments = torch.stack([count, mean, squares, largest])
        size = (squares.clamp(min=0) / count.clamp(min=1)).sqrt().maximum(largest / self._limit)
        factor = size.reciprocal().where(size > _ROUNDING * largest, 1).float()
        if self.tensor.is_cpu:
            self.tensor = factor
        else:
            self.tensor.copy_(factor, non_blocking=True)

    @property
    def factor(self) -> float:
        """1 / c. It is 1 while all G are equal, as they are before the first sparse reward."""
        return float(self.tensor)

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
        device = rewards.device if has_float64(rewards.device) else _HOST
        if device != self._latest.device:
            self._start(device, self.state_dict())
        steps = rewards, done, is_final.reshape(-1, length), is_real
        self._add(*(moved(x, device) for x in steps))

    def _add(self, rewards: Tensor, done: Tensor, is_final: Tensor, is_real: Tensor) -> None:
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

    def scale(self, batch: TensorDictBase) -> TensorDictBase:
        for key in _REWARDS:
            if (rewards := batch.get(key, None)) is not None:
                self.tensor = moved(self.tensor, rewards.device)
                batch.set(key, rewards * self.tensor)
        return batch

    def state_dict(self) -> dict[str, Any]:
        """Each environment's sums, and of all G their number, mean, squared deviations and peak."""
        return {"returns": self._latest, "moments": self._moments.tolist()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._start(self._latest.device, state)

    def go_on_from(self, state: Mapping[str, Any]) -> None:
        """Take another scaler's statistics, without its open episodes."""
        self.load_state_dict({**state, "returns": torch.zeros(0)})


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
