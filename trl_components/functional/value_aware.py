"""Likelihoods and value-aware errors of a dynamics model, in standardised units."""

import math
from typing import Literal

import torch
from torch import Tensor

ValueAwareMode = Literal["vagram", "first_order", "weighted_nll", "mean_gradient"]


def mixture_nll(logits: Tensor, means: Tensor, log_stds: Tensor, target: Tensor) -> Tensor:
    """-log p(target) [..., D], each dimension under its own mixture of Gaussians [..., D, C]."""
    z = (target.unsqueeze(-1) - means) * torch.exp(-log_stds)
    log_densities = -0.5 * z.square() - log_stds - 0.5 * math.log(2 * math.pi)
    if means.shape[-1] == 1:
        return -log_densities.squeeze(-1)
    return -(logits.log_softmax(-1) + log_densities).logsumexp(-1)


def clip_by_quantile(gradients: Tensor, quantile: float) -> Tensor:
    """Shrink each of `gradients` [N, V, S] to that quantile of its value function's N norms."""
    norms = torch.linalg.vector_norm(gradients, dim=-1, keepdim=True)
    # By sorting, since torch.quantile reads its argument on the host.
    ordered, position = norms.sort(0).values, quantile * (len(norms) - 1)
    limit = ordered[math.floor(position)].lerp(ordered[math.ceil(position)], position % 1)
    return gradients * torch.where(norms > limit, limit / norms, 1.0)


def value_aware_error(
    mode: ValueAwareMode, gradients: Tensor, error: Tensor, nll: Tensor, floor: float = 0.0
) -> Tensor:
    """The state's term [...], averaged over the V value functions of `gradients` [..., V, S].

    `error` and `nll` [..., S] are each dimension's. `floor` bounds the weights of "weighted_nll".
    """
    error, nll = error.unsqueeze(-2), nll.unsqueeze(-2)
    if mode == "vagram":
        return (gradients * error).square().sum(-1).mean(-1)
    if mode == "first_order":
        return (gradients * error).sum(-1).square().mean(-1)
    if mode == "weighted_nll":
        return (gradients.square().clamp(min=floor) * nll).sum(-1).mean(-1)
    if mode == "mean_gradient":
        return (gradients.square().mean(-1) * nll.mean(-1)).mean(-1)
    raise ValueError(f"Unknown mode {mode!r}.")
