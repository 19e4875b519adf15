"""Actions that make choices, as networks read and write them."""

import math

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from trl_components.actions.masks import legal_in
from trl_components.actions.scale import ActionScale
from trl_components.actions.space import ActionSpace, starts
from trl_components.errors import InputError, brief
from trl_components.spaces import Observation, OneHotSpace, Space

MAX_OPTIONS = 1_000_000


class Choices(nn.Module):
    """The map between stored actions and their options, which are numbered across all choices.

    A network gives one output for each of the `options`. `scale` is for the action's continuous
    numbers, if it has any. Nothing here waits for a device.
    """

    owner: Tensor
    """[options]: the choice that each belongs to."""
    _table: Tensor
    _is_option: Tensor
    _columns: Tensor
    _values: Tensor
    _continuous: Tensor

    def __init__(self, space: Space) -> None:
        super().__init__()
        self.actions = actions = ActionSpace(space)
        sizes = actions.sizes
        if not sizes:
            raise InputError(f"This method needs discrete actions, and they are {actions.space}.")
        if len(sizes) * max(sizes) > MAX_OPTIONS:
            raise InputError(
                f"The actions {brief(actions.space)} make {len(sizes):,} choices among up to "
                f"{max(sizes):,} options, and the product may be at most {MAX_OPTIONS:,}."
            )
        self.shape, self.count, self.options = torch.Size(actions.shape), len(sizes), sum(sizes)
        is_free = ~actions.is_whole.ravel()
        low, high = (end.ravel()[is_free] for end in (actions.low, actions.high))
        self.scale = ActionScale(spaces.Box(low, high)) if is_free.any() else None
        self.continuous, self.size = len(low), len(low) + self.options
        self.rest_size = self.continuous if self.count == 1 else self.size
        self._is_even = len(set(sizes)) == 1
        self._is_numbers = not any(isinstance(x.space, OneHotSpace) for x in actions.parts)
        places, ends = torch.arange(max(sizes)), torch.tensor(sizes)[:, None]
        columns, values = _where_options_are_stored(actions)
        # Not persistent: they belong to the environment, not to the weights.
        for name, value in {
            "owner": torch.arange(self.count).repeat_interleave(torch.tensor(sizes)),
            "_table": torch.tensor(starts(sizes))[:, None] + places.minimum(ends - 1),
            "_is_option": places < ends,
            "_columns": torch.tensor(columns),
            "_values": torch.tensor(values),
            "_continuous": torch.tensor(np.flatnonzero(is_free)),
        }.items():
            self.register_buffer(name, value, persistent=False)

    def legal(self, observation: Observation, batch_axes: int) -> Tensor | None:
        """[..., options], if there is a mask."""
        legal = legal_in(self.actions, observation, batch_axes)
        return None if legal is None else self.never_empty(legal)

    def never_empty(self, legal: Tensor) -> Tensor:
        """A choice with no legal option, as an episode's last observation may have, is free."""
        return legal | self._spread(self.counts(legal) == 0)

    def counts(self, flags: Tensor) -> Tensor:
        """How many of each choice's options [..., options] are flagged: [..., count]."""
        return self._by_choice(flags.float(), 0).sum(-1)

    def _by_choice(self, values: Tensor, padding: float) -> Tensor:
        """[..., count, the most options]"""
        if self._is_even:
            return values.unflatten(-1, (self.count, -1))
        table = values.index_select(-1, self._table.flatten()).unflatten(-1, (self.count, -1))
        return table.masked_fill(~self._is_option, padding)

    def _spread(self, values: Tensor) -> Tensor:
        """From a value for each choice to one for each of its options."""
        return values.index_select(-1, self.owner)

    def best(self, scores: Tensor, legal: Tensor | None = None) -> Tensor:
        """The number [..., count] of each choice's legal option with the highest score."""
        scores = scores if legal is None else scores.masked_fill(~legal, -math.inf)
        return self._by_choice(scores, -math.inf).argmax(-1) + self._table[:, 0]

    def log_chances(self, logits: Tensor, legal: Tensor | None) -> Tensor:
        """The log-softmax within each choice. It is -inf for an illegal option."""
        logits = logits if legal is None else logits.masked_fill(~legal, -math.inf)
        return logits - self._spread(self._by_choice(logits, -math.inf).logsumexp(-1))

    def action(self, chosen: Tensor, continuous: Tensor | None = None) -> Tensor:
        """The stored form of the options `chosen`, and of numbers in the environment's units."""
        batch, flat = chosen.shape[:-1], self._values[chosen]
        if not self._is_numbers or continuous is not None:
            blank = flat.new_zeros((*batch, self.shape.numel()))
            flat = blank.scatter(-1, self._columns[chosen], flat)
        flat = flat.float() if self.actions.is_nested else flat
        if continuous is not None:
            flat = flat.scatter(-1, self._continuous.expand_as(continuous), continuous)
        return flat.reshape((*batch, *self.shape))

    def _flat(self, action: Tensor) -> Tensor:
        return action.reshape((*action.shape[: action.ndim - len(self.shape)], self.shape.numel()))

    def one_hot(self, action: Tensor) -> Tensor:
        """Flags [..., options] for those that stored actions have chosen."""
        return self._flat(action).index_select(-1, self._columns) == self._values

    def chosen_in(self, action: Tensor) -> Tensor:
        """The numbers [..., count] of the options that stored actions have chosen."""
        if not self._is_numbers:
            return self.best(self.one_hot(action).float())
        first = self._table[:, 0]
        numbers = self._flat(action).index_select(-1, self._columns[first]).long()
        return numbers - self._values[first] + first

    def continuous_in(self, action: Tensor) -> Tensor | None:
        return None if self.scale is None else self._flat(action).index_select(-1, self._continuous)

    def encode(self, action: Tensor) -> Tensor:
        """As an input [..., size]: the continuous numbers in [-1, 1], and each choice one-hot."""
        flags = self.one_hot(action).float()
        if self.scale is None:
            return flags
        return torch.cat([self.scale.encode(self.continuous_in(action)), flags], -1)  # type: ignore[arg-type]

    def open_one(self, batch: torch.Size) -> Tensor:
        """Flags [*batch, options] for the options of one choice in each row, drawn uniformly."""
        if self.count == 1:
            return (self.owner == 0).expand(*batch, -1)
        return self.owner == torch.randint(self.count, (*batch, 1), device=self.owner.device)

    def rest(self, action: Tensor, is_open: Tensor) -> Tensor:
        """`encode` without the open choice: [..., rest_size]."""
        numbers, flags = self.encode(action).split([self.continuous, self.options], -1)
        return numbers if self.count == 1 else torch.cat([numbers, flags * ~is_open], -1)


def _where_options_are_stored(actions: ActionSpace) -> tuple[list[int], list[int]]:
    """Each option's column in the flattened action, and the value that it puts there."""
    columns: list[int] = []
    values: list[int] = []
    for part in (part for part in actions.parts if part.sizes):
        own = range(part.columns.start, part.columns.stop)
        if isinstance(part.space, OneHotSpace):
            columns += own
            values += [1] * len(own)
            continue
        for column, first, size in zip(own, part.low.ravel().tolist(), part.sizes, strict=True):
            columns += [column] * size
            values += range(first, first + size)
    return columns, values


def action_code(space: Space) -> ActionScale | Choices:
    """What encodes these actions for a network."""
    return Choices(space) if ActionSpace(space).sizes else ActionScale(space)


def one_choice(space: Space, method: str) -> Choices:
    actions = ActionSpace(space)
    if not actions.is_one_choice:
        fits = "sac" if actions.sizes else "sac or td3"
        raise InputError(
            f"{method} needs discrete actions that are one choice, and they are {actions.space}. "
            f"Use the {fits} recipe."
        )
    return Choices(space)
