"""Drawing a layer's weights anew."""

import copy

import torch
from torch import nn
from torch.nn.utils import parametrize

from trl_components.modules.encoders.pretrained import PretrainedTrunk
from trl_components.modules.layers import StackedLinear, StackedUnitLinear, UnitLinear


@torch.no_grad()
def redraw_layer(layer: nn.Module) -> None:
    """Its `reset_parameters`, if it has one, which also reaches weights under a norm.

    That method writes to `weight`. Under a weight norm or a spectral norm, `weight` is only
    computed from the parameters. They are changed in place, since graphs and targets hold them.
    """
    if not hasattr(layer, "reset_parameters"):
        return
    with parametrize.cached():
        layer.reset_parameters()  # type: ignore[operator]
        drawn = {name: getattr(layer, name) for name in getattr(layer, "parametrizations", ())}
    for name, weight in drawn.items():
        chain = layer.get_submodule(f"parametrizations.{name}")
        (twin := copy.deepcopy(chain)).right_inverse(weight)  # type: ignore[operator]
        chain.load_state_dict(twin.state_dict())
    # Torch's older norms are hooks, which keep the computed weight as a plain attribute.
    own = dict(layer.named_parameters(recurse=False))
    for name, weight in vars(layer).items():
        if f"{name}_orig" in own:
            own[f"{name}_orig"].copy_(weight)
        elif f"{name}_v" in own and (size := own.get(f"{name}_g")) is not None:
            own[f"{name}_v"].copy_(weight)
            size.copy_(weight.square().sum_to_size(size.shape).sqrt())


@torch.no_grad()
def draw_orthogonal(network: nn.Module) -> None:
    """Give linear layers and convolutions orthogonal weights, and biases of zero.

    Convolutions get ReLU's gain. Frozen, pretrained and unit-norm layers stay as they are.
    """
    if isinstance(network, PretrainedTrunk | UnitLinear | StackedUnitLinear):
        return
    for child in network.children():
        draw_orthogonal(child)
    if isinstance(network, nn.Linear | nn.Conv2d | StackedLinear) and network.weight.requires_grad:
        weight, gain = network.weight, 2**0.5 if isinstance(network, nn.Conv2d) else 1.0
        for matrix in weight if isinstance(network, StackedLinear) else [weight]:
            matrix.copy_(nn.init.orthogonal_(matrix.new_empty(matrix.shape), gain))
        if network.bias is not None:
            network.bias.zero_()
