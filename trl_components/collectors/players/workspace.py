"""Turning recorded steps into one TensorDict of shape [envs, time]."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from trl_components.collectors.acting.actions import stack_observations
from trl_components.envs.edge import Arrays, Info, Outcome
from trl_components.errors import InputError, NonFiniteError
from trl_components.spaces import Entry, Key
from trl_components.tensordicts import nested, path_of
from trl_components.text import Vocabulary

Step = tuple[Arrays, np.ndarray, Outcome, int, dict[Key, Tensor] | None]
"""The observation, the action, its outcome, the trajectory's id, and what else is to be stored."""


def build_workspace(
    rows: list[list[Step]], entries: list[Entry], vocabulary: Vocabulary, start: int
) -> TensorDict:
    """`rows` holds each environment's steps. `start` steps came before."""
    shape = (len(rows), len(rows[0]))
    observed, actions, outcomes, traj_ids, outputs = zip(*itertools.chain(*rows), strict=True)
    following, rewards, terminated, truncated, infos, *_ = zip(*outcomes, strict=True)
    filled = list(filter(None, infos))
    _learn_words(vocabulary, entries, observed + following, filled)

    root = stack_observations(entries, observed, vocabulary)
    after = stack_observations(entries, following, vocabulary)
    with np.errstate(over="ignore"):
        after["reward"] = np.array(rewards, np.float32)[:, None]
    for name, values in (*after.items(), *root.items()):
        _check_finite(name, values, shape, start)
    root["action"] = np.array(actions, np.float32 if actions[0].dtype.kind == "f" else np.int64)
    root["collector", "traj_ids"] = np.array(traj_ids, np.int64)
    ended, cut = np.array(terminated)[:, None], np.array(truncated)[:, None]
    after.update(terminated=ended, truncated=cut, done=ended | cut)
    for path in dict.fromkeys(path for info in filled for path in info):
        after["info", *path] = _info_column(path, infos, vocabulary)

    arrays = {path_of(key): x for key, x in root.items()}
    arrays.update({("next", *path_of(key)): x for key, x in after.items()})
    tensors = {path: torch.from_numpy(x.reshape(shape + x.shape[1:])) for path, x in arrays.items()}
    for key in outputs[0] or ():
        tensors[path_of(key)] = torch.stack([each[key] for each in outputs]).unflatten(0, shape)
    return nested(tensors, shape)


def _learn_words(
    vocabulary: Vocabulary, entries: list[Entry], observations: tuple, infos: Sequence[Info]
) -> None:
    texts = [value for info in infos for value in info.values() if isinstance(value, str)]
    for position, entry in enumerate(entries):
        if entry.kind == "text":
            texts += [observation[position] for observation in observations]
    if texts:
        vocabulary.add(texts)


def _info_column(
    path: tuple[str, ...], infos: Sequence[Info], vocabulary: Vocabulary
) -> np.ndarray:
    """Zeros stand where an optional entry is absent."""
    found = {i: info[path] for i, info in enumerate(infos) if path in info}
    arrays = [vocabulary.encode(x) if isinstance(x, str) else x for x in found.values()]
    is_optional = any((*path[:-1], f"_{path[-1]}") in info for info in infos) or path[-1][:1] == "_"
    if len({array.shape for array in arrays}) > 1 or not (is_optional or len(found) == len(infos)):
        raise InputError(f"info[{'.'.join(path)!r}] must have one shape at every step.")
    values = np.array(arrays)
    dtype = np.float32 if values.dtype.kind == "f" else values.dtype
    column = np.zeros((len(infos), *values.shape[1:]), dtype)
    with np.errstate(over="ignore"):
        column[list(found)] = values
    return column


def _check_finite(name: Key, values: np.ndarray, shape: tuple[int, int], start: int) -> None:
    if values.dtype.kind != "f" or np.isfinite(values).all():
        return
    time, env = np.argwhere(~np.isfinite(values).reshape(*shape, -1).all(-1).T)[0]
    what = "The reward" if name == "reward" else f"The observation entry {name!r}"
    step = start + time * shape[0] + env + 1
    raise NonFiniteError(f"{what} is not finite at step {step:,} (environment {env}).")
