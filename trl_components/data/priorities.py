"""Prioritized sampling (Schaul et al. 2016, arXiv:1511.05952)."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchrl.data.replay_buffers import Sampler

from trl_components.errors import InputError, NonFiniteError

_FANOUT = 64
_MIN_PRIORITY = 1e-6


class PrioritySampler(Sampler):
    """Draws step i with probability P_i, in proportion to its priority to the power `alpha`.

    New steps get the largest priority so far. `priority_weight` is (N P_i)^-beta, divided by the
    largest in the batch. In TorchRL's own buffers, set priorities with `update_priority`.

    Args:
        capacity: that of the storage.
        beta_batches: beta rises to 1 over this many batches. None keeps it fixed.
    """

    def __init__(
        self,
        capacity: int,
        *,
        alpha: float = 0.5,
        beta: float = 0.4,
        beta_batches: int | None = None,
    ) -> None:
        if alpha < 0 or not 0 <= beta <= 1:
            raise InputError(
                f"alpha must be at least 0 and beta in [0, 1], not {alpha} and {beta}."
            )
        self.capacity, self.alpha, self._beta, self._beta_batches = (
            capacity,
            alpha,
            beta,
            beta_batches,
        )
        self._empty()

    def _empty(self) -> None:
        # A sum tree so wide that a few array operations cross it. Leaves come first.
        self._levels: list[np.ndarray] = []
        size = self.capacity
        while not self._levels or size > 1:
            size = -(-size // _FANOUT)
            self._levels.append(np.zeros((size, _FANOUT)))
        self._largest, self._batches = 1.0, 0

    @property
    def beta(self) -> float:
        progress = min(1.0, self._batches / self._beta_batches) if self._beta_batches else 0.0
        return self._beta + (1 - self._beta) * progress

    def sample(self, storage: Any, batch_size: int) -> tuple[Tensor, dict[str, Tensor]]:
        total = self._levels[-1].sum()
        if total == 0:
            raise InputError("The replay buffer is empty. Store transitions before sampling.")
        rows = np.arange(batch_size)
        uniform = torch.rand(batch_size, dtype=torch.float64, generator=self._rng).numpy()
        mass = (rows + uniform) * (total / batch_size)  # One draw from each of equal strata.
        nodes = np.zeros(batch_size, np.int64)
        for level in reversed(self._levels):
            children = level[nodes]
            ends = children.cumsum(1)
            # Rounding must not carry a draw past the last child that has mass.
            mass = np.clip(mass, 0, np.nextafter(ends[:, -1], 0))
            child = (ends <= mass[:, None]).sum(1)
            drawn = children[rows, child]
            mass, nodes = mass - (ends[rows, child] - drawn), nodes * _FANOUT + child
        weights = (drawn.min() / drawn) ** self.beta
        self._batches += 1
        return torch.from_numpy(nodes), {"priority_weight": torch.from_numpy(weights).float()}

    def add(self, index: int) -> None:
        self.extend(torch.as_tensor(index))

    def extend(self, index: Tensor) -> None:
        self._set(_flat(index), self._largest**self.alpha)

    def update_priority(self, index: Any, priority: Any, *, storage: Any = None) -> None:
        values = _flat(priority).astype(np.float64)
        if not np.isfinite(values).all():
            raise NonFiniteError("A priority is not finite. The priorities were left as they were.")
        if (values < 0).any():
            raise InputError("A priority is negative. Pass absolute errors.")
        self._largest = max(self._largest, float(values.max()))
        self._set(_flat(index), np.maximum(values, _MIN_PRIORITY) ** self.alpha)

    def reset_largest(self) -> None:
        """Give new steps the largest priority that is stored now, not the largest ever seen."""
        if self.alpha and (mass := float(self._levels[0].max())):
            self._largest = mass ** (1 / self.alpha)

    def _set(self, nodes: np.ndarray, masses: Any) -> None:
        if nodes.size and nodes.max() >= self.capacity:
            raise InputError(f"The sampler's capacity, {self.capacity}, is below the storage's.")
        for level in self._levels:
            level.reshape(-1)[nodes] = masses
            nodes = np.unique(nodes // _FANOUT)
            masses = level[nodes].sum(1)  # Summed anew, so that rounding errors never build up.

    def state_dict(self) -> dict[str, Any]:
        masses = torch.tensor(np.trim_zeros(self._levels[0].reshape(-1), "b"))
        return {"masses": masses, "largest": self._largest, "batches": self._batches}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._empty()
        self._set(np.arange(len(state_dict["masses"])), _flat(state_dict["masses"]))
        self._largest, self._batches = state_dict["largest"], state_dict["batches"]

    def dumps(self, path: str | Path) -> None:
        Path(path).mkdir(parents=True, exist_ok=True)
        torch.save(self.state_dict(), Path(path) / "priorities.pt")

    def loads(self, path: str | Path) -> None:
        self.load_state_dict(torch.load(Path(path) / "priorities.pt", weights_only=True))


def _flat(values: Any) -> np.ndarray:
    return torch.as_tensor(values).detach().cpu().numpy().reshape(-1)
