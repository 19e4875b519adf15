"""A ring of transitions."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import TensorStorage

from trl_components.data.allocation import Allocator
from trl_components.errors import InputError


class ReplayStorage(TensorStorage):
    """A TorchRL storage for one-step transitions, in the order of collection.

    Args:
        max_size: the capacity, in steps.
        device: where the data lives.
        scratch_dir: keep the data in memory-mapped files in this folder.
    """

    def __init__(
        self,
        max_size: int,
        *,
        device: torch.device | str = "cpu",
        scratch_dir: str | Path | None = None,
    ) -> None:
        if max_size < 1:
            raise InputError(f"The capacity of replay must be at least 1, not {max_size}.")
        # `compilable` keeps counters as plain numbers, without locks between processes.
        super().__init__(None, int(max_size), device=device, compilable=True)
        self._allocator = Allocator(self.device, scratch_dir)
        self._columns: dict[tuple[str, ...], Tensor] = {}
        self._head = 0
        self.row_bytes = 0

    def set(self, cursor: Any, data: TensorDictBase, *, set_cursor: bool = True) -> None:
        slots = self._slots(cursor)
        rows = data if slots.ndim else data.unsqueeze(0)
        if rows.ndim != 1:
            raise InputError("Flatten a workspace first: buffer.extend(workspace.reshape(-1)).")
        entries = {
            key if isinstance(key, tuple) else (key,): value
            for key, value in rows.items(True, True)
            if isinstance(value, Tensor) and key != "index"
        }
        slots = slots.reshape(-1)
        if len(slots) > self.max_size:
            slots = slots[-self.max_size :]
            entries = {key: value[-self.max_size :] for key, value in entries.items()}
        self._write(slots, entries)
        if set_cursor:
            self._head = (int(slots[-1]) + 1) % self.max_size
            self._last_cursor = cursor
        self._len = max(self._len, int(slots.max()) + 1)

    def _write(self, slots: np.ndarray, entries: dict[tuple[str, ...], Tensor]) -> None:
        if not self._columns:
            self._allocate(entries)
        if entries.keys() != self._columns.keys():
            odd = sorted(entries.keys() ^ self._columns.keys())
            raise InputError(f"These transitions and the stored ones differ in the keys {odd}.")
        for key, value in entries.items():
            if value.shape[1:] != self._columns[key].shape[1:]:
                raise InputError(f"The entry {key} has another shape than the stored one.")
        where = self._on_device(slots)
        for key, column in self._columns.items():
            column.index_copy_(0, where, entries[key].detach().to(column.device, column.dtype))

    def _allocate(self, entries: Mapping[tuple[str, ...], Tensor]) -> None:
        # Sorted, so that batches have one layout before and after a resume.
        self._columns = {
            key: self._allocator.empty((self.max_size, *value.shape[1:]), value.dtype)
            for key, value in sorted(entries.items())
        }
        self._storage = TensorDict(self._columns, [self.max_size])
        self.row_bytes = sum(column[0].nbytes for column in self._columns.values())
        self.initialized = True

    def get(self, index: Any) -> TensorDictBase:
        self.check_filled()
        slots = self._slots(index)
        if slots.size and not -len(self) <= slots.min() <= slots.max() < len(self):
            raise IndexError(f"Replay holds {len(self)} steps, and an index lies outside them.")
        batch = TensorDict(self._transitions(slots.reshape(-1) % len(self)), [slots.size])
        return batch if slots.ndim == 1 else batch.reshape(slots.shape)

    def check_filled(self) -> None:
        if not len(self):
            raise InputError("The replay buffer is empty. Store transitions before sampling.")

    def _transitions(self, slots: np.ndarray) -> dict[tuple[str, ...], Tensor]:
        where = self._on_device(slots)
        return {key: column.index_select(0, where) for key, column in self._columns.items()}

    def _slots(self, index: Any) -> np.ndarray:
        if isinstance(index, tuple):
            (index,) = index
        if isinstance(index, slice):
            return np.arange(*index.indices(len(self)))
        slots = index.cpu().numpy() if isinstance(index, Tensor) else np.asarray(index)
        return np.flatnonzero(slots) if slots.dtype == bool else slots.astype(np.int64)

    def _on_device(self, slots: np.ndarray) -> Tensor:
        return torch.from_numpy(slots).to(self.device, non_blocking=True)

    def _rand_given_ndim(self, batch_size: int) -> Tensor:
        # On the host, where `get` needs them, so that sampling never waits for the device.
        return torch.randint(len(self), (batch_size,), generator=self._rng)

    def _empty(self) -> None:
        self._len = self._head = 0

    def state_dict(self) -> dict[str, Any]:
        """Views of the filled rows, not copies."""
        columns = [[list(key), column[: len(self)]] for key, column in self._columns.items()]
        return {
            "capacity": self.max_size,
            "size": len(self),
            "head": self._head,
            "columns": columns,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["capacity"] != self.max_size:
            raise InputError(
                f"The stored replay has capacity {state['capacity']}, not {self.max_size}."
            )
        self._empty()
        columns = {tuple(key): rows for key, rows in state["columns"]}
        if columns:
            self._allocate(columns)
        for key, rows in columns.items():
            self._columns[key][: len(rows)] = rows
        self._len, self._head = state["size"], state["head"]
