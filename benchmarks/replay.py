"""Replay at scale: the cost of hindsight sampling, and of saving a full buffer.

python benchmarks/replay.py
"""

import statistics
import tempfile
import threading
import time
from pathlib import Path

import psutil
import timing
import torch

from trl_components.collectors import GymCollector
from trl_components.data import GoalHindsight, ReplayBuffer, ReplayStorage
from trl_components.envs import make_env
from trl_components.runs.files.trees import load_tree, save_tree


def filled(env_id: str, storage: ReplayStorage) -> ReplayBuffer:
    """A full buffer, made of copies of 5,000 real steps."""
    buffer = ReplayBuffer(storage, batch_size=256)
    steps = GymCollector(env_id, frames_per_batch=5_000, seed=0).collect()
    while len(buffer) < storage.max_size:
        buffer.extend(steps)
        steps["collector", "traj_ids"] += 5_000
    return buffer


def hindsight_sampling() -> None:
    env = make_env("FetchReach-v4")
    sizes = (100_000, 1_000_000)
    buffers = [
        filled("FetchReach-v4", ReplayStorage(n, hindsight=GoalHindsight(env))) for n in sizes
    ]
    turns = [
        [timing.rate(lambda b=b: [b.sample() for _ in range(200)], 200) for b in buffers]
        for _ in range(7)
    ]
    small, large = (1e3 / statistics.median(rates) for rates in zip(*turns, strict=True))
    print(
        f"256 relabelled steps: {small:.2f} ms from 100k, "
        f"{large:.2f} ms from 1M ({large / small:.2f}x)"
    )


def saving() -> None:
    buffer, process = filled("HalfCheetah-v5", ReplayStorage(1_000_000)), psutil.Process()
    before, seen, done = process.memory_info().rss, [], threading.Event()

    def watch() -> None:
        while not done.wait(0.002):
            seen.append(process.memory_info().rss)

    with tempfile.TemporaryDirectory() as folder:
        threading.Thread(target=watch).start()
        start = time.perf_counter()
        save_tree(Path(folder) / "replay", buffer.state_dict())
        saved = time.perf_counter()
        done.set()
        buffer.load_state_dict(load_tree(Path(folder) / "replay"))
    print(
        f"1M HalfCheetah steps, {buffer.storage.nbytes / 1e6:.0f} MB: "
        f"saved in {saved - start:.2f} s "
        f"with {(max(seen) - before) / 1e6:.0f} MB more memory, "
        f"loaded in {time.perf_counter() - saved:.2f} s"
    )


if __name__ == "__main__":
    torch.manual_seed(0)
    print(timing.machine())
    saving()
    hindsight_sampling()
