"""Learning-rate schedules."""

import math
from dataclasses import dataclass
from typing import Literal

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
    `final`, which it reaches after `steps` steps in all, and stays there.
    """
    check_choice("kind", kind, ("constant", "linear", "cosine"))
    if warmup < 0 or final < 0 or (kind != "constant" and steps <= warmup):
        raise InputError(
            f"A schedule of {steps} steps cannot warm up for {warmup} and end at {final}."
        )
    return LambdaLR(optimizer, _Factor(kind, steps, warmup, final))


@dataclass
class _Factor:
    """`LambdaLR` saves an object's attributes, so an extended run keeps its first horizon."""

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
