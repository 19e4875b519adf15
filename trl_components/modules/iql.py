"""The networks of implicit Q-learning: a policy that logged actions can be fitted to, and V."""

import math
from collections.abc import Sequence

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from trl_components.actions.scale import ActionScale
from trl_components.modules.actors import Actor
from trl_components.modules.backbones import (
    Backbone,
    PlainBackbone,
    build_member,
    chosen_backbone,
    through,
)
from trl_components.modules.encoders.base import Encoder
from trl_components.modules.encoders.observation import as_encoder
from trl_components.spaces import Observation, Space


class GaussianActor(Actor):
    """A diagonal Gaussian around a mean that tanh keeps in bounds. Its samples are clipped.

    Unlike a squashed Gaussian, it gives an action on a bound a finite density. Its deviation is
    the same in every state, and its logarithm is clipped to [`min_log_std`, 2]. The other
    arguments are those of `DeterministicActor`.
    """

    def __init__(
        self,
        encoder: Encoder | Space,
        action_space: Space,
        *,
        hidden: Sequence[int] = (256, 256),
        backbone: Backbone | None = None,
        min_log_std: float = -5.0,
    ) -> None:
        super().__init__(encoder, action_space)
        self.scale, self.min_log_std = ActionScale(action_space), min_log_std
        self.backbone = chosen_backbone(backbone, PlainBackbone(hidden))
        self.net = build_member(self.backbone, self.encoder.out_features, self.scale.size)
        self.log_std = nn.Parameter(torch.zeros(self.scale.size))

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.log_std)

    def gaussian(self, observation: Observation) -> tuple[Tensor, Tensor]:
        """The mean and the log standard deviation of the action scaled to [-1, 1]."""
        mean = torch.tanh(through(self.net, self.encoder.encode(observation), self.scale.size))
        return mean, self.log_std.clamp(self.min_log_std, 2.0).expand_as(mean)

    def log_prob(self, observation: Observation, action: Tensor) -> Tensor:
        """The log-density [...] of `action` scaled to [-1, 1], before any clipping."""
        mean, log_std = self.gaussian(observation)
        deviations = (self.scale.to_unit(action) - mean) * torch.exp(-log_std)
        return -(deviations.square() / 2 + log_std + math.log(2 * math.pi) / 2).sum(-1)

    def choose(self, observation: Observation, explore: bool = False) -> Tensor:
        unit, log_std = self.gaussian(observation)
        if explore:
            noise = torch.randn(unit.shape, dtype=unit.dtype, device=unit.device)
            unit = (unit + log_std.exp() * noise).clamp(-1.0, 1.0)
        return self.scale.to_env(unit)


class ValueNetwork(TensorDictModuleBase):
    """A state-value function. Reads the encoder's keys, and writes `state_value` [..., 1].

    Its arguments are those of `DeterministicActor`, without the actions.
    """

    def __init__(
        self,
        encoder: Encoder | Space,
        *,
        hidden: Sequence[int] = (256, 256),
        backbone: Backbone | None = None,
    ) -> None:
        super().__init__()
        self.encoder = as_encoder(encoder)
        self.backbone = chosen_backbone(backbone, PlainBackbone(hidden))
        self.net = build_member(self.backbone, self.encoder.out_features, 1)
        self.in_keys, self.out_keys = list(self.encoder.in_keys), ["state_value"]

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        return tensordict.set("state_value", through(self.net, self.encoder.encode(tensordict), 1))
