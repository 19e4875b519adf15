"""Refusing the moves that an action mask forbids."""

from collections.abc import Mapping

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from trl_components.errors import InputError, brief
from trl_components.spaces import ACTION_MASK, Key


def check_moves(actions: np.ndarray, legal: np.ndarray, space: spaces.Discrete) -> None:
    """A row of `legal` [N, n] that allows nothing is an episode's end, where no move is made."""
    is_illegal = ~legal[np.arange(len(legal)), actions - space.start] & legal.any(-1)
    if is_illegal.any():
        row = is_illegal.argmax()
        allowed = (np.flatnonzero(legal[row]) + space.start).tolist()
        raise InputError(
            f"The policy chose the illegal action {actions[row]}, where action_mask allows "
            f"{brief(allowed)}. The policy is given the mask under {ACTION_MASK!r}, and must "
            "choose among the actions for which it is 1, also when it explores."
        )


class MoveWatch:
    """`check_moves` for tensors. On a device, the first illegal move is kept until `check`."""

    def __init__(self, space: spaces.Space) -> None:
        self._space = space
        self._first: tuple[Tensor, Tensor, Tensor] | None = None

    def note(self, actions: Tensor, shown: Mapping[Key, Tensor]) -> None:
        space, mask = self._space, shown.get(ACTION_MASK)
        if not isinstance(space, spaces.Discrete) or mask is None or mask.shape[1:] != (space.n,):
            return
        legal = mask != 0
        if actions.is_cpu:
            return check_moves(actions.numpy(), legal.numpy(), space)
        is_allowed = legal.gather(1, actions[:, None] - int(space.start))[:, 0]
        is_found = (~is_allowed & legal.any(-1)).any()
        if self._first is not None:
            was_found, *earlier = self._first
            actions, legal = map(torch.where, [was_found] * 2, earlier, [actions, legal])
            is_found = is_found | was_found
        self._first = is_found, actions.clone(), legal

    def check(self) -> None:
        """It waits for the device."""
        if self._first is not None and isinstance(self._space, spaces.Discrete):
            is_found, actions, legal = self._first
            if is_found:
                check_moves(actions.cpu().numpy(), legal.cpu().numpy(), self._space)
