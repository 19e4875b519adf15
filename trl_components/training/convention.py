"""TorchRL's names for the parts of a loss. Nothing else in the library looks at such a name.

Its losses hold a network `x` apart from their children, its weights as the child `x_params`, and
those of its target as `target_x_params`. `add_target` uses the last name too.
"""

import re
from collections.abc import Iterator

import numpy as np
import torch
from gymnasium.spaces import Box
from tensordict import TensorDictParams
from torch import Tensor, nn
from torchrl.data import Composite
from torchrl.objectives import LossModule

from trl_components import protocols
from trl_components.spaces import Space

Found = tuple[nn.Module | None, nn.Module | None]
"""A network, and the module that holds the weights which the loss trains it with."""

_TARGET = re.compile(r"target_(\w+)_params")


def wrapped_by(loss: nn.Module) -> nn.Module | None:
    inner = dict(loss.named_children()).get("main")
    return inner if hasattr(inner, "tensor_keys") or hasattr(inner, "roles") else None


def actor_of(loss: nn.Module) -> Found:
    """`actor_network`, or else the one child that acts and trains."""
    actors = [x for x in loss.children() if isinstance(x, protocols.Actor)]
    acting: list[nn.Module] = [x for x in actors if "action" in x.out_keys]
    return _found(loss, "actor_network", list(filter(_trains, acting)) or acting)


def critics_of(loss: nn.Module) -> Found:
    """`qvalue_network`, or else the one trained child that is a `protocols.Critic`."""
    trained = filter(_trains, loss.children())
    return _found(loss, "qvalue_network", [x for x in trained if isinstance(x, protocols.Critic)])


def _trains(network: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in network.parameters())


def _found(loss: nn.Module, name: str, candidates: list[nn.Module]) -> Found:
    network = getattr(loss, name, candidates[0] if len(candidates) == 1 else None)
    return network, dict(loss.named_children()).get(f"{name}_params", network)


def temperature_of(loss: nn.Module) -> Tensor | None:
    return dict(loss.named_parameters(recurse=False)).get("log_alpha")


def reward_scale_of(loss: nn.Module) -> float | Tensor:
    return getattr(loss, "reward_scale", 1.0)


def targets_of(loss: nn.Module) -> Iterator[tuple[nn.Module, nn.Module]]:
    """The weights that each target follows, and its own."""
    children = dict(loss.named_children())
    for name, copy in children.items():
        if found := _TARGET.fullmatch(name):
            yield children.get(f"{found[1]}_params", getattr(loss, found[1], None)), copy  # type: ignore[misc]


def targets_in(loss: nn.Module) -> list[tuple[nn.Module, nn.Module]]:
    """Also those of the losses inside it."""
    return [pair for x in loss.modules() if isinstance(x, LossModule) for pair in targets_of(x)]


def loose_targets_of(loss: nn.Module) -> list[nn.Module]:
    """Further networks that are named as targets. Nothing says what they follow."""
    named = {name: x for name, x in loss.named_children() if "target" in name}
    return [x for name, x in named.items() if not _TARGET.fullmatch(name) and [*x.parameters()]]


def mark_targets_as_moved(loss: nn.Module) -> None:
    """As TorchRL's own updaters do. Otherwise its losses warn that nothing moves their targets."""
    for inner in (x for x in loss.modules() if isinstance(x, LossModule)):
        inner._has_update_associated.update(dict.fromkeys(inner._has_update_associated, True))


def separate_weights_in(network: nn.Module) -> Iterator[tuple[nn.Module, TensorDictParams]]:
    """Each network that a loss in here runs with other tensors than its own, and those tensors."""
    for loss in network.modules():
        for name, weights in loss.named_children():
            apart = vars(loss).get(name.removeprefix("target_").removesuffix("_params"))
            if isinstance(weights, TensorDictParams) and isinstance(apart, nn.Module):
                yield apart, weights


def takes_n_steps(loss: nn.Module) -> bool:
    """Whether it discounts by a sample's `steps_to_next_obs`, as TorchRL's value estimators do."""
    has_estimator = getattr(loss, "default_value_estimator", None) is not None
    return getattr(loss, "takes_n_steps", has_estimator)


def action_space_of(actor: nn.Module | None) -> Space | None:
    """Our actors have an `action_space`, and TorchRL's a `spec`, whose entries may be None."""
    for found in (getattr(actor, "action_space", None), getattr(actor, "spec", None)):
        is_empty = isinstance(found, Composite) and all(x is None for x in found.values(True, True))
        if isinstance(found, Space) and not is_empty:
            return found
    return None


def bounds_of(loss: nn.Module, actor: nn.Module | None) -> Space | None:
    """The actor's, or else those that TorchRL's `TD3Loss` was given."""
    low, high = (getattr(loss, name, None) for name in ("min_action", "max_action"))
    if (space := action_space_of(actor)) is not None or low is None or high is None:
        return space
    low, high = (np.atleast_1d(torch.as_tensor(x).float().cpu().numpy()) for x in (low, high))
    return Box(low, high)
