"""Stepping several environments behind one interface, whoever resets them."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from trl_components.envs.edge import Arrays, Wanted
from trl_components.envs.played import Advance, PlayedEnv
from trl_components.envs.single import Turn
from trl_components.envs.statistics.normalizers import Normalizing
from trl_components.envs.statistics.records import Statistics
from trl_components.spaces import Entry


class Runner:
    """Environments that reset themselves. `observations` holds what each one shows now."""

    count: int
    observation_space: gym.Space
    action_space: gym.Space
    entries: list[Entry]
    """Known once the environments have been reset."""
    observations: list[Arrays]
    normalizers: Normalizing

    def reset(self, seed: int) -> None:
        raise NotImplementedError

    def step(self, actions: np.ndarray) -> Sequence[Advance | None]:
        """One step of each environment: None for one that spent it on a reset."""
        raise NotImplementedError

    def restart(self, chosen: list[int]) -> None:
        """Abandon the episodes of the chosen environments."""
        raise NotImplementedError

    def take_turns(self, between_episodes: Callable[[], None]) -> bool:
        """If the environment is a single instance, call this when it is free, and say so."""
        return False

    def recover(self) -> list[int]:
        """The environments whose episodes were lost to another user, and have started anew."""
        return []

    def open_episodes(self) -> dict[str, Any]:
        raise NotImplementedError

    def mark(self) -> Callable[[], dict[str, Any]]:
        """A cheap way to ask later what `open_episodes()` gives now, as far as that is known."""
        return lambda: {"records": None}

    def restore(self, episodes: dict[str, Any], fallback_seed: int) -> list[int]:
        """Play `open_episodes()` again. Returns the environments that had to start anew."""
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError


class SeededRunner(Runner):
    """Environments that we reset ourselves, each a `PlayedEnv`."""

    def call(self, method: str, arguments: dict[int, tuple]) -> list[Any]:
        """Call a method of the environments that `arguments` names."""
        raise NotImplementedError

    def _each(self, method: str, *arguments: object) -> list[Any]:
        return self.call(method, dict.fromkeys(range(self.count), arguments))

    def reset(self, seed: int) -> None:
        self.observations = self._each("begin", seed)
        (first,) = self.call("description", {0: ()})
        self.observation_space, self.action_space, self.entries = first

    def step(self, actions: np.ndarray) -> list[Advance]:
        steps = self.call("advance", {index: (action,) for index, action in enumerate(actions)})
        self.observations = [shown for _, _, shown in steps]
        return steps

    def restart(self, chosen: list[int]) -> None:
        for index, fresh in zip(chosen, self.call("reset", dict.fromkeys(chosen, ())), strict=True):
            self.observations[index] = fresh

    def open_episodes(self) -> dict[str, Any]:
        return {"records": self._each("record"), "observations": list(self.observations)}

    def restore(self, episodes: dict[str, Any], fallback_seed: int) -> list[int]:
        if not episodes["records"]:
            warnings.warn(
                "The open episodes were not stored. New ones start, so the resume is not exact.",
                stacklevel=3,
            )
            self.reset(fallback_seed)
            return list(range(self.count))
        arguments = {index: (record,) for index, record in enumerate(episodes["records"])}
        replayed, same_rewards = zip(*self.call("replay", arguments), strict=True)
        self.observations = list(replayed)
        lost = [
            index
            for index, (now, stored) in enumerate(
                zip(replayed, episodes["observations"], strict=True)
            )
            if now is None or not all(map(np.array_equal, now, stored))
        ]
        if lost:
            warnings.warn(
                f"Playing the open episode again did not give the stored observation in "
                f"environments {lost}. They start new episodes, so the resume is not exact.",
                stacklevel=3,
            )
            self.restart(lost)
        elif not all(same_rewards):
            warnings.warn(
                "Playing the latest steps again gave other rewards. The environment remembers "
                "something across episodes that is not stored, so the resume is not exact.",
                stacklevel=3,
            )
        return lost


class EachNormalizers:
    """`Normalizing`, over the environments of a `SeededRunner`."""

    def __init__(self, runner: SeededRunner) -> None:
        self._runner = runner

    def _ask(self, count: int, *request: object) -> Any:
        return self._runner.call("ask_normalizers", dict.fromkeys(range(count), request))[0]

    def statistics(self, values: Statistics | None = None) -> Statistics:
        return self._ask(1, "statistics", values)

    def load(self, statistics: Statistics) -> None:
        self._ask(self._runner.count, "load", statistics)

    def hold(self, statistics: Statistics) -> None:
        self._ask(self._runner.count, "hold", statistics)

    def release(self) -> None:
        # In reverse, since copies may share their statistics.
        last_first = reversed(range(self._runner.count))
        self._runner.call("ask_normalizers", dict.fromkeys(last_first, ("release",)))

    def check_reach(self) -> None:
        """These are single environments, so they have no workers."""


class LocalRunner(SeededRunner):
    def __init__(self, envs: list[gym.Env], wanted: Wanted) -> None:
        self.count, self.normalizers = len(envs), EachNormalizers(self)
        self.envs = [PlayedEnv(env, index, len(envs), wanted) for index, env in enumerate(envs)]
        self.observation_space, self.action_space, self.entries = self.envs[0].description()

    def call(self, method: str, arguments: dict[int, tuple]) -> list[Any]:
        return [getattr(self.envs[index], method)(*each) for index, each in arguments.items()]

    def step(self, actions: np.ndarray) -> list[Advance]:
        steps, shown = [], []
        for index, env in enumerate(self.envs):
            steps.append(step := env.advance(actions[index]))
            shown.append(step[2])
        self.observations = shown
        return steps

    def mark(self) -> Callable[[], dict[str, Any]]:
        marks, observations = [env.mark() for env in self.envs], list(self.observations)
        return lambda: {"records": [mark() for mark in marks], "observations": observations}

    def take_turns(self, between_episodes: Callable[[], None]) -> bool:
        if is_shared := isinstance(self.envs[0].env, Turn):
            self.envs[0].between_episodes = between_episodes
        return is_shared

    def recover(self) -> list[int]:
        recovered = self.envs[0].recover()
        if recovered is None:
            return []
        self.observations[0], lost_steps = recovered
        if lost_steps:
            warnings.warn(
                "The single instance was used during an episode, which is cut.", stacklevel=3
            )
        return [0] * lost_steps

    def close(self) -> None:
        self._each("close")
