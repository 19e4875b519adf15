"""Timing a run across resumes."""

import contextlib
import os
import time
from collections.abc import Iterator
from typing import Any


class Clock:
    """Wall and CPU time, and the speed after warm-up, without compilation and evaluation."""

    def __init__(self) -> None:
        self._start = self._mark = time.perf_counter()
        self._earlier = self._training_seconds = 0.0
        self._training_steps = 0
        self._cpu_offset = -_cpu_seconds()

    @property
    def wall_s(self) -> float:
        return self._earlier + time.perf_counter() - self._start

    @property
    def cpu_s(self) -> float:
        return self._cpu_offset + _cpu_seconds()

    @property
    def steps_per_s(self) -> float | None:
        return self._training_steps / self._training_seconds if self._training_steps else None

    def skip(self) -> None:
        """The time since the last call was not training."""
        self._mark = time.perf_counter()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self._mark += time.perf_counter() - start

    def count(self, steps: int, compile_seconds: float) -> None:
        """The time since the last call trained on `steps`, apart from `compile_seconds`."""
        self._training_seconds += time.perf_counter() - self._mark - compile_seconds
        self._training_steps += steps
        self.skip()

    def state_dict(self) -> dict[str, Any]:
        training = [self._training_steps, self._training_seconds]
        return {"wall_s": self.wall_s, "cpu_s": self.cpu_s, "training": training}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._earlier = state["wall_s"]
        self._cpu_offset += state["cpu_s"]
        self._training_steps, self._training_seconds = state["training"]


def _cpu_seconds() -> float:
    """Of this process, and of its children that have ended, such as the compiler."""
    return sum(os.times()[:4])
