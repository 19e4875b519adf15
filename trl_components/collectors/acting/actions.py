"""From observations to actions that an environment accepts."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor

from trl_components.actions.moves import Moves
from trl_components.actions.space import ActionSpace
from trl_components.collectors.acting.calling import Call, PolicyCaller
from trl_components.collectors.acting.noise import ActionNoise, HeldNoise, Scale
from trl_components.errors import NonFiniteError
from trl_components.spaces import NOISE, Entry, Key
from trl_components.text import Vocabulary

_FEW_NUMBERS = 32


def stack_observations(
    entries: list[Entry], observations: Sequence[list[Any]], vocabulary: Vocabulary
) -> dict[Key, np.ndarray]:
    stacked = {}
    for place, entry in enumerate(entries):
        column = []
        for observation in observations:
            column.append(observation[place])
        stacked[entry.key] = np.array(
            list(map(vocabulary.encode, column)) if entry.kind == "text" else column
        )
    return stacked


Chosen = tuple[np.ndarray, np.ndarray, dict[Key, Tensor] | None]
"""The actions to take, those to store, and the policy's further outputs and state."""


class ActionSource(PolicyCaller):
    """Random or policy actions, in their stored form and within the action space.

    With `checks_moves`, one that the observation's mask forbids is an error.
    """

    def __init__(
        self,
        policy: Any,
        action_space: Space,
        *,
        explore: bool,
        count: int = 1,
        noise: Scale = 0.0,
        hold_noise: int = 1,
        device: torch.device | str | None = None,
        policy_keys: Sequence[Key] = (),
        wrap_call: Callable[[Call], Call] | None = None,
        checks_moves: bool = True,
    ) -> None:
        super().__init__(
            policy,
            explore=explore,
            count=count,
            device=device,
            policy_keys=policy_keys,
            wrap_call=wrap_call,
        )
        self.space = space = ActionSpace(action_space)
        self._moves, self._checks_moves = Moves(space), checks_moves
        self.noise = ActionNoise(noise, action_space)
        self._shares = np.ones((count, *[1] * len(space.shape)))
        self._held_noise = HeldNoise(hold_noise, action_space, count) if hold_noise > 1 else None
        self._limits = ([], []) if self.noise.is_on else _finite_limits(space)
        self.generator = np.random.default_rng()

    def forget(self, index: int) -> None:
        super().forget(index)
        if self.noise.varies:
            self._shares[index] = self.noise.shares(self.generator, 1)[0]

    def noise_state(self) -> dict[str, Any]:
        shares = {"shares": torch.tensor(self._shares)} if self.noise.varies else {}
        return shares | ({"held": self._held_noise.state_dict()} if self._held_noise else {})

    def load_noise_state(self, state: Mapping[str, Any]) -> None:
        if self.noise.varies and "shares" in state:
            self._shares = state["shares"].numpy().copy()
        if self._held_noise and "held" in state:
            self._held_noise.load_state_dict(state["held"])

    def choose(
        self, observations: dict[Key, np.ndarray], count: int, at_random: float = 0.0
    ) -> Chosen:
        """`at_random` is the chance of a random action. A policy with memory sees every step."""
        inputs = {}
        for key, value in observations.items():
            inputs[key] = torch.from_numpy(value)
        legal = self._moves.legal(inputs) if self.space.sizes else None
        if at_random >= 1 and self.memory is None and not self._policy_keys:
            actions = self._random(count, legal)
            return actions, actions, None
        if self._held_noise is not None:
            inputs[NOISE] = self._held_noise.next(self.generator)
        raw, outputs = self.call(inputs)
        raw = raw if isinstance(raw, Tensor) else self.space.from_env(raw, (count,))
        given = raw if raw.is_cpu else raw.cpu()
        if given.dtype is torch.bfloat16:  # NumPy has no such type.
            given = given.float()
        inside = self._if_inside(given, count)
        actions = self._fitted(given.numpy(), observations, count) if inside is None else inside
        if at_random and (rows := self.generator.random(count) < at_random).any():
            actions[rows] = self._random(count, legal)[rows]
        if legal is not None and self._checks_moves:
            self._moves.note(torch.from_numpy(actions), legal)
        if outputs is None:
            return actions, actions, None
        kept = self.further(outputs, torch.from_numpy(actions))
        # Beside its log-probability, an action must be the one that was drawn, not a clipped one.
        is_own = bool(self.own_outputs) and not self.space.is_exact.all()
        stored = given.numpy().reshape(actions.shape).copy() if is_own else actions
        return actions, stored, {key: x.to("cpu", copy=True) for key, x in kept.items()}

    def _random(self, count: int, legal: Tensor | None) -> np.ndarray:
        if legal is None:
            return self.space.random(self.generator, count)
        return self._moves.random(self.generator, legal).numpy().astype(self.space.dtype)

    def _if_inside(self, actions: Tensor, count: int) -> np.ndarray | None:
        """A few numbers that need no change. Python checks those faster than NumPy."""
        space, (low, high) = self.space, self._limits
        if not 0 < count * len(low) <= _FEW_NUMBERS or actions.shape != (count, *space.shape):
            return None
        if space.sizes and actions.is_floating_point():
            return None
        rows = actions.tolist()
        for row in rows:
            for place, value in enumerate(row if space.shape else (row,)):
                if not low[place] <= value <= high[place]:
                    return None
        return np.array(rows, space.dtype)

    def _fitted(
        self, actions: np.ndarray, observations: dict[Key, np.ndarray], count: int
    ) -> np.ndarray:
        shape = (count, *self.space.shape)
        if actions.shape != shape:
            self.space.check_size(actions.shape, count)
            actions = actions.reshape(shape)
        if self.noise.is_on:
            actions = actions + self._shares * self.noise.draw(self.generator, count)
        if not np.isfinite(actions).all():
            bad = [key for key, value in observations.items() if not np.isfinite(value).all()]
            culprit = f"The observation entry {bad[0]!r}" if bad else "The policy's action"
            raise NonFiniteError(f"{culprit} is not finite")
        return self.space.fit(actions)


def _finite_limits(space: ActionSpace) -> tuple[list[float], list[float]]:
    """The bounds of a number or a vector, with the largest numbers for infinite ones."""
    if len(space.shape) > 1:
        return [], []
    return np.nan_to_num(space.low).ravel().tolist(), np.nan_to_num(space.high).ravel().tolist()
