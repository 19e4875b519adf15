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
from trl_components.spaces import Entry, Key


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
