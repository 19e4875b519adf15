"""Policies: an encoder, and a head that picks actions."""

from collections.abc import Sequence
from typing import Any

import torch
from gymnasium import spaces
from tensordict import TensorDictBase
from tensordict.nn import InteractionType, TensorDictModuleBase
from tensordict.nn.probabilistic import interaction_type
from torch import Tensor

from trl_components.functional import squashed_gaussian
from trl_components.modules.base import Encoder, Observation
from trl_components.modules.encoders import as_encoder
from trl_components.modules.layers import ActionScale, mlp

_LOG_STD_RANGE = (-20.0, 2.0)


class Actor(TensorDictModuleBase):
    """Reads the encoder's keys and writes `action`, in the environment's units.

    It explores under TorchRL's `ExplorationType.RANDOM`, and is deterministic otherwise.
    """

    def __init__(self, encoder: Encoder | spaces.Space, action_space: Any) -> None:
        super().__init__()
        self.encoder = as_encoder(encoder)
        self.action_space = action_space
        self.options: dict[str, Any] = {}  # The subclass's arguments, for saved policies.
        self.in_keys = list(self.encoder.in_keys)
        self.out_keys = ["action"]

    def choose(self, observation: Observation, explore: bool = False) -> Tensor:
        """The action. Collectors call this with a plain dict, to skip TensorDict work."""
        raise NotImplementedError

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        explore = interaction_type() == InteractionType.RANDOM
        return tensordict.set(self.out_keys[0], self.choose(tensordict, explore))


class DeterministicActor(Actor):
    """An MLP whose output tanh squashes into the action bounds.

    Args:
        encoder: an `Encoder`, or an observation space to build the default one from.
        action_space: a Gymnasium `Box` or a TorchRL `Bounded`, with finite bounds.
        hidden: the widths of the hidden layers.
    """

    def __init__(
        self,
        encoder: Encoder | spaces.Space,
        action_space: Any,
        *,
        hidden: Sequence[int] = (256, 256),
    ) -> None:
        super().__init__(encoder, action_space)
        self.options = {"hidden": list(hidden)}
        self.scale = ActionScale(action_space)
        self.net = mlp([self.encoder.out_features, *hidden, self.scale.size])

    def choose(self, observation: Observation, explore: bool = False) -> Tensor:
        return self.scale.to_env(torch.tanh(self.net(self.encoder.encode(observation))))


class SquashedGaussianActor(Actor):
    """A diagonal Gaussian that tanh squashes into the action bounds.

    It takes the same arguments as `DeterministicActor`.
    """

    def __init__(
        self,
        encoder: Encoder | spaces.Space,
        action_space: Any,
        *,
        hidden: Sequence[int] = (256, 256),
    ) -> None:
        super().__init__(encoder, action_space)
        self.options = {"hidden": list(hidden)}
        self.scale = ActionScale(action_space)
        self.net = mlp([self.encoder.out_features, *hidden, 2 * self.scale.size])

    def gaussian(self, observation: Observation) -> tuple[Tensor, Tensor]:
        """The mean and the log standard deviation, before tanh."""
        mean, log_std = self.net(self.encoder.encode(observation)).chunk(2, -1)
        return mean, log_std.clamp(*_LOG_STD_RANGE)

    def sample(self, observation: Observation) -> tuple[Tensor, Tensor]:
        """A reparameterised action, and the log-density of that action scaled to [-1, 1]."""
        mean, log_std = self.gaussian(observation)
        noise = torch.randn(mean.shape, dtype=mean.dtype, device=mean.device)
        unit, log_prob = squashed_gaussian(mean, log_std, noise)
        return self.scale.to_env(unit), log_prob

    def choose(self, observation: Observation, explore: bool = False) -> Tensor:
        mean, log_std = self.gaussian(observation)
        return self.scale.to_env(torch.tanh(_perturb(mean, log_std) if explore else mean))


def _perturb(mean: Tensor, log_std: Tensor) -> Tensor:
    return torch.addcmul(mean, log_std.exp(), torch.randn_like(mean))
