"""Cheap ways between a TensorDict and its tensors, for code that runs at every step.

TensorDict's own constructor and iterators check each entry, which with small networks takes longer
than the arithmetic.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

Path = tuple[str, ...]
Leaves = dict[Path, Tensor]


def leaves(tensordict: TensorDictBase, prefix: Path = ()) -> Leaves:
    """The tensors, under their paths."""
    found = {}
    entries = tensordict._tensordict if type(tensordict) is TensorDict else tensordict
    for name, value in entries.items():
        if type(value) is Tensor or isinstance(value, Tensor):
            found[*prefix, name] = value
        elif isinstance(value, TensorDictBase):
            found.update(leaves(value, (*prefix, name)))
    return found


def nested(tensors: Mapping[Path, Tensor], shape: Sequence[int]) -> TensorDict:
    """The inverse of `leaves`. Each tensor's shape must start with `shape`."""
    size, groups = torch.Size(shape), dict[Path, dict[str, Any]]({(): {}})

    def group(path: Path) -> dict[str, Any]:
        made = TensorDict._new_unsafe({}, size, nested=False)
        (groups[path[:-1]] if path[:-1] in groups else group(path[:-1]))[path[-1]] = made
        groups[path] = made._tensordict
        return groups[path]

    for path, tensor in tensors.items():
        above = path[:-1]
        (groups[above] if above in groups else group(above))[path[-1]] = tensor
    return TensorDict._new_unsafe(groups[()], size, nested=False)


def path_of(key: str | Path) -> Path:
    return (key,) if isinstance(key, str) else key


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """On `device`. A copy from the host does not wait for the device's queue."""
    return tensor if tensor.device == device else tensor.to(device, non_blocking=tensor.is_cpu)


def has_float64(device: torch.device) -> bool:
    try:
        torch.empty(1, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return False
    return True
