"""The score over five MuJoCo tasks, for any recipe and settings.

    python benchmarks/five_tasks.py runs/fast sac preset=fast --seeds 20 21 22
    python benchmarks/five_tasks.py runs/sb3 stable_baselines3

The score is the mean over the tasks of (return - random) / (TD3 at a million steps - random). Each
run has one thread and a folder of its own. The same command goes on where it stopped, and prints
the table again once all have finished. With no recipe it only prints.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import yaml

from trl_components import reports

TASKS = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_text())


def train(recipe: list[str], task: str, seed: int, steps: int, folder: Path) -> None:
    if recipe == ["stable_baselines3"]:
        command = [Path(__file__).with_name("sb3_sac.py"), task, seed, steps, folder]
    else:
        fixed = [f"env.id={task}", f"seed={seed}", f"total_steps={steps}", f"run_dir={folder}"]
        usual = ["threads=1", "eval.every=10000", "checkpoint.keep=1", "resume=true"]
        command = ["-m", "trl_components", recipe[0], *usual, *recipe[1:], *fixed]
    subprocess.run([sys.executable, *map(str, command)], check=True)


def steps_done(folder: Path) -> int:
    if (evaluations := folder / "evaluations.npz").exists():  # Stable-Baselines3 starts anew.
        return int(np.load(evaluations)["timesteps"][-1])
    summary = folder / "summary.json"
    return json.loads(summary.read_text())["env_steps"] if summary.exists() else 0


def print_table(root: Path) -> None:
    report = reports.compare(labels={root.name: root}, references=TASKS)
    for row in [*report.table, *report.aggregates]:
        print(*(f"{k}={x:.4g}" if isinstance(x, float) else f"{k}={x}" for k, x in row.items()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("root", type=Path)
    parser.add_argument("recipe", nargs="*", help="a recipe and its settings")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--steps", type=int, default=100_000)
    options = parser.parse_args()
    for seed in options.seeds if options.recipe else ():
        for task in options.tasks:
            folder = options.root / f"{task}-seed{seed}"
            if steps_done(folder) < options.steps:
                train(options.recipe, task, seed, options.steps, folder)
    print_table(options.root)
