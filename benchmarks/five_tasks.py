"""The score over five MuJoCo tasks, and its cost in CPU seconds, for any recipe and settings.

    python benchmarks/five_tasks.py runs/fast sac preset=fast --seeds 10 11 12
    python benchmarks/five_tasks.py runs/sb3 stable_baselines3

The score is the mean over the tasks of (return - random) / (TD3 at a million steps - random). Each
run has one thread and a folder of its own. The same command goes on where it stopped, and prints
the table again once all have finished. With no recipe it only prints.
"""

import argparse
import csv
import json
import statistics
import subprocess
import sys
from pathlib import Path

import yaml

TASKS = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_text())


def train(recipe: list[str], task: str, seed: int, steps: int, folder: Path) -> None:
    if recipe == ["stable_baselines3"]:
        command = [Path(__file__).with_name("sb3_sac.py"), task, seed, steps, folder]
    else:
        fixed = [f"env.id={task}", f"seed={seed}", f"total_steps={steps}", f"run_dir={folder}"]
        usual = ["threads=1", "eval.every=10000", "checkpoint.keep=1", "resume=true"]
        command = ["-m", "trl_components", recipe[0], *usual, *recipe[1:], *fixed]
    subprocess.run([sys.executable, *map(str, command)], check=True)


def summary_of(folder: Path) -> dict[str, float] | None:
    file = folder / "summary.json"
    return json.loads(file.read_text()) if file.exists() else None


def curve_of(folder: Path) -> dict[int, float]:
    """The evaluation return by step."""
    with (folder / "metrics.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row.get("eval_return")]
    return {int(row["env_steps"]): float(row["eval_return"]) for row in rows}


def normalized(task: str, value: float) -> float:
    random, reference = TASKS[task]
    return (value - random) / (reference - random)


def finished_runs(root: Path, task: str) -> list[Path]:
    return [folder for folder in sorted(root.glob(f"{task}-seed*")) if summary_of(folder)]


def print_table(root: Path) -> None:
    scores, averages, seconds = [], [], []
    for task in TASKS:
        if not (folders := finished_runs(root, task)):
            continue
        summaries = [summary_of(folder) for folder in folders]
        scores.append(normalized(task, statistics.fmean(x["eval_return"] for x in summaries)))
        evaluations = [value for folder in folders for value in curve_of(folder).values()]
        averages.append(normalized(task, statistics.fmean(evaluations)))
        seconds.append(statistics.fmean(x["cpu_s"] for x in summaries))
        returns = ", ".join(f"{x['eval_return']:.0f} at {x['env_steps']}" for x in summaries)
        print(f"{task:<16}score {scores[-1]:.2f}  {seconds[-1]:6.0f} CPU s  returns {returns}")
    if not scores:
        raise SystemExit(f"{root} has no finished run.")
    print(
        f"Over {len(scores)} tasks: score {statistics.fmean(scores):.3f}, "
        f"{statistics.fmean(averages):.3f} on average during training, "
        f"{statistics.fmean(seconds):.0f} CPU seconds a run."
    )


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
            if (summary_of(folder) or {}).get("env_steps", 0) < options.steps:
                train(options.recipe, task, seed, options.steps, folder)
    print_table(options.root)
