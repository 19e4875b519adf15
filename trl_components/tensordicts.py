"""Cheap ways between a TensorDict and its tensors, for code that runs at every step.

TensorDict's own constructor and iterators check each entry, which with small networks takes longer
than the arithmetic.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

Path = tuple[str, ...]
Leaves = dict[Path, Tensor]


def leaves(tensordict: TensorDictBase) -> Leaves:
    """The tensors, under their paths."""
    found: Leaves = {}
    _gather(tensordict, (), found)
    return found


def _gather(tensordict: TensorDictBase, prefix: Path, found: Leaves) -> None:
    entries = tensordict._tensordict if type(tensordict) is TensorDict else tensordict
    for name, value in entries.items():
        kind = type(value)
        if kind is Tensor or (kind is not TensorDict and isinstance(value, Tensor)):
            found[*prefix, name] = value
        elif kind is TensorDict or isinstance(value, TensorDictBase):
            _gather(value, (*prefix, name), found)


def flat(entries: dict[str, Any], shape: torch.Size = torch.Size()) -> TensorDict:  # noqa: B008
    """A TensorDict of tensors and TensorDicts whose shapes start with `shape`."""
    return TensorDict._new_unsafe(entries, shape, nested=False)


def nested(tensors: Mapping[Path, Tensor], shape: Sequence[int]) -> TensorDict:
    """The inverse of `leaves`. Each tensor's shape must start with `shape`."""
    return _built(_layout(tuple(tensors)), list(tensors.values()), torch.Size(shape))


def batches(tensors: Mapping[Path, Tensor], shape: Sequence[int]) -> list[TensorDict]:
    """`nested` for each run of `shape[0]` rows."""
    layout, size = _layout(tuple(tensors)), torch.Size(shape)
    sizes = [size[0]] * (len(next(iter(tensors.values()))) // size[0])
    pieces = zip(*[value.split_with_sizes(sizes) for value in tensors.values()], strict=True)
    return [_built(layout, piece, size) for piece in pieces]


_Layout = list[tuple[str, "int | _Layout"]]


@functools.lru_cache(256)
def _layout(paths: tuple[Path, ...]) -> _Layout:
    """For each name, the place of its tensor among `paths`, or the layout of its group."""

    def under(prefix: Path) -> _Layout:
        inside = (path for path in paths if path[: len(prefix)] == prefix)
        names = dict.fromkeys((*prefix, path[len(prefix)]) for path in inside)
        return [(x[-1], paths.index(x) if x in paths else under(x)) for x in names]

    return under(())


def _built(layout: _Layout, tensors: Sequence[Tensor], shape: torch.Size) -> TensorDict:
    entries = {
        name: tensors[place] if type(place) is int else _built(place, tensors, shape)  # type: ignore[arg-type]
        for name, place in layout
    }
    return flat(entries, shape)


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
