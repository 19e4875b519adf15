"""Describing the library's own networks as plain data, and building them again from it."""

import dataclasses
from typing import Any

import torch
from torch import nn

from trl_components.errors import InputError
from trl_components.graphs.internals import has_hooks
from trl_components.modules.actors import DeterministicActor, SquashedGaussianActor, only_chooses
from trl_components.modules.backbones import BatchNormBackbone, PlainBackbone, ResidualBackbone
from trl_components.modules.choice_actor import ChoiceActor
from trl_components.modules.critics import CriticEnsemble
from trl_components.modules.encoders.base import Encoder
from trl_components.modules.encoders.memory import MemoryEncoder
from trl_components.modules.encoders.observation import ObservationEncoder
from trl_components.modules.heads import CategoricalHead, QuantileHead, ScalarHead
from trl_components.modules.iql import GaussianActor
from trl_components.modules.q_network import QNetwork
from trl_components.modules.rainbow import RainbowNetwork
from trl_components.modules.td7 import EmbeddingBackbone
from trl_components.spaces import space_from_json, space_to_json

Description = dict[str, Any]
"""`kind`, a name in `_KINDS`, and `options`, its arguments, which may be descriptions too."""

# The names are in stored policies, so they never change. With each class, what reads its arguments.
_KINDS: dict[str, tuple[type, Any]] = {
    "squashed_gaussian": (
        SquashedGaussianActor,
        lambda x: {"backbone": x.backbone, "min_log_std": x.min_log_std},
    ),
    "choices": (ChoiceActor, lambda x: {"backbone": x.backbone, "min_log_std": x.min_log_std}),
    "q_network": (QNetwork, lambda x: {"backbone": x.backbone, "dueling": x.dueling}),
    "gaussian": (GaussianActor, lambda x: {"backbone": x.backbone, "min_log_std": x.min_log_std}),
    "deterministic": (DeterministicActor, lambda x: {"backbone": x.backbone}),
    "rainbow": (
        RainbowNetwork,
        lambda x: {
            **{"hidden": x.hidden, "activation": x.activation, "backbone": x.backbone},
            **{"atoms": x.head.size, "v_min": x.head.v_min, "v_max": x.head.v_max},
            "fine": x.head.fine,
        },
    ),
    "critics": (
        CriticEnsemble,
        lambda x: {"members": x.members, "backbone": x.backbone, "head": x.head},
    ),
    "plain": (PlainBackbone, dataclasses.asdict),
    "batch_norm": (BatchNormBackbone, dataclasses.asdict),
    "residual": (ResidualBackbone, dataclasses.asdict),
    "embedding": (EmbeddingBackbone, dataclasses.asdict),
    "scalar": (ScalarHead, lambda x: {"loss_function": x.loss_function}),
    "categorical": (
        CategoricalHead,
        lambda x: {"atoms": x.size, "v_min": x.v_min, "v_max": x.v_max, "fine": x.fine},
    ),
    "quantile": (QuantileHead, lambda x: {"quantiles": x.size}),
}
_SLOTS = ("backbone", "head")


class _ForeignPart(Exception):
    pass


def describe_network(network: nn.Module) -> Description | None:
    """What `build_network` needs, or None if that would not give the same network."""
    try:
        description = _describe(network)
    except _ForeignPart:
        return None
    encoder = network.encoder
    if type(encoder) is MemoryEncoder:
        description["memory"], encoder = encoder.size, encoder.inner
    if type(encoder) is not ObservationEncoder:
        return None
    is_changed = description["kind"] != "critics" and not only_chooses(network)
    if is_changed or any(map(has_hooks, network.modules())):
        return None
    description |= {
        "action_space": space_to_json(network.action_space),
        "observation_space": space_to_json(encoder.observation_space),
        "encoder": encoder.describe(),
    }
    # A user may have swapped a layer, say ReLU for Tanh, which the weights would not show.
    return description if _layers(build_network(description)) == _layers(network) else None


def build_network(description: Description) -> nn.Module:
    with torch.random.fork_rng(devices=[]):
        space = space_from_json(description["observation_space"])
        encoder: Encoder = ObservationEncoder.from_description(space, description["encoder"])
        action_space = space_from_json(description["action_space"])
        if "memory" in description:
            encoder = MemoryEncoder(encoder, action_space, size=description["memory"])
        return _build(description, encoder, action_space)


def stock_layers(network: nn.Module) -> list[list[str]]:
    """The place and the class of each of torch's own layers. Weights do not show an activation."""
    return [
        [name, type(layer).__name__]
        for name, layer in network.named_modules(remove_duplicate=False)
        if type(layer).__module__.startswith("torch.nn.")
        and not any(True for _ in layer.children())
    ]


def _describe(part: object) -> Description:
    for kind, (cls, read) in _KINDS.items():
        if type(part) is cls:
            options = read(part)
            options |= {n: _describe(options[n]) for n in _SLOTS if options.get(n) is not None}
            return {"kind": kind, "options": options}
    raise _ForeignPart


def _build(description: Description, *arguments: object) -> Any:
    if description["kind"] not in _KINDS:
        raise InputError(
            f"Unknown kind of network {description['kind']!r}. Upgrade trl-components."
        )
    options = dict(description["options"])
    options |= {name: _build(options[name]) for name in _SLOTS if options.get(name) is not None}
    return _KINDS[description["kind"]][0](*arguments, **options)


def _layers(network: nn.Module) -> list[tuple]:
    return [(name, type(layer), layer.extra_repr()) for name, layer in network.named_modules()]
