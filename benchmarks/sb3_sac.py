"""Stable-Baselines3's SAC with its own defaults, for `five_tasks.py`.

    python benchmarks/sb3_sac.py Hopper-v4 0 100000 runs/sb3/Hopper-v4-seed0

It runs on one thread, is evaluated as our recipes are, and writes the files of a run folder
that `trl-components report` reads.
"""

import argparse
import csv
import json
import time
from pathlib import Path

import gymnasium as gym
import torch
from stable_baselines3 import SAC
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

EVALUATE_EVERY, EPISODES = 10_000, 10


def train(env_id: str, seed: int, steps: int, folder: Path) -> None:
    torch.set_num_threads(1)
    model, judge = SAC("MlpPolicy", env_id, seed=seed, device="cpu"), Monitor(gym.make(env_id))
    rows = []
    while model.num_timesteps < steps:
        model.learn(min(EVALUATE_EVERY, steps - model.num_timesteps), reset_num_timesteps=not rows)
        judge.reset(seed=seed + 1_000)
        score = float(evaluate_policy(model, judge, EPISODES)[0])
        rows.append(
            {"env_steps": model.num_timesteps, "eval_return": score, "cpu_s": time.process_time()}
        )
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "metrics.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    config = {"recipe": "stable_baselines3", "env": {"id": env_id}, "seed": seed}
    for name, values in (("config.yaml", config), ("summary.json", rows[-1])):
        (folder / name).write_text(json.dumps({"format_version": 2, **values}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, kind in (("env_id", str), ("seed", int), ("steps", int), ("folder", Path)):
        parser.add_argument(name, type=kind)
    train(**vars(parser.parse_args()))
