"""The `init_from` setting: starting from the networks, words and statistics of an earlier run."""

import math
import warnings
import weakref
from pathlib import PurePath

import torch
from torch import Tensor, nn

from trl_components.envs.statistics.records import is_partial, names_of
from trl_components.errors import InputError
from trl_components.modules import CategoricalHead
from trl_components.modules.encoders.base import text_use
from trl_components.modules.encoders.pretrained import PretrainedTrunk
from trl_components.modules.packnet import weights_of
from trl_components.runs.files.folder import RunFolder
from trl_components.runs.files.migrations import load_checkpoint, returned_weights
from trl_components.runs.live.parts import Parts
from trl_components.runs.policies.policy import fill, read_policy, stored_statistics
from trl_components.runs.policies.saving import Tree, head_of, interface_of
from trl_components.settings import Settings
from trl_components.spaces import observation_entries, part_of, same_spaces, space_from_json
from trl_components.text import Vocabulary
from trl_components.training import Roles, roles_of
from trl_components.training.targets import copy_to, pairs_of

_started: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def init_from(cfg: Settings) -> str | None:
    """The run to start from, unless this one resumes and has its own weights."""
    folder = getattr(cfg, "init_from", None)
    return None if cfg.has_checkpoint else folder


def take_networks(cfg: Settings, loss: nn.Module) -> None:
    """Only once for a loss, so that new optimisers do not undo its training."""
    roles = roles_of(loss)
    if (folder := init_from(cfg)) is not None and roles.loss not in _started:
        policy = read_policy(folder)
        _check_inputs(folder, policy, roles)
        _check_image_model(folder, policy, roles)
        _check_spaces(folder, policy, None if roles.actor is None else interface_of(roles.actor))
        take_words(policy, text_use(roles.actor).vocabulary)
        _load(folder, policy, loss, roles)
    _started.add(roles.loss)


def take_rest(cfg: Settings, parts: Parts) -> None:
    """What only the parts of a run show. The networks too, if no builder made the learner."""
    if (folder := init_from(cfg)) is not None:
        policy = read_policy(folder)
        _check_spaces(folder, policy, interface_of(parts.policy, parts.collector))
        take_networks(cfg, parts.learner.loss)
        if parts.collector is not None:
            take_words(policy, parts.collector.vocabulary)
        _take_reward_scale(folder, policy, parts)


def _check_inputs(run_dir: str, policy: Tree, roles: Roles) -> None:
    if not (interface := policy["interface"]):
        return
    space = space_from_json(interface["observation_space"])
    every = [entry.key for entry in observation_entries(space, interface["text_key"])]
    sides = {"actor": (interface, roles.actor), "critic": (policy["critics"] or {}, roles.critics)}
    for name, (stored, network) in sides.items():
        both = stored.get("inputs"), getattr(network, "in_keys", None)
        theirs, ours = ([x for x in keys or () if x in every] for keys in both)
        if theirs and ours and theirs != ours:
            reorder = "Give the entries of the environment's observation space that order."
            raise InputError(
                f"In init_from={run_dir} the {name} reads {theirs}, and here it reads {ours}. "
                + (reorder if set(theirs) == set(ours) else f"Give {name}.inputs as that run did.")
            )


def _check_image_model(run_dir: str, policy: Tree, roles: Roles) -> None:
    """Two models of one architecture would take each other's weights."""
    if policy["actor"] is None:
        return
    networks = filter(None, (policy["actor"], (policy["critics"] or {}).get("network")))
    trunks = (network["encoder"]["trunk"] for network in networks)
    theirs = [trunk["name"] for trunk in trunks if isinstance(trunk, dict)]
    ours = [x.blueprint["name"] for x in roles.loss.modules() if isinstance(x, PretrainedTrunk)]
    if {PurePath(name).name for name in ours} != {PurePath(name).name for name in theirs}:
        name = next(iter(theirs), "null")
        raise InputError(f"init_from={run_dir} has images.model={name}. Give the same here.")


def _check_spaces(run_dir: str, policy: Tree, interface: Tree | None) -> None:
    if interface is None or (stored := policy["interface"]) is None:
        return
    theirs, ours = (
        (space_from_json(each["observation_space"]), space_from_json(each["action_space"]))
        for each in (stored, interface)
    )
    if "inputs" not in interface:  # It has only what the actor reads.
        theirs = part_of(theirs[0], stored.get("inputs", ()), stored["text_key"]), theirs[1]
    if not same_spaces(theirs, ours):
        raise InputError(
            f"init_from={run_dir} was trained on other spaces. It observes {theirs[0]} and acts in "
            f"{theirs[1]}, and this run has {ours[0]} and {ours[1]}."
        )


def take_words(policy: Tree, vocabulary: Vocabulary | None) -> None:
    stored = policy["interface"]
    if vocabulary is not None and stored and stored["vocabulary"]:
        vocabulary.go_on_from(stored["vocabulary"])


def _take_reward_scale(run_dir: str, policy: Tree, parts: Parts) -> None:
    """Critics keep their meaning only if rewards are scaled as they were."""
    path, scaler = RunFolder(run_dir).newest_checkpoint(), parts.reward_scaler
    stored = load_checkpoint(path)["parts"].values() if path and scaler else ()
    states = [part["rewards"] for part in stored if "storage" in part and "rewards" in part]
    if scaler and states:
        scaler.go_on_from(states[0])
    loss, statistics = parts.learner.loss, parts.statistics() or []
    scale = float(roles_of(loss).reward_scale) * (scaler.factor if scaler else 1.0)  # type: ignore[arg-type]
    critics, trained = policy["critics"], stored_statistics(policy)
    is_known = trained is not None and not is_partial(trained)
    is_other = is_known and names_of(trained or [], "rewards") != names_of(statistics, "rewards")
    is_rescaled = critics and not math.isclose(critics["scale"], scale, rel_tol=0.05)
    if is_other or is_rescaled or (scaler and not states):
        warnings.warn(
            f"init_from={run_dir} scaled its rewards differently, so its critics start wrong.",
            stacklevel=1,
        )


@torch.no_grad()
def _load(run_dir: str, policy: Tree, loss: nn.Module, roles: Roles) -> None:
    """The run's policy and critics, and the rest of the loss in its newest checkpoint.

    Of a wrapper, only the parameters are taken. Targets start as copies.
    A frozen scalar, such as a fixed temperature, keeps its value.
    """
    folder, actor, critics = RunFolder(run_dir), roles.actor, roles.critics
    if (path := folder.newest_checkpoint()) is None:
        raise InputError(f"init_from={run_dir} has no checkpoint to take the critics from.")
    what = (
        f"init_from={run_dir} has other networks. Use its recipe and the settings of its networks"
    )
    # The policy's file has the networks that the run returned, which may be its best.
    done: list[nn.Module] = []
    if actor is not None and actor in roles.loss.modules():
        fill(actor, weights_of(policy["weights"], None), policy["layers"], what)
        done.append(actor)
    if critics is not None and (kept := policy["critics"]) and kept["weights"]:
        kept = _freeing_support(kept, critics)
        if kept.get("head") != head_of(critics):
            raise InputError(f"{what}: its head is {kept.get('head')}, not {head_of(critics)}.")
        fill(critics, kept["weights"], kept["layers"], what)
        done.append(critics)
    fixed = [x for x in roles.loss.parameters() if not x.ndim and not x.requires_grad]
    copies = [copy for copy, _ in pairs_of(roles.targets)]
    skipped = {x.data_ptr() for x in (*fixed, *copies)}.union(*map(_addresses, done))
    needed, missing = set() if critics is None else _addresses(critics), []
    checkpoint, inner = load_checkpoint(path), set(roles.loss.parameters())
    outer = {name: x for name, x in loss.named_parameters() if x not in inner}
    for own, is_inner in ((roles.loss.state_dict(), True), (outer, False)):
        stored = returned_weights(folder, checkpoint, inner=is_inner)
        for name, tensor in own.items():
            if not isinstance(tensor, Tensor) or tensor.data_ptr() in skipped:
                continue
            if name in stored and stored[name].shape == tensor.shape:
                tensor.copy_(stored[name])
            elif (is_inner and name in stored) or tensor.data_ptr() in needed:
                raise InputError(f"{what}: {name} does not fit.")
            else:
                missing.append(name)
    if missing:
        names = ", ".join(missing)
        warnings.warn(f"init_from={run_dir} has no {names}, which starts anew.", stacklevel=1)
    copy_to(roles.targets)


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


def _addresses(network: nn.Module) -> set[int]:
    return {x.data_ptr() for x in network.state_dict().values() if isinstance(x, Tensor)}
