"""Keeping each image frame once."""

import hashlib
import tempfile
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trl_components.data.storage.allocation import Allocator
from trl_components.tensordicts import moved

_MEMORY = 2_048
"""How many of the latest frames a new one is compared with."""


class FramePool:
    """A ring of frames, each under an id that is never used again.

    Frames are recognised by their content. So what is read back is exactly what was stored,
    however the environment pads its stacks and however episodes are interleaved.

    Args:
        oldest_in_use: the smallest id that stored transitions still hold.
    """

    def __init__(
        self, capacity: int, allocator: Allocator, oldest_in_use: Callable[[], int]
    ) -> None:
        # More than one frame a step, since each episode also has a first frame.
        self._size, self._allocator = capacity + capacity // 128 + 16, allocator
        self._capacity, self._oldest_in_use = capacity, oldest_in_use
        self.frames = torch.empty(0)
        self._count = self._floor = 0  # Ids from the floor up to the count are intact.
        self._recent: dict[bytes, int] = {}

    def add(self, frames: Tensor) -> Tensor:
        """Store `frames` [N, ...], and return their ids [N]."""
        arrays = np.ascontiguousarray(frames.cpu().numpy())
        ids: list[int] = []
        fresh: list[int] = []
        for position, frame in enumerate(arrays):
            digest = _digest(frame)
            if self._recent.get(digest, -1) < self._floor:
                self._recent.pop(digest, None)
                self._recent[digest] = self._count + len(fresh)
                fresh.append(position)
            ids.append(self._recent[digest])
            if len(self._recent) > _MEMORY:
                del self._recent[next(iter(self._recent))]
        if not self.frames.numel():
            self.frames = self._allocator.empty((self._size, *frames.shape[1:]), frames.dtype)
        self._make_room(self._count + len(fresh), min(ids))
        new = moved(torch.from_numpy(arrays[fresh]), self.frames.device).to(self.frames.dtype)
        self.frames.index_copy_(0, self._rows(self._count, self._count + len(fresh)), new)
        self._count += len(fresh)
        return torch.tensor(ids)

    def get(self, ids: Tensor) -> Tensor:
        return self.frames.index_select(0, ids.reshape(-1) % self._size).unflatten(0, ids.shape)

    def _rows(self, first: int, end: int) -> Tensor:
        return torch.arange(first, end, device=self.frames.device) % self._size

    def _make_room(self, end: int, oldest_new: int) -> None:
        if end - self._floor <= self._size:
            return
        self._floor = min(self._oldest_in_use(), oldest_new)
        # With no slack, the search for the oldest id would run at every write.
        if end - self._floor > self._size - self._size // 1024:
            needed = end - self._floor
            size = needed + min(max(needed - self._capacity, needed // 128), needed // 10) + 16
            self._grow(size)

    def _grow(self, size: int) -> None:
        """By way of a file, so that the old ring and the new are never in memory together."""
        shape, dtype = self.frames.shape[1:], self.frames.dtype
        pieces = torch.arange(self._floor, self._count, device=self.frames.device).split(1024)
        with tempfile.TemporaryFile(dir=self._allocator.scratch_dir) as file:
            for ids in pieces:
                np.save(file, self.get(ids).cpu().numpy())
            self.frames = torch.empty(0)
            self.frames, self._size = self._allocator.empty((size, *shape), dtype).zero_(), size
            file.seek(0)
            for ids in pieces:
                self.frames[ids % size] = torch.from_numpy(np.load(file)).to(self.frames)

    def state_dict(self) -> dict[str, Any]:
        counters = [self._size, self._count, self._floor]
        return {"counters": counters, "frames": self.frames[: min(self._count, self._size)]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        (self._size, self._count, self._floor), frames = state["counters"], state["frames"]
        self.frames, self._recent = torch.empty(0), {}
        if self._count:
            self.frames = self._allocator.empty((self._size, *frames.shape[1:]), frames.dtype)
            self.frames[: len(frames)] = frames
        for id_ in range(max(self._floor, self._count - _MEMORY), self._count):
            self._recent[_digest(frames[id_ % self._size].cpu().numpy())] = id_


def _digest(frame: np.ndarray) -> bytes:
    return hashlib.sha256(frame.data).digest()
