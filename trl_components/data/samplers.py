"""Prioritized sampling (Schaul et al. 2016, arXiv:1511.05952)."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torchrl.data.replay_buffers import Sampler

from trl_components.errors import InputError, NonFiniteError, check_choice
from trl_components.tensordicts import has_float64, moved

_FANOUT = 64
_MIN_PRIORITY = 1e-6


class PrioritySampler(Sampler):
    """Draws step i with probability P_i, in proportion to its priority to the power `alpha`.

    New steps get the largest priority so far. `priority_weight` is (N P_i)^-beta, scaled in each
    batch. In TorchRL's own buffers, set priorities with `update_priority`.

    Args:
        capacity: that of the storage.
        beta: below 1, outcomes with a large error count for more than their chance, so the values
            of a task with random rewards come out wrong.
        beta_batches: beta rises to 1 over this many batches. None keeps it fixed.
        unit_weight: which of a batch's weights becomes 1. The papers take the "largest". Then one
            step with a tiny priority shrinks the whole batch's gradient.
    """

    _levels: list[Tensor]
    _largest: Tensor
    _batches: Tensor

    def __init__(
        self,
        capacity: int,
        *,
        alpha: float = 0.5,
        beta: float = 1.0,
        beta_batches: int | None = None,
        unit_weight: Literal["mean", "largest"] = "mean",
    ) -> None:
        check_choice("unit_weight", unit_weight, ("mean", "largest"))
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
        self._device, self._unit_weight = torch.device("cpu"), unit_weight
        self._empty()

    def to(self, device: torch.device) -> None:
        """Keep the priorities there, where no draw or update waits. `ReplayBuffer` calls this."""
        if has_float64(device):
            self._device = device
            self._largest, self._batches, *self._levels = (x.to(device) for x in self.tensors())

    def tensors(self) -> list[Tensor]:
        """All its state. Drawing and updating change these in place."""
        return [self._largest, self._batches, *self._levels]

    def _empty(self) -> None:
        # A sum tree so wide that a few array operations cross it. Leaves come first.
        self._levels = []
        size, kind = self.capacity, {"dtype": torch.float64, "device": self._device}
        while not self._levels or size > 1:
            size = -(-size // _FANOUT)
            self._levels.append(torch.zeros((size, _FANOUT), **kind))  # type: ignore[call-overload]
        self._largest, self._batches = self._levels[0].new_ones(()), self._levels[0].new_zeros(())
        self._is_empty = True

    @property
    def beta(self) -> float:
        return float(self._present_beta())

    def _present_beta(self) -> Tensor:
        progress = (self._batches / (self._beta_batches or math.inf)).clamp(max=1)
        return self._beta + (1 - self._beta) * progress

    def sample(self, storage: Any, batch_size: int) -> tuple[Tensor, dict[str, Tensor]]:
        if self._is_empty:
            raise InputError("The replay buffer is empty. Store transitions before sampling.")
        device = self._device if self._rng is None else self._rng.device
        uniform = torch.rand(batch_size, dtype=torch.float64, generator=self._rng, device=device)
        strata = moved(torch.arange(batch_size, device=device) + uniform, self._device)[:, None]
        mass = strata * (self._levels[-1].sum() / batch_size)  # One draw from each of equal strata.
        nodes, zero = torch.zeros_like(mass, dtype=torch.long), torch.zeros_like(mass)
        for level in reversed(self._levels):
            children = level.index_select(0, nodes.view(-1))
            ends = children.cumsum(1)
            # Rounding must not carry a draw past the last child that has mass.
            mass = mass.clamp(zero, ends[:, -1:].nextafter(zero))
            child = (ends <= mass).sum(1, keepdim=True)
            if not child.is_cpu:  # A parallel sum may not rise evenly, and leave a gap.
                is_allowed = (children > 0) & (torch.arange(_FANOUT, device=child.device) <= child)
                child = (is_allowed.cumsum(1) * is_allowed).argmax(1, keepdim=True)
            drawn = children.gather(1, child)
            mass, nodes = mass - (ends.gather(1, child) - drawn), nodes * _FANOUT + child
        weights = (drawn.min() / drawn.view(-1)) ** self._present_beta()
        weights = weights / weights.mean() if self._unit_weight == "mean" else weights
        self._batches += 1
        return nodes.view(-1), {"priority_weight": weights.float()}

    def add(self, index: int) -> None:
        self.extend(torch.as_tensor(index))

    def extend(self, index: Tensor) -> None:
        nodes = self._nodes(index)
        self._set(nodes, (self._largest**self.alpha).expand(nodes.shape))

    def update_priority(self, index: Any, priority: Any, *, storage: Any = None) -> None:
        """Rows whose index is -1 are left out. On a device, so are bad values, without an error."""
        nodes, values = self._nodes(index), torch.as_tensor(priority).detach().reshape(-1)
        values = moved(values, self._device).double().expand(nodes.shape)
        is_good = (nodes >= 0) & (values >= 0) & values.isfinite()
        if values.is_cpu and not is_good.all():
            if not values[nodes >= 0].isfinite().all():
                raise NonFiniteError("A priority is not finite. All were left as they were.")
            if (values[nodes >= 0] < 0).any():
                raise InputError("A priority is negative. Pass absolute errors.")
        if not len(nodes):
            return
        values = values.masked_fill(~is_good, 0)
        self._largest.copy_(self._largest.maximum(values.max()))
        # Picking rows would wait, so those to leave out repeat a good one, or slot 0's old mass.
        masses, good = values.clamp(min=_MIN_PRIORITY) ** self.alpha, is_good.byte().argmax()
        if not (values.is_cpu and is_good.all()):
            nodes = nodes.clamp(min=0)
            old = self._levels[0].view(-1).index_select(0, nodes)
            rows = torch.where(is_good, torch.arange(len(nodes), device=nodes.device), good)
            nodes, masses = nodes[rows], torch.where(is_good, masses, old)[rows]
        self._set(nodes, masses)

    def reset_largest(self) -> None:
        """Give new steps the largest priority that is stored now, not the largest ever seen."""
        if self.alpha and not self._is_empty:
            self._largest.copy_(self._levels[0].max() ** (1 / self.alpha))

    def _nodes(self, index: Any) -> Tensor:
        nodes = torch.as_tensor(index).reshape(-1).long()
        if nodes.is_cpu and len(nodes) and nodes.max() >= self.capacity:
            raise InputError(f"The sampler's capacity, {self.capacity}, is below the storage's.")
        return moved(nodes, self._device)

    def _set(self, nodes: Tensor, masses: Tensor) -> None:
        self._is_empty &= not len(nodes)
        for level, above in zip(self._levels, [*self._levels[1:], None], strict=True):
            level.view(-1).index_copy_(0, nodes, masses)
            if above is not None and len(nodes) < len(level):
                # Summed anew, so that rounding errors never build up.
                nodes = nodes // _FANOUT
                masses = level.index_select(0, nodes).sum(1)
            elif above is not None:
                nodes, masses = torch.arange(len(level), device=level.device), level.sum(1)

    def state_dict(self) -> dict[str, Any]:
        masses = torch.tensor(np.trim_zeros(self._levels[0].cpu().numpy().reshape(-1), "b"))
        return {"masses": masses, "largest": self._largest.item(), "batches": int(self._batches)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._empty()
        masses = state_dict["masses"].to(self._device)
        self._set(self._nodes(torch.arange(len(masses))), masses)
        self._largest.fill_(state_dict["largest"])
        self._batches.fill_(state_dict["batches"])

    def dumps(self, path: str | Path) -> None:
        Path(path).mkdir(parents=True, exist_ok=True)
        torch.save(self.state_dict(), Path(path) / "priorities.pt")

    def loads(self, path: str | Path) -> None:
        self.load_state_dict(torch.load(Path(path) / "priorities.pt", weights_only=True))
