"""The tensors of a replay ring."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trl_components.data.allocation import Allocator
from trl_components.data.episode_index import EpisodeIndex
from trl_components.data.frames import FramePool
from trl_components.errors import InputError
from trl_components.spaces import ACTION_MASK, INSTRUCTION

Path = tuple[str, ...]

TRAJ_IDS, DONE = ("collector", "traj_ids"), ("next", "done")
REWARD, TERMINATED = ("next", "reward"), ("next", "terminated")


class Columns:
    """One tensor for each entry. Images named in `frames` are held as ids into a `FramePool`."""

    def __init__(
        self,
        capacity: int,
        allocator: Allocator,
        frames: Mapping[str, int],
        by_episode: bool,
        padded: str | None,
    ) -> None:
        self.capacity, self._allocator, self._stacks = capacity, allocator, dict(frames)
        self._by_episode = by_episode
        self._padded = {(padded,), ("next", padded)}
        self.tensors: dict[Path, Tensor] = {}
        self.clear()

    def clear(self) -> None:
        self.size = self.head = 0
        self.episodes = EpisodeIndex(self.capacity if self._by_episode else 0)
        self._longest_instruction = 1
        self._pools = {
            name: FramePool(self.capacity, self._allocator, lambda name=name: self._oldest(name))  # type: ignore[misc]
            for name in self._stacks
        }

    @property
    def nbytes(self) -> int:
        pools = [pool.frames for pool in self._pools.values()]
        return sum(tensor.nbytes for tensor in (*self.tensors.values(), *pools))

    def write(self, slots: np.ndarray, entries: dict[Path, Tensor]) -> None:
        self._align(entries)
        self._check(entries)
        if self._by_episode and self.size:
            self._check_continuity(entries)
        self._overwriting = slots
        for name, stack in self._stacks.items():
            images = torch.stack([entries[name,], entries["next", name]], 1)
            ids = self._pools[name].add(images.flatten(0, 1 if stack == 1 else 2))
            shape = (len(slots), 2) if stack == 1 else (len(slots), 2, stack)
            entries[name,], entries["next", name] = ids.view(shape).unbind(1)
        if not self.tensors:
            self._allocate(entries)
        where = self.index(slots)
        for path, column in self.tensors.items():
            if not _holds(column.dtype, entries[path].dtype):
                # Say, an info entry that was the integer 0 until now.
                dtype = torch.promote_types(column.dtype, entries[path].dtype)
                wider = self._allocator.empty(column.shape, dtype)
                wider[: self.size] = column[: self.size]
                column = self.tensors[path] = wider
            column.index_copy_(0, where, entries[path].detach().to(column.device, column.dtype))
            if path in self._padded:
                self.note_instructions(entries[path])
        self.size = max(self.size, int(slots.max()) + 1)
        if self._by_episode:
            self.episodes.add(slots, _host(entries[TRAJ_IDS]), _host(entries[DONE]))

    def note_instructions(self, tokens: Tensor) -> None:
        """Reads leave out the padding that all instructions have, so it costs networks nothing."""
        used = np.flatnonzero(tokens.cpu().numpy().any(0))
        self._longest_instruction = max(self._longest_instruction, int(used.max(initial=0)) + 1)

    def _align(self, entries: dict[Path, Tensor]) -> None:
        """Give both sides the optional entries that only one has, with what their absence means."""
        if not self.tensors or entries.keys() == self.tensors.keys():
            return
        count, known = len(next(iter(entries.values()))), {*entries, *self.tensors}
        optional = [path for path in known if _is_optional(path, known)]
        fresh = {}
        for path in optional:
            if path not in entries and path[-1] != ACTION_MASK:
                column = self.tensors[path]
                entries[path] = torch.zeros((count, *column.shape[1:]), dtype=column.dtype)
            elif path not in self.tensors:
                was_there = path[-1] == ACTION_MASK or (*path[:-1], path[-1][1:]) in self.tensors
                column = self._allocator.empty(
                    (self.capacity, *entries[path].shape[1:]), entries[path].dtype
                )
                column[: self.size] = int(was_there)
                fresh[path] = column
        self.tensors = dict(sorted({**self.tensors, **fresh}.items()))

    def _check(self, entries: dict[Path, Tensor]) -> None:
        needed: list[Path] = [TRAJ_IDS, DONE, REWARD, TERMINATED] if self._by_episode else []
        needed += [path for name in self._stacks for path in ((name,), ("next", name))]
        if missing := [path for path in needed if path not in entries]:
            raise InputError(f"This replay needs the entries {missing}, and the data lacks them.")
        for name, stack in self._stacks.items():
            if stack > 1 and entries[name,].shape[1] != stack:
                raise InputError(
                    f"{name} is {tuple(entries[name,].shape[1:])}, not {stack} frames."
                )
        if self.tensors and (odd := sorted(entries.keys() ^ self.tensors.keys())):
            raise InputError(f"These transitions and the stored ones differ in the keys {odd}.")
        for path, column in self.tensors.items():
            if self._pool_of(path) is None and entries[path].shape[1:] != column.shape[1:]:
                raise InputError(f"The entry {path} has another shape than the stored one.")

    def _check_continuity(self, entries: dict[Path, Tensor]) -> None:
        """Steps that continue a stored episode must start where it left off."""
        flags = ("done", "terminated", "truncated", INSTRUCTION)
        observed = [p for p in entries if ("next", *p) in entries and p[-1] not in flags]
        ids, rows = np.unique(_host(entries[TRAJ_IDS]), return_index=True)
        newest = self.episodes.newest(ids)
        if not observed or (newest < 0).all():
            return
        path = max(observed, key=lambda path: entries[path][0].numel())
        left_off = self.read(("next", *path), newest[newest >= 0])
        if not torch.equal(entries[path][rows[newest >= 0]].to(left_off), left_off):
            raise InputError(
                "These steps have the traj_ids of a stored episode, but do not continue it. If "
                "they come from another collector, add an offset to their traj_ids."
            )

    def _allocate(self, entries: Mapping[Path, Tensor]) -> None:
        # Sorted, so that batches have one layout before and after a resume.
        self.tensors = {
            path: self._allocator.empty((self.capacity, *value.shape[1:]), value.dtype)
            for path, value in sorted(entries.items())
        }

    def _oldest(self, name: str) -> int:
        kept = torch.ones(self.capacity, dtype=torch.bool)
        kept[self.size :] = kept[self._overwriting] = False
        ids = [self.tensors[path].cpu()[kept] for path in ((name,), ("next", name)) if kept.any()]
        return min((int(each.min()) for each in ids), default=2**62)

    def _pool_of(self, path: Path) -> FramePool | None:
        return self._pools.get(path[-1]) if path[:-1] in ((), ("next",)) else None

    def index(self, slots: np.ndarray) -> Tensor:
        flat = torch.from_numpy(np.ascontiguousarray(slots).reshape(-1))
        return flat.to(self._allocator.device, non_blocking=True)

    def read(self, path: Path, slots: np.ndarray | Tensor) -> Tensor:
        """The entry at `slots`: an array of any shape, or the result of `index`."""
        if isinstance(slots, np.ndarray):
            return self.read(path, self.index(slots)).unflatten(0, slots.shape)
        column = self.tensors[path]
        if path in self._padded:
            column = column[:, : self._longest_instruction]
        pool, values = self._pool_of(path), column.index_select(0, slots)
        return values if pool is None else pool.get(values)

    def state_dict(self) -> dict[str, Any]:
        """Views of the filled rows, not copies."""
        return {
            "capacity": self.capacity,
            "size": self.size,
            "head": self.head,
            "columns": [[list(path), column[: self.size]] for path, column in self.tensors.items()],
            "longest_instruction": self._longest_instruction,
            "frames": {name: pool.state_dict() for name, pool in self._pools.items()},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["capacity"] != self.capacity or state["frames"].keys() != self._pools.keys():
            raise InputError("The stored replay has another capacity, or stores other frames once.")
        self.clear()
        columns = {tuple(path): rows for path, rows in state["columns"]}
        self._allocate(columns)
        for path, rows in columns.items():
            self.tensors[path][: len(rows)] = rows
        for name, pool in self._pools.items():
            pool.load_state_dict(state["frames"][name])
        self.size, self.head = state["size"], state["head"]
        self._longest_instruction = state["longest_instruction"]
        if self._by_episode and self.size:
            order = np.roll(np.arange(self.size), -self.head)
            self.episodes.add(order, _host(columns[TRAJ_IDS])[order], _host(columns[DONE])[order])


def _host(values: Tensor) -> np.ndarray:
    return values.cpu().numpy().reshape(-1)


def _is_optional(path: Path, known: set[Path]) -> bool:
    """An entry of info that has a flag, that flag, or a mask that earlier steps did without."""
    if path in ((ACTION_MASK,), ("next", ACTION_MASK)):
        return True
    name = path[-1].removeprefix("_")
    return path[:2] == ("next", "info") and {(*path[:-1], name), (*path[:-1], f"_{name}")} <= known


def _holds(column: torch.dtype, values: torch.dtype) -> bool:
    return (
        column == values
        or column.is_floating_point
        or torch.promote_types(column, values) == column
    )
