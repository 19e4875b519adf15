"""Arrays under D4RL's names, which is the form that every source of logged data is brought to."""

import tokenize
import zipfile
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from gymnasium import Space
from tensordict import TensorDictBase

from trl_components.errors import InputError
from trl_components.process import machine
from trl_components.spaces import ACTION_MASK, MASK, Entry, observation_entries
from trl_components.tensordicts import leaves, path_of
from trl_components.text import UTF8, Vocabulary

Arrays = dict[str, np.ndarray]
"""One row for each step. The entries of a dict are named as in `observations/position`."""
SIDES = {"observations": (), "next_observations": ("next",)}
TERMINATED = ("terminated", "terminations", "terminateds")
TIMEOUTS = ("timeouts", "truncated", "truncations", "truncateds")
OLD_TIMEOUTS = "infos/TimeLimit.truncated"
"""The old Gym's. It is read if no other array marks the time limits."""
DONES = ("dones", "done", "dones_float")
FLAGS = ("terminals", "masks", "valids", *TERMINATED, *TIMEOUTS, *DONES)
MASK_BEFORE = "action_mask_before"
"""In info: the mask under which the step's action was chosen."""
_ROWS_AT_ONCE = 1_024
_IDS, _DONE = ("collector", "traj_ids"), ("next", "done")
_STEPS = {
    "actions": ("action",),
    "rewards": ("next", "reward"),
    "terminals": ("next", "terminated"),
}
# NumPy parses an array's header as Python, and zipfile refuses a password with a RuntimeError.
_UNREADABLE = (OSError, ValueError, EOFError, MemoryError, RuntimeError, SyntaxError)
_DAMAGED = (zipfile.BadZipFile, zlib.error, tokenize.TokenError)


class Logged(NamedTuple):
    """What a source does not state is None."""

    arrays: Arrays
    observation_space: Space | None = None
    action_space: Space | None = None
    action_repeat: int | None = None
    has_settled_ends: bool = False
    """Whether its reader has applied `limit_is_terminal`."""
    has_clipped_rewards: bool = False


def name_of(side: str, entry: Entry) -> str:
    return "/".join([side, *map(str, entry.path)])


def check_room(size: int, what: object) -> None:
    if size > (free := machine.free_memory()):
        raise InputError(
            f"{what} holds {size / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB of memory is free."
        )


def read_npz(path: Path, info_keys: list[str]) -> Arrays:
    name, arrays = "", {}
    try:
        with np.lib.npyio.NpzFile(path, allow_pickle=False) as file:  # type: ignore[arg-type]
            sizes = {x.filename.removesuffix(".npy"): x.file_size for x in file.zip.infolist()}  # type: ignore[union-attr]
            names = wanted_names(file, info_keys)
            check_room(sum(sizes[name] for name in names), path)
            for name in names:
                arrays[name] = np.asarray(file[name])
            return arrays | idle_arrays(file, names)
    except InputError:
        raise
    except (*_UNREADABLE, *_DAMAGED) as error:
        reason = str(error)
        if "allow_pickle" in reason:
            reason = f"it holds Python objects. Save a dict's entries as {name}/KEY, each an array."
        elif not name and isinstance(error, zipfile.BadZipFile):
            reason = "it is not a whole .npz file, such as numpy.savez writes."
        raise InputError(f"Cannot read {name or 'arrays'} from {path}: {reason}") from error


def wanted_names(names: Collection[str], info_keys: list[str]) -> list[str]:
    used = {*SIDES, "actions", "rewards"}
    wanted = [x for x in names if x.split("/")[0] in used or is_wanted_info(x, info_keys)]
    flags = FLAGS if any(x in names for x in TIMEOUTS) else (*FLAGS, OLD_TIMEOUTS)
    return wanted + [x for x in names if x in flags]


def idle_arrays(names: Iterable[str], wanted: Collection[str]) -> Arrays:
    """An array that training has no use for is not read, and stands there empty."""
    return {x: np.zeros(0) for x in names if x not in wanted and not x.startswith("infos/")}


def is_wanted_info(name: str, info_keys: list[str]) -> bool:
    group, *path = name.removesuffix(UTF8).split("/")
    return group == "infos" and bool(path) and path[0].removeprefix("_") in info_keys


def pieces(rows: int) -> Iterator[slice]:
    """Working on these in turn keeps temporary arrays small beside the data."""
    return (slice(x, min(x + _ROWS_AT_ONCE, rows)) for x in range(0, rows, _ROWS_AT_ONCE))


def differing(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """A flag for each row."""
    found = np.zeros(len(first), bool)
    for rows in pieces(len(first)):
        found[rows] = (first[rows] != second[rows]).any(tuple(range(1, first.ndim)))
    return found


def breaks(observations: Iterable[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """The rows that the next row does not go on from, given each entry now and next."""
    found = [differing(now[1:], after[:-1]) for now, after in observations]
    return np.append(np.any(found, 0), True)


def from_transitions(
    transitions: TensorDictBase, space: Space, text_key: str | None, vocabulary: Vocabulary | None
) -> Arrays:
    """Each episode's steps come together, and one that is still open ends in a timeout."""
    rows = transitions.reshape(-1)
    if "steps_to_next_obs" in rows:
        raise InputError("These are n-step samples, and a dataset holds single steps.")
    columns = {path: value.detach().cpu().numpy() for path, value in leaves(rows).items()}
    order = np.flatnonzero(columns.get(MASK, np.ones(len(rows))))
    return from_columns(columns, order, observation_entries(space, text_key), vocabulary)


def from_columns(
    columns: Mapping[tuple[str, ...], np.ndarray],
    order: np.ndarray,
    entries: list[Entry],
    vocabulary: Vocabulary | None,
) -> Arrays:
    """As `from_transitions`, of the rows that `order` lists in the order of time."""
    paths = _STEPS | {
        name_of(side, entry): (*prefix, *path_of(entry.key))
        for entry in entries
        for side, prefix in SIDES.items()
    }
    if missing := [path for path in (_IDS, _DONE, *paths.values()) if path not in columns]:
        raise InputError(f"A dataset needs the entries {missing}, and the transitions lack them.")
    if not len(order):
        raise InputError("A dataset needs at least one step.")
    paths |= {"/".join(["infos", *p[2:]]): p for p in columns if p[:2] == ("next", "info")}
    if ("next", ACTION_MASK) in columns and all(x.key != ACTION_MASK for x in entries):
        paths[f"infos/{ACTION_MASK}"] = ("next", ACTION_MASK)
        paths[f"infos/{MASK_BEFORE}"] = (ACTION_MASK,)
    order = order[np.argsort(columns[_IDS].reshape(-1)[order], kind="stable")]
    ends = np.append(columns[_DONE].reshape(-1)[order[:-1]], True)
    ends[:-1] |= np.diff(columns[_IDS].reshape(-1)[order]) != 0
    arrays = {name: columns[path][order] for name, path in paths.items()}
    arrays |= {name: arrays[name].reshape(len(order)) for name in ("rewards", "terminals")}
    arrays["timeouts"] = ends & ~arrays["terminals"]
    for name in (name_of(side, x) for x in entries if x.kind == "text" for side in SIDES):
        if vocabulary is None:
            raise InputError("These transitions hold text, so pass their vocabulary.")
        distinct, which = np.unique(arrays[name], axis=0, return_inverse=True)
        arrays[name] = np.array([vocabulary.decode(ids) for ids in distinct])[which.reshape(-1)]
    return arrays
