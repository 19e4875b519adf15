"""When tasks end, as functions of their observations [N, S]."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from trl_components.errors import InputError, brief

Rule = Callable[[Tensor], Tensor]
OwnRule = Callable[[Tensor], ArrayLike] | Callable[[np.ndarray], ArrayLike]


def never(x: Tensor) -> Tensor:
    return torch.zeros(len(x), dtype=torch.bool, device=x.device)


_ALIVE: dict[str, Rule] = {
    "Hopper": lambda x: (x[:, 0] > 0.7) & (x[:, 1].abs() < 0.2) & (x[:, 1:].abs() < 100).all(-1),
    "Walker2d": lambda x: (x[:, 0] > 0.8) & (x[:, 0] < 2) & (x[:, 1].abs() < 1),
    "Ant": lambda x: (x[:, 0] >= 0.2) & (x[:, 0] <= 1),
    "Humanoid": lambda x: (x[:, 0] > 1) & (x[:, 0] < 2),
    "InvertedPendulum": lambda x: x[:, 1].abs() <= 0.2,
    "HalfCheetah": lambda x: ~never(x),
    "Pendulum": lambda x: ~never(x),
}


def termination_rule(env_id: str) -> Rule | None:
    """The rule of a well-known environment, or None. A state that is not finite has ended."""
    alive = _ALIVE.get(env_id.partition("-v")[0])
    return alive and (lambda x: ~(alive(x) & x.isfinite().all(-1)))


def checked_rule(rule: OwnRule, examples: Tensor, name: str) -> Rule:
    """`rule`, which is written for torch or for NumPy, as a function from tensors to [N] flags.

    It is tried on `examples` [N, S]. One for NumPy makes a device wait at each call.
    """
    # More rows than columns, so that a rule for a single observation cannot pass.
    trial = examples[torch.arange(max(len(examples), examples.shape[1] + 2)) % len(examples)]
    # Each gives a copy. NumPy's functions also take a tensor, and then turn flags into bytes, on
    # which `~` is no negation. So the first try is with a tensor that NumPy cannot read.
    tries: list[tuple[Callable, Tensor]] = [
        (Tensor.clone, trial.detach().requires_grad_()),
        (lambda x: x.numpy(force=True).copy(), trial),
        (Tensor.clone, trial),
    ]
    errors = []
    for given_as, states in tries:
        try:
            with torch.enable_grad():
                result = rule(given_as(states))
        except Exception as error:
            errors.append(error)
            continue
        if not set(_flags(result, trial, name).tolist()) <= {0, 1}:
            raise InputError(f"{name} must give true or false, and it gave {brief(result)}.")
        return lambda x: _flags(rule(given_as(x)), x, name).bool()
    causes = dict.fromkeys(brief(error, 200) for error in errors[1:])
    raise InputError(
        f"{name} must take one argument: the observations [N, S], as an array or as a tensor. "
        f"Calling it gave {' and '.join(causes)}."
    ) from errors[1]


def _flags(result: ArrayLike, states: Tensor, name: str) -> Tensor:
    if not isinstance(result, Tensor) and np.asarray(result).dtype.kind not in "biuf":
        raise InputError(f"{name} must give true or false, and it gave {brief(result)}.")
    flags = result.detach() if isinstance(result, Tensor) else torch.tensor(np.array(result))
    if flags.shape not in ((len(states),), (len(states), 1)):
        raise InputError(
            f"{name} must give one flag for each row. For observations of {list(states.shape)}, "
            f"it gave the shape {list(flags.shape)}."
        )
    return flags.reshape(-1).to(states.device)
