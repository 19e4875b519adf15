"""What the benchmarks share: fresh processes, medians, and the machine's description."""

import json
import operator
import os
import platform
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


def machine() -> str:
    import torch

    return f"{platform.machine()}, {os.cpu_count()} cores, torch {torch.__version__}"


def rate(work: Callable[[], Any], count: int) -> float:
    """`count`, over the seconds that `work` takes."""
    start = time.perf_counter()
    work()
    return count / (time.perf_counter() - start)


def serve(window: Callable[[], float]) -> None:
    """In a worker: say that set-up is over, then time one window for each line of input."""
    print("@ null", flush=True)
    for _ in sys.stdin:
        print("@", json.dumps(window()), flush=True)


@contextmanager
def _workers(commands: dict[str, list[str]]) -> Iterator[dict[str, subprocess.Popen]]:
    workers = {}
    try:
        for name, command in commands.items():
            worker = subprocess.Popen(
                [sys.executable, *command], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
            )
            workers[name] = worker
            _answer(name, worker)
        yield workers
    finally:
        for worker in workers.values():
            worker.communicate("")


def _answer(name: str, worker: subprocess.Popen) -> Any:
    for line in worker.stdout:
        if line.startswith("@ "):
            return json.loads(line[2:])
    raise SystemExit(f"The benchmark of {name} failed.")


def compare(commands: dict[str, list[str]], repeats: int) -> dict[str, float]:
    """The median rate of each worker. They take turns, so that a slow minute hits them all.

    For the same reason, the printed ratio is the median of each round's ratio.
    """
    rates: dict[str, list[float]] = {name: [] for name in commands}
    with _workers(commands) as workers:
        for _ in range(repeats):
            for name, worker in workers.items():
                print(file=worker.stdin, flush=True)
                rates[name].append(_answer(name, worker))
    first = next(iter(rates.values()))
    print(f"{'':<18}{'median/s':>9}{'range':>18}{'first / this':>14}")
    for name, values in rates.items():
        median, spread = statistics.median(values), f"{min(values):.0f} to {max(values):.0f}"
        ratio = statistics.median(map(operator.truediv, first, values))
        print(f"{name:<18}{median:>9.1f}{spread:>18}{ratio:>14.2f}")
    return {name: statistics.median(values) for name, values in rates.items()}
