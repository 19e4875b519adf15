"""Learning-rate schedules."""

import math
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

    def factor(step: int) -> float:
        if step < warmup:
            return (step + 1) / warmup
        if kind == "constant":
            return 1.0
        progress = min(1.0, (step - warmup) / (steps - warmup))
        left = 1 - progress if kind == "linear" else (1 + math.cos(math.pi * progress)) / 2
        return final + (1 - final) * left

    return LambdaLR(optimizer, factor)
