"""Turning recorded steps into one TensorDict of shape [envs, time]."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from trl_components.collectors.acting import stack_observations
from trl_components.collectors.runners import Step
from trl_components.errors import InputError, NonFiniteError
from trl_components.spaces import Entry, Key
from trl_components.text import Vocabulary

REQUIRED = object()


def chosen_info(info: dict[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Copies of the entries of `info` that are to be stored."""
    chosen = {}
    for key, default in defaults.items():
        value = info.get(key, default)
        if value is REQUIRED:
            raise InputError(f"The environment's info has no {key!r}. It has {list(info)}.")
        if default is REQUIRED or isinstance(value, str):
            chosen[key] = value if isinstance(value, str) else np.array(value)
        else:
            chosen[key] = _like(default, default if value is None else value, key)
    return chosen


def _like(default: Any, value: Any, key: str) -> Any:
    """`value` with the dtype of `default`, so that a column has one whichever steps it holds."""
    if isinstance(default, str) and not isinstance(value, str):
        raise InputError(f"info[{key!r}] should be text, like its default, but it is {value!r}.")
    if isinstance(default, str):
        return value
    array = np.array(value, np.asarray(default).dtype)
    if array.size != np.size(default):
        raise InputError(f"info[{key!r}] has shape {array.shape}, not {np.shape(default)}.")
    return array.reshape(np.shape(default))


def build_workspace(
    rows: list[list[tuple[Step, int]]], entries: list[Entry], vocabulary: Vocabulary, start: int
) -> TensorDict:
    """`rows` holds (step, episode id) pairs for each environment. `start` steps came before."""
    shape = (len(rows), len(rows[0]))
    steps, traj_ids = zip(*(item for row in rows for item in row), strict=True)
    observed, actions, following, rewards, terminated, truncated, infos = zip(*steps, strict=True)
    _learn_words(vocabulary, entries, [*observed, *following], infos)

    root = stack_observations(entries, observed, vocabulary)
    after = stack_observations(entries, following, vocabulary)
    after["reward"] = _column(rewards, np.float32)
    for name, values in (*after.items(), *root.items()):
        _check_finite(name, values, shape, start)
    root["action"] = np.array(actions, np.float32 if actions[0].dtype.kind == "f" else np.int64)
    root["collector", "traj_ids"] = np.array(traj_ids, np.int64)
    ended, cut = _column(terminated, bool), _column(truncated, bool)
    after.update(terminated=ended, truncated=cut, done=ended | cut)
    for key in infos[0]:
        after["info", key] = _info_column([info[key] for info in infos], vocabulary)

    def tensors(arrays: dict[Key, np.ndarray]) -> dict[Key, Any]:
        return {k: torch.from_numpy(a.reshape(shape + a.shape[1:])) for k, a in arrays.items()}

    return TensorDict({**tensors(root), "next": TensorDict(tensors(after), shape)}, shape)


def _learn_words(
    vocabulary: Vocabulary, entries: list[Entry], observations: list, infos: Any
) -> None:
    texts = [value for info in infos for value in info.values() if isinstance(value, str)]
    for position, entry in enumerate(entries):
        if entry.kind == "text":
            texts += [observation[position] for observation in observations]
    if texts:
        vocabulary.add(texts)


def _column(values: Any, dtype: type) -> np.ndarray:
    try:
        return np.array(values, dtype).reshape(len(values), 1)
    except ValueError:  # A mixture of numbers and one-element arrays.
        return np.array([[np.asarray(value).item()] for value in values], dtype)


def _info_column(values: list[Any], vocabulary: Vocabulary) -> np.ndarray:
    if isinstance(values[0], str):
        return np.array([vocabulary.encode(text) for text in values])
    return np.array(values)


def _check_finite(name: Key, values: np.ndarray, shape: tuple[int, int], start: int) -> None:
    if values.dtype.kind != "f" or np.isfinite(values).all():
        return
    time, env = np.argwhere(~np.isfinite(values).reshape(*shape, -1).all(-1).T)[0]
    what = "The reward" if name == "reward" else f"The observation entry {name!r}"
    step = start + time * shape[0] + env + 1
    raise NonFiniteError(f"{what} is not finite at step {step:,} (environment {env}).")
