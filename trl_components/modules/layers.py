"""Building blocks that the networks share."""

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from trl_components.errors import InputError

_MOMENTUM, _EPSILON = 0.01, 1e-3


class StackedLinear(nn.Module):
    """Independent linear layers in one batched product: [K, B, in] to [K, B, out]."""

    def __init__(
        self, members: int, in_features: int, out_features: int, bias: bool = True
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(members, in_features, out_features))
        self.bias = nn.Parameter(torch.empty(members, 1, out_features)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.weight.shape[1] ** -0.5  # The distribution that nn.Linear uses.
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -bound, bound)

    def forward(self, x: Tensor) -> Tensor:
        """An input with fewer than K rows goes through the leading members only."""
        weight = _leading(self.weight, x)
        # A product of width 1 is slow in BLAS, and this form fuses with the layer before it.
        y = (x * weight.mT).sum(-1, keepdim=True) if weight.shape[-1] == 1 else x.bmm(weight)
        return y if self.bias is None else y.add_(_leading(self.bias, x))


class UnitLinear(nn.Linear):
    """Its weights start orthogonal, and each unit's incoming weights keep a norm of 1."""

    def reset_parameters(self) -> None:
        _reset_to_unit_rows(self._rows(), self.bias)

    def project_weights(self) -> None:
        _to_unit_rows(self._rows())

    def _rows(self) -> Tensor:
        # Under PackNet, `weight` is computed from the parameter that the optimiser moves.
        return self.parametrizations.weight.original if is_parametrized(self) else self.weight  # type: ignore[union-attr,return-value]


class StackedUnitLinear(StackedLinear):
    def reset_parameters(self) -> None:
        _reset_to_unit_rows(self.weight.mT, self.bias)

    def project_weights(self) -> None:
        self.weight.mul_(_inverse_norm(self.weight, -2))


def _inverse_norm(weight: Tensor, axis: int) -> Tensor:
    return (weight.square().sum(axis, keepdim=True) + 1e-16).rsqrt()


def _to_unit_rows(weight: Tensor) -> None:
    weight.mul_(_inverse_norm(weight, -1))


@torch.no_grad()
def _reset_to_unit_rows(weight: Tensor, bias: Tensor | None) -> None:
    for matrix in weight if weight.ndim == 3 else [weight]:
        matrix.copy_(nn.init.orthogonal_(matrix.new_empty(matrix.shape)))
    _to_unit_rows(weight)
    if bias is not None:
        bias.zero_()


class Norm(nn.Module):
    """A gain and a shift for each feature: of [B, F], or with `members` of [K, B, F].

    With `unit`, their squares keep the sum that they start with.
    """

    def __init__(self, members: int | None, features: int, unit: bool = False) -> None:
        super().__init__()
        self.unit = unit
        shape = (features,) if members is None else (members, 1, features)
        self.weight, self.bias = nn.Parameter(torch.ones(shape)), nn.Parameter(torch.zeros(shape))

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)
        nn.init.zeros_(self.bias)

    def project_weights(self) -> None:
        if self.unit:
            factor = (self.weight.square() + self.bias.square()).mean(-1, keepdim=True).rsqrt()
            self.weight.mul_(factor)
            self.bias.mul_(factor)


class LayerNorm(Norm):
    def forward(self, x: Tensor) -> Tensor:
        normalized = nn.functional.layer_norm(x, x.shape[-1:])
        return normalized * _leading(self.weight, x) + _leading(self.bias, x)


class RMSNorm(Norm):
    def forward(self, x: Tensor) -> Tensor:
        normalized = x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
        return normalized * _leading(self.weight, x) + _leading(self.bias, x)


class BatchNorm(Norm):
    """In training mode it uses the batch's statistics, and moves the running ones by 1%."""

    joint_batch = True
    running_mean: Tensor
    running_var: Tensor

    def __init__(self, members: int | None, features: int, unit: bool = False) -> None:
        super().__init__(members, features, unit)
        self.register_buffer("running_mean", torch.zeros_like(self.bias))
        self.register_buffer("running_var", torch.ones_like(self.bias))

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.running_mean.zero_()
        self.running_var.fill_(1)

    def forward(self, x: Tensor) -> Tensor:
        mean, variance = _leading(self.running_mean, x), _leading(self.running_var, x)
        if self.training:
            if x.shape[-2] < 2:  # Its output would be the shift, whatever the input.
                raise InputError(
                    "Batch norm cannot train on one row. Use a batch_size of 2 or more, and to "
                    "act with such a network, call eval() on it first."
                )
            running = mean, variance
            mean = x.mean(-2, keepdim=x.ndim > 2)
            variance = (x - mean).square().mean(-2, keepdim=x.ndim > 2)
            for average, value in zip(running, (mean, variance), strict=True):
                average.lerp_(value.detach(), _MOMENTUM)
        gain = (variance + _EPSILON).rsqrt() * _leading(self.weight, x)
        return torch.addcmul(_leading(self.bias, x), x - mean, gain)


def _leading(tensor: Tensor, x: Tensor) -> Tensor:
    """Of a stacked tensor, the members that `x` has."""
    return tensor if tensor.ndim == 1 or len(x) == len(tensor) else tensor[: len(x)]
