"""An environment of which only one instance may be open."""

from collections.abc import Callable, Hashable
from typing import Any

import gymnasium as gym


class SingleInstance:
    """Keeps at most one environment open, and lends it to whoever asks."""

    def __init__(self) -> None:
        self._open: tuple[Hashable, gym.Env] | None = None
        self.player: Turn | None = None
        """Whoever reset it last."""
        self.made: set[Hashable] = set()
        """The kinds that others have opened, for telling why one cannot be opened again."""

    def get(self, kind: Hashable, make: Callable[[], gym.Env]) -> gym.Env:
        """The open environment if it is of this `kind`. Otherwise it is closed for a new one."""
        if self._open is None or self._open[0] != kind:
            self.close()
            self._open = kind, make()
        return self._open[1]

    def close(self) -> None:
        opened, self._open, self.player = self._open, None, None
        if opened is not None:
            opened[1].close()


class Turn(gym.Wrapper):
    """One user's handle on a `SingleInstance`. Closing it leaves the environment open."""

    def __init__(self, single: SingleInstance, kind: Hashable, make: Callable[[], gym.Env]) -> None:
        self._single, self._kind, self._make = single, kind, make
        super().__init__(self.env)
        self.env = self.env  # So that asking for the spaces never opens anything.

    @property
    def env(self) -> gym.Env:
        return self._single.get(self._kind, self._make)

    @env.setter
    def env(self, env: gym.Env) -> None:
        self.observation_space, self.action_space = env.observation_space, env.action_space

    @property
    def was_interrupted(self) -> bool:
        """Whether someone else has used the environment since this handle reset it."""
        return self._single.player is not self

    def reset(self, **options: Any) -> Any:
        env = self.env
        self._single.player = self
        return env.reset(**options)

    def observation_scaling(self) -> dict:
        return {}

    def close(self) -> None:
        pass
