"""A GRU over whole windows, as one operation with its own gradient.

Traced step by step, a window would make a graph that takes many minutes to compile.
"""

from typing import Any

import torch
from torch import Tensor


def step(inputs: Tensor, hidden: Tensor, state: Tensor) -> Tensor:
    """The next state, from the gates' inputs [..., 3H] and the state's part in them, as torch's."""
    size = state.shape[-1]
    reset, keep = (inputs[..., : 2 * size] + hidden[..., : 2 * size]).sigmoid().chunk(2, -1)
    new = torch.addcmul(inputs[..., 2 * size :], reset, hidden[..., 2 * size :]).tanh()
    return torch.lerp(new, state, keep)


def unroll(inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """The states [T, B, H] after each of the gates' inputs [T, B, 3H], from a state of zero."""
    return _Unroll.apply(inputs, weight, bias)


@torch.library.custom_op("trl_components::gru_states", mutates_args=())
def _states(inputs: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    size, transposed = weight.shape[1], weight.T.contiguous()
    states, hiddens = inputs.new_empty(*inputs.shape[:2], size), inputs.new_empty(inputs.shape)
    state = inputs.new_zeros(inputs.shape[1], size)
    parts = (x.unbind() for whole in (inputs, hiddens) for x in whole.split(2 * size, -1))
    for x_gates, x_new, h_gates, h_new, hidden, out in zip(*parts, hiddens, states, strict=True):
        torch.addmm(bias, state, transposed, out=hidden)
        reset, keep = (x_gates + h_gates).sigmoid_().chunk(2, -1)
        state = torch.lerp(torch.addcmul(x_new, reset, h_new).tanh_(), state, keep, out=out)
    return states, hiddens


@_states.register_fake
def _(inputs: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    return inputs.new_empty(*inputs.shape[:2], weight.shape[1]), inputs.new_empty(inputs.shape)


@torch.library.custom_op("trl_components::gru_totals", mutates_args=())
def _totals(direct: Tensor, keep: Tensor, slopes: Tensor, weight: Tensor) -> Tensor:
    """The gradient [T, B, H] at each state, through all later ones too."""
    totals = direct.clone(memory_format=torch.contiguous_format)
    rows, keeps, each = totals.unbind(), keep.unbind(), slopes.unbind()
    for time in range(len(rows) - 1, 0, -1):
        gates = (rows[time].unsqueeze(1) * each[time]).flatten(1)
        rows[time - 1].addcmul_(rows[time], keeps[time]).addmm_(gates, weight)
    return totals


@_totals.register_fake
def _(direct: Tensor, keep: Tensor, slopes: Tensor, weight: Tensor) -> Tensor:
    return direct.new_empty(direct.shape)


class _Unroll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        states, hiddens = _states(inputs, weight, bias)
        ctx.save_for_backward(inputs, weight, states, hiddens)
        return states

    @staticmethod
    def backward(ctx: Any, direct: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        inputs, weight, states, hiddens = ctx.saved_tensors
        before = torch.cat([torch.zeros_like(states[:1]), states[:-1]])
        (x_reset, x_keep, x_new), (h_reset, h_keep, h_new) = (
            inputs.chunk(3, -1),
            hiddens.chunk(3, -1),
        )
        reset, keep = (x_reset + h_reset).sigmoid(), (x_keep + h_keep).sigmoid()
        new = (x_new + reset * h_new).tanh()
        # The slopes of the next state in the inputs of the three gates, and in the state's parts.
        of_new = (1 - keep) * (1 - new.square())
        of_reset, of_keep = of_new * h_new * reset * (1 - reset), (before - new) * keep * (1 - keep)
        slopes = torch.stack([of_reset, of_keep, of_new * reset], 2)
        totals = _totals(direct, keep, slopes, weight).unsqueeze(2)
        at_inputs = (totals * torch.stack([of_reset, of_keep, of_new], 2)).flatten(2)
        at_hidden = (totals * slopes).flatten(2).flatten(0, 1)
        return at_inputs, at_hidden.T @ before.flatten(0, 1), at_hidden.sum(0)
