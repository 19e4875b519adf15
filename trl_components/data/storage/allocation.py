"""Memory for replay."""

import math
import os
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from trl_components.errors import InputError


class Allocator:
    """Makes uninitialised tensors on a device, or in memory-mapped files."""

    def __init__(self, device: torch.device | str, scratch_dir: str | Path | None) -> None:
        self.device, self.scratch_dir = torch.empty(0, device=device).device, scratch_dir
        if scratch_dir is not None and self.device.type != "cpu":
            raise InputError("Memory-mapped replay lives on the CPU. Set its device to cpu.")

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if self.scratch_dir is None or size == 0:
            return torch.empty(shape, dtype=dtype, device=self.device)
        Path(self.scratch_dir).mkdir(parents=True, exist_ok=True)
        # The file has no name, so even a killed process leaves nothing behind.
        with tempfile.TemporaryFile(dir=self.scratch_dir) as file:
            if hasattr(os, "posix_fallocate"):
                # Otherwise a full disk would show as a bus error, at some later write.
                os.posix_fallocate(file.fileno(), 0, size)
            mapped = np.memmap(file, np.uint8, "w+", shape=size)
        return torch.from_numpy(mapped).view(dtype).view(shape)
