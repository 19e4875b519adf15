"""Devices, from settings."""

import os

import torch

from trl_components.errors import InputError
from trl_components.settings import Settings


def learner_device(cfg: Settings) -> torch.device:
    return resolve_device("device", cfg.device)


def resolve_device(setting: str, name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        device = None
    if device is None or device.type == "meta":
        raise InputError(f"Cannot use {setting}={name}: it should be auto, cpu, cuda or cuda:N.")
    if device.type != "cuda":
        try:
            return torch.empty(1, device=device).device
        except (RuntimeError, AssertionError, ImportError) as error:
            raise InputError(
                f"Cannot use {setting}={name}: this torch has no such device. It should be auto, "
                "cpu, cuda or cuda:N."
            ) from error
    # Under torchrun, each process takes its own GPU.
    index = int(os.environ.get("LOCAL_RANK", "0")) if device.index is None else device.index
    if index >= torch.cuda.device_count():
        raise InputError(
            f"Cannot use {setting}={name}: torch {torch.__version__} finds "
            f"{torch.cuda.device_count()} CUDA devices. Set {setting}=cpu, or use a GPU machine "
            "with a CUDA build of torch."
        )
    return torch.device("cuda", index)
