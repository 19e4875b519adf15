"""When Gymnasium's tasks end, as functions of their default observations [N, S]."""

from collections.abc import Callable

import torch
from torch import Tensor


def never(x: Tensor) -> Tensor:
    return torch.zeros(len(x), dtype=torch.bool, device=x.device)


_ALIVE: dict[str, Callable[[Tensor], Tensor]] = {
    "Hopper": lambda x: (x[:, 0] > 0.7) & (x[:, 1].abs() < 0.2) & (x[:, 1:].abs() < 100).all(-1),
    "Walker2d": lambda x: (x[:, 0] > 0.8) & (x[:, 0] < 2) & (x[:, 1].abs() < 1),
    "Ant": lambda x: (x[:, 0] >= 0.2) & (x[:, 0] <= 1),
    "Humanoid": lambda x: (x[:, 0] > 1) & (x[:, 0] < 2),
    "InvertedPendulum": lambda x: x[:, 1].abs() <= 0.2,
    "HalfCheetah": lambda x: ~never(x),
    "Pendulum": lambda x: ~never(x),
}


def termination_rule(env_id: str) -> Callable[[Tensor], Tensor] | None:
    """The rule of a well-known environment, or None. A state that is not finite has ended."""
    alive = _ALIVE.get(env_id.partition("-v")[0])
    return alive and (lambda x: ~(alive(x) & x.isfinite().all(-1)))
