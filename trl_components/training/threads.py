"""Using as many threads as there are free cores.

torch's threads wait for each other by spinning. So two runs that each count on every core spend
nearly all their time waiting for a thread that is not running.
"""

import contextlib
import math
import os
import time
from collections.abc import Iterator

import torch
from torch import nn

from trl_components import machine

_PERIOD_S = 0.4
_SMALL_WORK, _FOR_SMALL, _FOR_LARGE = 2e8, 4, 16


class Threads:
    """A process has one number of threads, so there is one of these: `THREADS`."""

    def __init__(self) -> None:
        self._chosen: int | None = None
        self._most, self._was_crowded = 1, False

    @contextlib.contextmanager
    def chosen(self, count: int | None) -> Iterator[None]:
        """Inside, torch has `count` threads. With None, `adapt` follows the machine's load."""
        before = torch.get_num_threads()
        if count is None and not os.environ.get("OMP_NUM_THREADS"):
            self._cpus = machine.allowed_cpus()
            cores = min(before, len(self._cpus), machine.cpu_quota()[0])
            self._cores = max(1, math.floor(cores))
            self._last, self._most = self._measure(), min(self._cores, _FOR_SMALL)
            count = self._chosen = self._most
            self._was_crowded = False
        _set(count or before)
        try:
            yield
        finally:
            self._chosen = None
            _set(before)

    @property
    def adapts(self) -> bool:
        """It stops for good once the user's own code sets another number."""
        if self._chosen != torch.get_num_threads():
            self._chosen = None
        return self._chosen is not None

    @property
    def most(self) -> int:
        return self._most if self.adapts else torch.get_num_threads()

    def plan(self, networks: nn.Module, batch_size: int) -> None:
        """Only large networks gain from many threads."""
        weights = sum(parameter.numel() for parameter in networks.parameters())
        has_images = any(isinstance(layer, nn.Conv2d) for layer in networks.modules())
        if self.adapts and (has_images or weights * batch_size > _SMALL_WORK):
            self._most = min(self._cores, _FOR_LARGE)

    def adapt(self) -> None:
        if not self.adapts or time.monotonic() - self._last[0] < _PERIOD_S:
            return
        before, self._last = self._last, self._measure()
        wall, own, busy, in_group = (new - old for new, old in zip(self._last, before, strict=True))
        free = min(
            len(self._cpus) - (busy - own) / wall,
            machine.cpu_quota()[0] - max(0.0, in_group - own) / wall,
        )
        # A core counts as free if others use under a third of it. Taking one needs a clearer case.
        now = torch.get_num_threads()
        count = max(math.floor(free + 0.15), min(now, math.floor(free + 0.33)))
        # One crowded period may have held a pause, in which others took nothing from this run.
        was_crowded, self._was_crowded = self._was_crowded, count < now
        self._chosen = min(max(1, count if was_crowded else max(count, now)), self._most)
        _set(self._chosen)

    def _measure(self) -> tuple[float, float, float, float]:
        used = machine.busy_seconds(self._cpus), machine.cpu_quota()[1]
        return time.monotonic(), time.process_time(), *used


def _set(count: int) -> None:
    if count != torch.get_num_threads():
        torch.set_num_threads(count)


THREADS = Threads()
