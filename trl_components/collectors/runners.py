"""Stepping several environments behind one interface, whoever resets them."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from trl_components.envs.replayable import ReplayableEpisodes
from trl_components.errors import InputError
from trl_components.spaces import observation_entries

Arrays = list[Any]
"""One observation: an array, or a string, for each of the space's entries."""


class Step(NamedTuple):
    observation: Arrays
    action: Any
    following: Arrays
    """The true next observation, also on an episode's last step."""
    reward: float
    terminated: bool
    truncated: bool
    info: dict[str, Any]


class Runner:
    """Environments that reset themselves. `observations` holds what each one shows now."""

    def __init__(
        self, count: int, observation_space: Any, action_space: Any, text_key: Any
    ) -> None:
        self.count, self.observation_space = count, observation_space
        self.action_space = action_space
        self.entries = observation_entries(observation_space, text_key)
        self.observations: list[Arrays] = []

    def read(self, observation: Any) -> Arrays:
        return [entry.read(observation) for entry in self.entries]

    def reset(self, seed: int) -> None:
        raise NotImplementedError

    def step(self, actions: np.ndarray) -> Sequence[Step | None]:
        """One step of each environment: None for one that spent it on a reset."""
        raise NotImplementedError

    def call(self, method: str, *arguments: Any) -> Sequence[Any] | None:
        """Call each environment's `ReplayableEpisodes`. None for a user's vector environment."""
        return None

    def close(self) -> None:
        raise NotImplementedError

    def open_episodes(self) -> dict[str, Any]:
        records = self.call("episode_record")
        return {"records": records and list(records), "observations": list(self.observations)}

    def restore(self, episodes: dict[str, Any], fallback_seed: int) -> list[int]:
        """Play `open_episodes()` again. Returns the environments that had to start anew."""
        replayed = episodes["records"] and self.call("replay_episode", episodes["records"])
        if not replayed:
            warnings.warn(
                "A vector environment does its own resetting, so its episodes cannot be played "
                "again. New episodes start. Pass an id or a factory to resume exactly.",
                stacklevel=3,
            )
            self.reset(fallback_seed)
            return list(range(self.count))
        self.observations = list(episodes["observations"])
        lost = [
            raw is None or not all(map(np.array_equal, self.read(raw), stored))
            for raw, stored in zip(replayed, self.observations, strict=True)
        ]
        indices = np.flatnonzero(lost).tolist()
        if indices:
            warnings.warn(
                f"Playing the open episode again did not give the stored observation in "
                f"environments {indices}. They start new episodes, so the resume is not exact.",
                stacklevel=3,
            )
            self.restart(lost)
        return indices

    def restart(self, chosen: list[bool]) -> None:
        """Abandon the episodes of the chosen environments."""
        fresh = self.call("restart_episodes", chosen)
        if fresh is None:
            raise InputError(
                "An episode reached the step cap, and one member of a vector environment cannot "
                "be reset. Give the environment a time limit, or pass an id or a factory."
            )
        for index in np.flatnonzero(chosen).tolist():
            self.observations[index] = self.read(fresh[index])


class LocalRunner(Runner):
    def __init__(self, envs: list[gym.Env], text_key: str | None) -> None:
        super().__init__(len(envs), envs[0].observation_space, envs[0].action_space, text_key)
        self._envs = [ReplayableEpisodes(env, index, len(envs)) for index, env in enumerate(envs)]

    def reset(self, seed: int) -> None:
        self.call("seed_episodes", seed)
        self.observations = [self.read(env.reset()[0]) for env in self._envs]

    def step(self, actions: np.ndarray) -> list[Step]:
        steps, shown, given = [], self.observations, actions.copy()
        for index, env in enumerate(self._envs):
            raw, reward, terminated, truncated, info = env.step(given[index])
            following = self.read(raw)
            steps.append(
                Step(shown[index], actions[index], following, reward, terminated, truncated, info)
            )
            shown[index] = self.read(env.reset()[0]) if terminated or truncated else following
        return steps

    def call(self, method: str, *arguments: Any) -> list[Any]:
        return [getattr(env, method)(*arguments) for env in self._envs]

    def close(self) -> None:
        for env in self._envs:
            env.close()
