"""robomimic's layout of an HDF5 file, which has a group data/demo_N for each episode."""

import re

import numpy as np

from trl_components.datasets.arrays import Arrays, check_room, idle_arrays
from trl_components.datasets.endings import Answer
from trl_components.datasets.hdf5 import Stored, listed, size_of, values_in
from trl_components.datasets.reader import Reader
from trl_components.errors import InputError, suggest

_IN_DEMO = re.compile(r"data/(demo_\d+)/(.+)")
_STEPS = ("actions", "rewards", "dones")
_SIDES = {"obs": "observations", "next_obs": "next_observations"}


def is_robomimic(stored: Stored) -> bool:
    return any(map(_IN_DEMO.fullmatch, stored))


def read_robomimic(stored: Stored, filter_key: str | None, ends_are_terminal: Answer) -> Arrays:
    """With Gymnasium's pair of flags in the place of `dones`."""
    demos = _demos(stored, filter_key)
    first, usual = next(iter(demos.items()))
    names = _used(usual)
    _check_is_whole(first, usual)
    lengths = [_length(name, demo, first, usual) for name, demo in demos.items()]
    check_room(sum(size_of(demo[name]) for demo in demos.values() for name in names), "It")
    arrays = {}
    for name in names:
        side, slash, entry = name.partition("/")
        # Its wrapper of Gym's environments keeps an observation that is one array as "flat".
        is_whole = [x for x in names if x.startswith(f"{side}/")] == [f"{side}/flat"]
        ours = _SIDES.get(side, side) + ("" if is_whole else slash + entry)
        arrays[ours] = _joined(name, list(demos.values()), lengths)
    last = np.zeros(sum(lengths), bool)
    last[np.cumsum(lengths) - 1] = True
    reader = Reader({"dones": arrays.pop("dones"), "rewards": arrays["rewards"]})
    dones, rewards = reader.flags("dones"), reader.numbers("rewards", (), np.float32)
    terminated = _successes(dones, rewards, last, ends_are_terminal)
    flags = {"terminated": terminated, "truncated": last & ~terminated}
    return arrays | flags | idle_arrays(usual, [*names, "states"])


def _demos(stored: Stored, filter_key: str | None) -> dict[str, Stored]:
    """In the order of their numbers. HDF5 itself lists demo_10 before demo_2."""
    demos: dict[str, dict] = {}
    for path, array in stored.items():
        if found := _IN_DEMO.fullmatch(path):
            demos.setdefault(found[1], {})[found[2]] = array
        elif path.startswith("data/"):
            raise InputError(f"It holds {path}, which is in no group data/demo_N.")
    chosen = set(demos)
    if filter_key is not None:
        keys = [path.removeprefix("mask/") for path in stored if path.startswith("mask/")]
        if filter_key not in keys:
            raise InputError(
                f"It has no filter key {filter_key!r}.{suggest(filter_key, keys)} It has {keys}."
            )
        check_room(size_of(mask := stored[f"mask/{filter_key}"]), "Its filter key")
        chosen = set(values_in(mask).astype(str).ravel().tolist())
        if not chosen or not chosen <= demos.keys():
            named = listed(sorted(chosen - demos.keys())) if chosen else "none"
            raise InputError(f"mask/{filter_key} must name demos of the file, and names {named}.")
    order = sorted(chosen, key=lambda name: (int(name.removeprefix("demo_")), name))
    return {name: demos[name] for name in order}


def _used(demo: Stored) -> list[str]:
    return sorted(name for name in demo if name in _STEPS or name.split("/")[0] in _SIDES)


def _check_is_whole(name: str, demo: Stored) -> None:
    groups = {x.split("/")[0] for x in demo}
    if "obs" not in groups and "states" in demo:
        raise InputError(
            "It is a raw file of robomimic's, with a simulator's states and no observations. Its "
            "script dataset_states_to_obs.py writes a file that has them."
        )
    if missing := ["obs"] * ("obs" not in groups) + [x for x in _STEPS if x not in demo]:
        raise InputError(f"data/{name} has no {', '.join(missing)}. It has {listed(demo)}.")


def _length(name: str, demo: Stored, first: str, usual: Stored) -> int:
    """Once the demos are joined, a row too many in one would shift all that follow it."""
    if odd := sorted({*_used(demo)} ^ {*_used(usual)}):
        raise InputError(f"Only one of data/{first} and data/{name} has {listed(odd)}.")
    if not (steps := (demo["actions"].shape or (0,))[0]):
        raise InputError(f"data/{name} has no steps.")
    for key in _used(demo):
        if demo[key].shape != (shape := (steps, *(usual[key].shape or ())[1:])):
            raise InputError(
                f"data/{name} has {steps:,} actions, so its {key} should have the shape {shape}, "
                f"and not {demo[key].shape}."
            )
    return steps


def _joined(name: str, demos: list[Stored], lengths: list[int]) -> np.ndarray:
    """One demo is read at a time, so that images are not held twice."""
    dtype = np.result_type(*{demo[name].dtype for demo in demos})
    joined = np.empty((sum(lengths), *demos[0][name].shape[1:]), dtype)
    for demo, steps, end in zip(demos, lengths, np.cumsum(lengths), strict=True):
        joined[end - steps : end] = values_in(demo[name])
    return joined.astype(str) if dtype.kind == "O" else joined


def _successes(
    dones: np.ndarray, rewards: np.ndarray, last: np.ndarray, ends_are_terminal: Answer
) -> np.ndarray:
    """`dones` marks each step that succeeds, each demo's last, or both. No file says which.

    A demo goes on after a success. One that only stops is no end of the task.
    """
    if ends_are_terminal is True or not dones[last].all():  # Then it does not mark the ends.
        return dones
    succeeds = dones & ~last
    if succeeds.any() and rewards[succeeds].min() > rewards[~dones].max(initial=-np.inf):
        return succeeds | (last & (rewards >= rewards[succeeds].min()))
    succeeds |= last & np.roll(succeeds, 1)
    if ends_are_terminal == "auto" and (doubted := (last & ~succeeds).sum()):
        raise InputError(
            f"In {doubted:,} of its {last.sum():,} demos, dones is set at the last step and not at "
            "the one before, and robomimic may set it there whether or not the task is done. If it "
            "is, set data.limit_is_terminal=true. If the recording only stops, set it to false."
        )
    return succeeds
