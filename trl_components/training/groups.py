"""Which losses train which parameters."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from trl_components.errors import InputError

OTHER_LOSSES = "*"


@dataclass(frozen=True)
class Group:
    """The parameters of one optimiser, and the losses that train them.

    Args:
        loss_keys: the outputs of the loss to add up. Their gradient reaches only this group.
            "*" stands for each output that starts with `loss` and that no group names.
        optimizer: any torch optimiser that steps without a closure.
        period: step at every `period`-th update.
        clip: the largest gradient norm.
        scheduler: any torch scheduler of `optimizer`. It steps after each of the optimiser's
            steps, and is saved with it. `ReduceLROnPlateau` is given the group's loss.
    """

    loss_keys: str | Sequence[str]
    optimizer: torch.optim.Optimizer
    _: KW_ONLY
    period: int = 1
    clip: float | None = None
    scheduler: LRScheduler | None = None

    def __post_init__(self) -> None:
        if self.period < 1:
            raise InputError(f"period must be at least 1, not {self.period}.")
        if self.clip is not None and self.clip <= 0:
            raise InputError(f"clip must be positive, not {self.clip}.")
        if not self.parameters:
            raise InputError(f"The optimiser for {self.label} has no trainable parameter.")
        if self.scheduler is not None and self.scheduler.optimizer is not self.optimizer:
            raise InputError(f"The scheduler for {self.label} belongs to another optimiser.")

    @property
    def parameters(self) -> list[Tensor]:
        return [p for g in self.optimizer.param_groups for p in g["params"] if p.requires_grad]

    @property
    def keys(self) -> list[str]:
        return [self.loss_keys] if isinstance(self.loss_keys, str) else list(self.loss_keys)

    @property
    def label(self) -> str:
        return " + ".join(key for key in self.keys if key != OTHER_LOSSES) or "The loss"
