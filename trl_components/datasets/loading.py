"""Logged data from any source, as transitions."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from gymnasium import spaces
from tensordict import TensorDict

from trl_components.datasets.arrays import Arrays, is_wanted_info, read_npz
from trl_components.datasets.checking import as_transitions
from trl_components.datasets.minari_format import read_minari
from trl_components.datasets.runs import read_replay
from trl_components.errors import InputError, brief
from trl_components.runs.folder import RunFolder
from trl_components.spaces import Space, as_action_space, observation_entries
from trl_components.text import Vocabulary


def load_dataset(
    source: str | Path,
    observation_space: Space,
    action_space: Space,
    *,
    info_keys: Sequence[str] = (),
    text_key: str | None = None,
    vocabulary: Vocabulary | None = None,
) -> TensorDict:
    """Transitions [N] in a collector's layout, checked against the spaces. Nothing is unpickled.

    Args:
        source: an .npz file with D4RL's names, a run folder, or a Minari dataset's id or folder.
        info_keys: entries of info to keep, where the data has them.
        text_key, vocabulary: the collector's. The vocabulary learns the data's words.
    """
    keys = [key.removesuffix("?") for key in info_keys]
    entries, actions = (
        observation_entries(observation_space, text_key),
        as_action_space(action_space),
    )
    arrays, logged_actions = _read(source, keys)
    try:
        transitions = as_transitions(arrays, entries, actions, vocabulary)
    except InputError as error:
        raise InputError(f"Cannot use {source}. {error}") from None
    if logged_actions is not None and _have_other_bounds(logged_actions, actions):
        warnings.warn(
            f"{source} was logged with actions in {brief(logged_actions)}, and here they are in "
            f"{brief(actions)}. They are used as they stand, so rescale them if the units differ.",
            stacklevel=2,
        )
    return transitions


def _have_other_bounds(first: spaces.Space, second: spaces.Space) -> bool:
    if not (isinstance(first, spaces.Box) and isinstance(second, spaces.Box)):
        return first != second
    theirs, ours = (np.append(space.low, space.high) for space in (first, second))
    return theirs.shape != ours.shape or not np.allclose(theirs, ours)


def _read(source: str | Path, info_keys: list[str]) -> tuple[Arrays, spaces.Space | None]:
    """The arrays, and the action space if the source states it."""
    path = Path(source).expanduser()
    if path.is_file() or path.suffix.lower() == ".npz":
        return read_npz(path, info_keys), None
    if RunFolder(path).config.is_file():
        arrays, _, actions = read_replay(path)
        idle = [x for x in arrays if x.startswith("infos/") and not is_wanted_info(x, info_keys)]
        return {name: x for name, x in arrays.items() if name not in idle}, actions
    for folder in (path, path / "data"):
        if (folder / "metadata.json").is_file():
            return read_minari(folder, info_keys)
    if path.is_dir() and not path.name.rpartition("-v")[2].isdigit():
        raise InputError(f"{path} is neither a run folder nor a Minari dataset.")
    if not path.name.rpartition("-v")[2].isdigit():
        raise InputError(f"There is no file or folder {path}. A Minari id ends in a version: -v0.")
    return read_minari(str(source), info_keys)
