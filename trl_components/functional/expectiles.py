"""The two weightings of implicit Q-learning."""

import torch
from torch import Tensor


def expectile_loss(error: Tensor, expectile: float | Tensor) -> Tensor:
    """|expectile - [error < 0]| error^2, where `error` is the target minus the estimate."""
    return (expectile - (error < 0).to(error.dtype)).abs() * error.square()


def advantage_weights(advantage: Tensor, beta: float | Tensor, most: float | Tensor) -> Tensor:
    """min(exp(beta x advantage), most), without gradient."""
    return torch.exp(beta * advantage.detach()).clamp(max=most)
