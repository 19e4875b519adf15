"""The tanh-squashed Gaussian of SAC (Haarnoja et al. 2018, appendix C)."""

import math

import torch
from torch import Tensor
from torch.nn.functional import softplus


def squashed_gaussian(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Turn standard normal `noise` [..., A] into an action in [-1, 1] and its log-density [...].

    The density comes from the sample before tanh. Inverting tanh would lose it once the action
    rounds to a bound.
    """
    sample = mean + log_std.exp() * noise
    log_normal = -0.5 * noise.square() - log_std - 0.5 * math.log(2 * math.pi)
    log_tanh_slope = 2 * (math.log(2) - sample - softplus(-2 * sample))
    return torch.tanh(sample), (log_normal - log_tanh_slope).sum(-1)
