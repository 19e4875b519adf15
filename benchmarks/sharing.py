"""Steps a second of sac runs on Hopper-v5, alone and two side by side.

    python benchmarks/sharing.py

Every run is a fresh process with the recipe's defaults. It trains without a pause from its launch,
and is timed once it is past warm-up and compilation. In "one after the other", the second run is
launched while the first is training. With a warm compile cache this takes about four minutes.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from typing import Any

import timing

SETTINGS = "env.id=Hopper-v5 device=cpu total_steps=1e6 eval.every=0 eval.episodes=1"
SETTINGS += " checkpoint.every=0"
THREADS = {"default": "threads=null", "threads=1": "threads=1"}
FIRST_UPDATES = 50


def train(seconds: float, settings: list[str]) -> None:
    """In a worker: train until the input ends, while another thread answers with the rate."""
    from trl_components.recipes import sac

    from trl_components import assembly
    from trl_components.runs import Run

    open_run = assembly.open_run

    def open_timed(cfg: Any) -> Run:
        run = open_run(cfg)

        def window() -> float:
            steps, start = run.steps, time.perf_counter()
            time.sleep(seconds)
            return (run.steps - steps) / (time.perf_counter() - start)

        server = threading.Thread(target=timing.serve, args=(window,), daemon=True)

        def is_over(run: Run) -> bool:
            if server.ident is None and run.updates >= FIRST_UPDATES:
                server.start()
            return server.ident is not None and not server.is_alive()

        run.stop_when(is_over)
        return run

    assembly.open_run = open_timed
    with tempfile.TemporaryDirectory() as folder:
        sac.main([*SETTINGS.split(), *settings, f"run_dir={folder}"])


@contextlib.contextmanager
def runs(count: int, seconds: float, settings: list[str]) -> Iterator[list[subprocess.Popen]]:
    """Launch `count` runs at once, and wait until all of them are making updates."""
    command = [sys.executable, __file__, "--worker", "--seconds", str(seconds), *settings]
    # A run that finds OMP_NUM_THREADS keeps to it, and would not be a default run.
    env = {name: x for name, x in os.environ.items() if name != "OMP_NUM_THREADS"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with contextlib.ExitStack() as stack:
        workers = [
            subprocess.Popen(command, env={**env, "TQDM_DISABLE": "1"}, text=True, **pipes)
            for _ in range(count)
        ]
        for worker in workers:
            stack.callback(worker.communicate, "")
        answers(workers)
        yield workers


def answers(workers: list[subprocess.Popen]) -> list[float]:
    lines = [next((x for x in worker.stdout if x.startswith("@ ")), None) for worker in workers]
    if None in lines:
        raise SystemExit("A run failed.")
    return [json.loads(line[2:]) for line in lines]


def rates(workers: list[subprocess.Popen], windows: int) -> list[list[float]]:
    """Each run's rate in each of the same windows of time."""
    found = []
    for _ in range(windows):
        for worker in workers:
            print(file=worker.stdin, flush=True)
        found.append(answers(workers))
    return [list(each) for each in zip(*found, strict=True)]


def compare(windows: int, seconds: float, settings: list[str]) -> None:
    print(timing.machine())
    found: dict[str, dict[str, list[list[float]]]] = {"alone": {}, "one after the other": {}}
    for name, threads in THREADS.items():
        with runs(1, seconds, [threads, *settings]) as first:
            found["alone"][name] = rates(first, windows)
            with runs(1, seconds, [threads, *settings]) as second:
                found["one after the other"][name] = rates(first + second, windows)
    for name, threads in THREADS.items():
        with runs(2, seconds, [threads, *settings]) as both:
            found.setdefault("started together", {})[name] = rates(both, windows)
    print(f"{'':<32}{'steps/s of each':>16}{'range':>14}{'slowest / threads=1':>22}")
    for case, by_threads in found.items():
        reference = statistics.fmean(x for run in by_threads["threads=1"] for x in run)
        for name, each in by_threads.items():
            means, values = [statistics.fmean(x) for x in each], [x for run in each for x in run]
            shown = " and ".join(f"{mean:.0f}" for mean in means)
            spread = f"{min(values):.0f} to {max(values):.0f}"
            print(f"{f'{case}, {name}':<32}{shown:>16}{spread:>14}{min(means) / reference:>22.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--windows", type=int, default=4, help="timed in each case")
    parser.add_argument("--seconds", type=float, default=5.0, help="the length of a window")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("settings", nargs="*", metavar="name=value", help="for every run")
    options = parser.parse_args()
    if options.worker:
        train(options.seconds, options.settings)
    else:
        compare(options.windows, options.seconds, options.settings)
