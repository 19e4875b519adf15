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
