"""Learning-rate schedules."""

import math
import warnings
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from trl_components.errors import InputError, check_choice


def rate_schedule(
    optimizer: Optimizer,
    kind: Literal["constant", "linear", "cosine"],
    *,
    steps: int,
    warmup: int = 0,
    final: float = 0.0,
) -> LambdaLR:
    """A scheduler for a `Group`, which multiplies the optimiser's rates.

    The factor rises evenly to 1 over the optimiser's first `warmup` steps. It then falls to
    `final`, which it reaches after `steps` steps in all, and stays there. If it loads the state of
    a schedule with other `steps`, as when a run is extended, it warns and follows its own curve.
    """
    check_choice("kind", kind, ("constant", "linear", "cosine"))
    if warmup < 0 or final < 0 or (kind != "constant" and steps <= warmup):
        raise InputError(
            f"A schedule of {steps} steps cannot warm up for {warmup} and end at {final}."
        )
    return _Schedule(optimizer, _Factor(kind, steps, warmup, final))


@dataclass
class _Factor:
    kind: str
    steps: int
    warmup: int
    final: float

    def __call__(self, step: int) -> float:
        if step < self.warmup:
            return (step + 1) / self.warmup
        if self.kind == "constant":
            return 1.0
        progress = min(1.0, (step - self.warmup) / (self.steps - self.warmup))
        left = 1 - progress if self.kind == "linear" else (1 + math.cos(math.pi * progress)) / 2
        return self.final + (1 - self.final) * left


class _Schedule(LambdaLR):
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        factor: _Factor = self.lr_lambdas[0]  # type: ignore[assignment]
        steps = factor.steps
        super().load_state_dict(state_dict)  # It also sets the factor's attributes.
        is_stretched, factor.steps = factor.steps != steps and factor.kind != "constant", steps
        if not is_stretched:
            return
        warnings.warn(
            "The learning rate was falling over another length. It jumps to its new curve, so the "
            "result differs from that of a run planned at this length. To keep one curve, give "
            "lr_schedule.updates when a run starts.",
            stacklevel=1,
        )
        for group, first in zip(self.optimizer.param_groups, self.base_lrs, strict=True):
            rate = first * factor(self.last_epoch)
            group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], Tensor) else rate
