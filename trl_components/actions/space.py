"""One object for an action space of any kind."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from trl_components.errors import InputError, brief
from trl_components.spaces import (
    EXACT_IN_FLOAT32,
    OneHotSpace,
    Path,
    Space,
    as_action_space,
    leaf_spaces,
)


@dataclass(frozen=True)
class Part:
    """One array of an action."""

    path: Path
    space: Any
    columns: slice
    """Its place in the flattened action."""
    low: np.ndarray
    high: np.ndarray
    sizes: tuple[int, ...]
    """The number of options of each choice that it makes. Continuous numbers make none."""

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(map(str, self.path))


class ActionSpace:
    """A `Box`, `Discrete`, `MultiDiscrete` or `MultiBinary`, or any `Dict` or `Tuple` of them.

    Policies, replay and losses hold an action as one array, its stored form. That is the action
    itself, or for a `Dict` or a `Tuple` all its numbers in one float32 vector, in the space's order
    and in the environment's units. Each whole number of an action is a choice among options.

    Args:
        space: a Gymnasium space, or a TorchRL spec.

    Example:
        >>> actions = ActionSpace(spaces.Dict(gear=spaces.Discrete(3), pedal=spaces.Box(0, 1)))
        >>> actions.to_env(np.array([2.0, 0.5], np.float32))
        {'gear': np.int64(2), 'pedal': array([0.5], dtype=float32)}
    """

    def __init__(self, space: Space) -> None:
        self.space = space = as_action_space(space)
        self.is_nested = isinstance(space, spaces.Dict | spaces.Tuple)
        parts = tuple(_parts(space))
        self.parts: tuple[Part, ...] = parts
        if not parts:
            raise InputError(f"The action space {brief(space)} holds nothing.")
        self.sizes = tuple(size for part in parts for size in part.sizes)
        """The number of options of each choice."""
        self.shape = (parts[-1].columns.stop,) if self.is_nested else tuple(space.shape or ())
        self.dtype = np.dtype(np.float32 if self.is_nested else space.dtype)
        self.low = self._joined(lambda part: part.low).astype(self.dtype)
        self.high = self._joined(lambda part: part.high).astype(self.dtype)
        self.is_whole = self._joined(lambda part: bool(part.sizes))
        # A `Box` of whole numbers is a range, so a number in between is rounded.
        self.is_exact = self._joined(lambda part: not isinstance(part.space, spaces.Box))
        ends = np.abs([self.low, self.high])[:, self.is_whole] if self.is_nested else np.zeros(0)
        if (ends >= EXACT_IN_FLOAT32).any():
            raise InputError(
                f"In a Dict or a Tuple, whole numbers must stay below {EXACT_IN_FLOAT32:,} in "
                f"size, and the actions are {brief(space)}."
            )

    def _joined(self, value_of: Callable[[Part], np.ndarray | bool]) -> np.ndarray:
        each = [np.broadcast_to(value_of(part), part.low.shape).ravel() for part in self.parts]
        return np.concatenate(each).reshape(self.shape)

    @property
    def is_one_choice(self) -> bool:
        return len(self.sizes) == 1 and len(self.parts) == 1

    def check_bounded(self) -> None:
        if not np.isfinite([self.low, self.high]).all():
            raise InputError(f"Random actions need finite bounds, and {self.space} has none.")

    def check_size(self, shape: tuple[int, ...], count: int) -> None:
        """Refuse a policy's output that does not hold `count` actions."""
        if math.prod(shape) != count * math.prod(self.shape):
            is_number = isinstance(self.space, spaces.Discrete)
            hint = " A Discrete action is a number, not one-hot." if is_number else ""
            raise InputError(
                f"The policy gave actions of shape {shape}, not {(count, *self.shape)}.{hint}"
            )

    def random(self, generator: np.random.Generator, count: int) -> np.ndarray:
        """`count` uniform draws."""
        drawn = [_drawn(part, generator, count).reshape(count, -1) for part in self.parts]
        return self._clipped(np.concatenate(drawn, 1).reshape(count, *self.shape))

    def fit(self, actions: np.ndarray) -> np.ndarray:
        """Finite `actions` [N, *shape], clipped. A choice that is no option is an error."""
        if not self.sizes:
            return self._clipped(actions)
        whole = np.rint(actions) if actions.dtype.kind == "f" else actions
        fitted = np.where(self.is_whole, whole, actions).clip(self.low, self.high)
        if (is_wrong := (fitted != actions) & self.is_exact).any():
            row = is_wrong.reshape(len(actions), -1).any(1).argmax()
            raise InputError(self._refusal(actions[row].tolist()))
        return self._clipped(fitted)

    def _refusal(self, action: object) -> str:
        return (
            f"The policy chose {brief(action)}, but the choices of {brief(self.space)} are the "
            f"whole numbers from {brief(self.low.tolist())} to {brief(self.high.tolist())}."
        )

    def _clipped(self, actions: np.ndarray) -> np.ndarray:
        # Cast first: rounding could carry a clipped value past a bound.
        return np.minimum(np.maximum(np.asarray(actions, self.dtype), self.low), self.high)

    def to_env(self, actions: np.ndarray | Tensor) -> Any:
        """What `step` takes. With a batch axis, it is what a vector environment's `step` takes."""
        if not self.is_nested:
            return actions
        found = {part.path: _of_part(actions, part) for part in self.parts}

        def built(space: spaces.Space, path: Path) -> object:
            if isinstance(space, spaces.Dict):
                return {name: built(inner, (*path, name)) for name, inner in space.items()}
            if isinstance(space, spaces.Tuple):
                return tuple(built(inner, (*path, place)) for place, inner in enumerate(space))
            if path in found:
                return found[path]
            return actions[..., :0].reshape((*actions.shape[:-1], *(space.shape or ())))

        return built(self.space, ())

    def from_env(self, action: Any, batch: tuple[int, ...] = ()) -> Tensor:
        """The stored form of what `step` takes. A TensorDict may stand for a dict or a tuple."""
        found = []
        for part in self.parts:
            name = ".".join(("action", *part.names))
            try:
                own = action
                for key in part.path:
                    own = own[_key_in(own, key)]
                own = own if isinstance(own, Tensor) else torch.tensor(np.asarray(own))
                found.append(own.reshape(*batch, part.low.size))
            except (KeyError, IndexError, TypeError, ValueError, RuntimeError):
                raise InputError(
                    f"{name} must be numbers of the shape {(*batch, *part.low.shape)}, as "
                    f"{brief(self.space)} says. It is given {brief(action)}."
                ) from None
        found = [own.float() if self.is_nested else own for own in found]
        return torch.cat(found, -1).reshape((*batch, *self.shape))


def _of_part(actions: np.ndarray | Tensor, part: Part) -> object:
    own = actions[..., part.columns].reshape((*actions.shape[:-1], *part.low.shape))
    if isinstance(own, Tensor):
        return own.long() if part.sizes else own
    return own.astype(part.space.dtype).clip(part.low, part.high)[()]


def _key_in(container: object, key: Hashable) -> Hashable:
    has_text_keys = hasattr(container, "batch_size")
    return str(key) if has_text_keys else key


def _parts(space: spaces.Space) -> Iterator[Part]:
    start = 0
    for path, leaf in leaf_spaces(space):
        low, high = (np.asarray(end, leaf.dtype) for end in _ends(leaf))
        ends = zip(low.ravel().tolist(), high.ravel().tolist(), strict=True)
        sizes = () if low.dtype.kind == "f" else tuple(last - first + 1 for first, last in ends)
        sizes = leaf.sizes if isinstance(leaf, OneHotSpace) else sizes
        yield Part(path, leaf, slice(start, start := start + low.size), low, high, sizes)


def _ends(space: spaces.Space) -> tuple[Any, Any]:
    if isinstance(space, spaces.Box):
        return space.low, space.high
    if isinstance(space, spaces.Discrete):
        return space.start, space.start + space.n - 1
    if isinstance(space, spaces.MultiDiscrete):
        return space.start, space.start + space.nvec - 1
    if isinstance(space, spaces.MultiBinary):
        return np.zeros(space.shape), np.ones(space.shape)
    raise InputError(
        "Actions must be a Box, Discrete, MultiDiscrete or MultiBinary space, or a Dict or a Tuple "
        f"of those, not {brief(space)}."
    )


def _drawn(part: Part, generator: np.random.Generator, count: int) -> np.ndarray:
    shape = (count, *part.low.shape)
    if not part.sizes:
        return generator.uniform(part.low, part.high, shape)
    if isinstance(part.space, OneHotSpace):
        hot = generator.integers(part.sizes, size=(count, len(part.sizes))) + starts(part.sizes)
        np.put_along_axis(flags := np.zeros((count, math.prod(shape[1:])), np.int8), hot, 1, 1)
        return flags
    return generator.integers(part.low, part.high, shape, part.low.dtype, endpoint=True)


def starts(sizes: tuple[int, ...]) -> list[int]:
    """Where each choice's options begin, among all options in a row."""
    return list(itertools.accumulate(sizes[:-1], initial=0))
