"""Action masks, from the forms in which environments give them to one flag for each option."""

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from tensordict import TensorDictBase
from torch import Tensor

from trl_components.actions.space import ActionSpace, Part, starts
from trl_components.errors import InputError, brief
from trl_components.spaces import ACTION_MASK, Entry, Key, Observation
from trl_components.tensordicts import Leaves, Path, leaves, path_of

_FREE = 2
"""In Gymnasium's mask of a `MultiBinary`, 0 and 1 force a bit, and this leaves it free."""


class _Piece(NamedTuple):
    mask: Tensor
    """[..., numbers]"""
    forces_bits: bool


def is_mask(key: Key) -> bool:
    return path_of(key)[0] == ACTION_MASK


def mask_entry(space: ActionSpace) -> Entry:
    """The entry for an action mask that comes in info."""
    return Entry(ACTION_MASK, (), "info_mask", spaces.MultiBinary(sum(space.sizes)))


def masks_in(observation: Observation) -> Leaves:
    """The entry `action_mask`, or the entries inside it, under their further paths."""
    if not isinstance(observation, TensorDictBase):
        return {path_of(key)[1:]: x for key, x in observation.items() if is_mask(key)}
    found = observation.get(ACTION_MASK, None)
    return {} if found is None else {(): found} if isinstance(found, Tensor) else leaves(found)


def legal_in(space: ActionSpace, observation: Observation, batch_axes: int) -> Tensor | None:
    """[..., options]. None without a mask, or with one that does not fit these actions."""
    masks = masks_in(observation) if space.sizes else None
    pieces = _pieces(space, masks, batch_axes) if masks else None
    return None if pieces is None else _joined(pieces)


def read_mask(space: ActionSpace, value: object, is_first: bool = False) -> np.ndarray:
    """A mask from info as [options], with 1 for each legal one. None allows all."""
    try:
        masks = {path: torch.as_tensor(x).cpu() for path, x in _arrays(value, ())}
    except (TypeError, ValueError, RuntimeError):
        masks = None
    if masks == {}:
        return np.ones(sum(space.sizes), np.float32)
    pieces = _pieces(space, masks or {}, 0)
    if pieces is None or not all(map(_has_valid_values, pieces)):
        raise InputError(f"action_mask must be {form_of(space)}, and it is {brief(value)}.")
    if is_first:
        _check_meaning(pieces)
    return _joined(pieces).float().numpy()


def rows_of(batched: object, count: int) -> list[object]:
    """Each environment's mask. In a dict or a tuple, each part has a row for each environment."""
    if isinstance(batched, Mapping):  # Gymnasium adds a flag "_name" for each entry.
        parts = {k: rows_of(x, count) for k, x in batched.items() if not str(k).startswith("_")}
        return [{name: rows[row] for name, rows in parts.items()} for row in range(count)]
    if isinstance(batched, tuple):
        return list(zip(*(rows_of(part, count) for part in batched), strict=True))
    if batched is None:
        return [None] * count
    if not isinstance(batched, Collection) or len(batched) != count:
        raise InputError(f"{count} observations need {count} masks, not {brief(batched)}.")
    return list(batched)


def check_first(space: ActionSpace, observation: Observation, batch_axes: int) -> None:
    """Refuse a first observation whose mask could mean two things."""
    check_signs(observation)
    _check_meaning(_pieces(space, masks_in(observation), batch_axes) or [])


def check_signs(observation: Observation) -> None:
    """A mask that is meant to be added to logits would allow just the illegal moves."""
    if any(x.is_signed() and (x < 0).any() for x in masks_in(observation).values()):
        raise InputError(
            "action_mask has a negative number. Give 1 for a legal option and 0 for another."
        )


def allows_an_action(space: ActionSpace, observation: Observation, batch_axes: int) -> bool:
    """Whether each choice has a legal option, in every row."""
    if (legal := legal_in(space, observation, batch_axes)) is None:
        return True
    check_signs(observation)
    return bool(np.logical_or.reduceat(legal.numpy(), starts(space.sizes), -1).all())


def form_of(space: ActionSpace) -> str:
    if space.is_one_choice:
        return f"0 or 1 for each of the {space.sizes[0]} actions"
    return (
        f"0 or 1 for each of the {sum(space.sizes)} options of all choices, concatenated, or what "
        "action_space.sample takes as its mask"
    )


def _arrays(value: object, path: Path) -> Iterator[tuple[Path, np.ndarray | Tensor]]:
    is_listed = isinstance(value, list | tuple) or getattr(value, "dtype", None) == "O"
    if is_listed and not all(map(np.isscalar, value)):  # type: ignore[call-overload]
        value = dict(enumerate(value))  # type: ignore[arg-type]
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _arrays(inner, (*path, str(name)))
    elif value is not None:
        yield path, value if isinstance(value, Tensor) else np.array(value)


def _pieces(space: ActionSpace, masks: Leaves, axes: int) -> list[_Piece] | None:
    """The masks in the order of the options, or None if they do not fit."""
    if not masks:
        return None
    if () in masks and masks[()].shape[axes:] == (sum(space.sizes),):
        return [_Piece(masks[()], False)]
    like, left, pieces = next(iter(masks.values())), dict(masks), []
    for part in (part for part in space.parts if part.sizes):
        paths = [path for path in left if path[: len(part.names)] == part.names]
        paths.sort(key=lambda path: [name.zfill(9) for name in path])  # "2" comes before "10".
        own = [left.pop(path) for path in paths]
        own = own or [like.new_ones((*like.shape[:axes], sum(part.sizes)))]
        if (forces_bits := _forces_bits(part, [tuple(x.shape[axes:]) for x in own])) is None:
            return None
        pieces.append(
            _Piece(torch.cat([x.unsqueeze(-1).flatten(axes) for x in own], -1), forces_bits)
        )
    return None if left else pieces


def _forces_bits(part: Part, shapes: list[tuple[int, ...]]) -> bool | None:
    """Whether arrays of these shapes have a number for each bit or for each option, if either."""
    shape, sizes = part.low.shape, part.sizes
    stacked = None if len(set(shapes)) > 1 else (len(shapes), *shapes[0])
    if type(part.space) is spaces.MultiBinary and stacked in (shape, (1, *shape)):
        return True
    is_table = len(set(sizes)) == 1 and shapes == [(*shape, sizes[0])]
    return False if is_table or shapes in ([(sum(sizes),)], [(x,) for x in sizes]) else None


def _joined(pieces: list[_Piece]) -> Tensor:
    flags = [
        torch.stack([mask != 1, mask != 0], -1).flatten(-2) if forces_bits else mask != 0
        for mask, forces_bits in pieces
    ]
    return flags[0] if len(flags) == 1 else torch.cat(flags, -1)


def _has_valid_values(piece: _Piece) -> bool:
    return bool(np.isin(piece.mask.numpy(), (0, 1, _FREE)[: 2 + piece.forces_bits]).all())


def _check_meaning(pieces: list[_Piece]) -> None:
    if any(forces_bits and not (mask == _FREE).any() for mask, forces_bits in pieces):
        raise InputError(
            "The first action_mask has only 0 or 1 for each bit of a MultiBinary, which to "
            "Gymnasium forces every bit. If 1 means that a bit may be set, give 2 in its place. Or "
            "give two flags for each bit, which allow off and on."
        )
