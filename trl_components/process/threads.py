"""How many threads a run has, and how they wait for each other.

Sums round differently with another number of threads, so the number follows a rule that ignores
the machine's load. Only the waiting follows the load. Threads that spin are fastest on cores of
their own. On shared cores they spend nearly all their time waiting for one that is not running, so
there they sleep.
"""

import contextlib
import math
import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
import torch.utils.deterministic
from torch import nn

from trl_components.process import machine

_PERIOD_S = 0.4
_SMALL_WORK, _FOR_SMALL, _FOR_LARGE = 2e8, 4, 16


class _Seconds(NamedTuple):
    wall: float
    own: float
    on_cpus: float
    under_quota: float


class Threads:
    """A process has one number of threads, so there is one of these: `THREADS`."""

    def __init__(self) -> None:
        self._chosen: int | None = None
        self._for_large = 1
        self._cpus: list[int] = []
        self._last: _Seconds | None = None
        self._was_crowded = False
        self._idle_team: ThreadPoolExecutor | None = None

    @contextlib.contextmanager
    def chosen(self, count: int | None) -> Iterator[None]:
        """Inside, torch has `count` threads. With None, it has as many as the rule gives."""
        before, self._cpus = torch.get_num_threads(), machine.allowed_cpus()
        if count is None and not os.environ.get("OMP_NUM_THREADS"):
            cores = max(1, math.floor(min(before, len(self._cpus), machine.cpu_quota()[0])))
            count = self._chosen = min(cores, _FOR_SMALL)
            self._for_large = min(cores, _FOR_LARGE)
        torch.set_num_threads(count or before)
        self._last, self._was_crowded = self._measure(), False
        try:
            yield
        finally:
            self._chosen = self._last = None
            self._spin()
            torch.set_num_threads(before)

    @property
    def _follows_rule(self) -> bool:
        """False if the user gave a number, or the user's code has set one since."""
        return self._chosen == torch.get_num_threads()

    @property
    def sleeps(self) -> bool:
        return self._idle_team is not None

    def plan(self, networks: nn.Module, batch_size: int) -> None:
        """Only large networks gain from many threads."""
        weights = sum(parameter.numel() for parameter in networks.parameters())
        has_images = any(isinstance(layer, nn.Conv2d) for layer in networks.modules())
        if has_images or weights * batch_size > _SMALL_WORK:
            self.resume(self._for_large)

    def resume(self, count: int) -> None:
        """Go on with `count` threads, if the rule gives so many to large networks."""
        if self._follows_rule and self._chosen != count == self._for_large:
            self._chosen = count
            torch.set_num_threads(count)

    def mind_load(self) -> None:
        """Let waiting threads sleep while other processes use their cores."""
        if self._last is None or time.monotonic() - self._last.wall < _PERIOD_S:
            return
        before, self._last = self._last, self._measure()
        spent = _Seconds(*(new - old for new, old in zip(self._last, before, strict=True)))
        free = min(
            len(self._cpus) - (spent.on_cpus - spent.own) / spent.wall,
            machine.cpu_quota()[0] - max(0.0, spent.under_quota - spent.own) / spent.wall,
        )
        # Spinning on a shared core costs far more than sleeping on a free one.
        count = torch.get_num_threads()
        # One crowded period may have held a pause, in which others took nothing from this run.
        was_crowded, self._was_crowded = self._was_crowded, free < count - 0.25
        if count == 1 or free > count - 0.15:
            self._spin()
        elif was_crowded and self._was_crowded:
            self._sleep()

    def _sleep(self) -> None:
        """GNU OpenMP reads its wait policy once, as torch is imported. But whenever it has more
        threads than CPUs it hardly spins (see GOMP_SPINCOUNT in its manual), and idle ones count.
        """
        if self._idle_team is None:
            count, self._idle_team = torch.get_num_threads(), ThreadPoolExecutor(1, "idle-team")
            self._idle_team.submit(_start_team, (os.cpu_count() or 1) + 1).result()
            torch.set_num_threads(count)

    def _spin(self) -> None:
        if self._idle_team is not None:
            self._idle_team.shutdown()  # A team ends with the thread that started it.
            self._idle_team = None

    def _measure(self) -> _Seconds:
        used = machine.busy_seconds(self._cpus), machine.cpu_quota()[1]
        return _Seconds(time.monotonic(), time.process_time(), *used)


def _start_team(size: int) -> None:
    torch.get_num_threads()  # A thread's first call resets its number.
    torch.set_num_threads(size)
    torch.ones(1 << 17).neg_()  # Large enough for torch to share it out.


@contextlib.contextmanager
def adding_in_order() -> Iterator[None]:
    """Inside, threads never race to add to one place, as they do for the gradient of `x[index]`."""
    if torch.get_num_threads() == 1 or torch.are_deterministic_algorithms_enabled():
        yield
        return
    settings = torch.utils.deterministic
    fills = settings.fill_uninitialized_memory  # type: ignore[attr-defined]
    torch.use_deterministic_algorithms(True, warn_only=True)
    settings.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
        settings.fill_uninitialized_memory = fills  # type: ignore[attr-defined]


THREADS = Threads()
