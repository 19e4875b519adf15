"""How a collector's steps are best stored, and how much room they take."""

import gc
import math
import os
import shutil
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch

from trl_components.errors import InputError
from trl_components.process import machine
from trl_components.spaces import Entry, Key

_SMALLEST_SHARED_FRAME = 1_024
"""For a smaller image, in bytes, finding its twin costs more than storing it twice."""
_SPARE_FRAMES = 1.08
"""Each episode also has a first frame. This is enough for episodes of 30 steps or more."""


def frame_stacks(
    entries: Sequence[Entry], *, stack: int, images: Collection[Key] = ()
) -> dict[Key, int]:
    """`ReplayStorage`'s `frames`, for an environment that stacks `stack` observations.

    `images` are entries that are read as images, though they are stored as vectors.
    """
    return {
        entry.key: stack if entry.space.shape[0] == stack else 1
        for entry in entries
        if entry.kind == "image" or entry.key in images
        if math.prod(entry.space.shape) >= _SMALLEST_SHARED_FRAME
    }


def stack_size(env: gym.Env) -> int:
    return env.get_wrapper_attr("stack_size") if env.has_wrapper_attr("stack_size") else 1


def step_bytes(
    entries: Sequence[Entry], *, action_size: int, text_bytes: int, frames: Mapping[Key, int]
) -> int:
    total = 4 * action_size + 15  # Reward, flags and episode id.
    for entry in entries:
        is_text, itemsize = entry.kind == "text", np.dtype(entry.dtype).itemsize
        size = text_bytes if is_text else math.prod(entry.space.shape) * itemsize
        stack = frames.get(entry.key)
        total += 2 * size if stack is None else round(_SPARE_FRAMES * size / stack) + 16 * stack
    return total


def check_replay_fits(
    needed: int, device: torch.device, scratch_dir: Path | None, setting: str = "replay.capacity"
) -> None:
    """Refuse a buffer of `needed` bytes that its device, or its disk, has no room for."""
    if _shortage(needed, device, scratch_dir, setting):
        gc.collect()  # An earlier run's buffer may be held only by reference cycles.
        if message := _shortage(needed, device, scratch_dir, setting):
            raise InputError(message)


def _shortage(
    needed: int, device: torch.device, scratch_dir: Path | None, setting: str
) -> str | None:
    fix = f"Lower {setting}, or keep it on disk with replay.memmap=true."
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        place, free = f"memory on {device}", torch.cuda.mem_get_info(device)[0] + cached
        fix = f"Set replay.device=cpu. {fix}"
    else:  # Other accelerators, such as Apple's, share the host's memory.
        needed *= int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        place, free = "memory", machine.free_memory()
    if scratch_dir is not None:
        existing = next(p for p in (scratch_dir, *scratch_dir.absolute().parents) if p.exists())
        place, free = f"disk at {existing}", shutil.disk_usage(existing).free
        fix = f"Lower {setting}, or put run_dir on a larger disk."
    sizes = f"{needed / 1e9:,.1f} GB of {place}, and {free / 1e9:,.1f} GB is available"
    return f"The replay buffer needs {sizes}. {fix}" if needed > free else None
