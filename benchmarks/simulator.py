"""Collecting from 4,096 pendulums in torch, against a bare loop, and the size of their replay.

    python benchmarks/simulator.py

Both contestants sample from one actor. The bare loop stores nothing.
"""

import argparse
import os
import sys
from collections.abc import Callable

import psutil
import timing
import torch

from trl_components import collectors, data, modules
from trl_components.envs.toys.pendulums import Pendulums

COPIES, STEPS, CAPACITY = 4_096, 100, 10_000_000


def playing(name: str, hidden: list[int]) -> Callable[[], object]:
    env = Pendulums(COPIES)
    spaces = env.single_observation_space, env.single_action_space
    actor = modules.SquashedGaussianActor(*spaces, hidden=hidden)
    if name == "ours":
        collector = collectors.GymCollector(env, actor, frames_per_batch=COPIES)
        return lambda: [collector.collect().shape for _ in range(STEPS)]

    @torch.no_grad()
    def play() -> None:
        observation, _ = env.reset()
        for _ in range(STEPS):
            observation, *_ = env.step(actor.choose({"observation": observation}, explore=True))

    return play


def replay_size() -> None:
    """The growth of the process while it fills an n-step buffer, beside the steps' own bytes."""
    collector = collectors.GymCollector(Pendulums(COPIES), frames_per_batch=COPIES)
    step_bytes = collector.collect().bytes() / COPIES
    before = psutil.Process().memory_info().rss
    storage = data.ReplayStorage(CAPACITY, n_step=3, gamma=0.99, num_envs=COPIES)
    replay = data.ReplayBuffer(storage)
    while len(replay) < CAPACITY:
        replay.extend(collector.collect())
        collector.pop_episodes()
    used, own = psutil.Process().memory_info().rss - before, step_bytes * CAPACITY
    print(f"{CAPACITY:,} steps of {own / 1e6:.0f} MB take {used / 1e6:.0f} MB: {used / own:.2f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--hidden", type=int, nargs="+", default=[256, 256])
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    options = parser.parse_args()
    torch.set_num_threads(1)
    if options.worker:
        play = playing(options.worker, options.hidden)
        timing.serve(lambda: timing.rate(play, COPIES * STEPS))
    else:
        print(timing.machine())
        # Or glibc gives the bare loop's memory back at each step, which nearly halves its rate.
        os.environ.update(MALLOC_TRIM_THRESHOLD_=str(2**30), MALLOC_MMAP_THRESHOLD_=str(2**25))
        timing.compare({name: [*sys.argv, "--worker", name] for name in ("ours", "bare")}, 9)
        replay_size()
