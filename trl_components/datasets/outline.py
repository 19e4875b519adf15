"""The spaces of logged data, for a run that has no environment to ask."""

from typing import NamedTuple

import numpy as np
from gymnasium import Space, spaces

from trl_components.actions.space import ActionSpace
from trl_components.datasets.arrays import MASK_BEFORE, Arrays
from trl_components.datasets.loading import read_source
from trl_components.datasets.reader import ROUNDING
from trl_components.errors import InputError, suggest
from trl_components.spaces import ACTION_MASK

_MASKS = f"infos/{ACTION_MASK}"


class Outline(NamedTuple):
    observation_space: Space
    action_space: Space
    has_info_mask: bool


def outline_of(source: str, filter_key: str | None, has_bounds: bool) -> Outline:
    """What the source states, or else what its arrays show.

    With `has_bounds` the caller gives the actions their bounds, so those of arrays get none here.
    """
    masks = [ACTION_MASK, MASK_BEFORE]
    # Where episodes end has no bearing on the spaces, and loading the data will ask about it.
    logged = read_source(source, masks, filter_key=filter_key, limit_is_terminal=True)
    arrays, observed, actions = logged.arrays, logged.observation_space, logged.action_space
    try:
        if observed is None or actions is None:
            observed, actions = _observed(arrays, "observations"), _actions(arrays, has_bounds)
    except InputError as error:
        raise InputError(f"Cannot use {source}. {error}") from None
    has_mask = any(f"infos/{name}" in arrays for name in masks)
    return Outline(observed, actions, has_mask and bool(ActionSpace(actions).sizes))


def _rows(arrays: Arrays, name: str) -> np.ndarray:
    if name not in arrays:
        raise InputError(
            f"There is no array {name!r}.{suggest(name, arrays)} There are {list(arrays)}."
        )
    if not arrays[name].ndim or not len(arrays[name]):
        raise InputError(f"{name} has no rows.")
    return arrays[name]


def _observed(arrays: Arrays, name: str) -> Space:
    inner = {x.removeprefix(f"{name}/").split("/")[0] for x in arrays if x.startswith(f"{name}/")}
    if inner and inner == set(map(str, range(len(inner)))):
        return spaces.Tuple(_observed(arrays, f"{name}/{place}") for place in range(len(inner)))
    if inner:
        return spaces.Dict({key: _observed(arrays, f"{name}/{key}") for key in sorted(inner)})
    rows = _rows(arrays, name)
    if rows.dtype.kind in "US":
        return spaces.Text(10_000)
    if rows.dtype in (np.uint8, bool):
        return spaces.Box(0, 1 if rows.dtype == bool else 255, rows.shape[1:] or (1,), rows.dtype)
    return spaces.Box(-np.inf, np.inf, rows.shape[1:] or (1,), np.float32)


def _actions(arrays: Arrays, has_bounds: bool) -> Space:
    """The logged range is no guide to the bounds: a careful driver never uses all of the pedal."""
    if parts := [name for name in arrays if name.startswith("actions/")]:
        raise InputError(f"Its actions have the parts {parts}, whose spaces need env.id.")
    rows = _rows(arrays, "actions")
    masks = [_rows(arrays, x) for x in (_MASKS, f"observations/{ACTION_MASK}") if x in arrays]
    shape, kind = rows.shape[1:] or (1,), rows.dtype.kind
    if has_bounds:
        return spaces.Box(-np.inf, np.inf, shape, np.float32)
    if kind not in "biuf" or not rows.size:
        raise InputError(f"actions must hold numbers, not {rows.dtype} of the shape {rows.shape}.")
    low, high = rows.min(), rows.max()
    if kind != "f" and rows.size == len(rows) and low >= 0:
        return spaces.Discrete(masks[0][0].size if masks else int(high) + 1)
    if kind != "f" and low >= 0:
        if masks:
            raise InputError("Its actions make several choices under a mask, so they need env.id.")
        return spaces.MultiDiscrete(rows.max(0).astype(np.int64) + 1)
    if np.isfinite([low, high]).all() and max(-float(low), float(high)) > 1 + ROUNDING:
        raise InputError(
            f"Its actions go from {low:g} to {high:g}, and without an environment their bounds are "
            "taken to be -1 and 1. Give the real ones, as in env.action_bounds=2 or "
            "env.action_bounds=[0,10], or give env.id."
        )
    return spaces.Box(-1, 1, shape, np.float32)
