"""From arrays as people save them to transitions, or to a message that names the fault."""

import warnings

import numpy as np
import torch
from gymnasium import Space, spaces
from tensordict import TensorDict

from trl_components.datasets.arrays import SIDES, Arrays, name_of
from trl_components.errors import InputError, brief, suggest
from trl_components.spaces import ACTION_MASK, Entry
from trl_components.tensordicts import Path, nested, path_of
from trl_components.text import Vocabulary

_ROUNDING = 1e-3
"""How far out of bounds an action may be, as a share of half their range."""


def as_transitions(
    arrays: Arrays, entries: list[Entry], action_space: Space, vocabulary: Vocabulary | None
) -> TensorDict:
    """It empties `arrays`, so that no array is held in two forms."""
    reader = _Reader(arrays)
    has_next = any(name.split("/")[0] == "next_observations" for name in arrays)
    columns: dict[Path, np.ndarray] = {("action",): reader.actions(action_space)}
    columns["next", "reward"] = reader.numbers("rewards", (1,), np.float32)
    ended = reader.flags("terminals")
    cut = (
        np.zeros_like(ended) if has_next and "timeouts" not in arrays else reader.flags("timeouts")
    )
    for entry in entries:
        for side, prefix in list(SIDES.items())[: 1 + has_next]:
            columns[*prefix, *path_of(entry.key)] = reader.entry(side, entry, vocabulary)
    for name in [name for name in arrays if name.startswith("infos/")]:
        columns["next", "info", *name.split("/")[1:]] = reader.info(name)
    observed = [path_of(entry.key) for entry in entries]
    cut[-1] = True
    if has_next:  # Where the next row does not go on from this one, an episode was cut.
        for path in observed:
            differs = columns["next", *path][:-1] != columns[path][1:]
            cut[:-1] |= differs.any(tuple(range(1, differs.ndim)))
    else:
        ended, cut = _add_next(columns, observed, ended, cut)
    done = ended | cut
    flags = {"terminated": ended, "truncated": cut & ~ended, "done": done}
    columns |= {("next", name): flag[:, None] for name, flag in flags.items()}
    columns["collector", "traj_ids"] = np.cumsum(done) - done
    if (mask := columns.pop(("next", "info", ACTION_MASK), None)) is not None:
        columns["next", ACTION_MASK] = mask.astype(np.float32)
    return nested({path: torch.from_numpy(x) for path, x in columns.items()}, [len(done)])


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
    for path in list(columns):
        if path in observed:
            columns["next", *path] = columns[path][kept + ~ended[kept]]
        columns[path] = columns[path][kept]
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
            _refuse_rows(name, array, ~np.isfinite(stored), "is not finite in float32")
        elif stored is not array:
            whole = {np.bool_: "is neither 0 nor 1", np.uint8: "is not whole numbers from 0 to 255"}
            _refuse_rows(name, array, stored != array, whole.get(dtype, "is not a whole number"))
        return stored.reshape(len(stored), *shape)

    def flags(self, name: str) -> np.ndarray:
        return self.numbers(name, (), np.bool_)

    def info(self, name: str) -> np.ndarray:
        array = self._arrays[name]
        dtype = {"f": np.float32, "b": np.bool_}.get(array.dtype.kind, np.int64)
        return self.numbers(name, array.shape[1:], dtype)

    def actions(self, space: Space) -> np.ndarray:
        if not isinstance(space, spaces.Box):
            return self._choices("actions", space)
        actions, room = self.numbers("actions", space.shape, np.float32), 0.0
        if space.is_bounded():
            room = _ROUNDING * (space.high - space.low) / 2 + 1e-6
        is_outside = (actions < space.low - room) | (actions > space.high + room)
        _refuse_rows("actions", actions, is_outside, f"lies outside {brief(space)}")
        return np.clip(
            actions, space.low.astype(np.float32), space.high.astype(np.float32), actions
        )

    def _choices(self, name: str, space: Space) -> np.ndarray:
        if not isinstance(space, spaces.Discrete):
            raise InputError(f"Actions must be a Box or Discrete space, not {space}.")
        values = self.numbers(name, (), np.int64)
        is_outside = (values < space.start) | (values >= space.start + space.n)
        _refuse_rows(name, values, is_outside, f"lies outside {space}")
        return values

    def entry(self, side: str, entry: Entry, vocabulary: Vocabulary | None) -> np.ndarray:
        name = name_of(side, entry)
        if entry.kind == "category":
            return self._choices(name, entry.space)
        if entry.kind != "text":
            values = self.numbers(name, entry.space.shape, entry.dtype)
            if entry.kind == "tokens":
                top = np.max(getattr(entry.space, "high", getattr(entry.space, "nvec", 2) - 1))
                _refuse_rows(name, values, (values < 0) | (values > top), "lies outside its space")
            return values
        texts = self._take(name)
        if texts.dtype.kind not in "US" or texts.size != len(texts):
            raise InputError(f"{name} must hold one string in each row, not {texts.dtype}.")
        if vocabulary is None:
            raise InputError(f"{name} is text, so pass the collector's vocabulary.")
        distinct, which = np.unique(texts.reshape(-1), return_inverse=True)
        words = [
            x.decode(errors="replace") if isinstance(x, bytes) else x for x in distinct.tolist()
        ]
        vocabulary.add(words)
        return np.array([vocabulary.encode(text) for text in words])[which]


def _refuse_rows(name: str, array: np.ndarray, is_bad: np.ndarray, cause: str) -> None:
    if is_bad.any():
        row = int(is_bad.reshape(len(array), -1).any(1).argmax())
        value = array[row].reshape(-1)[is_bad[row].reshape(-1).argmax()]
        raise InputError(f"Row {row} of {name} holds {value}, which {cause}.")
