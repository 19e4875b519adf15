"""Categorical distributions of returns (Bellemare et al. 2017)."""

import torch
from torch import Tensor


def project_categorical(atoms: Tensor, probabilities: Tensor, support: Tensor) -> Tensor:
    """Project masses `probabilities` at `atoms`, both [..., M], onto an even `support` [N].

    A triangular kernel splits each mass between its two neighbours. So there is no scatter, and
    no special case for a mass that lands on an atom.
    """
    spacing = (support[-1] - support[0]) / (len(support) - 1)
    position = ((atoms - support[0]) / spacing).clamp(0, len(support) - 1)
    index = torch.arange(len(support), device=support.device, dtype=support.dtype)
    share = (1 - (position.unsqueeze(-1) - index).abs()).clamp(min=0)
    return (share * probabilities.unsqueeze(-1)).sum(-2)
