"""Logged data from any source, as transitions."""

from collections.abc import Collection, Sequence
from pathlib import Path

from tensordict import TensorDict

from trl_components.datasets import hdf5
from trl_components.datasets.arrays import Logged, is_wanted_info, read_npz
from trl_components.datasets.checking import Origin, as_transitions
from trl_components.datasets.endings import Answer
from trl_components.datasets.minari_format import read_minari
from trl_components.datasets.robomimic import is_robomimic, read_robomimic
from trl_components.datasets.runs import is_switched_on, read_replay
from trl_components.errors import InputError, check_choice
from trl_components.protocols import Learnt
from trl_components.runs.files.folder import RunFolder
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
    time_limit: int | None = None,
    limit_is_terminal: Answer = "auto",
    rescale_actions: Answer = "auto",
    as_scaled: Collection[Learnt] = (),
    filter_key: str | None = None,
    action_repeat: int | None = None,
    raw_rewards: bool = False,
) -> TensorDict:
    """Transitions [N] in a collector's layout, checked against the spaces. Nothing is unpickled.

    Args:
        source: an .npz file with D4RL's names, an HDF5 file in D4RL's or robomimic's layout, a run
            folder, or a Minari dataset's id or folder.
        info_keys: entries of info to keep, where the data has them.
        text_key, vocabulary: the collector's. The vocabulary learns the data's words.
        time_limit: the steps after which the environment cuts an episode, if that is known.
        limit_is_terminal: whether an episode that is saved as terminal at the time limit really
            ended there. "auto" refuses data that raises the question.
        rescale_actions: map actions onto the space's bounds, from those that the source states or
            else from [-1, 1]. "auto" refuses data that seems to be in other units.
        as_scaled: of a run folder, read its "observations" or "rewards" as the environment's
            normalisers scaled them, and not raw.
        filter_key: of a file of robomimic's, read only the demos that `mask/KEY` lists.
        action_repeat: refuse a source which states that its actions were held for other steps.
        raw_rewards: refuse a source which states that its rewards were clipped.
    """
    check_choice("limit_is_terminal", limit_is_terminal, (True, False, "auto"))
    check_choice("rescale_actions", rescale_actions, (True, False, "auto"))
    if time_limit is not None and time_limit < 1:
        raise InputError(f"time_limit must be at least 1, not {time_limit}.")
    keys = [key.removesuffix("?") for key in info_keys]
    entries, actions = (
        observation_entries(observation_space, text_key),
        as_action_space(action_space),
    )
    ends, rescales = (x if x == "auto" else bool(x) for x in (limit_is_terminal, rescale_actions))
    logged = read_source(source, keys, as_scaled, filter_key, time_limit, ends)
    if None not in (repeats := {action_repeat, logged.action_repeat}) and len(repeats) > 1:
        raise InputError(
            f"{source} has env.action_repeat={logged.action_repeat}, and this run has "
            f"{action_repeat}, so their steps are of different lengths."
        )
    if raw_rewards and logged.has_clipped_rewards:
        raise InputError(
            f"{source} holds rewards that were clipped to [-1, 1], and this run's own are not. "
            "Set clip_rewards=true, or record raw ones with the dataset command's --episodes."
        )
    origin = Origin(logged.action_space, time_limit, logged.has_settled_ends or ends, rescales)
    try:
        return as_transitions(logged.arrays, entries, actions, vocabulary, origin)
    except InputError as error:
        raise InputError(f"Cannot use {source}. {error}") from None


def read_source(
    source: str | Path,
    info_keys: list[str],
    scaled: Collection[Learnt] = (),
    filter_key: str | None = None,
    time_limit: int | None = None,
    limit_is_terminal: Answer = "auto",
) -> Logged:
    """Its arrays, which are not checked yet. The arguments are those of `load_dataset`."""
    path = Path(source).expanduser()
    if hdf5.is_hdf5(path):
        with hdf5.opened(path) as stored:
            if is_robomimic(stored):
                arrays = read_robomimic(stored, filter_key, limit_is_terminal)
                return Logged(arrays, has_settled_ends=True)
            if not hdf5.is_d4rl(stored):
                raise InputError(
                    "Its layout is neither D4RL's, with observations and actions at the top, nor "
                    f"robomimic's, with groups data/demo_N. It holds {hdf5.listed(stored)}."
                )
            if filter_key is None:
                return Logged(hdf5.read_d4rl(stored, info_keys, time_limit))
    if filter_key is not None:
        raise InputError(f"Only robomimic's files have filter keys, and {source} is not one.")
    if path.is_file() or path.suffix.lower() == ".npz":
        return Logged(read_npz(path, info_keys))
    if RunFolder(path).config.is_file():
        arrays, *sides = read_replay(path, scaled)
        idle = [x for x in arrays if x.startswith("infos/") and not is_wanted_info(x, info_keys)]
        kept = {name: x for name, x in arrays.items() if name not in idle}
        repeat, is_clipped = RunFolder(path).action_repeat(), is_switched_on(path, "clip_rewards")
        return Logged(kept, sides[0], sides[1], repeat, has_clipped_rewards=is_clipped)
    for folder in (path, path / "data"):
        if (folder / "metadata.json").is_file():
            return read_minari(folder, info_keys)
    if path.is_dir() and not path.name.rpartition("-v")[2].isdigit():
        raise InputError(f"{path} is neither a run folder nor a Minari dataset.")
    if not path.name.rpartition("-v")[2].isdigit():
        raise InputError(f"There is no file or folder {path}. A Minari id ends in a version: -v0.")
    return read_minari(str(source), info_keys)
