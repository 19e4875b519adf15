"""Starting a loss from the networks of an earlier run."""

import math
import re
import warnings
from pathlib import Path

import torch
from gymnasium import Space
from torch import Tensor, nn

from trl_components.data import RewardScaler
from trl_components.envs.statistics.records import Statistics, is_partial, names_of
from trl_components.errors import InputError
from trl_components.modules.encoders.base import text_use
from trl_components.modules.heads import CategoricalHead
from trl_components.modules.packnet import weights_of
from trl_components.runs.files.folder import RunFolder
from trl_components.runs.files.migrations import returned_weights
from trl_components.runs.files.trees import load_tree
from trl_components.runs.policies.policy import fill, read_policy, stored_statistics
from trl_components.runs.policies.saving import Tree, head_of, stored_critics
from trl_components.spaces import observation_entries, space_from_json
from trl_components.text import Vocabulary
from trl_components.training.groups import actor_of, critics_of, innermost


def same_spaces(first: tuple[Space, Space], second: tuple[Space, Space]) -> bool:
    """Whether one network serves both (observation, action) pairs. Observed bounds may differ."""

    def layout(space: Space) -> list[tuple]:
        entries = observation_entries(space)
        return [(entry.key, entry.kind == "text" or entry.space.shape) for entry in entries]

    return layout(first[0]) == layout(second[0]) and first[1] == second[1]


def check_spaces(run_dir: str | Path, interface: Tree) -> None:
    if (stored := read_policy(run_dir)["interface"]) is None:
        return
    theirs, ours = (
        (space_from_json(each["observation_space"]), space_from_json(each["action_space"]))
        for each in (stored, interface)
    )
    if not same_spaces(theirs, ours):
        raise InputError(
            f"init_from={run_dir} was trained on other spaces. It observes {theirs[0]} and acts in "
            f"{theirs[1]}, and this environment has {ours[0]} and {ours[1]}."
        )


def take_words(run_dir: str | Path, vocabulary: Vocabulary | None) -> None:
    """Give the run's words their ids. Words that were added after them, as by data, stay."""
    stored = read_policy(run_dir)["interface"]
    if vocabulary is None or not stored or not stored["vocabulary"]:
        return
    theirs, ours = stored["vocabulary"], vocabulary.state_dict()["words"]
    is_extended = ours[: len(theirs["words"])] == theirs["words"]
    vocabulary.load_state_dict({**theirs, "words": ours} if is_extended else theirs)


def go_on_scaling(scaler: RewardScaler, state: Tree) -> None:
    """Take another scaler's statistics, without its open episodes."""
    scaler.load_state_dict({**state, "returns": torch.zeros(0)})


def take_reward_scale(
    run_dir: str | Path, loss: nn.Module, scaler: RewardScaler | None, statistics: Statistics
) -> None:
    """Critics keep their meaning only if rewards are scaled as they were.

    `statistics` are those of the new environment.
    """
    path = RunFolder(run_dir).newest_checkpoint()
    parts = load_tree(path)["parts"].values() if path and scaler else ()
    states = [part["rewards"] for part in parts if "storage" in part and "rewards" in part]
    if scaler and states:
        go_on_scaling(scaler, states[0])
    policy, scale = read_policy(run_dir), stored_critics(loss, scaler.factor if scaler else 1.0)
    critics, trained = policy["critics"], stored_statistics(policy)
    is_known = trained is not None and not is_partial(trained)
    is_other = is_known and names_of(trained or [], "rewards") != names_of(statistics, "rewards")
    is_rescaled = critics and not math.isclose(critics["scale"], scale["scale"], rel_tol=0.05)
    if is_other or is_rescaled or (scaler and not states):
        warnings.warn(
            f"init_from={run_dir} scaled its rewards differently, so its critics start wrong.",
            stacklevel=1,
        )


@torch.no_grad()
def warm_start(run_dir: str | Path, loss: nn.Module) -> None:
    """Load the run's policy and critics, and the rest of its newest checkpoint's main loss.

    Targets start as copies. A frozen scalar, such as a fixed temperature, keeps its value.
    """
    main, policy = innermost(loss), read_policy(run_dir)
    path = RunFolder(run_dir).newest_checkpoint()
    if path is None:
        raise InputError(f"init_from={run_dir} has no checkpoint to take the critics from.")
    stored = _unwrapped(returned_weights(RunFolder(run_dir), load_tree(path)))
    own = {name: x for name, x in main.state_dict().items() if isinstance(x, Tensor)}
    fixed = {name for name, x in main.named_parameters() if not x.ndim and not x.requires_grad}
    actor, critics = (_child(main, name) for name in (actor_of(main), critics_of(main)))
    what = (
        f"init_from={run_dir} has other networks. Use its recipe and the settings of its networks"
    )
    if actor is not None:
        fill(actor, weights_of(policy["weights"], None), policy["layers"], what)
        take_words(run_dir, text_use(actor).vocabulary)
    if critics is not None and (kept := policy["critics"]) and kept["weights"]:
        kept = _freeing_support(kept, critics)
        if kept.get("head") != head_of(critics):
            raise InputError(f"{what}: its head is {kept.get('head')}, not {head_of(critics)}.")
        fill(critics, kept["weights"], kept["layers"], what)
    else:
        critics = None
    # The policy's file has the networks that the run returned, which may be its best.
    loaded = {x.data_ptr() for net in (actor, critics) if net is not None for x in _tensors(net)}
    targets = [name for name in own if re.match(r"target_\w+_params\b", name)]
    for name, tensor in own.items():
        if name in fixed or name in targets or tensor.data_ptr() in loaded:
            continue
        if name in stored and stored[name].shape == tensor.shape:
            tensor.copy_(stored[name])
        elif name in stored or name.startswith(f"{critics_of(main)}."):
            raise InputError(f"{what}: {name} does not fit.")
        else:
            warnings.warn(f"init_from={run_dir} has no {name}, which starts anew.", stacklevel=1)
    for name, target in main.named_children():
        if re.fullmatch(r"target_\w+_params", name):
            target.data.update_(getattr(main, name.removeprefix("target_")).data)  # type: ignore[union-attr,operator]


def _freeing_support(kept: Tree, critics: nn.Module) -> Tree:
    """A support that grows can start from a fixed one that is centred on zero."""
    head = (kept["network"] or {}).get("options", {}).get("head")
    if not head or head["kind"] != "categorical":
        return kept
    atoms, v_min, v_max = (head["options"][name] for name in ("atoms", "v_min", "v_max"))
    growing = head_of(CategoricalHead(atoms, "auto", "auto"))
    if head_of(critics) != growing or v_max == "auto" or v_min != -v_max:
        return kept
    weights = {**kept["weights"], "head.reach": torch.tensor(float(v_max))}
    return {**kept, "head": growing, "weights": weights}


def _child(loss: nn.Module, name: str | None) -> nn.Module | None:
    """None also for TorchRL's own losses, whose networks are not their children."""
    return loss._modules.get(name or "")


def _tensors(network: nn.Module) -> list[Tensor]:
    return [x for x in network.state_dict().values() if isinstance(x, Tensor)]


def _unwrapped(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    return {re.sub(r"^(main\.)+", "", name): value for name, value in weights.items()}
