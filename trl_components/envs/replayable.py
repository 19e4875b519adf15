"""Episodes that can be played again, so that no simulator has to be pickled."""

import copy
from typing import Any

import gymnasium as gym
import numpy as np

from trl_components.seeding import derive_seed

MAX_RECORDED_STEPS = 200_000
"""A longer episode is not recorded, so that one that never ends does not fill the memory."""


class ReplayableEpisodes(gym.Wrapper):
    """Seeds every reset, and records the actions since.

    Of `count` environments, number `index` plays episodes index, index + count, and so on.
    """

    def __init__(self, env: gym.Env, index: int, count: int) -> None:
        super().__init__(env)
        self._index, self._count = index, count
        self.seed_episodes(0)

    def seed_episodes(self, seed: int) -> None:
        self._seed, self._episode = seed, -1
        self._actions: list[Any] | None = []

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        self._episode += 1
        self._actions = []
        seed = derive_seed(self._seed, self._episode * self._count + self._index)
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> Any:
        if self._actions is not None:
            # A copy, since some environments clip or scale their argument in place.
            self._actions.append(action.copy() if isinstance(action, np.ndarray) else action)
            if len(self._actions) > MAX_RECORDED_STEPS:
                self._actions = None
        observation, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:  # The reset that follows may write into the same arrays.
            observation, info = copy.deepcopy((observation, info))
        return observation, reward, terminated, truncated, info

    def episode_record(self) -> dict[str, Any]:
        actions = None if self._actions is None else np.array(self._actions)
        return {"seed": self._seed, "episode": self._episode, "actions": actions}

    def replay_episode(self, records: list[dict[str, Any]]) -> Any:
        """Play this environment's record. Returns the observation, or None if it cannot."""
        record = records[self._index]
        self._seed, self._episode = record["seed"], record["episode"] - 1
        observation, _ = self.reset()
        if record["actions"] is None:
            return None
        for action in np.array(record["actions"]):
            observation, _, terminated, truncated, _ = self.step(action)
            if terminated or truncated:
                return None
        return observation

    def restart_episodes(self, chosen: list[bool]) -> Any:
        return self.reset()[0] if chosen[self._index] else None
