"""Quantile regression (Dabney et al. 2018, arXiv:1710.10044)."""

import torch
from torch import Tensor


def quantile_huber_loss(quantiles: Tensor, samples: Tensor) -> Tensor:
    """The loss [...] of `quantiles` [..., N] against `samples` [..., M], as a mean over all pairs.

    Quantile i stands for the fraction (i + 1/2) / N. Errors beyond 1 count linearly.
    """
    count = quantiles.shape[-1]
    fractions = (torch.arange(count, device=quantiles.device, dtype=quantiles.dtype) + 0.5) / count
    error = samples.unsqueeze(-2) - quantiles.unsqueeze(-1)
    huber = torch.where(error.abs() < 1, 0.5 * error.square(), error.abs() - 0.5)
    weight = torch.where(error < 0, 1 - fractions[:, None], fractions[:, None])
    return (weight * huber).mean((-2, -1))
