"""Memory and speed of a run that lasts ten times as long as its buffer takes to fill.

python benchmarks/long_run.py
"""

import itertools
import tempfile
import time
from typing import Any

import psutil

from trl_components import cli
from trl_components.runs import Run

CAPACITY = 3_000

if __name__ == "__main__":
    report, marks = Run.report, []

    def report_and_measure(run: Any) -> None:
        report(run)
        if run.steps % CAPACITY == 0:
            marks.append((run.steps, time.perf_counter(), psutil.Process().memory_info().rss / 1e6))

    Run.report = report_and_measure
    settings = f"hidden=[64,64] replay.capacity={CAPACITY} total_steps={11 * CAPACITY}"
    settings += " replay.n_step=3 compile=true"
    periods = f"eval.every={CAPACITY} eval.episodes=1 checkpoint.every={CAPACITY}"
    with tempfile.TemporaryDirectory() as folder:
        cli.main(["sac", *settings.split(), *periods.split(), f"run_dir={folder}"])
    print(f"{'steps':>8}{'steps/s':>10}{'memory, MB':>12}")
    for (_, start, _), (steps, end, memory) in itertools.pairwise(marks):
        print(f"{steps:>8}{CAPACITY / (end - start):>10.0f}{memory:>12.1f}")
