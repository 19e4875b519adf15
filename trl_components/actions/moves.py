"""Keeping to an action mask: in random moves, and by refusing a policy's illegal ones."""

import functools

import numpy as np
import torch
from torch import Tensor

from trl_components.actions.choices import Choices
from trl_components.actions.masks import legal_in
from trl_components.actions.space import ActionSpace
from trl_components.errors import InputError, brief
from trl_components.spaces import ACTION_MASK, Observation
from trl_components.tensordicts import moved


class Moves:
    """Its tensors have one batch axis. On a device, the first illegal move waits for `check`."""

    def __init__(self, space: ActionSpace) -> None:
        self._space = space
        self._first: tuple[Tensor, Tensor, Tensor] | None = None

    @functools.cached_property
    def _choices(self) -> Choices:
        return Choices(self._space.space)

    def legal(self, shown: Observation) -> Tensor | None:
        """Where the mask allows nothing, an episode has ended, and any move will do."""
        if (mask := legal_in(self._space, shown, 1)) is None:
            return None
        if self._choices.owner.device != mask.device:
            self._choices.to(mask.device, non_blocking=True)
        return self._choices.never_empty(mask)

    def random(self, generator: np.random.Generator, legal: Tensor) -> Tensor:
        choices, continuous = self._choices, None
        lots = torch.from_numpy(generator.random(legal.shape)).float()
        if choices.scale is not None:
            free = torch.from_numpy(self._space.random(generator, len(legal)))
            continuous = choices.continuous_in(moved(free, legal.device))
        return choices.action(choices.best(moved(lots, legal.device), legal), continuous)

    def note(self, actions: Tensor, legal: Tensor) -> None:
        is_found = (self._choices.one_hot(actions) & ~legal).any()
        if self._first is not None:
            was_found, *earlier = self._first
            actions, legal = map(torch.where, [was_found] * 2, earlier, [actions, legal])
            is_found = is_found | was_found
        self._first = is_found, actions.clone(), legal
        if actions.is_cpu:
            self.check()

    def check(self) -> None:
        """It waits for the device."""
        first, self._first = self._first, None
        if first is None or not first[0]:
            return
        _, actions, legal = first
        row = (self._choices.one_hot(actions) & ~legal).any(-1).byte().argmax()
        allowed = legal[row].int()
        if self._space.is_one_choice:
            allowed = self._choices.action(allowed.nonzero())
        raise InputError(
            f"The policy chose the illegal action {brief(actions[row].tolist())}, where "
            f"action_mask allows {brief(allowed.tolist())}. The policy is given the mask under "
            f"{ACTION_MASK!r}, and must choose among the actions for which it is 1, also when it "
            "explores."
        )
