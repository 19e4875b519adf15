"""Devices, and the memory that they have."""

import os
import shutil
from pathlib import Path

import psutil
import torch

from trl_components.assembly.settings import Settings
from trl_components.errors import InputError


def learner_device(cfg: Settings) -> torch.device:
    return resolve_device("device", cfg.device)


def resolve_device(setting: str, name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise InputError(f"Cannot use {setting}={name}: it should be auto, cpu, cuda or cuda:N.")
    if device.type == "cpu":
        return torch.device("cpu")
    # Under torchrun, each process takes its own GPU.
    index = int(os.environ.get("LOCAL_RANK", "0")) if device.index is None else device.index
    if index >= torch.cuda.device_count():
        raise InputError(
            f"Cannot use {setting}={name}: torch {torch.__version__} finds "
            f"{torch.cuda.device_count()} CUDA devices. Set {setting}=cpu, or use a GPU machine "
            "with a CUDA build of torch."
        )
    return torch.device("cuda", index)


def check_replay_fits(
    needed: int, device: torch.device, scratch_dir: Path | None, setting: str = "replay.capacity"
) -> None:
    """Refuse a buffer of `needed` bytes that its device, or its disk, has no room for."""
    fix = f"Lower {setting}, or keep it on disk with replay.memmap=true."
    if device.type == "cuda":
        place, free = f"memory on {device}", torch.cuda.mem_get_info(device)[0]
        fix = f"Set replay.device=cpu. {fix}"
    else:
        needed *= int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        place, free = "memory", min(psutil.virtual_memory().available, *_memory_limits())
    if scratch_dir is not None:
        existing = next(p for p in (scratch_dir, *scratch_dir.absolute().parents) if p.exists())
        place, free = f"disk at {existing}", shutil.disk_usage(existing).free
        fix = f"Lower {setting}, or put run_dir on a larger disk."
    if needed > free:
        raise InputError(
            f"The replay buffer needs {needed / 1e9:,.1f} GB of {place}, and {free / 1e9:,.1f} GB "
            f"is available. {fix}"
        )


def _memory_limits() -> list[float]:
    """The limits of this process's control groups, which containers and Slurm set."""
    root, membership = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
    files = [root / "memory/memory.limit_in_bytes"]
    for line in membership.read_text().splitlines() if membership.exists() else ():
        group = Path(line.rpartition(":")[2].lstrip("/"))
        files += [root / part / "memory.max" for part in (group, *group.parents)]
    texts = [file.read_text().strip() for file in files if os.access(file, os.R_OK)]
    return [float("inf"), *(int(text) for text in texts if text.isdigit())]
