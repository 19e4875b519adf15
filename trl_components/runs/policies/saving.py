"""What a policy's file holds."""

from pathlib import Path
from typing import Any

from gymnasium import spaces
from torch import nn

from trl_components import protocols
from trl_components.envs.statistics.records import Statistics, as_tensors
from trl_components.modules.description import describe_network, stock_layers
from trl_components.modules.encoders.base import text_use
from trl_components.modules.heads import ScalarHead, ValueHead
from trl_components.modules.packnet import TaskWeights
from trl_components.runs.files.trees import save_tree
from trl_components.runs.policies.trials import record_trial
from trl_components.spaces import observation_entries, space_to_json
from trl_components.text import Vocabulary
from trl_components.training import roles_of

Tree = dict[str, Any]


def save_policy(
    path: Path,
    actor: nn.Module,
    weights: TaskWeights | None,
    collector: protocols.Collector | None,
    critics: Tree | None,
    statistics: Statistics | None = None,
) -> None:
    """`weights` are those of several tasks. By default they are the actor's own.

    `statistics` are the environment's, if they are known. Those of earlier tasks are in `weights`.
    """
    alone: Tree = {"shared": {}, "owners": {}, "own": [actor.state_dict()], "count": 1}
    packed = dict(weights or alone)
    earlier = packed.pop("statistics", [statistics] * len(packed["own"]))[:-1]
    stored = {
        "actor": describe_network(actor),
        "layers": stock_layers(actor),
        "weights": packed,
        "statistics": as_tensors([*earlier, statistics]),
        "interface": interface_of(actor, collector),
        "critics": critics,
    }
    if stored["actor"] is None and weights is None and collector is not None:
        entries = observation_entries(collector.observation_space, collector.text_key)
        stored["trial"] = record_trial(actor, entries, collector.action_space, collector.vocabulary)
    save_tree(path, stored, main="weights.own.0" if len(packed["own"]) == 1 else "")


def interface_of(actor: nn.Module, collector: protocols.Collector | None = None) -> Tree | None:
    """How raw observations reach the actor: as the collector passed them, or as it declares."""
    if collector is not None:
        sides = collector.observation_space, collector.action_space
        return _interface(*sides, collector.text_key, collector.vocabulary) | {
            "inputs": list(actor.in_keys),  # type: ignore[arg-type]
            "has_info_mask": any(x.kind == "info_mask" for x in getattr(collector, "entries", ())),
        }
    observation_space = getattr(getattr(actor, "encoder", None), "observation_space", None)
    action_space, text = getattr(actor, "action_space", None), text_use(actor)
    if observation_space is None or action_space is None:
        return None
    return _interface(observation_space, action_space, text.key, text.vocabulary)


def _interface(
    observation_space: spaces.Space,
    action_space: spaces.Space,
    text_key: str | None,
    vocabulary: Vocabulary | None,
) -> Tree:
    return {
        "observation_space": space_to_json(observation_space),
        "action_space": space_to_json(action_space),
        "text_key": text_key,
        "vocabulary": vocabulary and vocabulary.state_dict(),
    }


def stored_critics(loss: nn.Module, reward_factor: float) -> Tree:
    """A loss's critics, if it has any, and the factor on the rewards that it was trained on."""
    roles = roles_of(loss)
    critics, scale = roles.critics, reward_factor * float(roles.reward_scale)  # type: ignore[arg-type]
    if not isinstance(critics, protocols.Critic):
        return {"weights": None, "scale": scale}
    layout: Tree = {"network": describe_network(critics), "layers": stock_layers(critics)}
    layout["inputs"] = list(critics.in_keys)
    return {**layout, "weights": critics.state_dict(), "scale": scale, "head": head_of(critics)}


def head_of(critics: nn.Module) -> str | None:
    """What the critics' outputs stand for, in words."""
    heads = [x for x in critics.modules() if isinstance(x, ValueHead) and type(x) is not ScalarHead]
    return repr(heads[0]) if heads else None
