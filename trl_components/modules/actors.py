"""Policies: an encoder, a backbone, and a head that picks actions.

Collectors, losses and saved policies all act through `act` and `act_with_log_prob`. Those are
calls of the module, with a short cut where it changes nothing, so they cannot disagree.
"""

import contextlib
import warnings
from collections.abc import Iterator, Sequence

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import InteractionType, TensorDictModuleBase, set_interaction_type
from tensordict.nn.probabilistic import interaction_type
from torch import Tensor, nn

from trl_components import protocols
from trl_components.errors import InputError
from trl_components.functional import squashed_gaussian
from trl_components.modules.backbones import (
    Backbone,
    PlainBackbone,
    build_member,
    chosen_backbone,
    through,
)
from trl_components.modules.encoders.base import Encoder
from trl_components.modules.encoders.observation import as_encoder
from trl_components.modules.layers import ActionScale
from trl_components.spaces import PREVIOUS_ACTION, Key, Observation, Space, as_action_space

_DRAWS = 256


class Actor(TensorDictModuleBase):
    """Base class. Implement `choose`, and the actor writes `action`, in the environment's units.

    It explores under TorchRL's `ExplorationType.RANDOM`, and is deterministic otherwise.
    """

    def __init__(self, encoder: Encoder | Space, action_space: Space) -> None:
        super().__init__()
        self.encoder = as_encoder(encoder)
        self.action_space = as_action_space(action_space)
        self.in_keys = list(self.encoder.in_keys)
        self.out_keys = ["action", *(("next", key) for key in self.encoder.carried)]

    def choose(self, observation: Observation, explore: bool = False) -> Tensor:
        """The action. `observation` may be a plain dict."""
        raise NotImplementedError

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        explore = interaction_type() == InteractionType.RANDOM
        action = self.choose(tensordict, explore)
        if ("next", PREVIOUS_ACTION) in self.out_keys:
            tensordict.set(("next", PREVIOUS_ACTION), action)
        return tensordict.set(self.out_keys[0], action)


class DeterministicActor(Actor):
    """A backbone whose output tanh squashes into the action bounds.

    Args:
        encoder: an `Encoder`, or an observation space or spec to build the default one from.
        action_space: a Gymnasium `Box` or a TorchRL `Bounded`, with finite bounds.
        hidden: the widths of a `PlainBackbone`, if there is no `backbone`.
        backbone: a callable from `(in_features, out_features)` to a module.
    """

    def __init__(
        self,
        encoder: Encoder | Space,
        action_space: Space,
        *,
        hidden: Sequence[int] = (256, 256),
        backbone: Backbone | None = None,
    ) -> None:
        super().__init__(encoder, action_space)
        self.scale = ActionScale(action_space)
        self.backbone = chosen_backbone(backbone, PlainBackbone(hidden))
        self.net = build_member(self.backbone, self.encoder.out_features, self.scale.size)

    def choose(self, observation: Observation, explore: bool = False) -> Tensor:
        outputs = through(self.net, self.encoder.encode(observation), self.scale.size)
        return self.scale.to_env(torch.tanh(outputs))


class SquashedGaussianActor(Actor):
    """A diagonal Gaussian that tanh squashes into the action bounds.

    It takes the arguments of `DeterministicActor`. The log standard deviation is clipped to
    [`min_log_std`, 2].
    """

    def __init__(
        self,
        encoder: Encoder | Space,
        action_space: Space,
        *,
        hidden: Sequence[int] = (256, 256),
        backbone: Backbone | None = None,
        min_log_std: float = -20.0,
    ) -> None:
        super().__init__(encoder, action_space)
        self.scale, self.min_log_std = ActionScale(action_space), min_log_std
        self.backbone = chosen_backbone(backbone, PlainBackbone(hidden))
        self.net = build_member(self.backbone, self.encoder.out_features, 2 * self.scale.size)
        self._log_probs: list[Tensor] | None = None

    def gaussian(self, observation: Observation) -> tuple[Tensor, Tensor]:
        """The mean and the log standard deviation, before tanh."""
        outputs = through(self.net, self.encoder.encode(observation), 2 * self.scale.size)
        mean, log_std = outputs.chunk(2, -1)
        return mean, log_std.clamp(self.min_log_std, 2.0)

    def sample(self, observation: Observation) -> tuple[Tensor, Tensor]:
        """A reparameterised action, and the log-density of that action scaled to [-1, 1]."""
        mean, log_std = self.gaussian(observation)
        noise = torch.randn(mean.shape, dtype=mean.dtype, device=mean.device)
        unit, log_prob = squashed_gaussian(mean, log_std, noise)
        if self._log_probs is not None:
            self._log_probs.append(log_prob)
        return self.scale.to_env(unit), log_prob

    def choose(self, observation: Observation, explore: bool = False) -> Tensor:
        own_sample = type(self).sample is not SquashedGaussianActor.sample
        if explore and (own_sample or self._log_probs is not None):
            return self._draw(observation)
        mean, log_std = self.gaussian(observation)
        if explore:  # What `sample` gives, without the work for its density.
            mean = torch.addcmul(mean, log_std.exp(), torch.randn_like(mean))
        return self.scale.to_env(torch.tanh(mean))

    def _draw(self, observation: Observation) -> Tensor:
        noted, self._log_probs = self._log_probs, None
        try:
            action, log_prob = self.sample(observation)
        finally:
            self._log_probs = noted
        if noted is not None:
            noted.append(log_prob)
        return action

    @contextlib.contextmanager
    def _noting_densities(self) -> Iterator[list[Tensor]]:
        self._log_probs = []
        try:
            yield self._log_probs
        finally:
            self._log_probs = None


def only_chooses(policy: nn.Module) -> bool:
    """Whether calling `policy` does nothing but `choose`."""
    return type(policy).forward is Actor.forward and not _has_hooks(policy)


def _has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def written_keys(policy: protocols.Actor | None) -> list[Key]:
    """A policy that does not name its outputs is taken to write only the action."""
    return getattr(policy, "out_keys", ["action"])


def act(policy: protocols.Actor, batch: Observation, explore: bool, key: Key = "action") -> Tensor:
    """The action that `policy` writes for a TensorDict, or a dict with one batch dimension."""
    if isinstance(policy, Actor) and only_chooses(policy):
        return policy.choose(batch, explore)
    inputs: TensorDictBase = batch
    if not isinstance(inputs, TensorDictBase):
        inputs = TensorDict(batch, next(iter(batch.values())).shape[:1])
    with set_interaction_type(InteractionType.RANDOM if explore else InteractionType.DETERMINISTIC):
        return policy(inputs.copy())["action" if "action" in written_keys(policy) else key]


def act_with_log_prob(
    policy: protocols.StochasticActor, batch: TensorDictBase
) -> tuple[Tensor, Tensor]:
    """What `act` gives when it explores, and the log-density of the sample behind it.

    Whatever a subclass does to the sample afterwards counts as part of the environment.
    """
    if not isinstance(policy, SquashedGaussianActor):
        return policy.sample(batch)
    # The first class to define either says whether `choose` was changed after `sample` was.
    newest = next(vars(c) for c in type(policy).__mro__ if {"choose", "sample"} & vars(c).keys())
    if only_chooses(policy) and "sample" in newest:
        return policy.sample(batch)
    with policy._noting_densities() as log_probs:
        action = act(policy, batch, explore=True)
    if len(log_probs) != 1:
        raise InputError(
            f"{type(policy).__name__} does not explore by drawing once from its distribution, so "
            "its actions have no known density. Call super() in forward or choose, or override "
            "`gaussian` or `sample` in their place."
        )
    return action, log_probs[0]


@torch.no_grad()
def check_one_policy(policy: protocols.StochasticActor, batch: TensorDictBase) -> None:
    """Refuse an actor that explores with other actions than it trains. Warn if it evaluates so."""
    if type(policy) is SquashedGaussianActor or not batch.numel():
        return
    first = batch.select(*policy.in_keys, strict=False).reshape(-1)[:1]
    rows = first.expand(_DRAWS).contiguous()
    with torch.random.fork_rng(list({x.device for x in rows.values(True, True) if x.is_cuda})):
        trained, explored = act_with_log_prob(policy, rows)[0], act(policy, rows, explore=True)
        evaluated = act(policy, rows, explore=False)[0]
    spread = torch.maximum(trained.std(0), explored.std(0)) + 1e-3 * (1 + evaluated.abs())
    # Half a deviation is more than five standard errors of the difference between the means.
    explores_alike = ((trained.mean(0) - explored.mean(0)).abs() <= spread / 2).all()
    is_among = ((trained - evaluated).abs().amin(0) <= 2 * spread).all()
    message = (
        f"{type(policy).__name__} is not one policy: for one observation, sample() gives about "
        f"{trained.mean(0).tolist()}, exploring {explored.mean(0).tolist()}, and evaluation "
        f"{evaluated.tolist()}. Make the same change in each, or override only `forward` of a "
        "SquashedGaussianActor."
    )
    if not explores_alike:
        raise InputError(message)
    if not is_among:
        warnings.warn(message, stacklevel=1)
