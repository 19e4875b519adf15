"""The parts that every recipe needs, from settings."""

import contextlib
import dataclasses
import itertools
import math
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from trl_components.assembly.devices import check_replay_fits, learner_device, resolve_device
from trl_components.assembly.settings import FREE_ON_RESUME, Settings
from trl_components.collectors import Evaluation, GymCollector, evaluate
from trl_components.data import ReplayBuffer, ReplayStorage
from trl_components.runs import Run
from trl_components.runs.recorder import Recorder
from trl_components.seeding import derive_seed
from trl_components.spaces import observation_entries
from trl_components.training import distributed
from trl_components.training.schedule import Schedule

_EVALUATION_ENVS = 5


def env_spaces(cfg: Settings) -> tuple[Any, Any]:
    """The observation space and the action space."""
    with cfg.env_factory()() as env:
        return env.observation_space, env.action_space


def schedule_of(cfg: Settings) -> Schedule:
    processes, envs = distributed.world_size(), cfg.env.num_envs
    return Schedule(
        total_frames=math.ceil(cfg.total_steps / processes),
        warmup_frames=math.ceil(cfg.warmup_steps / processes),
        updates_per_frame=cfg.updates_per_step,
        round_frames=cfg.round_steps + -cfg.round_steps % envs,
        num_envs=envs,
    )


def build_collector(cfg: Settings, policy: nn.Module, **options: Any) -> GymCollector:
    """`options` go to `GymCollector`, and take the place of what the settings would give."""
    schedule = schedule_of(cfg)
    usual = {
        "env": cfg.env_factory(),
        "frames_per_batch": schedule.round_frames,
        "num_envs": cfg.env.num_envs,
        "seed": derive_seed(cfg.seed, "collector", distributed.rank()),
        "init_random_frames": schedule.warmup_frames,
        "subprocesses": cfg.env.subprocesses,
        "policy_device": cfg.act_device and resolve_device("act_device", cfg.act_device),
    }
    return GymCollector(policy=policy, **{**usual, **options})


def build_replay(cfg: Settings, collector: GymCollector) -> ReplayBuffer:
    """A buffer for what `collector` yields. One that will not fit is refused now."""
    replay = cfg.replay
    name = replay.device or ("cpu" if replay.memmap else str(learner_device(cfg)))
    device = resolve_device("replay.device", name)
    scratch_dir = Path(cfg.run_dir or "runs").expanduser() if replay.memmap else None
    check_replay_fits(replay.capacity * _step_bytes(collector), device, scratch_dir)
    storage = ReplayStorage(replay.capacity, device=device, scratch_dir=scratch_dir)
    return ReplayBuffer(storage, batch_size=cfg.batch_size)


def _step_bytes(collector: GymCollector) -> int:
    total = 4 * math.prod(collector.action_space.shape) + 15  # Reward, flags and episode id.
    for entry in observation_entries(collector.observation_space):
        size = (
            collector.vocabulary.max_length
            if entry.kind == "text"
            else math.prod(entry.space.shape)
        )
        total += 2 * size * np.dtype(entry.dtype).itemsize
    return total


def scorer(
    cfg: Settings, purpose: str = "evaluation", **options: Any
) -> Callable[[nn.Module | None], Evaluation]:
    """Evaluates on seeds that are fixed by the run's seed and `purpose`."""
    episodes = options.get("episodes", cfg.eval.episodes)
    usual = {
        "env": cfg.env_factory(),
        "episodes": episodes,
        "num_envs": min(episodes, _EVALUATION_ENVS),
        "seed": derive_seed(cfg.seed, purpose),
        "max_steps": cfg.eval.max_steps,
    }
    return lambda policy: evaluate(policy=policy, **{**usual, **options})


def open_run(cfg: Settings, *, stages: int = 1) -> Run:
    """The `Run` that the settings describe. Nothing is written until it is entered."""
    header = {"recipe": cfg.recipe} | ({"script": cfg.script} if cfg.script else {})
    config = {**header, **dataclasses.asdict(cfg)}
    # Without these two, the file can start another run, and the folder can move.
    del config["run_dir"], config["resume"]

    def make_recorder(folder: Any, config: dict, state: dict | None, steps: int) -> Recorder:
        return Recorder(
            folder,
            config,
            state,
            title=f"{cfg.recipe} on {cfg.env.id}",
            steps=(steps, stages * cfg.total_steps),
            logger=cfg.log.logger,
            project=cfg.log.project,
        )

    return Run(
        cfg.run_dir or distributed.on_first(lambda: _new_folder(cfg)),
        config=config,
        free_settings=("script", *FREE_ON_RESUME),
        resume=cfg.resume,
        schedule=schedule_of(cfg),
        score=scorer(cfg),
        every={"eval": cfg.eval.every, "log": cfg.log.every, "checkpoint": cfg.checkpoint.every},
        keep_checkpoints=cfg.checkpoint.keep,
        max_seconds=cfg.max_seconds,
        make_recorder=make_recorder,
    )


def _new_folder(cfg: Settings) -> Path:
    env = re.sub(r"[^\w.-]", "_", cfg.env.id)
    name = f"{cfg.recipe}-{env}-seed{cfg.seed}-{time.strftime('%Y%m%d-%H%M%S')}"
    for attempt in itertools.count(1):
        path = Path("runs") / (name if attempt == 1 else f"{name}-{attempt}")
        with contextlib.suppress(FileExistsError):
            path.mkdir(parents=True)  # Taking it now keeps two launches apart.
            break
    return path
