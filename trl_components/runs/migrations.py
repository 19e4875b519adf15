"""Reading what earlier releases stored, as if this one had stored it."""

from pathlib import Path
from typing import Any

from trl_components.runs.files import load_tree, stored_version
from trl_components.runs.folder import RunFolder, from_first_config

Tree = dict[str, Any]


def load_checkpoint(path: Path) -> Tree:
    state = load_tree(path)
    if stored_version(path) == 1:
        state["config"] = from_first_config(state["config"])
        state["clock"]["cpu_s"] = float("nan")  # It was not measured.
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
    return stored


def from_first_checkpoint(folder: RunFolder, actor: Tree | None) -> tuple[Tree | None, Tree | None]:
    """The critics and the vocabulary, which format 1 kept only in its checkpoints."""
    path = folder.newest_checkpoint()
    if path is None:
        return None, None
    state = load_tree(path)
    config, parts = state["config"], state["parts"]
    loss, control = parts["learner"]["loss"], parts.get("control")
    if control and config["control"]["keep"] == "best" and folder.summary.exists():
        # The last rollout comes after the checkpoint, and may have been the best.
        best_step = (folder.read_summary() or {}).get("best_step")
        loss = control["best"] if best_step == control["counters"][2] and control["best"] else loss
    weights = {
        name.partition("qvalue_network.")[2]: tensor
        for name, tensor in loss.items()
        if name.replace("main.", "").startswith("qvalue_network.")
    }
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
