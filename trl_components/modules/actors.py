"""Policies: an encoder, a backbone, and a head that picks actions.

Collectors, losses and saved policies all act through `act` and `act_with_log_prob`. Those are
calls of the module, with a short cut where it changes nothing, so they cannot disagree.
"""

import functools
import warnings
from collections.abc import Callable, Sequence

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import InteractionType, TensorDictModuleBase, set_interaction_type
from tensordict.nn.probabilistic import interaction_type
from torch import Tensor, nn

from trl_components import protocols
from trl_components.actions.scale import ActionScale
from trl_components.errors import InputError
from trl_components.functional import squashed_gaussian
from trl_components.graphs.internals import has_hooks
from trl_components.modules.backbones import (
    Backbone,
    PlainBackbone,
    build_member,
    chosen_backbone,
    through,
)
from trl_components.modules.encoders.base import Encoder
from trl_components.modules.encoders.observation import as_encoder
from trl_components.spaces import NOISE, PREVIOUS_ACTION, Key, Observation, Space, as_action_space

_LOG_PROB = "action_log_prob"
Sample = tuple[Tensor, Tensor]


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


def _writing_density(sample: Callable[..., Sample]) -> Callable[..., Sample]:
    """An observation that has `action_log_prob` gets the density that `sample` returns."""

    @functools.wraps(sample)
    def writing(
        actor: Actor, observation: TensorDictBase, *rest: object, **options: object
    ) -> Sample:
        action, log_prob = sample(actor, observation, *rest, **options)
        if _LOG_PROB in observation:
            observation[_LOG_PROB] = log_prob
        return action, log_prob

    return writing


class SquashedGaussianActor(Actor):
    """A diagonal Gaussian that tanh squashes into the action bounds.

    It takes the arguments of `DeterministicActor`. The log standard deviation is clipped to
    [`min_log_std`, 2]. Override `gaussian` to change the distribution.
    """

    takes_noise = True
    """It samples with `("collector", "noise")` if it is given that, as by `hold_noise`."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "sample" not in vars(cls):
            return
        cls.sample = _writing_density(cls.sample)  # type: ignore[method-assign]
        if not vars(cls).keys() & {"gaussian", "choose", "forward"}:
            warnings.warn(
                f"{cls.__name__} overrides sample, which evaluation does not call. A change to the "
                "actions belongs in `gaussian` or `choose`.",
                stacklevel=2,
            )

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

    def gaussian(self, observation: Observation) -> tuple[Tensor, Tensor]:
        """The mean and the log standard deviation, before tanh."""
        outputs = through(self.net, self.encoder.encode(observation), 2 * self.scale.size)
        mean, log_std = outputs.chunk(2, -1)
        return mean, log_std.clamp(self.min_log_std, 2.0)

    @_writing_density
    def sample(self, observation: Observation) -> tuple[Tensor, Tensor]:
        """A reparameterised action, and the log-density of that action scaled to [-1, 1]."""
        mean, log_std = self.gaussian(observation)
        if (noise := observation.get(NOISE, None)) is None:
            noise = torch.randn(mean.shape, dtype=mean.dtype, device=mean.device)
        unit, log_prob = squashed_gaussian(mean, log_std, noise)
        return self.scale.to_env(unit), log_prob

    def choose(self, observation: Observation, explore: bool = False) -> Tensor:
        """To explore is to `sample`."""
        if not explore:
            return self.scale.to_env(torch.tanh(self.gaussian(observation)[0]))
        return self.sample(observation)[0]


def only_chooses(policy: nn.Module) -> bool:
    """Whether calling `policy` does nothing but `choose`."""
    return type(policy).forward is Actor.forward and not has_hooks(policy)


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
    if only_chooses(policy) and type(policy).choose is SquashedGaussianActor.choose:
        return policy.sample(batch)
    # The density travels in the TensorDict, as it does in TorchRL's actors.
    unknown = batch[policy.in_keys[0]].new_zeros(batch.shape, dtype=torch.float32)
    with set_interaction_type(InteractionType.RANDOM):
        outputs = policy(inputs := batch.copy().set(_LOG_PROB, unknown))
    for log_prob in (outputs.get(_LOG_PROB, unknown), inputs[_LOG_PROB]):
        if log_prob is not unknown:
            return outputs["action"], log_prob
    raise InputError(
        f"The actions of {type(policy).__name__} have no known density. In forward or choose, give "
        "super() the observation itself, or return what super().forward returns. To change what "
        "the network sees, override `gaussian`."
    )
