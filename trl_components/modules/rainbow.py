"""Rainbow's network: dueling, noisy and categorical."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from trl_components.errors import InputError, check_choice
from trl_components.modules.backbones import (
    ACTIVATIONS,
    Backbone,
    PlainBackbone,
    build_member,
    through,
)
from trl_components.modules.encoders.base import Encoder
from trl_components.modules.heads import CategoricalHead, End
from trl_components.modules.q_network import QActor
from trl_components.spaces import Observation, Space


class NoisyLinear(nn.Module):
    """A linear layer with factorised Gaussian noise (Fortunato et al. 2018).

    Each noisy call draws its own noise, so none is stored and none can go stale.
    """

    def __init__(self, in_features: int, out_features: int, sigma0: float) -> None:
        super().__init__()
        self._sigma0 = sigma0
        self.weight_mu = nn.Parameter(torch.empty(out_features, in_features))
        self.weight_sigma = nn.Parameter(torch.empty(out_features, in_features))
        self.bias_mu = nn.Parameter(torch.empty(out_features))
        self.bias_sigma = nn.Parameter(torch.empty(out_features))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.weight_mu.shape[1])
        for mean, spread in (self.weight_mu, self.weight_sigma), (self.bias_mu, self.bias_sigma):
            nn.init.uniform_(mean, -bound, bound)
            nn.init.constant_(spread, self._sigma0 * bound)

    def forward(self, x: Tensor, noisy: bool) -> Tensor:
        linear = nn.functional.linear
        if not noisy:
            return linear(x, self.weight_mu, self.bias_mu)
        noise = torch.randn(sum(self.weight_mu.shape), device=x.device)
        outer, inner = (noise.sign() * noise.abs().sqrt()).split(list(self.weight_mu.shape))
        if x.shape[:-1].numel() <= 8:
            # The same value. For the few rows of acting, a second product beats a new matrix.
            spread = linear(x * inner, self.weight_sigma, self.bias_sigma)
            return torch.addcmul(linear(x, self.weight_mu, self.bias_mu), spread, outer)
        weight = self.weight_mu + self.weight_sigma * torch.outer(outer, inner)
        return linear(x, weight, self.bias_mu + self.bias_sigma * outer)


class _Stream(nn.Module):
    def __init__(self, sizes: tuple[int, int, int], sigma0: float, activation: str) -> None:
        super().__init__()
        self.activation = ACTIVATIONS[activation]()
        self.hidden = NoisyLinear(sizes[0], sizes[1], sigma0)
        self.output = NoisyLinear(sizes[1], sizes[2], sigma0)

    def forward(self, x: Tensor, noisy: bool) -> Tensor:
        return self.output(self.activation(self.hidden(x, noisy)), noisy)


class RainbowNetwork(QActor):
    """A distribution of returns for each action. It explores by its weight noise.

    It chooses among the actions that the input's `action_mask` [..., actions] allows, if any.

    Args:
        encoder: an `Encoder`, or an observation space or spec to build the default one from.
        action_space: as for `QActor`.
        hidden: the last is the width of the two noisy streams. Any before it are plain layers.
        atoms, v_min, v_max: the support of the distributions. An end that is left out starts where
            the paper's is, at 10 from zero, and grows as the targets need. One that is "auto"
            starts from almost nothing, and so suits small returns too.
        fine: as for `CategoricalHead`. By default, a fifth of the atoms if both ends are "auto".
        sigma0: the initial noise.
        backbone: in place of the plain layers, a callable from `(in_features, out_features)` to
            a module. It is asked for the streams' width, and the activation follows it.
    """

    def __init__(
        self,
        encoder: Encoder | Space,
        action_space: Space,
        *,
        hidden: Sequence[int] = (256,),
        atoms: int = 51,
        v_min: End | None = None,
        v_max: End | None = None,
        fine: int | None = None,
        sigma0: float = 0.1,
        activation: str = "relu",
        backbone: Backbone | None = None,
    ) -> None:
        super().__init__(encoder, action_space)
        check_choice("activation", activation, ACTIVATIONS)
        if not hidden or (backbone is not None and len(hidden) > 1):
            raise InputError("hidden must end in the streams' width, and with a backbone be that.")
        self.hidden, self.activation, self.backbone = list(hidden), activation, backbone
        fine = atoms // 10 * (v_min == v_max == "auto") if fine is None else fine
        reach = 10.0 if None in (v_min, v_max) else None
        self.head = CategoricalHead(atoms, v_min, v_max, reach=reach, fine=fine)
        inputs = self._width = self.encoder.out_features
        layers: list[nn.Module] = []
        if backbone is not None:
            self._width = hidden[0]
            layers = [build_member(backbone, inputs, self._width)]
        elif len(hidden) > 1:
            self._width = hidden[-2]
            layers = list(PlainBackbone(hidden[:-2], activation=activation)(inputs, self._width))
        self.body = nn.Sequential(*layers, *([ACTIVATIONS[activation]()] if layers else []))
        self.value, self.advantage = (
            _Stream((self._width, hidden[-1], count * atoms), sigma0, activation)
            for count in (1, self.actions)
        )

    @property
    def support(self) -> Tensor:
        return self.head.support

    def logits(self, observation: Observation, noisy: bool = False) -> Tensor:
        """[..., actions, atoms]"""
        features = through(self.body, self.encoder.encode(observation), self._width)
        value = self.value(features, noisy).unsqueeze(-2)
        advantage = self.advantage(features, noisy).unflatten(-1, (self.actions, -1))
        return value + advantage - advantage.mean(-2, keepdim=True)

    def q_values(self, observation: Observation, noisy: bool = False) -> Tensor:
        """[..., actions]"""
        return self.head.value(self.logits(observation, noisy))

    def choose(self, observation: Observation, explore: bool = False) -> Tensor:
        return self.best(self.q_values(observation, explore), observation)
