"""Rainbow's network: dueling, noisy and categorical."""

import math
from collections.abc import Sequence

import torch
from gymnasium import spaces
from torch import Tensor, nn

from trl_components.errors import InputError
from trl_components.modules.actors import Actor
from trl_components.modules.base import Encoder, Observation
from trl_components.modules.layers import mlp


class NoisyLinear(nn.Module):
    """A linear layer with factorised Gaussian noise (Fortunato et al. 2018).

    Each noisy call draws its own noise, so none is stored and none can go stale.
    """

    def __init__(self, in_features: int, out_features: int, sigma0: float) -> None:
        super().__init__()
        bound = 1 / math.sqrt(in_features)
        self.weight_mu = nn.Parameter(
            torch.empty(out_features, in_features).uniform_(-bound, bound)
        )
        self.weight_sigma = nn.Parameter(torch.full((out_features, in_features), sigma0 * bound))
        self.bias_mu = nn.Parameter(torch.empty(out_features).uniform_(-bound, bound))
        self.bias_sigma = nn.Parameter(torch.full((out_features,), sigma0 * bound))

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
    def __init__(self, sizes: tuple[int, int, int], sigma0: float) -> None:
        super().__init__()
        self.hidden = NoisyLinear(sizes[0], sizes[1], sigma0)
        self.output = NoisyLinear(sizes[1], sizes[2], sigma0)

    def forward(self, x: Tensor, noisy: bool) -> Tensor:
        return self.output(self.hidden(x, noisy).relu(), noisy)


class RainbowNetwork(Actor):
    """A distribution of returns for each action. It explores by its weight noise.

    Args:
        encoder: an `Encoder`, or an observation space to build the default one from.
        action_space: a Gymnasium `Discrete`.
        hidden: the last is the width of the two noisy streams. Any before it are plain layers.
        atoms, v_min, v_max: the support of the distributions.
        sigma0: the initial noise.
    """

    support: Tensor

    def __init__(
        self,
        encoder: Encoder | spaces.Space,
        action_space: spaces.Discrete,
        *,
        hidden: Sequence[int] = (256,),
        atoms: int = 51,
        v_min: float = -10.0,
        v_max: float = 10.0,
        sigma0: float = 0.1,
    ) -> None:
        if not isinstance(action_space, spaces.Discrete):
            raise InputError(f"Rainbow needs a Discrete action space, not {action_space}.")
        if atoms < 2 or v_min >= v_max or not hidden:
            raise InputError("Rainbow needs two atoms or more, v_min < v_max and a hidden layer.")
        super().__init__(encoder, action_space)
        self.options = {"hidden": list(hidden), "atoms": atoms, "v_min": v_min, "v_max": v_max}
        self.actions, self.first_action = int(action_space.n), int(action_space.start)
        sizes = [self.encoder.out_features, *hidden[:-1]]
        self.body = mlp(sizes).append(nn.ReLU()) if len(sizes) > 1 else nn.Identity()
        self.value = _Stream((sizes[-1], hidden[-1], atoms), sigma0)
        self.advantage = _Stream((sizes[-1], hidden[-1], self.actions * atoms), sigma0)
        self.register_buffer("support", torch.linspace(v_min, v_max, atoms), persistent=False)

    def logits(self, observation: Observation, noisy: bool = False) -> Tensor:
        """[..., actions, atoms]"""
        features = self.body(self.encoder.encode(observation))
        value = self.value(features, noisy).unsqueeze(-2)
        advantage = self.advantage(features, noisy).unflatten(-1, (self.actions, -1))
        return value + advantage - advantage.mean(-2, keepdim=True)

    def q_values(self, observation: Observation, noisy: bool = False) -> Tensor:
        """[..., actions]"""
        return (self.logits(observation, noisy).softmax(-1) * self.support).sum(-1)

    def choose(self, observation: Observation, explore: bool = False) -> Tensor:
        return self.q_values(observation, explore).argmax(-1) + self.first_action
