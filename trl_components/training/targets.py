"""Stepping TorchRL's target updaters."""

from typing import Any

import torch
from torch import Tensor, nn
from torchrl.objectives import HardUpdate, SoftUpdate, TargetNetUpdater

from trl_components import protocols


class TargetStep:
    """Steps one updater, and moves what TorchRL's skip.

    Those are buffers, such as BatchNorm's statistics, which are copied, and weights that were
    frozen when the updater was built, which move like any other.
    """

    def __init__(self, updater: protocols.Updater, period: int) -> None:
        self.updater, self.period = updater, period
        self.find_tensors()

    def find_tensors(self) -> None:
        # Each is a pair of lists: the targets, and their sources.
        self._weights: tuple[list[Tensor], list[Tensor]] = ([], [])
        self._buffers: tuple[list[Tensor], list[Tensor]] = ([], [])
        self._skipped: list[tuple[Tensor, Tensor]] = []
        self._eps: float | None = None
        if not isinstance(self.updater, TargetNetUpdater):
            return
        loss, moved = self.updater.loss_module, self.updater._distinct_and_params
        for name in self.updater._target_names:
            for key, source in getattr(loss, name.removeprefix("target_")).items(True, True):
                path = (name, *key) if isinstance(key, tuple) else (name, key)
                target, is_weight = getattr(loss, name).get(key).detach(), _is_weight(source)
                pair = self._weights if is_weight else self._buffers
                pair[0].append(target)
                pair[1].append(source.detach())
                if is_weight and not moved.get(path):
                    self._skipped.append((source.detach(), target))
        self._tau = self._weights[0][0].new_zeros(())

    @property
    def is_traceable(self) -> bool:
        return type(self.updater) is SoftUpdate

    def refresh(self) -> None:
        """Hand any change of tau to the graph."""
        updater: SoftUpdate = self.updater
        if (eps := updater.eps) != self._eps:
            self._eps = eps
            self._tau.fill_(1 - eps)

    def traceable_step(self) -> None:
        """A soft update in operations that compile into the update's graph."""
        for target, source in zip(*self._weights, strict=True):
            target.copy_(target + self._tau * (source - target))
        for target, source in zip(*self._buffers, strict=True):
            target.copy_(source)

    def step(self) -> None:
        updater: Any = self.updater
        # The stock step() walks TensorDicts, which costs more than the arithmetic.
        if type(updater) is SoftUpdate:
            torch._foreach_lerp_(*self._weights, 1 - updater.eps)
        elif type(updater) is HardUpdate and not updater._copy_due:
            updater.counter += 1
            return
        else:
            for source, target in self._skipped:
                updater._step(source, target)
            updater.step()
        if self._buffers[0]:
            torch._foreach_copy_(*self._buffers)


def _is_weight(source: Tensor) -> bool:
    return source.requires_grad or isinstance(source, nn.Parameter)
