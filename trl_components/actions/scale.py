"""Continuous actions, as networks read and write them."""

import torch
from torch import Tensor, nn

from trl_components.actions.space import ActionSpace
from trl_components.errors import InputError
from trl_components.spaces import Space


def action_bounds(space: Space) -> tuple[Tensor, Tensor]:
    """The finite float32 bounds of continuous actions, in their stored form."""
    actions = ActionSpace(space)
    if actions.sizes:
        fits = "dqn, rainbow or sac" if actions.is_one_choice else "sac"
        raise InputError(
            f"This method needs continuous actions, and they are {actions.space}. Use the {fits} "
            "recipe."
        )
    low, high = (torch.tensor(end, dtype=torch.float32) for end in (actions.low, actions.high))
    if not torch.isfinite(high - low).all():
        raise InputError(
            f"Action bounds must be finite, but they are {low.tolist()} to {high.tolist()}. "
            "Give them with env.action_bounds, as in env.action_bounds=1 for -1 to 1, and leave "
            "out any wrapper that removes them, such as ClipAction."
        )
    if not (high > low).any():
        raise InputError(f"The action bounds leave nothing to choose: {actions.space}.")
    return low, high


class ActionScale(nn.Module):
    """The map between flat actions in [-1, 1] and actions in the environment's units."""

    low: Tensor
    high: Tensor
    center: Tensor
    half_range: Tensor
    divisor: Tensor

    def __init__(self, space: Space) -> None:
        super().__init__()
        low, high = action_bounds(space)
        self.shape, self.size = low.shape, low.numel()
        self.is_unit = bool((low == -1).all() and (high == 1).all())
        # Not persistent: bounds belong to the environment, not to the weights.
        self.register_buffer("low", low, persistent=False)
        self.register_buffer("high", high, persistent=False)
        self.register_buffer("center", (high + low) / 2, persistent=False)
        self.register_buffer("half_range", (high - low) / 2, persistent=False)
        # A dimension with one allowed value is 0 in [-1, 1].
        divisor = torch.where(high > low, self.half_range, 1.0)
        self.register_buffer("divisor", divisor, persistent=False)

    def to_env(self, unit: Tensor) -> Tensor:
        action = unit if len(self.shape) == 1 else unit.reshape(unit.shape[:-1] + self.shape)
        if self.is_unit:
            return action
        # The clamp removes only rounding error.
        return torch.addcmul(self.center, action, self.half_range).clamp(self.low, self.high)

    def to_unit(self, action: Tensor) -> Tensor:
        unit = action if self.is_unit else (action - self.center) / self.divisor
        return unit.reshape(*unit.shape[: unit.ndim - len(self.shape)], self.size)

    def encode(self, action: Tensor) -> Tensor:
        """As an input [..., size] of a network."""
        return self.to_unit(action.float())
