"""A runner over a Gymnasium vector environment, which does its own resetting."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import iterate
from torch import Tensor

from trl_components.actions.space import ActionSpace
from trl_components.collectors.players.runners import Runner
from trl_components.envs.actions import repeat_of, repeat_under_normalizer
from trl_components.envs.batched.autoreset import (
    Autoreset,
    final_key,
    unknown_mode,
    warn_of_lost_observation,
)
from trl_components.envs.batched.lending import BATCHES, Turns
from trl_components.envs.edge import Arrays, Edge, Wanted
from trl_components.envs.make import own_copy
from trl_components.envs.played import Advance, with_unscaled
from trl_components.envs.seeding import seed_spaces
from trl_components.envs.statistics.normalizers import Normalizers
from trl_components.errors import InputError, brief
from trl_components.graphs.internals import tree_map_only
from trl_components.process.seeding import derive_seed


class VectorRunner(Runner):
    """In any autoreset mode."""

    normalizers: Normalizers

    def __init__(self, env: VectorEnv, wanted: Wanted) -> None:
        self.count, self.normalizers = env.num_envs, Normalizers(env)
        self.observation_space, self.action_space = (
            env.single_observation_space,
            env.single_action_space,
        )
        self._edge = Edge(self.observation_space, self.action_space, wanted)
        self._actions = ActionSpace(self.action_space)
        self._env, self._autoreset, self.turns = env, Autoreset(env), Turns(env)
        self._mode, self._repeat = self._autoreset.mode, repeat_of(env)
        if self._repeat > 1 and self.normalizers.taps:
            raise repeat_under_normalizer()
        # Resetting at once wastes no step. But wrappers and native vector environments may ignore
        # the mask, and without shared memory AsyncVectorEnv would reset a second time.
        takes_mask = type(env) is SyncVectorEnv or (
            type(env) is AsyncVectorEnv and env.shared_memory
        )
        self._resets_by_mask = self._mode == AutoresetMode.DISABLED or (
            self._mode == AutoresetMode.NEXT_STEP and takes_mask
        )
        self._resetting = np.zeros(self.count, bool)
        # In this mode Gymnasium resets before it copies the last observation.
        self._may_lose_last = self._mode == AutoresetMode.SAME_STEP
        if self._may_lose_last and isinstance(inner := env.unwrapped, SyncVectorEnv):
            inner.envs = [x if type(x) is _CopyingLast else _CopyingLast(x) for x in inner.envs]
            self._may_lose_last = False

    def _started(self, result: tuple, chosen: np.ndarray) -> dict[int, Arrays]:
        result = _as_numpy(result)
        rows = self._rows(result[0])
        return {i: self._edge.start((rows[i], self._info(result[1], i))) for i in chosen.tolist()}

    def _rows(self, batched: object) -> list[Any]:
        """Each environment's observation."""
        try:
            rows = list(iterate(self._env.observation_space, batched))
        except (KeyError, IndexError, TypeError, ValueError):
            rows = []
        if len(rows) != self.count:
            raise InputError(
                f"The observations should be {self.count} of {brief(self.observation_space)}, "
                f"stacked along a first axis, and they are {brief(batched)}."
            )
        return rows

    def _info(self, infos: Mapping[Any, Any], index: int) -> dict[Any, Any]:
        """One environment's part. An entry that has no row for each is the same for all."""

        def part(value: Any) -> Any:
            if isinstance(value, Mapping):
                return self._info(value, index)
            return value[index] if _length(value) == self.count else value

        return {
            key: part(value)
            for key, value in infos.items()
            if not (isinstance(key, str) and key.startswith("_"))
            and (f"_{key}" not in infos or infos[f"_{key}"][index])
        }

    def _last(self, infos: Mapping[str, Any], index: int) -> tuple[Any, dict[Any, Any]] | None:
        """The observation and the info that SAME_STEP autoreset has put aside, if it has."""
        if (key := final_key(infos)) is None:
            return None
        final = infos[key]
        is_batched = isinstance(final, Mapping | tuple)
        # Without a "final_info", the step's own info is all that tells of the episode's end.
        info = self._info(infos, index)
        return (self._rows(final) if is_batched else final)[index], info.get("final_info", info)

    def reset(self, seed: int) -> None:
        self.turns.claim()
        seed_spaces(self._env, derive_seed(seed))
        self._seed, result = seed, self._env.reset(seed=derive_seed(seed))
        self.observations = list(self._started(result, np.arange(self.count)).values())
        self.entries, self._earned = self._edge.entries, [0.0] * self.count
        self._resetting, self._has_ended = np.zeros((2, self.count), bool)

    def take_turns(self, between_episodes: Callable[[], None]) -> bool:
        return self.turns.offer_to(between_episodes)

    def recover(self) -> list[int]:
        if not self.turns.is_lost(lambda: bool(self._has_ended.all())):
            return []
        self.reset(derive_seed(self._seed, "turn"))
        return list(range(self.count))

    def step(self, actions: np.ndarray) -> list[Advance | None]:
        """A copy whose episode ends before the last repeat spends the rest in its next episode."""
        steps = self._step(actions)
        if self._repeat == 1:
            return steps
        earlier, self._earned = self._earned, [0.0] * self.count
        for _ in range(self._repeat - 1):
            if not any(map(_is_open, steps)):
                break
            for i, later in enumerate(self._step(actions)):
                if not _is_open(steps[i]):  # It counts in the return of the next episode.
                    self._earned[i] = self._earned[i] + later[1] if later and _is_open(later) else 0
                steps[i] = _joined(steps[i], later, self.observations[i])
        return [x and (x[0], x[1] + more, x[2]) for x, more in zip(steps, earlier, strict=True)]

    def _step(self, actions: np.ndarray) -> list[Advance | None]:
        self.normalizers.begin_step()
        given = self._actions.to_env(actions.copy())
        batched, rewards, terminated, truncated, infos = _as_numpy(self._env.step(given))
        self._mode = self._autoreset.note(infos)
        for name, x in (("rewards", rewards), ("terminated", terminated), ("truncated", truncated)):
            if _length(x) != self.count:
                raise InputError(f"{name} should have {self.count} values, and is {brief(x)}.")
        done = np.logical_or(np.ravel(terminated), np.ravel(truncated))
        self._has_ended |= done
        unscaled = self.normalizers.unscaled(self.entries)
        outcomes, before, self.observations = [], self.observations, []
        for i, raw in enumerate(self._rows(batched)):
            info, outcome = self._info(infos, i), None
            was_reset = done[i] and self._mode == AutoresetMode.SAME_STEP
            last = self._last(infos, i) if was_reset else (raw, info)
            if not self._resetting[i]:
                seen, told = last or (raw, info)
                outcome = self._edge.outcome((seen, rewards[i], terminated[i], truncated[i], told))
            elif (rewards[i] or done[i]) and not self._autoreset.is_declared:
                raise unknown_mode()
            if outcome and last is None:  # No target may be taken from the next episode.
                outcome = outcome._replace(following=before[i])
                if not outcome.terminated:
                    warn_of_lost_observation()
            goes_on = outcome is not None and not was_reset
            self.observations.append(
                outcome.following if outcome and goes_on else self._edge.start((raw, info))
            )
            outcomes.append(outcome)
            if self._may_lose_last and outcome and last and not goes_on:
                _check_last(before[i], outcome.following, self.observations[i])
        if self._resets_by_mask and done.any():
            result = self._env.reset(options={"reset_mask": done.copy()})
            for index, fresh in self._started(result, np.flatnonzero(done)).items():
                self.observations[index] = fresh
        elif self._mode == AutoresetMode.NEXT_STEP:
            self._resetting = done
        return [
            x and (*with_unscaled(x, unscaled, i), self.observations[i])
            for i, x in enumerate(outcomes)
        ]

    def restart(self, chosen: list[int]) -> None:
        raise InputError(
            "An episode reached the step cap, and one member of a vector environment cannot be "
            "reset. Give the environment a time limit, or pass an id or a factory."
        )

    def open_episodes(self) -> dict[str, Any]:
        return {"records": None, "normalizers": self.normalizers.state()}

    def restore(self, episodes: dict[str, Any], fallback_seed: int) -> list[int]:
        warnings.warn(
            "A vector environment does its own resetting, so its episodes cannot be played again. "
            "New episodes start. Pass an id or a factory to resume exactly.",
            stacklevel=3,
        )
        self.normalizers.restore(episodes.get("normalizers", []))
        self.reset(fallback_seed)
        return list(range(self.count))

    def close(self) -> None:
        BATCHES.give_back(self._env)


def _is_open(step: Advance | None) -> bool:
    return step is not None and not (step[0].terminated or step[0].truncated)


def _joined(first: Advance | None, later: Advance | None, shown: Arrays) -> Advance | None:
    """Two steps as one. The later counts only if it is of the same episode."""
    if first is None or later is None or not _is_open(first):
        return first and (*first[:2], shown)
    ends_trajectory = first[0].ends_trajectory or later[0].ends_trajectory
    reward = first[0].reward + later[0].reward
    return later[0]._replace(reward=reward, ends_trajectory=ends_trajectory), reward, shown


def _as_numpy(result: Any) -> Any:
    """Arrays of other libraries, such as JAX, are slow to read row by row."""

    def is_foreign(value: object) -> bool:
        return hasattr(value, "__array__") and not isinstance(
            value, np.ndarray | np.generic | Tensor
        )

    return tree_map_only(is_foreign, np.asarray, result)


class _CopyingLast(gym.Wrapper):
    def observation_scaling(self) -> dict:
        return {}

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            observation, info = own_copy(observation), own_copy(info)
        return observation, reward, terminated, truncated, info


def _check_last(before: Arrays, last: Arrays, first: Arrays) -> None:
    if all(map(np.array_equal, last, first)) and not all(map(np.array_equal, last, before)):
        warnings.warn(
            "An episode's last observation equals the next one's first. If the environment reuses "
            "its arrays, SAME_STEP autoreset has overwritten it: use another mode, or a factory.",
            stacklevel=1,
        )


def _length(value: object) -> int | None:
    """Along the first axis, if it has one."""
    if isinstance(value, np.ndarray | Tensor):
        return len(value) if value.ndim else None
    return len(value) if isinstance(value, list | tuple) else None
