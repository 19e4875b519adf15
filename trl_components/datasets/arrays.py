"""Arrays under D4RL's names, which is the form that every source of logged data is brought to."""

import zipfile
import zlib
from pathlib import Path

import numpy as np
from gymnasium import Space
from tensordict import TensorDictBase

from trl_components import machine
from trl_components.errors import InputError
from trl_components.spaces import Entry, observation_entries
from trl_components.tensordicts import leaves, path_of
from trl_components.text import Vocabulary

Arrays = dict[str, np.ndarray]
"""One row for each step. The entries of a dict are named as in `observations/position`."""
SIDES = {"observations": (), "next_observations": ("next",)}


def name_of(side: str, entry: Entry) -> str:
    return "/".join([side, *map(str, entry.path)])


def check_room(size: int, what: object) -> None:
    if size > (free := machine.free_memory()):
        raise InputError(
            f"{what} holds {size / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB of memory is free."
        )


def read_npz(path: Path, info_keys: list[str]) -> Arrays:
    """Arrays that training has no use for are not read."""
    used = {*SIDES, "actions", "rewards", "terminals", "timeouts"}
    name, arrays = "", {}
    try:
        with np.lib.npyio.NpzFile(path, allow_pickle=False) as file:  # type: ignore[arg-type]
            sizes = {x.filename.removesuffix(".npy"): x.file_size for x in file.zip.infolist()}  # type: ignore[union-attr]
            names = [x for x in file if x.split("/")[0] in used or is_wanted_info(x, info_keys)]
            check_room(sum(sizes[name] for name in names), path)
            for name in names:
                arrays[name] = np.asarray(file[name])
            return arrays | {x: np.zeros(0) for x in file if x not in arrays and "/" not in x}
    except InputError:
        raise
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        reason = str(error)
        if "allow_pickle" in reason:
            reason = f"it holds Python objects. Save a dict's entries as {name}/KEY, each an array."
        raise InputError(f"Cannot read {name or 'arrays'} from {path}: {reason}") from error


def is_wanted_info(name: str, info_keys: list[str]) -> bool:
    group, *path = name.split("/")
    return group == "infos" and bool(path) and path[0].removeprefix("_") in info_keys


def from_transitions(
    transitions: TensorDictBase, space: Space, text_key: str | None, vocabulary: Vocabulary | None
) -> Arrays:
    """Each episode's steps come together, and one that is still open ends in a timeout."""
    rows = transitions.reshape(-1)
    rows = rows[rows["collector", "mask"]] if ("collector", "mask") in rows else rows
    tensors = {path: value.cpu().numpy() for path, value in leaves(rows).items()}
    order = np.argsort(tensors["collector", "traj_ids"], kind="stable")
    ids, done = (
        tensors[path][order].reshape(-1) for path in (("collector", "traj_ids"), ("next", "done"))
    )
    arrays = {"actions": tensors["action",][order], "rewards": tensors["next", "reward"][order, 0]}
    arrays["terminals"] = tensors["next", "terminated"][order, 0]
    arrays["timeouts"] = (done | np.append(ids[1:] != ids[:-1], True)) & ~arrays["terminals"]
    entries = observation_entries(space, text_key)
    for entry in entries:
        for side, prefix in SIDES.items():
            values = tensors[*prefix, *path_of(entry.key)][order]
            if entry.kind == "text":
                if vocabulary is None:
                    raise InputError("These transitions hold text, so pass their vocabulary.")
                distinct, which = np.unique(values, axis=0, return_inverse=True)
                values = np.array([vocabulary.decode(ids) for ids in distinct])[which.reshape(-1)]
            arrays[name_of(side, entry)] = values
    for path in (path for path in tensors if path[:2] == ("next", "info")):
        arrays["/".join(["infos", *path[2:]])] = tensors[path][order]
    if ("next", "action_mask") in tensors and all(x.key != "action_mask" for x in entries):
        arrays["infos/action_mask"] = tensors["next", "action_mask"][order]
    return arrays
