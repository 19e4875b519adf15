"""A process for each environment. Only what has passed the environment's edge comes back."""

import contextlib
import multiprocessing
import pickle
import signal
import time
import traceback
import warnings
import weakref
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

import cloudpickle
import gymnasium as gym
from gymnasium.vector.utils import CloudpickleWrapper

from trl_components.collectors.players.runners import EachNormalizers, SeededRunner
from trl_components.envs.edge import Arrays, Wanted
from trl_components.envs.played import PlayedEnv
from trl_components.errors import InputError, RunError
from trl_components.process.seeding import derive_seed, seed_globals
from trl_components.process.signals import STOP_SIGNALS


class ProcessRunner(SeededRunner):
    """Gymnasium's `AsyncVectorEnv` would cast observations, rewards and info before we saw them."""

    def __init__(self, factory: Callable[[], gym.Env], count: int, wanted: Wanted) -> None:
        self.count, context = count, multiprocessing.get_context("spawn")
        self._pipes: list[Connection] = []
        self.normalizers = _InWorkers(weakref.proxy(self))
        workers: list[BaseProcess] = []
        self._stop = weakref.finalize(self, _stop_workers, self._pipes, workers)
        for index in range(count):
            ours, theirs = context.Pipe()
            arguments = theirs, CloudpickleWrapper(factory), index, count, wanted
            workers.append(context.Process(target=_serve, args=arguments, daemon=True))
            workers[-1].start()
            theirs.close()
            self._pipes.append(ours)
        self.observation_space, self.action_space, self.entries = self._each("description")[0]

    def call(self, method: str, arguments: dict[int, tuple]) -> list[Any]:
        try:
            for index, each in arguments.items():
                self._pipes[index].send((method, each))
            answers = [self._pipes[index].recv() for index in arguments]
        except (EOFError, ConnectionError) as error:
            raise RunError(
                "An environment's worker process died. To see why, run without subprocesses. "
                "A script that starts them needs an `if __name__ == '__main__':` guard."
            ) from error
        for _, failure, said in answers:
            for message in said:
                warnings.warn(message, stacklevel=1)
            if failure is not None:
                raise failure
        return [answer[0] for answer in answers]

    def close(self) -> None:
        self._stop()


class _InWorkers(EachNormalizers):
    def release(self) -> None:
        """Nobody else has these environments, and a worker that has died could not answer."""


class _InWorker(PlayedEnv):
    def begin(self, seed: int) -> Arrays:
        """An environment may draw from the global generators, which each process has anew."""
        seed_globals(derive_seed(seed, "worker", self._index))
        return super().begin(seed)


def _serve(
    pipe: Connection, factory: Callable[[], gym.Env], index: int, count: int, wanted: Wanted
) -> None:
    # Ctrl-C and schedulers signal every process of a job. The parent needs its workers until it
    # has saved, and they end when its pipe closes. SIG_IGN would be inherited by a simulator that
    # the environment starts, which its `close` could then not terminate.
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
    env, said = None, list[str]()
    warnings.showwarning = lambda message, *_, **__: said.append(str(message))
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            method, arguments = pipe.recv()
            try:
                env = env or _InWorker(factory(), index, count, wanted)
                answer: tuple = getattr(env, method)(*arguments), None, said
            except Exception as error:
                answer = None, _sendable(error), said
            # A space may hold a function, as MiniGrid's missions do.
            pipe.send_bytes((cloudpickle if method == "description" else pickle).dumps(answer))
            said.clear()
    if env is not None:
        env.close()


def _sendable(error: Exception) -> Exception:
    if not isinstance(error, InputError):
        error.add_note(f"In an environment's worker process:\n{traceback.format_exc()}")
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(traceback.format_exc())


def _stop_workers(pipes: list[Connection], workers: list[BaseProcess]) -> None:
    """Ask, then kill."""
    for pipe in pipes:
        pipe.close()
    deadline = time.monotonic() + 5
    for worker in workers:
        worker.join(max(0.0, deadline - time.monotonic()))
        worker.kill()
