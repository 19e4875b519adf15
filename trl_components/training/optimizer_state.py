"""Optimiser state that moves between devices."""

import copy
from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer

# These say how an optimiser runs on a device, not what it computes.
_LOCAL_OPTIONS = ("capturable", "fused", "foreach")


def optimizer_state(optimizer: Optimizer) -> dict[str, Any]:
    state = optimizer.state_dict()
    groups = [
        {k: v for k, v in g.items() if k not in _LOCAL_OPTIONS} for g in state["param_groups"]
    ]
    return {"state": state["state"], "param_groups": groups}


def load_optimizer_state(optimizer: Optimizer, state: Mapping[str, Any]) -> None:
    pairs = zip(optimizer.param_groups, state["param_groups"], strict=True)
    groups = [{**own, **stored} for own, stored in pairs]
    # A copy, because torch would keep the given tensors and step them in place.
    optimizer.load_state_dict({"state": copy.deepcopy(state["state"]), "param_groups": groups})
