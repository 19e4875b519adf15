"""Building blocks that the networks share."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trl_components.spaces import action_bounds


def mlp(sizes: Sequence[int]) -> nn.Sequential:
    """Linear layers through `sizes`, with ReLU between them."""
    layers: list[nn.Module] = []
    for fan_in, fan_out in itertools.pairwise(sizes):
        layers += [nn.Linear(fan_in, fan_out), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers[:-1])


class StackedLinear(nn.Module):
    """Independent linear layers in one batched product: [K, B, in] to [K, B, out]."""

    def __init__(self, members: int, in_features: int, out_features: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(members, in_features, out_features))
        self.bias = nn.Parameter(torch.empty(members, 1, out_features))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.weight.shape[1] ** -0.5  # The distribution that nn.Linear uses.
        nn.init.uniform_(self.weight, -bound, bound)
        nn.init.uniform_(self.bias, -bound, bound)

    def forward(self, x: Tensor) -> Tensor:
        """An input with fewer than K rows goes through the leading members only."""
        weight, bias = _leading(self.weight, x), _leading(self.bias, x)
        if weight.shape[-1] == 1:
            # A product of width 1 is slow in BLAS, and this form fuses with the layer before it.
            return (x * weight.mT).sum(-1, keepdim=True) + bias
        return torch.bmm(x, weight).add_(bias)


class StackedLayerNorm(nn.Module):
    """LayerNorm of [K, B, features], with a gain and a bias for each member."""

    def __init__(self, members: int, features: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(members, 1, features))
        self.bias = nn.Parameter(torch.zeros(members, 1, features))

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        normalized = nn.functional.layer_norm(x, x.shape[-1:])
        return normalized * _leading(self.weight, x) + _leading(self.bias, x)


def _leading(parameter: Tensor, x: Tensor) -> Tensor:
    return parameter if len(x) == len(parameter) else parameter[: len(x)]


def stacked_mlp(
    members: int,
    sizes: Sequence[int],
    *,
    layer_norm: bool = False,
    activation: type[nn.Module] = nn.ReLU,
) -> nn.Sequential:
    layers: list[nn.Module] = []
    for fan_in, fan_out in itertools.pairwise(sizes[:-1]):
        layers.append(StackedLinear(members, fan_in, fan_out))
        if layer_norm:
            layers.append(StackedLayerNorm(members, fan_out))
        layers.append(activation(inplace=True))
    return nn.Sequential(*layers, StackedLinear(members, sizes[-2], sizes[-1]))


class ActionScale(nn.Module):
    """The map between flat actions in [-1, 1] and actions in the environment's units."""

    low: Tensor
    high: Tensor
    center: Tensor
    half_range: Tensor

    def __init__(self, space: Any) -> None:
        super().__init__()
        low, high = action_bounds(space)
        self.shape, self.size = low.shape, low.numel()
        self.is_unit = bool((low == -1).all() and (high == 1).all())
        # Not persistent: bounds belong to the environment, not to the weights.
        self.register_buffer("low", low, persistent=False)
        self.register_buffer("high", high, persistent=False)
        self.register_buffer("center", (high + low) / 2, persistent=False)
        self.register_buffer("half_range", (high - low) / 2, persistent=False)

    def to_env(self, unit: Tensor) -> Tensor:
        action = unit if len(self.shape) == 1 else unit.reshape(unit.shape[:-1] + self.shape)
        if self.is_unit:
            return action
        # The clamp removes only rounding error.
        return torch.addcmul(self.center, action, self.half_range).clamp(self.low, self.high)

    def to_unit(self, action: Tensor) -> Tensor:
        unit = action if self.is_unit else (action - self.center) / self.half_range
        return unit.reshape(*unit.shape[: unit.ndim - len(self.shape)], self.size)
