"""Describing the library's own actors as plain data, and building them again from it."""

from typing import Any

import torch
from gymnasium import spaces
from torch import nn

from trl_components.errors import InputError
from trl_components.modules.actors import Actor, DeterministicActor, SquashedGaussianActor
from trl_components.modules.encoders import ObservationEncoder
from trl_components.modules.rainbow import RainbowNetwork
from trl_components.spaces import action_bounds, space_from_json, space_to_json

# These names are in stored policies, so they never change.
_ACTORS: dict[str, Any] = {
    "squashed_gaussian": SquashedGaussianActor,
    "deterministic": DeterministicActor,
    "rainbow": RainbowNetwork,
}


def describe_actor(actor: Any) -> dict[str, Any] | None:
    """What `build_actor` needs, or None if that would not give the same network."""
    kind = next((name for name, cls in _ACTORS.items() if type(actor) is cls), None)
    if kind is None or type(actor.encoder) is not ObservationEncoder:
        return None
    action_space = actor.action_space
    if not isinstance(action_space, spaces.Space):
        low, high = action_bounds(action_space)
        action_space = spaces.Box(low.numpy(), high.numpy())
    description = {
        "kind": kind,
        "options": actor.options,
        "action_space": space_to_json(action_space),
        "observation_space": space_to_json(actor.encoder.observation_space),
        "encoder": actor.encoder.describe(),
    }
    # A user may have swapped a layer, say ReLU for Tanh, which the weights would not show.
    return description if _layers(build_actor(description)) == _layers(actor) else None


def build_actor(description: dict[str, Any]) -> Actor:
    if description["kind"] not in _ACTORS:
        raise InputError(f"Unknown kind of policy {description['kind']!r}. Upgrade trl-components.")
    with torch.random.fork_rng(devices=[]):
        space = space_from_json(description["observation_space"])
        encoder = ObservationEncoder.from_description(space, description["encoder"])
        action_space = space_from_json(description["action_space"])
        return _ACTORS[description["kind"]](encoder, action_space, **description["options"])


def _layers(network: nn.Module) -> list[tuple]:
    return [(name, type(layer), layer.extra_repr()) for name, layer in network.named_modules()]
