"""Whether logged actions are in the environment's units, and if not, in which."""

import warnings
from typing import TypeGuard

import numpy as np
from gymnasium import Space, spaces

from trl_components.actions.space import ActionSpace
from trl_components.datasets.arrays import Arrays
from trl_components.datasets.endings import Answer
from trl_components.datasets.reader import ROUNDING, named_parts
from trl_components.errors import InputError, brief


def bounds_to_rescale_from(
    arrays: Arrays, space: Space, logged: Space | None, answer: Answer
) -> dict[str, spaces.Box]:
    """The logged bounds of each array of actions that must be rescaled, under its name.

    Args:
        arrays: with one array for each part of a nested action.
        logged: the action space that the data states, if it states one.
        answer: the user's `rescale_actions`.
    """
    if answer is True:
        return _logged_bounds(space, logged)
    if answer is False:
        return {}
    if logged is None and _looks_scaled(arrays, space):
        found = "Its actions fill [-1, 1], as if scaled by a wrapper or by Stable-Baselines3"
    elif logged is not None and _have_other_bounds(logged, space):
        found = f"It was logged with actions in {brief(logged)}"
    else:
        return {}
    message = (
        f"{found}, and here they are in {brief(space)}. Set data.rescale_actions=true to map the "
        "one range onto the other, or to false if the actions mean the same as they stand."
    )
    if not isinstance(logged, spaces.Box) or not _have_other_bounds(logged, _unit(logged)):
        raise InputError(message)
    # Bounds other than [-1, 1] are a task's own units, as when a motor is replaced by a stronger.
    warnings.warn(f"The data's actions are used as they stand. {message}", stacklevel=1)
    return {}


def _parts(space: Space) -> dict[str, Space]:
    return {name: part.space for name, part in named_parts(ActionSpace(space)).items()}


def _logged_bounds(space: Space, logged: Space | None) -> dict[str, spaces.Box]:
    ours = _parts(space)
    unit = {name: _unit(x) if _is_bounded(x) else x for name, x in ours.items()}
    theirs = unit if logged is None else _parts(logged)
    bounds = {
        name: x
        for name, x in theirs.items()
        if _is_bounded(ours.get(name)) and isinstance(x, spaces.Box) and x.is_bounded()
    }
    if not bounds or any(theirs.get(name) != ours[name] for name in ours.keys() - bounds.keys()):
        source = "[-1, 1]" if logged is None else brief(logged)
        raise InputError(f"Actions cannot be rescaled from {source} to {brief(space)}.")
    # Those of another shape are refused by their rows.
    return {name: x for name, x in bounds.items() if x.shape == ours[name].shape}


def _unit(space: Space) -> spaces.Box:
    return spaces.Box(-1, 1, space.shape)


def _is_bounded(space: Space | None) -> TypeGuard[spaces.Box]:
    return isinstance(space, spaces.Box) and space.dtype.kind == "f" and space.is_bounded()


def _have_other_bounds(first: Space, second: Space) -> bool:
    """Spaces of another kind or shape are refused by their rows."""
    if isinstance(first, spaces.Box) and isinstance(second, spaces.Box):
        theirs, ours = (np.append(space.low, space.high) for space in (first, second))
        is_like = theirs.shape == ours.shape and first.is_bounded() and second.is_bounded()
        return is_like and not np.allclose(theirs, ours)
    return type(first) is type(second) and first != second


def _looks_scaled(arrays: Arrays, space: Space) -> bool:
    """Whether all continuous actions lie in [-1, 1], and some fill it that have other bounds."""
    is_found = False
    for name, part in _parts(space).items():
        if not _is_bounded(part):
            continue
        logged = np.atleast_1d(arrays.get(name, ()))
        if logged.dtype.kind not in "if" or not 0 < logged.size == len(logged) * part.low.size:
            return False  # The reader names the fault.
        rows, low, high = logged.reshape(len(logged), -1), part.low.ravel(), part.high.ravel()
        least, most = rows.min(0), rows.max(0)
        if max(-least.min(), most.max()) > 1 + ROUNDING:
            return False
        # Under bounds such as 0.95, actions that go no further are in their own units.
        is_narrow = np.maximum(-low, high) <= 1 + ROUNDING
        is_own = is_narrow & (least >= low - ROUNDING) & (most <= high + ROUNDING)
        is_found |= bool(((least < -0.9) & (most > 0.9) & ~is_own).any())
    return is_found
