"""Stable-Baselines3's SAC with its own defaults, on one thread.

    python benchmarks/sb3_sac.py Hopper-v4 0 100000 runs/sb3/Hopper-v4-seed0

It is evaluated as our recipes are, and writes its usual logs, which `trl-components report` reads.
"""

import argparse
from pathlib import Path

import gymnasium as gym
import torch
from stable_baselines3 import SAC
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.monitor import Monitor

EVALUATE_EVERY, EPISODES = 10_000, 10


def train(env_id: str, seed: int, steps: int, folder: Path) -> None:
    torch.set_num_threads(1)
    folder.mkdir(parents=True, exist_ok=True)
    env, judge = Monitor(gym.make(env_id), str(folder)), Monitor(gym.make(env_id))
    judge.reset(seed=seed + 1_000)
    every = min(EVALUATE_EVERY, steps)
    scoring = EvalCallback(judge, n_eval_episodes=EPISODES, eval_freq=every, log_path=str(folder))
    SAC("MlpPolicy", env, seed=seed, device="cpu").learn(steps, scoring)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, kind in (("env_id", str), ("seed", int), ("steps", int), ("folder", Path)):
        parser.add_argument(name, type=kind)
    train(**vars(parser.parse_args()))
