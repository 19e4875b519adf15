"""The parts that every recipe needs, from settings."""

import contextlib
import dataclasses
import itertools
import math
import re
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn

from trl_components import distributed
from trl_components.assembly.devices import resolve_device
from trl_components.assembly.settings import Settings
from trl_components.collectors import Evaluation, GymCollector, evaluate
from trl_components.modules import ObservationNormalizer
from trl_components.runs import Run
from trl_components.runs.recorder import Recorder
from trl_components.seeding import derive_seed
from trl_components.training.schedule import Schedule

_EVALUATION_ENVS = 5


def env_spaces(cfg: Settings) -> tuple[Any, Any]:
    """The observation space and the action space."""
    with cfg.env_factory()() as env:
        spaces = env.observation_space, env.action_space
    return spaces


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
    """`options` go to `GymCollector`, and take the place of what the settings would give.

    If the policy has a normaliser, the collector shows it every workspace.
    """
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
    collector = GymCollector(policy=policy, **{**usual, **options})
    for module in policy.modules():
        if isinstance(module, ObservationNormalizer):
            collector.post_collect_hook = module.update
    return collector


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
        **cfg.evaluation_options(),
    }
    return lambda policy: evaluate(policy=policy, **{**usual, **options})


def open_run(cfg: Settings, *, stages: int = 1) -> Run:
    """The `Run` that the settings describe. Nothing is written until it is entered."""
    schedule = schedule_of(cfg)
    if schedule.updates_by(schedule.total_frames) == 0:
        warnings.warn(
            f"total_steps={cfg.total_steps} leaves no update after warmup_steps="
            f"{cfg.warmup_steps}, so the policy will be untrained.",
            stacklevel=2,
        )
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
        free_settings=("script", *cfg.free_on_resume),
        resume=cfg.resume,
        schedule=schedule,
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
