"""Reading one array at a time, in the type and shape that a collector stores."""

import math
from collections.abc import Callable, Mapping

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import ArrayLike

from trl_components import rounding
from trl_components.actions.space import ActionSpace, Part, starts
from trl_components.datasets.arrays import Arrays, name_of, pieces
from trl_components.errors import InputError, brief, suggest
from trl_components.spaces import Entry, OneHotSpace
from trl_components.text import MAX_BYTES, UTF8, Vocabulary, text_as_bytes

ROUNDING = 1e-3
"""How far out of bounds an action may be, as a share of half their range."""
_TWO_AXES = (
    " If the arrays are [steps, environments, ...], join each with np.concatenate(x.swapaxes(0, "
    "1)). If they are [episodes, steps, ...], use np.concatenate(x)."
)


class Reader:
    """It takes each array out of `arrays`, so that none is held in two forms."""

    def __init__(self, arrays: Arrays) -> None:
        self._arrays, self._names = arrays, list(arrays)
        rows = arrays["actions"].shape if "actions" in arrays else ()
        self._first = ("actions", rows[0]) if rows and rows[0] else None

    def _take(self, name: str) -> np.ndarray:
        if name not in self._arrays:
            raise InputError(
                f"There is no array {name!r}.{suggest(name, self._arrays)} There are {self._names}."
            )
        array = self._arrays.pop(name)
        if not array.ndim or not len(array):
            raise InputError(f"{name} has no rows.")
        other, rows = self._first = self._first or (name, len(array))
        if len(array) != rows:
            raise InputError(f"{name} has {len(array):,} rows, and {other} has {rows:,}.")
        return array

    def numbers(self, name: str, shape: tuple[int, ...], dtype: type) -> np.ndarray:
        """An axis of 1 may be added or left out."""
        array = self._take(name)
        if array.dtype.kind not in "biuf":
            raise InputError(f"{name} must hold numbers, not {array.dtype}.")
        if [x for x in array.shape[1:] if x != 1] != [x for x in shape if x != 1]:
            hint = _TWO_AXES if math.prod(array.shape[2:]) == math.prod(shape) else ""
            raise InputError(
                f"The rows of {name} have the shape {array.shape[1:]}, not {shape}.{hint}"
            )
        with np.errstate(invalid="ignore", over="ignore"):
            stored: np.ndarray = np.require(array, dtype, ["C", "W"])
        if stored.dtype.kind == "f":
            _refuse_rows(name, array, lambda x: ~np.isfinite(stored[x]), "is not finite in float32")
            if array.dtype == np.float64 and len(array) and rounding.has_blurred_column(array):
                rounding.warn_of_rounding(name)
        elif stored is not array:
            whole = {np.bool_: "is neither 0 nor 1", np.uint8: "is not whole numbers from 0 to 255"}
            cause = whole.get(dtype, "is not a whole number")
            _refuse_rows(name, array, lambda x: stored[x] != array[x], cause)
        return stored.reshape(len(stored), *shape)

    def flags(self, name: str) -> np.ndarray:
        return self.numbers(name, (), np.bool_)

    def info(self, name: str) -> tuple[str, np.ndarray]:
        """Its name and values as a collector stores them, which for text is as bytes."""
        array = self._arrays[name]
        if array.dtype.kind in "US":
            texts, which = self._texts(name)
            encoded = [text_as_bytes(text) for text in texts]
            is_long = np.array([x is None for x in encoded])
            cause = f"is longer than {MAX_BYTES} bytes"
            _refuse_rows(name, array, lambda rows: is_long[which[rows]], cause)
            return name + UTF8, np.array(encoded)[which]
        whole = np.uint8 if name.endswith(UTF8) and array.ndim > 1 else np.int64
        dtype = {"f": np.float32, "b": np.bool_}.get(array.dtype.kind, whole)
        return name, self.numbers(name, array.shape[1:], dtype)

    def split_actions(self, space: Space) -> None:
        """Give each part of nested actions its own array, if they are in `space`'s stored form."""
        if (actions := ActionSpace(space)).is_nested and "actions" in self._arrays:
            stored = self.numbers("actions", actions.shape, np.float32)
            for name, part in named_parts(actions).items():
                self._arrays[name] = stored[:, part.columns].reshape(-1, *part.low.shape)

    def actions(self, space: Space, logged_in: Mapping[str, spaces.Box]) -> np.ndarray:
        """In their stored form. `logged_in` has the bounds to rescale each array from."""
        actions = ActionSpace(space)
        parts = named_parts(actions)
        each = [self._part(name, part, logged_in.get(name)) for name, part in parts.items()]
        if not actions.is_nested:
            return each[0]
        return np.concatenate([x.reshape(len(x), -1) for x in each], 1, dtype=np.float32)

    def _part(self, name: str, part: Part, logged_in: spaces.Box | None) -> np.ndarray:
        if not part.sizes:
            return self._continuous(name, part.space, logged_in)
        values = self.numbers(name, part.low.shape, np.int64)
        _refuse_outside(name, values, part.low, part.high, brief(part.space))
        if isinstance(part.space, OneHotSpace):
            hot = np.add.reduceat(values.reshape(len(values), -1), starts(part.sizes), 1)
            _refuse_rows(name, values, lambda rows: (hot[rows] != 1).any(1), "is not one-hot")
        return values

    def _continuous(self, name: str, space: spaces.Box, logged_in: spaces.Box | None) -> np.ndarray:
        actions, own = self.numbers(name, space.shape, np.float32), logged_in or space
        room = ROUNDING * (own.high - own.low) / 2 + 1e-6 if own.is_bounded() else 0.0
        _refuse_outside(name, actions, own.low - room, own.high + room, brief(own))
        if logged_in is not None:
            actions -= own.low
            actions *= (space.high - space.low) / np.where(
                own.high > own.low, own.high - own.low, 1
            )
            actions += space.low
        return np.clip(
            actions, space.low.astype(np.float32), space.high.astype(np.float32), actions
        )

    def _choices(self, name: str, space: spaces.Discrete) -> np.ndarray:
        values = self.numbers(name, (), np.int64)
        _refuse_outside(name, values, space.start, space.start + space.n - 1, str(space))
        return values

    def entry(self, side: str, entry: Entry, vocabulary: Vocabulary | None) -> np.ndarray:
        name = name_of(side, entry)
        if entry.kind == "category":
            return self._choices(name, entry.space)
        if entry.kind != "text":
            values = self.numbers(name, entry.space.shape, entry.dtype)
            if entry.kind == "tokens":
                top = np.max(getattr(entry.space, "high", getattr(entry.space, "nvec", 2) - 1))
                _refuse_outside(name, values, 0, top, "its space")
            return values
        words, which = self._texts(name)
        if vocabulary is None:
            raise InputError(f"{name} is text, so pass the collector's vocabulary.")
        vocabulary.add(words)
        return np.array([vocabulary.encode(text) for text in words])[which]

    def _texts(self, name: str) -> tuple[list[str], np.ndarray]:
        """The distinct strings, and which of them each row holds."""
        texts = self._take(name)
        if texts.dtype.kind not in "US" or texts.size != len(texts):
            raise InputError(f"{name} must hold one string in each row, not {texts.dtype}.")
        distinct, which = np.unique(texts.reshape(-1), return_inverse=True)
        words = [
            x.decode(errors="replace") if isinstance(x, bytes) else x for x in distinct.tolist()
        ]
        return words, which


def named_parts(actions: ActionSpace) -> dict[str, Part]:
    return {"/".join(("actions", *part.names)): part for part in actions.parts}


def _refuse_outside(name: str, array: np.ndarray, low: ArrayLike, high: ArrayLike, of: str) -> None:
    def is_outside(rows: slice) -> np.ndarray:
        return np.less(array[rows], low) | np.greater(array[rows], high)

    _refuse_rows(name, array, is_outside, f"lies outside {of}")


def _refuse_rows(
    name: str, array: np.ndarray, find_bad: Callable[[slice], np.ndarray], cause: str
) -> None:
    for rows in pieces(len(array)):
        if (is_bad := find_bad(rows)).any():
            row, *place = np.unravel_index(is_bad.argmax(), is_bad.shape)
            value = array[rows][row, *place]
            raise InputError(f"Row {rows.start + row} of {name} holds {value}, which {cause}.")
