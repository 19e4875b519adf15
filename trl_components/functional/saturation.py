"""A penalty that keeps a deterministic actor out of the flat ends of tanh."""

import torch
from torch import Tensor

_LARGEST = 1 - 1e-6


def saturation(unit_action: Tensor) -> Tensor:
    """The mean square [...] of what tanh turned into the actions [..., A] in [-1, 1].

    It needs only the action, so it serves any actor. It is flat beyond about 7 before tanh, where
    float32 cannot tell actions apart, so it cannot pull back an actor that got there.
    """
    return torch.atanh(unit_action.float().clamp(-_LARGEST, _LARGEST)).square().mean(-1)
