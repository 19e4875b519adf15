"""Drawing a layer's weights anew."""

import copy

import torch
from torch import nn
from torch.nn.utils import parametrize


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
