"""From observations to actions that an environment accepts."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from trl_components.collectors.calling import Call, PolicyCaller
from trl_components.errors import InputError, NonFiniteError
from trl_components.spaces import ACTION_MASK, Entry, Key, action_bounds
from trl_components.text import Vocabulary


def stack_observations(
    entries: list[Entry], observations: Sequence[list[Any]], vocabulary: Vocabulary
) -> dict[Key, np.ndarray]:
    stacked = {}
    for position, entry in enumerate(entries):
        column = [observation[position] for observation in observations]
        stacked[entry.key] = np.array(
            [vocabulary.encode(text) for text in column] if entry.kind == "text" else column
        )
    return stacked


class Chosen(NamedTuple):
    actions: np.ndarray
    """For the environments."""
    stored: np.ndarray
    outputs: dict[Key, Tensor] | None
    """The policy's further outputs, and the state that it read."""


class ActionSource(PolicyCaller):
    """Random or policy actions, within the action space and of its dtype."""

    def __init__(
        self,
        policy: Any,
        action_space: Any,
        *,
        explore: bool,
        count: int = 1,
        noise: float = 0.0,
        device: torch.device | str | None = None,
        policy_keys: Sequence[Key] = (),
        wrap_call: Callable[[Call], Call] | None = None,
    ) -> None:
        if not isinstance(action_space, spaces.Box | spaces.Discrete):
            raise InputError(f"Actions must be a Box or Discrete space, not {action_space}.")
        super().__init__(
            policy,
            explore=explore,
            count=count,
            device=device,
            policy_keys=policy_keys,
            wrap_call=wrap_call,
        )
        if noise < 0:
            raise InputError(f"exploration_noise cannot be negative, but it is {noise}.")
        self._space: Any = action_space
        self._discrete = isinstance(action_space, spaces.Discrete)
        self._noise = 0.0
        if noise:
            low, high = action_bounds(action_space)
            self._noise = noise * (high - low).numpy() / 2
        self._noisy = bool(noise)
        self._limits = _finite_limits(action_space) if self._space.dtype.kind == "f" else None
        self.generator = np.random.default_rng()

    def check_random(self) -> None:
        if not self._discrete and not self._space.is_bounded():
            raise InputError(f"Random actions need finite bounds, and {self._space} has none.")

    def choose(
        self, observations: dict[Key, np.ndarray], count: int, at_random: float = 0.0
    ) -> Chosen:
        """`at_random` is the chance of a random action. A policy with memory sees every step."""
        mask = self._legal(observations, count) if ACTION_MASK in observations else None
        if at_random >= 1 and self.memory is None and not self._policy_keys:
            actions = self.random(count, mask)
            return Chosen(actions, actions, None)
        inputs = {key: torch.from_numpy(value) for key, value in observations.items()}
        raw, outputs = self.call(inputs)
        given = (raw if raw.is_cpu else raw.cpu()).numpy()
        actions = self._fitted(given, observations, count)
        if at_random:
            rows = self.generator.random(count) < at_random
            actions[rows] = self.random(count, mask)[rows]
        if outputs is None:
            return Chosen(actions, actions, None)
        kept = self.further(outputs, torch.from_numpy(actions))
        # Beside its log-probability, an action must be the one that was drawn, not a clipped one.
        is_own = bool(self.own_outputs) and not self._discrete
        stored = given.reshape(actions.shape).copy() if is_own else actions
        return Chosen(actions, stored, {key: x.to("cpu", copy=True) for key, x in kept.items()})

    def _legal(self, observations: dict[Key, np.ndarray], count: int) -> np.ndarray | None:
        mask = observations[ACTION_MASK]
        if not self._discrete or mask.shape != (count, self._space.n):
            return None
        return mask != 0

    def random(self, count: int, legal: np.ndarray | None) -> np.ndarray:
        space, shape = self._space, (count, *self._space.shape)
        if legal is not None:
            return space.start + (self.generator.random(legal.shape) + legal).argmax(-1)
        if self._discrete:
            return self.generator.integers(space.start, space.start + space.n, count)
        if space.dtype.kind != "f":
            return self.generator.integers(space.low, space.high, shape, space.dtype, endpoint=True)
        return self._fit(self.generator.uniform(space.low, space.high, shape))

    def _fitted(
        self, actions: np.ndarray, observations: dict[Key, np.ndarray], count: int
    ) -> np.ndarray:
        shape = (count, *self._space.shape)
        if actions.shape != shape:
            if actions.size != np.prod(shape):
                hint = " A Discrete action is a number, not one-hot." * self._discrete
                raise InputError(
                    f"The policy gave actions of shape {actions.shape}, not {shape}.{hint}"
                )
            actions = actions.reshape(shape)
        if self._noisy:
            actions = actions + self._noise * self.generator.standard_normal(shape)
        if count == 1 and self._limits is not None:
            # For one short action, Python checks the bounds in a fraction of NumPy's time.
            values, (low, high) = actions.ravel().tolist(), self._limits
            if all(map(operator.le, low, values)) and all(map(operator.le, values, high)):
                return actions.astype(self._space.dtype)
        if not np.isfinite(actions).all():
            bad = [key for key, value in observations.items() if not np.isfinite(value).all()]
            culprit = f"The observation entry {bad[0]!r}" if bad else "The policy's action"
            raise NonFiniteError(f"{culprit} is not finite")
        return self._checked_choices(actions) if self._discrete else self._fit(actions)

    def _checked_choices(self, actions: np.ndarray) -> np.ndarray:
        first, last = self._space.start, self._space.start + self._space.n - 1
        choices = actions.astype(self._space.dtype)
        if ((choices < first) | (choices > last) | (choices != actions)).any():
            raise InputError(
                f"The policy chose {actions.tolist()}, but actions are the whole numbers "
                f"from {first} to {last}."
            )
        return choices

    def _fit(self, actions: np.ndarray) -> np.ndarray:
        # Cast first: rounding could carry a clipped value past a bound.
        space = self._space
        actions = (
            actions if space.dtype.kind == "f" else np.rint(actions.clip(space.low, space.high))
        )
        return np.minimum(np.maximum(np.asarray(actions, space.dtype), space.low), space.high)


def _finite_limits(space: Any) -> tuple[list[float], list[float]] | None:
    """The bounds of a small `Box` as flat lists, with the largest numbers for infinite ones."""
    if space.low.size > 32:
        return None
    return np.nan_to_num(space.low).ravel().tolist(), np.nan_to_num(space.high).ravel().tolist()
