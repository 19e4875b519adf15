"""Backbones: the layers between an encoder's features and a head.

A backbone is any callable from `(in_features, out_features)` to a module over rows [B, in].
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar, Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from trl_components.errors import InputError, check_choice
from trl_components.modules.layers import (
    BatchNorm,
    LayerNorm,
    RMSNorm,
    StackedLinear,
    StackedUnitLinear,
    UnitLinear,
)

Backbone = Callable[[int, int], nn.Module]

ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "relu": functools.partial(nn.ReLU, inplace=True),
    "silu": nn.SiLU,
    "elu": nn.ELU,
    "gelu": nn.GELU,
    "tanh": nn.Tanh,
    "mish": nn.Mish,
    "leaky_relu": nn.LeakyReLU,
}


@runtime_checkable
class Stackable(Protocol):
    def stacked(self, members: int, in_features: int, out_features: int) -> nn.Module:
        """One module for all members, from [K, B, in] to [K, B, out], for any K up to `members`."""


@dataclass(frozen=True)
class LayeredBackbone:
    """One list of layers serves a single network, and an ensemble in batched products.

    With `unit_norm`, weights start orthogonal, and after each of its optimiser's steps `Learner`
    scales every unit's incoming weights to a norm of 1.
    """

    members_first: ClassVar[bool] = True
    """Each tensor of a stacked module has a row for each member, so that some can be picked."""

    hidden: Sequence[int] = (256, 256)
    _: KW_ONLY
    activation: str = "relu"
    unit_norm: bool = False

    def __post_init__(self) -> None:
        check_choice("activation", self.activation, ACTIVATIONS)

    def __call__(self, in_features: int, out_features: int) -> nn.Sequential:
        return nn.Sequential(*self._layers(None, in_features, out_features))

    def stacked(self, members: int, in_features: int, out_features: int) -> nn.Sequential:
        return nn.Sequential(*self._layers(members, in_features, out_features))

    def _layers(self, members: int | None, first: int, last: int) -> list[nn.Module]:
        raise NotImplementedError

    def _linear(
        self, members: int | None, fan_in: int, fan_out: int, bias: bool = True
    ) -> nn.Module:
        if members is None:
            return (UnitLinear if self.unit_norm else nn.Linear)(fan_in, fan_out, bias)
        return (StackedUnitLinear if self.unit_norm else StackedLinear)(
            members, fan_in, fan_out, bias
        )

    def _normalized(
        self, members: int | None, fan_in: int, fan_out: int, unit: bool = False
    ) -> list[nn.Module]:
        linear = self._linear(members, fan_in, fan_out, bias=False)  # The norm would remove it.
        return [linear, BatchNorm(members, fan_out, unit), ACTIVATIONS[self.activation]()]


@dataclass(frozen=True)
class PlainBackbone(LayeredBackbone):
    """For each width in `hidden`: linear, LayerNorm if wanted, activation. Then a linear layer."""

    _: KW_ONLY
    layer_norm: bool = False

    def _layers(self, members: int | None, first: int, last: int) -> list[nn.Module]:
        sizes, layers = [first, *self.hidden], []
        for fan_in, fan_out in itertools.pairwise(sizes):
            layers.append(self._linear(members, fan_in, fan_out))
            layers += [LayerNorm(members, fan_out)] if self.layer_norm else []
            layers.append(ACTIVATIONS[self.activation]())
        return [*layers, self._linear(members, sizes[-1], last)]


@dataclass(frozen=True)
class BatchNormBackbone(LayeredBackbone):
    """XQC's: batch norm on the input, then for each width linear, batch norm and activation."""

    def _layers(self, members: int | None, first: int, last: int) -> list[nn.Module]:
        sizes = [first, *self.hidden]
        layers: list[nn.Module] = [BatchNorm(members, first)]
        for fan_in, fan_out in itertools.pairwise(sizes):
            layers += self._normalized(members, fan_in, fan_out)
        return [*layers, self._linear(members, sizes[-1], last)]


@dataclass(frozen=True)
class ResidualBackbone(LayeredBackbone):
    """FlashSAC's: batch norm, a linear layer, a residual block for each width, and RMS norm.

    A block is two layers of `BatchNormBackbone`, the first four times as wide as the block. Here
    `unit_norm` also holds each norm's gains and shifts to a mean square of 1.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(set(self.hidden)) != 1:
            raise InputError(f"Residual blocks need one width, and hidden is {list(self.hidden)}.")

    def _layers(self, members: int | None, first: int, last: int) -> list[nn.Module]:
        width, unit = self.hidden[0], self.unit_norm
        layers = [BatchNorm(members, first, unit), self._linear(members, first, width)]
        for _ in self.hidden:
            widen = self._normalized(members, width, 4 * width, unit)
            layers.append(_Block(*widen, *self._normalized(members, 4 * width, width, unit)))
        return [*layers, RMSNorm(members, width, unit), self._linear(members, width, last)]


class _Block(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def mlp(sizes: Sequence[int]) -> nn.Sequential:
    """Linear layers through `sizes`, with ReLU between them."""
    return PlainBackbone(sizes[1:-1])(sizes[0], sizes[-1])


def chosen_backbone(backbone: Backbone | None, plain: PlainBackbone) -> Backbone:
    """`backbone`, or else the one that a network's other arguments describe."""
    if backbone is not None and (list(plain.hidden) != [256, 256] or plain.layer_norm):
        raise InputError("A backbone sets its own layers. Leave out hidden and layer_norm.")
    return plain if backbone is None else backbone


def build_member(backbone: Backbone, in_features: int, out_features: int) -> nn.Module:
    """Call `backbone`, and check the module that it gives."""
    module = None if isinstance(backbone, nn.Module) else backbone(in_features, out_features)
    if not isinstance(module, nn.Module):
        raise InputError(
            "backbone must be a function from (in_features, out_features) to a new nn.Module."
        )
    return module


def through(module: nn.Module, features: Tensor, out_features: int) -> Tensor:
    """Apply a backbone's module to features of any batch shape."""
    rows = features if features.ndim == 2 else features.reshape(-1, features.shape[-1])
    outputs = module(rows)
    if outputs.shape[1:] != (out_features,):
        raise InputError(
            f"The backbone gave outputs of shape {tuple(outputs.shape)}. Its last layer must have "
            f"out_features={out_features} units."
        )
    return outputs if rows is features else outputs.reshape(*features.shape[:-1], out_features)


def build_ensemble(
    backbone: Backbone, members: int, in_features: int, out_features: int
) -> nn.Module:
    """A module from [K, B, in] to [K, B, out]."""
    if isinstance(backbone, Stackable):
        return backbone.stacked(members, in_features, out_features)
    modules = [build_member(backbone, in_features, out_features) for _ in range(members)]
    if len(set(modules)) < members:
        raise InputError("backbone must make a new module at each call, or the members are one.")
    return _Members(modules, out_features)


class _Members(nn.ModuleList):
    def __init__(self, modules: list[nn.Module], out_features: int) -> None:
        super().__init__(modules)
        self.out_features = out_features

    def forward(self, x: Tensor) -> Tensor:
        pairs = zip(self, x, strict=False)
        return torch.stack([through(member, rows, self.out_features) for member, rows in pairs])
