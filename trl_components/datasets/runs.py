"""The replay that a run folder holds."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from gymnasium import Space

from trl_components.datasets.arrays import Arrays, check_room, from_transitions
from trl_components.errors import InputError
from trl_components.runs.folder import RunFolder
from trl_components.runs.migrations import load_checkpoint
from trl_components.runs.policy import read_policy
from trl_components.spaces import space_from_json
from trl_components.tensordicts import nested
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
    shards = [_shard(file, sides[0], interface["text_key"]) for file in files]
    arrays = {name: np.concatenate([x.pop(name) for x in shards]) for name in list(shards[0])}
    return Replay(arrays, *sides)


def _shard(file: Path, space: Space, text_key: str | None) -> Arrays:
    parts = load_checkpoint(file)["parts"]
    storage = parts.get("replay", {}).get("storage")
    if not storage or not storage["size"]:
        raise InputError(f"{file} holds no steps under the name replay.")
    order, columns = torch.arange(storage["size"]).roll(-storage["head"]), {}
    for path, column in storage["columns"]:
        columns[*path] = column[order]
        if (pool := storage["frames"].get(path[-1])) and path[:-1] in ([], ["next"]):
            check_room(4 * column.numel() * pool["frames"][0].nbytes, file)
            columns[*path] = pool["frames"][column[order] % pool["counters"][0]]
    vocabulary = Vocabulary()
    if "collector" in parts:
        vocabulary.load_state_dict(parts["collector"]["vocabulary"])
    return from_transitions(nested(columns, [len(order)]), space, text_key, vocabulary)
