"""Seconds from launching a process to a return of -200 on Pendulum-v1, beside Stable-Baselines3.

    python benchmarks/launch.py

Each library runs SAC with its own defaults. Both are scored every 500 steps, on
the same 20 episodes. Ours starts once with an empty compile cache, and again with that cache.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import timing

ENV, GOAL, EVERY, EPISODES, MOST_STEPS = "Pendulum-v1", -200, 500, 20, 20_000


def judge(act: Callable[[Any], Any], steps: int) -> None:
    """End the process if the policy is good enough. `act` takes a batch of observations."""
    import gymnasium as gym

    envs = gym.make_vec(ENV, EPISODES, vectorization_mode="sync")
    observations, total = envs.reset(seed=10_000)[0], 0.0
    for _ in range(envs.envs[0].spec.max_episode_steps):
        observations, rewards, *_ = envs.step(act(observations))
        total += rewards.mean()
    if total >= GOAL or steps >= MOST_STEPS:
        print(steps, flush=True)
        os._exit(0 if total >= GOAL else 1)


def ours(seed: int) -> None:
    import torch
    from trl_components.recipes import sac

    from trl_components import assembly
    from trl_components.runs import Run

    open_run = assembly.open_run

    @torch.no_grad()
    def judge_now(run: Run) -> None:
        judge(lambda x: run.policy.choose({"observation": torch.from_numpy(x)}).numpy(), run.steps)

    def open_with_judge(cfg: Any) -> Run:
        run = open_run(cfg)
        run.every(EVERY, judge_now)
        return run

    assembly.open_run = open_with_judge
    sac.main([f"seed={seed}", "eval.every=0", "device=cpu"])


def stable_baselines3(seed: int) -> None:
    from stable_baselines3 import SAC

    model = SAC("MlpPolicy", ENV, seed=seed, device="cpu")
    while True:
        model.learn(EVERY, reset_num_timesteps=model.num_timesteps == 0)
        judge(lambda x: model.predict(x, deterministic=True)[0], model.num_timesteps)


def race(seeds: int) -> None:
    print(timing.machine())
    entrants = {"ours, cold": "ours", "ours, warm": "ours", "Stable-Baselines3": "peer"}
    times: dict[str, list[float]] = {name: [] for name in entrants}
    for seed in range(seeds):
        with tempfile.TemporaryDirectory() as folder:
            # torch keeps precompiled headers under TMPDIR, wherever its cache is.
            env = {**os.environ, "TORCHINDUCTOR_CACHE_DIR": f"{folder}/cache", "TMPDIR": folder}
            for name, worker in entrants.items():
                command = [sys.executable, __file__, "--worker", worker, "--seed", str(seed)]
                start = time.perf_counter()
                done = subprocess.run(command, env=env, cwd=folder, capture_output=True, text=True)
                times[name].append(time.perf_counter() - start)
                if done.returncode:
                    raise SystemExit(f"{name} did not reach {GOAL}.\n{done.stderr}")
                print(f"seed {seed}, {name}: {times[name][-1]:.0f} s, {int(done.stdout)} steps")
    for name, values in times.items():
        print(f"{name:<20}median {statistics.median(values):.0f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--seed", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        (ours if options.worker == "ours" else stable_baselines3)(options.seed)
    else:
        race(options.seeds)
