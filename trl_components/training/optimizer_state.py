"""An optimiser's state: moving it between devices, and keeping it cheap to compute with."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import Optimizer

# These say how an optimiser runs on a device, not what it computes.
_LOCAL_OPTIONS = ("capturable", "fused", "foreach")

DROP_PERIOD = 100
# Far too small to move a weight, yet still normal after `DROP_PERIOD` updates of the usual decay.
_FLOORS = {"exp_avg": 1e-30, "momentum_buffer": 1e-30, "exp_avg_sq": 1e-34, "square_avg": 1e-34}


def optimizer_state(optimizer: Optimizer) -> dict[str, Any]:
    state = optimizer.state_dict()
    groups = [
        {k: v for k, v in g.items() if k not in _LOCAL_OPTIONS} for g in state["param_groups"]
    ]
    return {"state": state["state"], "param_groups": groups}


def load_optimizer_state(optimizer: Optimizer, state: Mapping[str, Any]) -> None:
    pairs = list(zip(optimizer.param_groups, state["param_groups"], strict=True))
    groups = [{**own, **stored} for own, stored in pairs]
    # A copy, because torch would keep the given tensors and step them in place.
    optimizer.load_state_dict({"state": copy.deepcopy(state["state"]), "param_groups": groups})
    # A rate stays of the kind that this optimiser was given: a number, or its own tensor.
    for group, (own, stored) in zip(optimizer.param_groups, pairs, strict=True):
        if isinstance(own.get("lr"), torch.Tensor):
            group["lr"] = own["lr"].fill_(float(stored["lr"]))
        elif isinstance(stored.get("lr"), torch.Tensor):
            group["lr"] = float(stored["lr"])


def drop_vanishing_moments(optimizer: Optimizer) -> None:
    """Zero the real-valued running averages that are about to become subnormal numbers.

    A weight without gradient, as behind a dead ReLU, has averages that decay until rounding holds
    them just above zero. Arithmetic on those is many times slower on Intel processors.
    """
    for state in optimizer.state.values():
        for name, floor in _FLOORS.items():
            moment = state.get(name)
            if isinstance(moment, torch.Tensor) and moment.is_cpu and moment.is_floating_point():
                torch.hardshrink(moment, floor, out=moment)
