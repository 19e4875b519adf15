"""From arrays as people save them to transitions, or to a message that names the fault."""

import warnings
from collections.abc import Callable

import numpy as np
import torch
from gymnasium import Space, spaces
from numpy.typing import ArrayLike
from tensordict import TensorDict

from trl_components.datasets.arrays import SIDES, Arrays, breaks, name_of, pieces
from trl_components.errors import InputError, brief, suggest
from trl_components.spaces import ACTION_MASK, Entry
from trl_components.tensordicts import Path, nested, path_of
from trl_components.text import MAX_BYTES, UTF8, Vocabulary, text_as_bytes

_ROUNDING = 1e-3
"""How far out of bounds an action may be, as a share of half their range."""


def as_transitions(
    arrays: Arrays, entries: list[Entry], action_space: Space, vocabulary: Vocabulary | None
) -> TensorDict:
    """It empties `arrays`, so that no array is held in two forms."""
    reader = _Reader(arrays)
    has_next = any(name.split("/")[0] == "next_observations" for name in arrays)
    if not has_next:
        _check_next_can_be_found(arrays)
    columns: dict[Path, np.ndarray] = {("action",): reader.actions(action_space)}
    columns["next", "reward"] = reader.numbers("rewards", (1,), np.float32)
    ended = reader.flags("terminals")
    cut = reader.flags("timeouts") if "timeouts" in arrays else np.zeros_like(ended)
    if cut.sum() > 1 and ended[cut].all():
        warnings.warn(
            "Every timeout in the data is also in terminals, so no value is bootstrapped past it. "
            "If terminals marks every end of an episode, save terminals & ~timeouts instead.",
            stacklevel=1,
        )
    for entry in entries:
        for side, prefix in list(SIDES.items())[: 1 + has_next]:
            columns[*prefix, *path_of(entry.key)] = reader.entry(side, entry, vocabulary)
    for name in [name for name in arrays if name.startswith("infos/")]:
        stored_as, values = reader.info(name)
        columns["next", "info", *stored_as.split("/")[1:]] = values
    observed = [path_of(entry.key) for entry in entries]
    cut[-1] = True
    if has_next:
        is_break = breaks((columns[path], columns["next", *path]) for path in observed)
        _check_timeouts(is_break[:-1][(cut & ~ended)[:-1]])
        cut |= is_break
    else:
        ended, cut = _add_next(columns, observed, ended, cut)
    done = ended | cut
    flags = {"terminated": ended, "truncated": cut & ~ended, "done": done}
    columns |= {("next", name): flag[:, None] for name, flag in flags.items()}
    ids = columns["collector", "traj_ids"] = np.append(0, done[:-1])
    np.cumsum(ids, out=ids)
    if (mask := columns.pop(("next", "info", ACTION_MASK), None)) is not None:
        columns["next", ACTION_MASK] = mask.astype(np.float32)
    return nested({path: torch.from_numpy(x) for path, x in columns.items()}, [len(done)])


def _check_next_can_be_found(arrays: Arrays) -> None:
    for name in arrays:
        if name.lower().replace("_", "").startswith(("nextobs", "nextstate")):
            raise InputError(f"There is an array {name!r}. Name it 'next_observations'.")
    if "timeouts" not in arrays and "terminals" in arrays:
        raise InputError(
            f"There is no array 'timeouts'.{suggest('timeouts', arrays)} Without "
            "next_observations, only it shows where a time limit cut an episode. If none did, "
            "save it as zeros."
        )


def _check_timeouts(breaks_at_timeouts: np.ndarray) -> None:
    """`next_observations = observations[1:]` and autoreset both lose an episode's last state."""
    if len(breaks_at_timeouts) > 1 and not breaks_at_timeouts.any():
        warnings.warn(
            "At every timeout, next_observations holds the first observation of the following "
            "episode. If that comes from a reset, the step bootstraps from the wrong state. Save "
            "the episode's last observation there, or leave next_observations out.",
            stacklevel=1,
        )


def _add_next(
    columns: dict[Path, np.ndarray], observed: list[Path], ended: np.ndarray, cut: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """A step that is cut has no next observation, and goes. One that ends needs none."""
    is_lost = cut & ~ended
    if not len(kept := np.flatnonzero(~is_lost)):
        raise InputError("Without next_observations, no row has a next state.")
    if ended.any() and ("achieved_goal",) in observed:
        warnings.warn(
            "Without next_observations, the goal that a terminal step achieved is not known. "
            "Hindsight takes the one before it.",
            stacklevel=1,
        )
    stored = dict(columns)
    for path in observed:
        columns["next", *path] = np.empty_like(stored[path][: len(kept)])
    # In place and in pieces, as a third copy of the observations would be the peak of memory.
    for place in pieces(len(kept)):
        rows = kept[place]
        for path in observed:
            columns["next", *path][place] = stored[path][rows + ~ended[rows]]
        for column in stored.values():
            column[place] = column[rows]
    columns |= {path: column[: len(kept)] for path, column in stored.items()}
    return ended[kept], np.append(is_lost[1:], False)[kept]


class _Reader:
    def __init__(self, arrays: Arrays) -> None:
        self._arrays, self._names = arrays, list(arrays)
        self._first: tuple[str, int] | None = None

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
            raise InputError(f"The rows of {name} have the shape {array.shape[1:]}, not {shape}.")
        with np.errstate(invalid="ignore", over="ignore"):
            stored: np.ndarray = np.require(array, dtype, ["C", "W"])
        if stored.dtype.kind == "f":
            _refuse_rows(name, array, lambda x: ~np.isfinite(stored[x]), "is not finite in float32")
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

    def actions(self, space: Space) -> np.ndarray:
        if not isinstance(space, spaces.Box):
            return self._choices("actions", space)
        actions, room = self.numbers("actions", space.shape, np.float32), 0.0
        if space.is_bounded():
            room = _ROUNDING * (space.high - space.low) / 2 + 1e-6
        _refuse_outside("actions", actions, space.low - room, space.high + room, brief(space))
        return np.clip(
            actions, space.low.astype(np.float32), space.high.astype(np.float32), actions
        )

    def _choices(self, name: str, space: Space) -> np.ndarray:
        if not isinstance(space, spaces.Discrete):
            raise InputError(f"Actions must be a Box or Discrete space, not {space}.")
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
