"""The environment's edge: what `reset` and `step` return, checked and made our own.

Every way of playing an environment passes through here. Past it nothing is guessed or aliased.
"""

import collections
import traceback
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

from trl_components import rounding
from trl_components.actions import masks
from trl_components.actions.space import ActionSpace
from trl_components.errors import InputError, brief
from trl_components.spaces import (
    ACTION_MASK,
    EXACT_IN_FLOAT32,
    Entry,
    Key,
    observation_entries,
    plain_key,
)
from trl_components.text import MAX_BYTES, UTF8, text_as_bytes

Arrays = list[Any]
"""One observation: an array, or a string, for each entry."""
Info = dict[tuple[str, ...], Any]

REQUIRED, OPTIONAL = "required", "optional"
_COMPARED = 8
"""Observations, over which a large number's spread is measured."""


@dataclass(frozen=True)
class Wanted:
    """What is to be read, beyond the observation's spaces."""

    text_key: str | None = None
    info_keys: Mapping[str, str] = field(default_factory=dict)
    """Whether each is `REQUIRED` or `OPTIONAL`."""
    info_defaults: Mapping[str, Any] = field(default_factory=dict)
    terminal_key: str | None = None


class Outcome(NamedTuple):
    following: Arrays
    """The true next observation, also on an episode's last step."""
    reward: float
    terminated: bool
    truncated: bool
    info: Info
    success: bool | None
    """What info says of it, if anything."""
    ends_trajectory: bool
    """Whether info has the terminal key set."""


class Edge:
    """With `keys`, the observation's other entries may be absent, but for an action mask."""

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space | None,
        wanted: Wanted,
        keys: Collection[Key] | None = None,
    ) -> None:
        actions = None if action_space is None else ActionSpace(action_space)
        self._choices = actions if actions and actions.sizes else None
        self._wanted = wanted
        every = observation_entries(observation_space, wanted.text_key)
        self._own = [x for x in every if keys is None or x.key in keys or masks.is_mask(x.key)]
        self._own = self._own or every
        self._readers = [_reader(entry) for entry in self._own]
        self._containers = [
            (path, names)
            for path, names in _containers(observation_space, ())
            if any(entry.path[: len(path)] == path for entry in self._own)
        ]
        self._mask: Entry | None = None
        self._has_started = False
        self._mask_places = _mask_places(self._own, self._choices)
        self._shows_mask = any(masks.is_mask(entry.key) for entry in self._own)
        self._finer = [entry for entry in self._own if _is_finer_than_float32(entry)]
        self._large: dict[Key, collections.deque[np.ndarray]] = {}

    @property
    def entries(self) -> list[Entry]:
        """The observation's, and after the first reset that of an action mask in info."""
        return [*self._own, *([self._mask] if self._mask else [])]

    def start(self, result: object) -> Arrays:
        """What `reset` returned."""
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
            raise InputError(f"reset must return (observation, info), and it gave {brief(result)}.")
        observation, info = result
        is_first, self._has_started = not self._has_started, True
        if is_first and self._choices and ACTION_MASK in info and not self._shows_mask:
            masks.read_mask(self._choices, info[ACTION_MASK], is_first=True)
            self._mask = masks.mask_entry(self._choices)
            self._mask_places = {ACTION_MASK: len(self._own)}
        arrays = self._observed(observation, info, False)
        if is_first and self._choices:
            masks.check_first(self._choices, self._masks_among(arrays), 0)
        self._check_rounding(observation)
        return arrays

    def outcome(self, result: Any) -> Outcome:
        """What `step` returned."""
        try:
            observation, reward, terminated, truncated, info = result
        except (TypeError, ValueError):
            raise InputError(
                "step must return (observation, reward, terminated, truncated, info), and it gave "
                f"{brief(result)}."
            ) from None
        reward = float(reward) if isinstance(reward, float) else number("The reward", reward)
        if terminated is not False:
            terminated = flag("terminated", terminated)
        if truncated is not False:
            truncated = flag("truncated", truncated)
        if type(info) is not dict and not isinstance(info, Mapping):
            raise InputError(f"step's info must be a dict, and it is {brief(info)}.")
        is_over, wanted = terminated or truncated, self._wanted
        key, following = wanted.terminal_key, self._observed(observation, info, is_over)
        if is_over:
            self._check_rounding(observation)
        fields = (
            following,
            reward,
            terminated,
            truncated,
            self._chosen(info) if wanted.info_keys or wanted.info_defaults else {},
            success_in(info) if info else None,
            key is not None and info.get(key) is not None and flag(f"info[{key!r}]", info[key]),
        )
        return tuple.__new__(Outcome, fields)  # In a third of the time of Outcome(*fields).

    def read(self, observation: Any) -> Arrays:
        """The observation's own entries, as new arrays. Text stays a string."""
        for path, names in self._containers:
            self._check_container(observation, path, names)
        arrays = []
        for read in self._readers:
            arrays.append(read(observation))
        return arrays

    def _observed(self, observation: object, info: Mapping[str, Any], is_over: bool) -> Arrays:
        arrays = self.read(observation)
        if (choices := self._choices) is None:
            return arrays
        if self._mask is not None:
            if ACTION_MASK not in info and not is_over:
                raise InputError("info had an action_mask at the first reset, and now has none.")
            arrays.append(masks.read_mask(choices, info.get(ACTION_MASK)))
        elif ACTION_MASK in info and not self._shows_mask:
            raise InputError(
                "step's info has an action_mask, and reset's has none, so illegal moves would "
                "be played. Give the mask in both, or give it another name."
            )
        is_masked = self._mask_places and not is_over
        if is_masked and not masks.allows_an_action(choices, self._masks_among(arrays), 0):
            raise InputError("action_mask allows no action, and the episode has not ended.")
        return arrays

    def _masks_among(self, arrays: Arrays) -> dict[Key, torch.Tensor]:
        return {key: torch.from_numpy(arrays[place]) for key, place in self._mask_places.items()}

    def _check_rounding(self, observation: object) -> None:
        """Only at an episode's ends, since it costs more than all the rest of a step's checks."""
        for entry in self._finer:
            values = np.asarray(_numbers(_at(observation, entry.path)), float).ravel()
            if (sizes := np.abs(np.nan_to_num(values, posinf=0, neginf=0))).max() < rounding.COARSE:
                continue
            seen = self._large.setdefault(entry.key, collections.deque(maxlen=_COMPARED))
            seen.append(values)
            is_blurred = len(seen) == _COMPARED and rounding.is_blurred(sizes, np.ptp(seen, axis=0))
            if is_blurred or sizes.max() > EXACT_IN_FLOAT32:
                rounding.warn_of_rounding(f"The observation entry {entry.name!r}")

    def _check_container(self, observation: Any, path: tuple, names: list) -> None:
        try:
            observation = _at(observation, path)
            size = len(observation)
        except (KeyError, IndexError, TypeError):
            raise InputError(
                f"{_place(path)} should have the entries {names}: {brief(observation)}."
            ) from None
        if size > len(names):
            extra = (
                [x for x in observation if x not in names]
                if isinstance(observation, Mapping)
                else size
            )
            warnings.warn(
                f"{_place(path)} has more than its space, which is left out: {extra}.", stacklevel=1
            )

    def _chosen(self, info: Mapping[str, Any]) -> Info:
        chosen: Info = {}
        for key, need in self._wanted.info_keys.items():
            if info.get(key) is not None:
                chosen.update((_optional if need == OPTIONAL else _copied)((key,), info[key]))
            elif need == REQUIRED:
                raise InputError(f"The environment's info has no {key!r}. It has {list(info)}.")
        for key, default in self._wanted.info_defaults.items():
            value = info.get(key)
            chosen[key,] = _like(default, default if value is None else value, key)
        return chosen


def _mask_places(entries: list[Entry], actions: ActionSpace | None) -> dict[Key, int]:
    """Which of an observation's entries make up the mask of its actions, if any."""
    if actions is None:
        return {}
    places = {entry.key: i for i, entry in enumerate(entries) if masks.is_mask(entry.key)}
    examples = {key: torch.ones(entries[i].space.shape or ()) for key, i in places.items()}
    if masks.legal_in(actions, examples, 0) is not None:
        return places
    if places and not actions.is_one_choice:
        shapes = [tuple(x.shape) for x in examples.values()]
        raise InputError(
            f"action_mask must be {masks.form_of(actions)}, and has the shape {shapes}."
        )
    for entry in (entry for entry in entries if ACTION_MASK in entry.path):
        warnings.warn(
            f"The observation entry {entry.name!r}, of shape {entry.space.shape}, does not mask "
            "actions. A mask is at the top of the observation or of info, and holds "
            f"{masks.form_of(actions)}.",
            stacklevel=1,
        )
    return {}


def _at(observation: Any, path: tuple) -> Any:
    for name in path:
        try:
            observation = observation[name]
        except KeyError:  # A saved policy knows a key such as an Enum only by its text.
            observation = {plain_key(key): x for key, x in observation.items()}[name]
    return observation


def _place(path: tuple) -> str:
    return f"The observation entry {'.'.join(map(str, path))!r}" if path else "The observation"


def _containers(space: spaces.Space, path: tuple) -> Iterator[tuple[tuple, list]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        inner = dict(space.items() if isinstance(space, spaces.Dict) else enumerate(space))
        yield path, list(inner)
        for name, each in inner.items():
            yield from _containers(each, (*path, name))


def _reader(entry: Entry) -> Callable[[Any], Any]:
    path, shape, dtype = entry.path, entry.space.shape, entry.dtype
    # Nothing can be wrong with an array of such a dtype, so it needs no further checks.
    codes = {"image": "?B", "vector": "?bBhHefd"}.get(entry.kind, "")
    is_category = entry.kind == "category"
    classes = range(entry.space.start, entry.space.start + entry.space.n) if is_category else ()

    def read(observation: Any) -> Any:
        try:
            value = _at(observation, path) if path else observation
        except (KeyError, IndexError, TypeError):
            raise InputError(
                f"The observation has no entry {entry.name!r}, which its space has."
            ) from None
        if type(value) is np.ndarray and value.dtype.char in codes and value.shape == shape:
            return value.astype(dtype)
        if type(value) in (int, np.int64) and int(value) in classes:
            return np.array(value, dtype)
        return convert(entry, value)

    return read


def _is_finer_than_float32(entry: Entry) -> bool:
    return entry.kind == "vector" and entry.space.dtype == np.float64


def convert(entry: Entry, value: object) -> Any:
    """A new array of the entry's dtype, unless that would change what `value` says."""

    def refusal(reason: str) -> InputError:
        return InputError(
            f"The observation entry {entry.name!r} is {brief(value)}, which {reason}. Its space "
            f"is {brief(entry.space)}."
        )

    if entry.kind == "text":
        if not isinstance(value, str):
            raise refusal("is not text")
        return str(value)
    array = _numbers(value)
    if array is None:
        raise refusal("is not an array of numbers")
    if array.shape != entry.space.shape:
        raise refusal(f"has shape {array.shape}, not {entry.space.shape}")
    with np.errstate(invalid="ignore", over="ignore"):
        stored: np.ndarray = array.astype(entry.dtype)
    if entry.kind in ("vector", "info_mask"):
        if array.dtype.kind != "f" and (stored != array).any():
            rounding.warn_of_rounding(f"The observation entry {entry.name!r}")
        return stored
    if entry.kind == "tokens" and entry.space.dtype.kind == "f":
        if (stored != array).any():
            warnings.warn(f"The ids in {entry.name!r} are cut to whole numbers.", stacklevel=1)
    elif (stored != array).any():
        raise refusal("is not whole numbers" + " from 0 to 255" * (entry.kind == "image"))
    if entry.kind != "image" and not _is_inside(stored, entry.space):
        raise refusal("lies outside its space")
    return stored


def _is_inside(ids: np.ndarray, space: Any) -> bool:
    if isinstance(space, spaces.Discrete):
        return bool(space.start <= ids < space.start + space.n)
    largest = (
        space.nvec.max() - 1
        if isinstance(space, spaces.MultiDiscrete)
        else np.max(getattr(space, "high", 1))
    )
    return bool(ids.min() >= 0 and ids.max() <= largest)


def _numbers(value: object) -> np.ndarray | None:
    """`value` as an array, which may be a view of it."""
    try:
        array = value.numpy(force=True) if isinstance(value, torch.Tensor) else np.asarray(value)
    except (TypeError, ValueError):
        return None
    return array if array.dtype.kind in "biuf" else None


def number(what: str, value: object) -> float:
    array = _numbers(value)
    if array is None or array.size != 1:
        raise InputError(f"{what} must be one number, and it is {brief(value)}.")
    return float(array.item())


def flag(what: str, value: object) -> bool:
    if isinstance(value, bool | np.bool_):
        return bool(value)
    array = _numbers(value)
    # A count, such as a sum of conditions, is true. A share of progress or a -1 may be either.
    if array is None or array.size != 1 or not (array.item() >= 0 and array.item() % 1 == 0):
        raise InputError(f"{what} must be true or false, and it is {brief(value)}.")
    return bool(array.item())


def success_in(info: Mapping[str, Any]) -> bool | None:
    key = "is_success" if "is_success" in info else "success"
    try:
        return None if info.get(key) is None else flag(f"info[{key!r}]", info[key])
    except InputError as error:
        raise InputError(
            f"{error} It gives the success rate. If it is something else, rename it in a wrapper."
        ) from None


def _copied(path: tuple[str, ...], value: object) -> Iterator[tuple[tuple, Any]]:
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _copied((*path, str(name)), inner)
        return
    array = None if isinstance(value, str) else _numbers(value)
    if array is None and not isinstance(value, str):
        raise InputError(f"info[{'.'.join(path)!r}] must be numbers or text: {brief(value)}.")
    yield path, value if array is None else array.copy()


def _optional(path: tuple[str, ...], value: object) -> Iterator[tuple[tuple, Any]]:
    """Each part comes with a flag, as Gymnasium's vector environments mark theirs.

    It is stored to be given back to the environment, so text is kept letter for letter.
    """
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from () if inner is None else _optional((*path, str(name)), inner)
        return
    name, array = (
        (path[-1] + UTF8, text_as_bytes(value))
        if isinstance(value, str)
        else (path[-1], _numbers(value))
    )
    if array is None:
        warnings.warn(
            f"info[{'.'.join(path)!r}] is left out of replay, which holds numbers, and text of up "
            f"to {MAX_BYTES} bytes.",
            stacklevel=1,
        )
        return
    yield (*path[:-1], name), array.copy()
    yield (*path[:-1], f"_{name}"), np.True_


def _like(default: object, value: object, key: str) -> object:
    """`value` with the shape of `default`, and with its dtype unless that would change it."""
    if isinstance(default, str) != isinstance(value, str):
        raise InputError(f"info[{key!r}] should be like its default {default!r}: {brief(value)}.")
    if isinstance(value, str):
        return value
    array, usual = _numbers(value), np.asarray(default)
    if array is None or array.size != usual.size:
        raise InputError(f"info[{key!r}] should have the shape {usual.shape}: {brief(value)}.")
    with np.errstate(invalid="ignore"):
        cast = array.astype(usual.dtype)
    is_kept = usual.dtype.kind == "f" or (cast == array).all()
    return (cast if is_kept else array.copy()).reshape(usual.shape)


def check_interface(error: Exception, method: str) -> None:
    """Explain an error out of an environment's `reset` or `step`, if it is of their interface.

    One that the environment's own code raised stays as it is. One that arose in a Gymnasium
    wrapper, or in our call, means that the method does not take or give what they expect.
    """
    frames = traceback.extract_tb(error.__traceback__)
    place, root = Path(frames[-1].filename), Path(gym.__file__).parent
    is_between = len(frames) == 1 or any(
        place.is_relative_to(root / part) for part in ("core.py", "wrappers", "utils")
    )
    if not is_between or not isinstance(error, TypeError | ValueError | AssertionError):
        return
    expected = {
        "reset": "reset(self, *, seed=None, options=None) must return (observation, info)",
        "step": "step(self, action) must return (observation, reward, terminated, truncated, info)",
    }
    raise InputError(
        f"The environment's {expected[method]}. Calling it gave: {brief(str(error), 200)}"
    ) from None
