"""Replay, from settings."""

import math
from pathlib import Path

import numpy as np
import torch

from trl_components.assembly.devices import check_replay_fits, learner_device, resolve_device
from trl_components.assembly.settings import Settings
from trl_components.collectors import GymCollector
from trl_components.data import PrioritySampler, ReplayBuffer, ReplayStorage
from trl_components.data.hindsight import Hindsight
from trl_components.errors import InputError
from trl_components.spaces import Entry

_SMALLEST_SHARED_FRAME = 1_024
"""For a smaller image, in bytes, finding its twin costs more than storing it twice."""


def build_replay(
    cfg: Settings, collector: GymCollector, hindsight: Hindsight | None = None
) -> ReplayBuffer:
    """A buffer for what `collector` yields. One that will not fit is refused now."""
    replay = cfg.replay
    if hindsight is not None and replay.prioritized:
        raise InputError(
            "Hindsight and replay.prioritized do not combine. A step has one priority but gets "
            "a new goal at each draw, so the error under one goal would weight it under all "
            "others. replay.n_step does combine with hindsight."
        )
    device, scratch_dir = replay_place(cfg)
    frames = _frame_stacks(cfg, collector.entries)
    check_replay_fits(replay.capacity * _step_bytes(collector, frames), device, scratch_dir)
    auxiliary = getattr(cfg, "auxiliary", None)
    storage = ReplayStorage(
        replay.capacity,
        n_step=replay.n_step,
        gamma=cfg.gamma,
        one_step=auxiliary is not None and auxiliary.needs_one_step,
        hindsight=hindsight,
        frames=frames,
        device=device,
        scratch_dir=scratch_dir,
    )
    sampler = None
    if replay.prioritized:
        sampler = PrioritySampler(
            replay.capacity, alpha=replay.alpha, beta=replay.beta, beta_batches=replay.beta_updates
        )
    return ReplayBuffer(storage, batch_size=cfg.batch_size, sampler=sampler)


def replay_place(cfg: Settings) -> tuple[torch.device, Path | None]:
    """The device of replay, and its folder if it is memory-mapped."""
    name = cfg.replay.device or ("cpu" if cfg.replay.memmap else str(learner_device(cfg)))
    scratch_dir = Path(cfg.run_dir or "runs").expanduser() if cfg.replay.memmap else None
    return resolve_device("replay.device", name), scratch_dir


def _frame_stacks(cfg: Settings, entries: list[Entry]) -> dict[str, int]:
    images = {
        entry.key: entry.space.shape
        for entry in entries
        if entry.kind == "image" and isinstance(entry.key, str)
        if math.prod(entry.space.shape) >= _SMALLEST_SHARED_FRAME
    }
    if not images:
        return {}
    with cfg.env_factory()() as env:
        stack = env.get_wrapper_attr("stack_size") if env.has_wrapper_attr("stack_size") else 1
    return {key: stack if shape[0] == stack else 1 for key, shape in images.items()}


def _step_bytes(collector: GymCollector, frames: dict[str, int]) -> int:
    total = 4 * math.prod(collector.action_space.shape) + 15  # Reward, flags and episode id.
    for entry in collector.entries:
        shape = [collector.vocabulary.max_length] if entry.kind == "text" else entry.space.shape
        size = math.prod(shape) * np.dtype(entry.dtype).itemsize
        stack = frames.get(entry.key)  # type: ignore[arg-type]
        total += 2 * size if stack is None else size // stack + 16 * stack
    return total
