"""The replay that a run folder holds."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from gymnasium import Space

from trl_components.datasets.arrays import SIDES, Arrays, check_room, from_columns, name_of
from trl_components.errors import InputError
from trl_components.runs.folder import RunFolder
from trl_components.runs.migrations import load_checkpoint
from trl_components.runs.policy import read_policy
from trl_components.spaces import Entry, observation_entries, space_from_json
from trl_components.text import Vocabulary


class Replay(NamedTuple):
    arrays: Arrays
    observation_space: Space
    action_space: Space


def read_replay(run_dir: Path) -> Replay:
    """That of the newest checkpoint, over all of the run's processes."""
    first, interface = RunFolder(run_dir).newest_checkpoint(), read_policy(run_dir)["interface"]
    if first is None or interface is None:
        raise InputError(f"{run_dir} has no checkpoint, or did not store its spaces.")
    sides = [space_from_json(interface[f"{name}_space"]) for name in ("observation", "action")]
    files = sorted(first.parent.glob(f"{first.stem}*.safetensors"))
    entries = observation_entries(sides[0], interface["text_key"])
    arrays, *others = (_shard(file, entries) for file in files)
    for shard in others:
        # An entry of info that is rare may never have come up in one of the processes.
        rows = [len(each["rewards"]) for each in (arrays, shard)]
        for name in sorted({*arrays, *shard}):
            known = arrays.get(name, shard.get(name, np.zeros(0)))
            blanks = (np.zeros((count, *known.shape[1:]), known.dtype) for count in rows)
            parts = zip((arrays, shard), blanks, strict=True)
            arrays[name] = np.concatenate([each.pop(name, blank) for each, blank in parts])
    return Replay(arrays, *sides)


def _shard(file: Path, entries: list[Entry]) -> Arrays:
    """The checkpoint is mapped, so each array is copied once."""
    parts = load_checkpoint(file)["parts"]
    storage = parts.get("replay", {}).get("storage", {})
    if not storage.get("size"):
        raise InputError(
            f"{file} holds no steps under the name replay. To play the run's policy instead, "
            "use the dataset command with --episodes."
        )
    columns = {tuple(path): column.numpy() for path, column in storage["columns"]}
    pools = [(x, storage["frames"][x.key]) for x in entries if x.key in storage["frames"]]
    frames = [2 * columns[x.key,].size * pool["frames"][0].nbytes for x, pool in pools]
    check_room(sum(frames) + sum(column.nbytes for column in columns.values()), file)
    vocabulary = Vocabulary()
    if "collector" in parts:
        vocabulary.load_state_dict(parts["collector"]["vocabulary"])
    arrays = from_columns(
        columns, np.roll(np.arange(storage["size"]), -storage["head"]), entries, vocabulary
    )
    for entry, pool in pools:
        for name in (name_of(side, entry) for side in SIDES):
            arrays[name] = pool["frames"].numpy()[arrays[name] % pool["counters"][0]]
    return arrays
