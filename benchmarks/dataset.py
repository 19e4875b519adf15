"""Loading logged data: the time and the peak memory, from the file to the first batch.

python benchmarks/dataset.py [--rows N]

The rows have HalfCheetah's sizes, in episodes of 1,000 steps. Memory is given as a multiple of the
arrays that the source holds. It leaves out pages that only cache a file. It needs Linux.

Loaded rows hold each observation twice, as a step's own and as the next. So they alone take 1.8
times a float32 source that holds it once.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
import warnings
from multiprocessing.connection import Connection
from pathlib import Path

import h5py  # noqa: F401 (imported now, so that loading is not charged for it)
import minari
import numpy as np
import psutil
import timing
import torch

from trl_components import assembly, cli
from trl_components.data import ReplayBuffer
from trl_components.datasets import load_dataset
from trl_components.envs import make_env
from trl_components.modules import DeterministicActor
from trl_components.runs.files.folder import RunFolder
from trl_components.runs.files.trees import load_tree, save_tree
from trl_components.settings import TD3Settings
from trl_components.settings.loading import load_settings

ENV, EPISODE = "HalfCheetah-v5", 1_000
Sources = dict[str, tuple[Path, int]]


def write_sources(folder: Path, rows: int) -> Sources:
    """Each source, with the bytes of its arrays."""
    chance, env = np.random.default_rng(0), make_env(ENV)
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    seen = chance.random((rows // EPISODE, EPISODE + 1, 17), np.float32)
    arrays = {
        "observations": seen[:, :-1].reshape(rows, 17),
        "next_observations": seen[:, 1:].reshape(rows, 17),
        "actions": chance.random((rows, 6), np.float32),
        "rewards": chance.random(rows, np.float32),
        "terminals": np.zeros(rows, bool),
        "timeouts": np.arange(rows) % EPISODE == EPISODE - 1,
    }
    sources: Sources = {}
    for name, saved in {
        "npz": arrays,
        "npz, float64": {name: x.astype(np.float64) for name, x in arrays.items()},
        "npz, no next_observations": {k: x for k, x in arrays.items() if k != "next_observations"},
    }.items():
        np.savez(path := folder / f"{len(sources)}.npz", **saved)
        sources[name] = path, sum(x.nbytes for x in saved.values())

    os.environ["MINARI_DATASETS_PATH"] = str(folder)
    steps = [arrays[name] for name in ("actions", "rewards", "terminals", "timeouts")]
    for dtype in ("float32", "float64"):
        observed = seen.astype(dtype)
        episodes = [
            minari.data_collector.EpisodeBuffer(None, None, None, *parts)
            for parts in zip(observed, *(np.split(x, len(seen)) for x in steps), strict=True)
        ]
        minari.create_dataset_from_buffers(f"{dtype}-v0", episodes, **spaces)
        size = observed.nbytes + sum(x.nbytes for x in steps)
        sources[f"Minari, {dtype} observations"] = folder / f"{dtype}-v0", size

    # A run of ten steps, whose checkpoint is given a full replay.
    run, replay = folder / "run", ReplayBuffer(rows)
    cli.main(["td3", f"env.id={ENV}", "total_steps=10", "eval.episodes=1", f"run_dir={run}"])
    replay.extend(load_dataset(sources["npz"][0], **spaces))
    state = load_tree(path := RunFolder(run).newest_checkpoint())
    state["parts"]["replay"] = replay.state_dict()
    save_tree(path, state)
    return sources | {"run folder": (run, replay.storage.nbytes)}


def load(source: Path, settings: dict[str, int], pipe: Connection) -> None:
    """What `td3 preset=bc` does with its data."""
    usual = {"preset": "bc", "env.id": ENV, "data.source": str(source), "device": "cpu"}
    cfg = load_settings(TD3Settings, {**usual, "compile": False, **settings})
    observation_space, action_space = assembly.env_spaces(cfg)
    actor = DeterministicActor(assembly.build_encoder(cfg, observation_space), action_space)
    collector = assembly.build_collector(cfg, actor)
    pipe.send(_held(psutil.Process()))
    start = time.process_time()
    next(assembly.build_replay(cfg, collector).batches(1))
    pipe.send(time.process_time() - start)


def measure(source: Path, settings: dict[str, int]) -> tuple[float, int]:
    """The CPU seconds of a fresh process, and how far its memory rose, read every millisecond."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    child = context.Process(target=load, args=(source, settings, theirs))
    child.start()
    theirs.close()
    before = peak = ours.recv()
    watched = psutil.Process(child.pid)
    while not ours.poll(0.001):
        peak = max(peak, _held(watched))
    seconds = ours.recv()
    child.join()
    return seconds, peak - before


def _held(process: psutil.Process) -> int:
    memory = process.memory_info()
    return memory.rss - memory.shared


torch.set_num_threads(1)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000, help="a multiple of 1,000")
    warnings.simplefilter("ignore", UserWarning)  # Minari asks for an author, a link and so on.
    with tempfile.TemporaryDirectory() as folder:
        sources = write_sources(Path(folder), parser.parse_args().rows)
        cases = [(name, *source, {}) for name, source in sources.items()]
        cases.append(("npz, replay.n_step=3", *sources["npz"], {"replay.n_step": 3}))
        print(f"{timing.machine()}\n{'source':<32}{'arrays':>8}{'CPU s':>8}{'peak memory':>13}")
        for name, path, size, settings in cases:
            seconds, peak = measure(path, settings)
            print(f"{name:<32}{size / 1e6:>5.0f} MB{seconds:>8.1f}{peak / size:>12.2f}x")
