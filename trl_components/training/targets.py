"""Stepping TorchRL's target updaters."""

from typing import Any

import torch
from torch import Tensor
from torchrl.objectives import HardUpdate, SoftUpdate


class TargetStep:
    """Steps one updater, and copies the buffers that it skips, such as BatchNorm's statistics."""

    def __init__(self, updater: Any, period: int) -> None:
        self.updater, self.period = updater, period
        self._weights: tuple[list[Tensor], list[Tensor]] = ([], [])
        self._buffers: tuple[list[Tensor], list[Tensor]] = ([], [])
        loss = getattr(updater, "loss_module", None)
        for name, targets in loss.named_children() if loss is not None else ():
            if not (name.startswith("target_") and name.endswith("_params")):
                continue
            for key, source in getattr(loss, name.removeprefix("target_")).items(True, True):
                pair = self._weights if source.requires_grad else self._buffers
                pair[0].append(targets.get(key).detach())
                pair[1].append(source.detach())
        self._eps: float | None = None
        self._tau = self._weights[0][0].new_zeros(()) if self.is_traceable else torch.zeros(())

    @property
    def is_traceable(self) -> bool:
        return type(self.updater) is SoftUpdate and bool(self._weights[0])

    def state(self) -> list[Tensor]:
        """Every tensor that a step changes."""
        return [*self._weights[0], *self._buffers[0]]

    def refresh(self) -> None:
        """Hand any change of tau to the graph."""
        if self.updater.eps != self._eps:
            self._eps = self.updater.eps
            self._tau.fill_(1 - self._eps)

    def traceable_step(self) -> None:
        """A soft update in operations that compile into the update's graph."""
        for target, source in zip(*self._weights, strict=True):
            target.copy_(target + self._tau * (source - target))
        for target, source in zip(*self._buffers, strict=True):
            target.copy_(source)

    def step(self) -> None:
        updater = self.updater
        # The stock step() walks TensorDicts, which costs more than the arithmetic.
        if type(updater) is SoftUpdate:
            torch._foreach_lerp_(*self._weights, 1 - updater.eps)
        elif type(updater) is HardUpdate and not updater._copy_due:
            updater.counter += 1
            return
        else:
            updater.step()
        if self._buffers[0]:
            torch._foreach_copy_(*self._buffers)
