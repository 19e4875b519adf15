"""Logged data from any source, as transitions."""

from collections.abc import Sequence
from pathlib import Path

from tensordict import TensorDict

from trl_components.datasets.arrays import Arrays, is_wanted_info, read_npz
from trl_components.datasets.checking import as_transitions
from trl_components.datasets.minari_format import read_minari
from trl_components.datasets.runs import read_replay
from trl_components.errors import InputError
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
    arrays, entries = _read(source, keys), observation_entries(observation_space, text_key)
    try:
        return as_transitions(arrays, entries, as_action_space(action_space), vocabulary)
    except InputError as error:
        raise InputError(f"Cannot use {source}. {error}") from None


def _read(source: str | Path, info_keys: list[str]) -> Arrays:
    path = Path(source).expanduser()
    if path.is_file() or path.suffix.lower() == ".npz":
        return read_npz(path, info_keys)
    if RunFolder(path).config.is_file():
        arrays = read_replay(path).arrays.items()
        return {
            k: x for k, x in arrays if not k.startswith("infos/") or is_wanted_info(k, info_keys)
        }
    for folder in (path, path / "data"):
        if (folder / "metadata.json").is_file():
            return read_minari(folder, info_keys)
    if path.is_dir() and not path.name.rpartition("-v")[2].isdigit():
        raise InputError(f"{path} is neither a run folder nor a Minari dataset.")
    if not path.name.rpartition("-v")[2].isdigit():
        raise InputError(f"There is no file or folder {path}. A Minari id ends in a version: -v0.")
    return read_minari(str(source), info_keys)
