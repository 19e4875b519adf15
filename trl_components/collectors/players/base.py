"""What a collector asks of whatever plays its environments."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from gymnasium import Space
from tensordict import TensorDict

from trl_components.collectors.acting.calling import Call, PolicyCaller
from trl_components.collectors.acting.noise import Scale
from trl_components.collectors.episodes import Episode
from trl_components.envs.statistics.normalizers import Normalizing
from trl_components.errors import InputError
from trl_components.spaces import Entry, Key

Epsilon = float | Callable[[int], float]


@dataclass(frozen=True)
class Acting:
    """How actions are chosen. The names are those of `GymCollector`'s arguments."""

    policy: Any
    init_random_frames: int
    exploration_noise: Scale
    policy_device: torch.device | str | None
    policy_keys: Sequence[Key]
    wrap_call: Callable[[Call], Call] | None = None
    hold_noise: int = 1
    epsilon: Epsilon = 0.0

    @property
    def draws_at_random(self) -> bool:
        return self.policy is None or bool(self.init_random_frames or self.epsilon)

    def chance_at(self, frames: int, warm_up: int) -> float:
        """Of a random action, after this many steps."""
        if self.policy is None or frames < warm_up:
            return 1.0
        chance = self.epsilon(frames) if callable(self.epsilon) else self.epsilon
        if not 0 <= chance <= 1:
            raise InputError(f"epsilon is a chance from 0 to 1, not {chance}.")
        return chance


class Player(Protocol):
    count: int
    observation_space: Space
    action_space: Space
    normalizers: Normalizing

    @property
    def entries(self) -> list[Entry]: ...

    @property
    def caller(self) -> PolicyCaller: ...

    def start(self, seed: int) -> None:
        """Begin new episodes."""

    def play(self, length: int, frames: int, warm_up: int) -> TensorDict:
        """`length` steps of each environment, after `frames` in all. Up to `warm_up`, at random."""

    def take_turns(self, between_episodes: Callable[[], None]) -> bool: ...

    def pop_episodes(self) -> list[Episode]: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...

    def close(self) -> None: ...
