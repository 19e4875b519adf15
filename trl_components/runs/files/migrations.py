"""Reading what earlier releases stored, as if this one had stored it."""

import re
from pathlib import Path
from typing import Any

from trl_components.envs.statistics.records import UNRECORDED
from trl_components.runs.files.folder import RunFolder, from_first_config, from_second_config
from trl_components.runs.files.trees import load_tree, stored_version

Tree = dict[str, Any]
_CHANNELS = {"auto": "by_last_three", "last": 1}


def load_checkpoint(path: Path) -> Tree:
    state = load_tree(path)
    if stored_version(path) == 1:
        state["config"] = from_first_config(state["config"])
        state["clock"]["cpu_s"] = float("nan")  # It was not measured.
    if stored_version(path) <= 2:
        state["config"] = from_second_config(state["config"])
        _name_statistics(state["parts"])
        learner = state["parts"]["learner"]  # Each wrapper held its inner loss as `main`.
        wrappers = (re.findall(r"^(?:main\.)*", name)[0] for name in learner["loss"])
        learner["inner_loss"] = max(wrappers, key=len).rstrip(".")
    return state


def load_stored_policy(path: Path) -> Tree:
    stored = load_tree(path)
    if stored_version(path) == 1:
        actor = stored["actor"]
        interface = actor and {
            "observation_space": actor["observation_space"],
            "action_space": actor["action_space"],
            "text_key": actor["encoder"]["text_key"],
            "vocabulary": actor["encoder"]["vocabulary"],
        }
        stored |= {"layers": None, "interface": interface, "critics": None, "in_checkpoint": True}
    if stored_version(path) <= 2:
        learnt = (stored["interface"] or {}).pop("observation_statistics", None)
        layers = [*(_layer("observations", values) for values in learnt or ()), UNRECORDED]
        last = None if learnt is None else layers
        for network in filter(None, (stored["actor"], (stored["critics"] or {}).get("network"))):
            # An image had three axes of its own at most, and "last" was its colours alone.
            channels = network["encoder"].get("channels", "auto")
            network["encoder"]["channels"] = _CHANNELS.get(channels, channels)
        # Of several tasks, only the last one's were kept.
        stored["statistics"] = [None] * (len(stored["weights"]["own"]) - 1) + [last]
    return stored


def _layer(kind: str, values: Tree) -> Tree:
    """One of Gymnasium's normalisers, which were all that format 2 knew."""
    name = "NormalizeReward" if kind == "rewards" else "NormalizeObservation"
    known = {"name": name, "learns_from": [kind], "is_fixed": False, "values": values}
    return {**known, "scalings": {} if kind == "rewards" else None}


def _name_statistics(parts: Tree) -> None:
    """Format 2 listed the normalisers' states without names, and only as episodes began."""
    for part in (part for part in parts.values() if isinstance(part, dict)):
        if {"packnet", "finished", "returns"} <= part.keys():
            part["statistics"] = [None] * len(part["returns"])
        episodes = part.get("episodes")
        if not (isinstance(episodes, dict) and "records" in episodes):
            continue
        records = episodes["records"] or [episodes]
        first = records[0].get("normalizers", [])
        # Without values, a collector takes those that playing its episode again arrives at.
        part["statistics"] = [
            _layer("rewards", {k: x for k, x in values.items() if k != "sum"})
            if "sum" in values
            else _layer("observations", {})
            for values in first
        ] + [UNRECORDED]
        for record in filter(None, [*records, *(x.get("before") for x in records)]):
            record["normalizers"] = [
                ("NormalizeReward" if "sum" in values else "NormalizeObservation", values)
                for values in record.get("normalizers", [])
            ]


def from_first_checkpoint(folder: RunFolder, actor: Tree | None) -> tuple[Tree | None, Tree | None]:
    """The critics and the vocabulary, which format 1 kept only in its checkpoints."""
    path = folder.newest_checkpoint()
    if path is None:
        return None, None
    state = load_checkpoint(path)
    config, parts, loss = state["config"], state["parts"], returned_weights(folder, state)
    inside = {name.partition(".")[::2]: tensor for name, tensor in loss.items()}
    weights = {name: x for (child, name), x in inside.items() if child == "qvalue_network"}
    critics = None
    if weights and "critic" in config:
        layers = {"hidden": config["hidden"], "layer_norm": config["critic"]["layer_norm"]}
        options = {"members": config["critic"]["members"], **layers}
        # A user's script may have built any critics.
        known = actor is not None and "script" not in config
        network = {**(actor or {}), "kind": "critics", "options": options} if known else None
        critics = {"network": network, "layers": None, "weights": weights}
        critics["scale"] = config["reward_scale"]
    return critics, parts["collector"].get("vocabulary")


def returned_weights(folder: RunFolder, checkpoint: Tree, inner: bool = True) -> Tree:
    """The (inner) loss's state that goes with the stored policy: the best, if the run kept that."""
    parts, keep = checkpoint["parts"], checkpoint["config"].get("control", {}).get("keep")
    control, best_step = parts.get("control"), (folder.read_summary() or {}).get("best_step")
    # The last rollout comes after the checkpoint, and may have been the best.
    is_earlier = control and control["best"] and best_step == control["counters"][2]
    state = control["best"] if is_earlier and keep == "best" else parts["learner"]["loss"]
    place = f"{parts['learner']['inner_loss']}.".lstrip(".") if inner else ""
    return {name.removeprefix(place): x for name, x in state.items() if name.startswith(place)}


def rename_offline_snapshots(folder: RunFolder) -> None:
    """Of a run without steps. Format 2 named them by updates as if those were steps."""
    for count in folder.snapshots_at():
        if count and stored_version(path := folder.snapshot(count)) <= 2:
            path.rename(folder.snapshot(count, "update"))
