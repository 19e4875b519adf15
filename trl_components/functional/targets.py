"""Temporal-difference targets."""

import torch
from torch import Tensor


def discount(gamma: float | Tensor, terminated: Tensor, steps: Tensor | None = None) -> Tensor:
    """gamma^steps, or 0 where the episode terminated. A time limit is not termination."""
    alive = torch.logical_not(terminated).float()
    return alive * (gamma if steps is None else gamma ** steps.float())


def td_target(reward: Tensor, discount: Tensor, next_value: Tensor) -> Tensor:
    """reward + discount x next_value, without gradient. Nothing is broadcast."""
    if not reward.shape == discount.shape == next_value.shape:
        raise ValueError(
            "reward, discount and next_value must have one shape, not "
            f"{tuple(reward.shape)}, {tuple(discount.shape)} and {tuple(next_value.shape)}."
        )
    # `where`, so that a placeholder observation after termination cannot make the target NaN.
    return (reward + torch.where(discount == 0, 0.0, discount * next_value)).detach()


def n_step_return(rewards: Tensor, last: Tensor, gamma: float) -> tuple[Tensor, Tensor]:
    """The discounted sum of each window of `rewards` [..., n], and how many steps it spans.

    A window stops after the first step at which `last` [..., n] is set.
    """
    counted = last.cumsum(-1) - last.long() == 0
    powers = gamma ** torch.arange(rewards.shape[-1], device=rewards.device, dtype=rewards.dtype)
    return torch.where(counted, rewards * powers, 0.0).sum(-1), counted.sum(-1)


def smoothed_action(
    action: Tensor,
    noise: Tensor,
    low: Tensor,
    high: Tensor,
    std: float | Tensor,
    clip: float | Tensor,
) -> Tensor:
    """TD3's target action, from standard normal `noise`. `std` and `clip` are in half ranges."""
    limit = torch.as_tensor(clip)
    offset = (noise * std).clamp(-limit, limit) * (high - low) / 2
    return (action + offset).clamp(low, high)
