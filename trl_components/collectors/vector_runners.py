"""Runners over Gymnasium's vector environments: the user's own, or our subprocesses."""

import contextlib
import functools
import multiprocessing
import signal
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import iterate

from trl_components.collectors.runners import Arrays, Runner, Step
from trl_components.envs.replayable import ReplayableEpisodes
from trl_components.errors import RunError
from trl_components.seeding import derive_seed


class VectorRunner(Runner):
    """A vector environment, in any autoreset mode."""

    def __init__(self, env: VectorEnv, text_key: str | None) -> None:
        spaces = env.single_observation_space, env.single_action_space
        super().__init__(env.num_envs, *spaces, text_key)
        self._env = env
        # Vector environments of one class can share one metadata dict, so the attribute is first.
        declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", declared))
        # Resetting at once wastes no step. But wrappers and native vector environments may ignore
        # the mask, and without shared memory AsyncVectorEnv would reset a second time.
        takes_mask = type(env) is SyncVectorEnv or (
            type(env) is AsyncVectorEnv and env.shared_memory
        )
        self._resets_by_mask = self._mode == AutoresetMode.DISABLED or (
            self._mode == AutoresetMode.NEXT_STEP and takes_mask
        )
        self._resetting = np.zeros(self.count, bool)

    def _split(self, batched: Any) -> list[Arrays]:
        return [self.read(raw) for raw in iterate(self._env.observation_space, batched)]

    def reset(self, seed: int) -> None:
        self.observations = self._split(self._env.reset(seed=derive_seed(seed))[0])
        self._resetting[:] = False

    def step(self, actions: np.ndarray) -> list[Step | None]:
        batched, rewards, terminated, truncated, infos = self._env.step(actions.copy())
        before, self.observations = self.observations, self._split(batched)
        done = np.logical_or(terminated, truncated)
        steps: list[Step | None] = []
        for i in range(self.count):
            following, info = self.observations[i], _info_of(infos, i)
            if done[i] and self._mode == AutoresetMode.SAME_STEP:
                following, info = self.read(info["final_obs"]), info.get("final_info", {})
            flags = bool(terminated[i]), bool(truncated[i])
            step = Step(before[i], actions[i], following, float(rewards[i]), *flags, info)
            steps.append(None if self._resetting[i] else step)
        if self._resets_by_mask and done.any():
            fresh = self._split(self._env.reset(options={"reset_mask": done.copy()})[0])
            for index in np.flatnonzero(done):
                self.observations[index] = fresh[index]
        elif self._mode == AutoresetMode.NEXT_STEP:
            self._resetting = done
        return steps

    def close(self) -> None:
        self._env.close()


def _info_of(infos: dict[str, Any], index: int) -> dict[str, Any]:
    """One environment's part of a vector environment's info."""
    return {
        key: _info_of(value, index) if isinstance(value, dict) else value[index]
        for key, value in infos.items()
        if not key.startswith("_")
        and isinstance(value, dict | np.ndarray | list | tuple)
        and (f"_{key}" not in infos or infos[f"_{key}"][index])
    }


class ProcessRunner(VectorRunner):
    """One subprocess for each environment."""

    _env: AsyncVectorEnv

    def __init__(self, factory: Callable[[], gym.Env], count: int, text_key: str | None) -> None:
        makers = [functools.partial(_worker_env, factory, index, count) for index in range(count)]
        env = self._guard(
            AsyncVectorEnv,
            makers,
            shared_memory=False,
            context="spawn",
            autoreset_mode=AutoresetMode.SAME_STEP,
        )
        self._stop = weakref.finalize(self, _stop_workers, env)
        super().__init__(env, text_key)

    @staticmethod
    def _guard(function: Callable, *arguments: Any, **options: Any) -> Any:
        try:
            return function(*arguments, **options)
        except (EOFError, ConnectionError) as error:
            raise RunError(
                "An environment's worker process died. To see why, run without subprocesses. "
                "A script that starts them needs an `if __name__ == '__main__':` guard."
            ) from error

    def reset(self, seed: int) -> None:
        self.call("seed_episodes", seed)
        self._guard(super().reset, seed)

    def step(self, actions: np.ndarray) -> list[Step | None]:
        return self._guard(super().step, actions)

    def call(self, method: str, *arguments: Any) -> Sequence[Any]:
        return self._guard(self._env.call, method, *arguments)

    def close(self) -> None:
        self._stop()


def _worker_env(factory: Callable[[], gym.Env], index: int, count: int) -> gym.Env:
    if multiprocessing.current_process().name.startswith("Worker<"):
        # Ctrl-C and schedulers signal every process of a job. The parent needs its workers
        # until it has saved, and they end when its pipe closes.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    return ReplayableEpisodes(factory(), index, count)


def _stop_workers(env: AsyncVectorEnv) -> None:
    """Ask, then kill. AsyncVectorEnv.close() can wait for ever once a worker has failed."""
    env.closed = True
    for pipe in filter(None, env.parent_pipes):
        with contextlib.suppress(OSError):
            pipe.send(("close", None))
    deadline = time.monotonic() + 5
    for process in env.processes:
        process.join(max(0.0, deadline - time.monotonic()))
        process.kill()
