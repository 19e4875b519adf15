"""The replay that a run folder holds."""

from collections.abc import Collection
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from gymnasium import Space, spaces

from trl_components.data.storage.columns import DONE, TRAJ_IDS
from trl_components.datasets.arrays import SIDES, Arrays, check_room, from_columns, name_of
from trl_components.envs.make import is_atari
from trl_components.envs.statistics.normalizers import RAW_REWARD, RAW_SIDES, UNSCALED, flag_of
from trl_components.envs.statistics.records import (
    Statistics,
    as_arrays,
    in_words,
    names_of,
    scaled_kinds,
)
from trl_components.errors import InputError
from trl_components.modules.encoders.sentences import vocabulary_from
from trl_components.protocols import Learnt
from trl_components.rounding import has_blurred_column
from trl_components.runs.files.folder import RunFolder
from trl_components.runs.files.migrations import Tree, load_checkpoint
from trl_components.runs.policies.policy import read_policy, stored_statistics
from trl_components.spaces import Entry, observation_entries, space_from_json
from trl_components.tensordicts import path_of
from trl_components.text import Vocabulary


class Replay(NamedTuple):
    arrays: Arrays
    observation_space: Space
    action_space: Space


def read_replay(run_dir: Path, scaled: Collection[Learnt] = ()) -> Replay:
    """That of the newest checkpoint, over all of the run's processes.

    Observations and rewards are from before the environment's normalisers, unless `scaled` names
    them.
    """
    files, interface = _shards(run_dir), read_policy(run_dir)["interface"]
    if not files or interface is None:
        raise InputError(f"{run_dir} has no checkpoint, or did not store its spaces.")
    sides = [space_from_json(interface[f"{name}_space"]) for name in ("observation", "action")]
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
    statistics = replay_statistics(run_dir)
    return unscaled(Replay(arrays, *sides), statistics, interface["text_key"], scaled)


def is_switched_on(run_dir: Path, setting: Literal["clip_rewards", "life_loss_terminal"]) -> bool:
    """Whether the run did that to the steps of its replay."""
    config = RunFolder(run_dir).read_config()
    value = config.get(setting, False)
    if setting == "clip_rewards" and value != "auto":
        return bool(value)
    return bool(value) and is_atari(config.get("env", {}).get("id") or "")


def in_whole_episodes(run_dir: Path) -> np.ndarray:
    """Which of `read_replay`'s rows are of an episode that is there from its start to its end."""
    return np.concatenate([_whole_in(load_checkpoint(file)) for file in _shards(run_dir)])


def _whole_in(checkpoint: Tree) -> np.ndarray:
    storage, config = checkpoint["parts"]["replay"]["storage"], checkpoint["config"]
    columns = {tuple(path): column[: storage["size"]] for path, column in storage["columns"]}
    ids, done = (np.roll(columns[x].numpy().ravel(), -storage["head"]) for x in (TRAJ_IDS, DONE))
    whole = set(ids[done])
    if storage["head"] < storage["size"]:
        # The oldest rows are gone. Each episode that lost its start is in the next two rounds.
        steps = config.get("round_steps", 1) + config.get("env", {}).get("num_envs", 1)
        whole -= set(ids[: 2 * steps])
    return np.isin(np.sort(ids), list(whole))


def _shards(run_dir: Path) -> list[Path]:
    """The newest checkpoint's file for each process."""
    first = RunFolder(run_dir).newest_checkpoint()
    return [] if first is None else sorted(first.parent.glob(f"{first.stem}*.safetensors"))


def replay_statistics(run_dir: Path) -> Statistics:
    """What the environment's normalisers had learnt when the newest checkpoint was taken."""
    path = RunFolder(run_dir).newest_checkpoint()
    parts = {} if path is None else load_checkpoint(path)["parts"]
    statistics = as_arrays(parts.get("collector", {}).get("statistics", []))
    if any(layer["values"] == {} for layer in statistics):  # Format 2 has them with the policy.
        others = [layer for layer in statistics if layer["values"]]
        return [*(stored_statistics(read_policy(run_dir)) or ()), *others]
    return statistics


def unscaled(
    replay: Replay, statistics: Statistics, text_key: str | None, scaled: Collection[Learnt] = ()
) -> Replay:
    """With what a collector noted in info in the place of what the normalisers made of it."""
    arrays, space = replay.arrays, replay.observation_space
    prefix = f"infos/{UNSCALED}/"
    noted = {name: arrays.pop(name) for name in list(arrays) if name.startswith(prefix)}
    entries = observation_entries(space, text_key)
    places: dict[Learnt, dict[str, tuple[str, ...]]] = {
        "rewards": {"rewards": RAW_REWARD},
        "observations": {
            name_of(side, entry): (*group, *path_of(entry.key))
            for entry in entries
            for side, group in RAW_SIDES.items()
        },
    }
    for kind in (kind for kind in scaled_kinds(statistics) if kind not in scaled):
        found = {name: x for name, x in places[kind].items() if _in_infos(x) in noted}
        if not found or not all(noted[_in_infos(flag_of(x))].all() for x in found.values()):
            raise InputError(
                f"These steps hold their {kind} only as {in_words(names_of(statistics, kind))} "
                "scaled them at the time. Either an earlier release stored them, and new episodes "
                "will do (the dataset command's --episodes), or they get another shape or name on "
                "the way. A run with the same normalisers can take them as data.source."
            )
        unknown = [x["name"] for x in statistics if x["values"] is None and x["scalings"] is None]
        if kind == "observations" and unknown:
            raise InputError(
                f"These steps have raw observations only from before {in_words(unknown)}, which "
                "may hide or change them. Put it inside the normaliser, or let it declare "
                "observation_scaling(). A run with the same wrappers can take them as data.source."
            )
        if any(has_blurred_column(noted[_in_infos(path)]) for path in found.values()):
            raise InputError(
                f"The raw {kind} of these steps are stored in float32, and are so large that it "
                "has lost their small differences. Subtract an offset inside the normaliser. A "
                "run with the same normalisers can take the steps as data.source."
            )
        arrays |= {name: noted[_in_infos(path)] for name, path in found.items()}
        for entry in (x for x in entries if name_of("observations", x) in found):
            space = _unbounded(space, entry.path)
    return Replay(arrays, space, replay.action_space)


def _in_infos(path: tuple[str, ...]) -> str:
    return "/".join(["infos", *path])


def _unbounded(space: Any, path: tuple) -> Space:
    """The bounds of the entry at `path` were those of scaled values."""
    if not path:
        return spaces.Box(-np.inf, np.inf, space.shape, np.float32)
    is_dict = isinstance(space, spaces.Dict)
    parts: dict = dict(space.items() if is_dict else enumerate(space))
    parts[path[0]] = _unbounded(parts[path[0]], path[1:])
    return spaces.Dict(list(parts.items())) if is_dict else spaces.Tuple(parts.values())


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
    frames = [2 * columns[path_of(x.key)].size * pool["frames"][0].nbytes for x, pool in pools]
    check_room(sum(frames) + sum(column.nbytes for column in columns.values()), file)
    vocabulary = Vocabulary()
    if "collector" in parts:
        vocabulary = vocabulary_from(parts["collector"]["vocabulary"])
    arrays = from_columns(
        columns, np.roll(np.arange(storage["size"]), -storage["head"]), entries, vocabulary
    )
    for entry, pool in pools:
        for name in (name_of(side, entry) for side in SIDES):
            arrays[name] = pool["frames"].numpy()[arrays[name] % pool["counters"][0]]
    return arrays
