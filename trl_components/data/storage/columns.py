"""The tensors of a replay ring."""

from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from trl_components.data.storage.allocation import Allocator
from trl_components.data.storage.episode_index import EpisodeIndex
from trl_components.data.storage.frames import FramePool
from trl_components.data.storage.links import Links
from trl_components.errors import InputError
from trl_components.spaces import ACTION_MASK, INSTRUCTION, IS_INIT, Key
from trl_components.tensordicts import moved, path_of

Path = tuple[str, ...]
Draw = Callable[[int], np.ndarray]
"""Gives that many uniform numbers from the buffer's generator."""

TRAJ_IDS, DONE = ("collector", "traj_ids"), ("next", "done")
REWARD, TERMINATED = ("next", "reward"), ("next", "terminated")
_COMPARED_AT_ONCE = 2**22


class Columns:
    """One tensor for each entry. Images named in `frames` are held as ids into a `FramePool`.

    `order` says what follows the steps of episodes: an `EpisodeIndex`, on the host, or `Links`.
    """

    def __init__(
        self,
        capacity: int,
        allocator: Allocator,
        frames: Mapping[Key, int],
        order: Literal["index", "links"] | None,
        padded: str | None,
    ) -> None:
        self.capacity, self._allocator, self._stacks = capacity, allocator, dict(frames)
        self._order = order
        self._padded = {(padded,), ("next", padded)}
        self.tensors: dict[Path, Tensor] = {}
        self.clear()

    def clear(self) -> None:
        self.size = self.head = 0
        self.episodes = EpisodeIndex(self.capacity if self._order == "index" else 0)
        self.links = (
            Links(self.capacity, self._allocator.device) if self._order == "links" else None
        )
        # On the host, the oldest frame that each slot holds.
        self._frame_ids = {name: np.zeros(self.capacity, np.int64) for name in self._stacks}
        self._longest_instruction = 1
        self._latest: tuple[np.ndarray, dict[Path, Tensor]] = np.zeros(0, np.int64), {}
        self._pools = {
            name: FramePool(self.capacity, self._allocator, lambda name=name: self._oldest(name))  # type: ignore[misc]
            for name in self._stacks
        }

    @property
    def nbytes(self) -> int:
        pools = [pool.frames for pool in self._pools.values()]
        return sum(tensor.nbytes for tensor in (*self.tensors.values(), *pools))

    def place(self) -> Hashable | None:
        addresses = tuple(map(Tensor.data_ptr, self.tensors.values()))
        return None if self._pools else (self.links, self._longest_instruction, addresses)

    def write(self, slots: np.ndarray, entries: dict[Path, Tensor], adopt: bool = False) -> None:
        """With `adopt`, tensors that fill all the slots may become the columns, uncopied."""
        self._align(entries)
        self._check(entries)
        if self._order == "index" and _before_gaps(entries).any():
            raise InputError(
                "Some of these steps do not start where the one before them in their episode left "
                "off. n-step returns, hindsight and windows need consecutive steps. If you leave "
                "rows out, mark the row before each gap as truncated and done."
            )
        if self._order == "index" and self.size and len(slots) < self.capacity:
            self._check_continuity(entries)
        if self._order == "index" and self._allocator.device.type != "cpu" and not adopt:
            self._latest = slots, dict(entries)
        where = self.index(slots)
        if self.links is not None:
            self._link(self.links, where, entries)
        self._overwriting = slots
        for name, stack in self._stacks.items():
            now, after = _sides(name)
            images = torch.stack([entries[now], entries[after]], 1)
            ids = self._pools[name].add(images.flatten(0, 1 if stack == 1 else 2))
            shape = (len(slots), 2) if stack == 1 else (len(slots), 2, stack)
            entries[now], entries[after] = ids.view(shape).unbind(1)
            self._frame_ids[name][slots] = ids.view(len(slots), -1).amin(1).numpy()
        if not self.tensors:
            self._allocate(entries, adopt and len(slots) == self.capacity)
        for path, column in self.tensors.items():
            values = entries[path]
            if values.dtype != column.dtype:
                column = self._widened(path, values.dtype)
                values = values.to(column.dtype)
            if values is not column:
                values = values.detach() if values.requires_grad else values
                column.index_copy_(0, where, moved(values, column.device))
            if path in self._padded:
                self.note_instructions(values)
        self.size = max(self.size, int(slots.max()) + 1)
        if self._order == "index":
            self.episodes.add(slots, _host(entries[TRAJ_IDS]), _host(entries[DONE]))

    def _widened(self, path: Path, dtype: torch.dtype) -> Tensor:
        """The column, able to hold `dtype`. Say, of an info entry that was an integer until now."""
        column = self.tensors[path]
        if (
            not column.is_floating_point()
            and torch.promote_types(column.dtype, dtype) != column.dtype
        ):
            wider = self._allocator.empty(column.shape, torch.promote_types(column.dtype, dtype))
            wider[: self.size] = column[: self.size]
            self.tensors[path] = wider
        return self.tensors[path]

    def _link(self, links: Links, slots: Tensor, entries: dict[Path, Tensor]) -> None:
        """A step that does not start where its stored episode left off is not linked to it."""
        ids, done = (moved(entries[path], slots.device).reshape(-1) for path in (TRAJ_IDS, DONE))
        continues = torch.zeros_like(done)
        if self.size:
            newest = links.newest(ids)
            continues = (self.read(TRAJ_IDS, newest).view(-1) == ids) & ~self.read(
                DONE, newest
            ).view(-1)
            if path := _telling(entries):
                same = self.read(("next", *path), newest) == moved(entries[path], slots.device)
                continues &= same.reshape(len(ids), -1).all(1)
        links.add(slots, ids, done | moved(_before_gaps(entries), slots.device), continues)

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
        needed: list[Path] = [TRAJ_IDS, DONE, REWARD, TERMINATED] if self._order else []
        needed += [path for name in self._stacks for path in _sides(name)]
        if missing := [path for path in needed if path not in entries]:
            raise InputError(f"This replay needs the entries {missing}, and the data lacks them.")
        for name, stack in self._stacks.items():
            if stack > 1 and entries[path_of(name)].shape[1] != stack:
                raise InputError(
                    f"{name} is {tuple(entries[path_of(name)].shape[1:])}, not {stack} frames."
                )
        if self.tensors and (odd := sorted(entries.keys() ^ self.tensors.keys())):
            raise InputError(f"These transitions and the stored ones differ in the keys {odd}.")
        for path, column in self.tensors.items():
            if self._pool_of(path) is None and entries[path].shape[1:] != column.shape[1:]:
                raise InputError(f"The entry {path} has another shape than the stored one.")

    def _check_continuity(self, entries: dict[Path, Tensor]) -> None:
        """Steps that continue a stored episode must start where it left off."""
        ids, rows = np.unique(_host(entries[TRAJ_IDS]), return_index=True)
        newest, path = self.episodes.newest(ids), _telling(entries)
        is_checked = newest >= 0
        if path is None or not is_checked.any():
            return
        if self._allocator.device.type == "cpu":
            left_off = self.read(("next", *path), newest[is_checked])
        else:  # Reading would wait, so only the episodes of the latest write are checked.
            slots, written = self._latest
            is_checked &= np.isin(newest, slots)
            places = torch.from_numpy((newest[is_checked] - slots[:1]) % self.capacity)
            left_off = written.get(("next", *path), entries[path]).cpu()[places]
        if not torch.equal(entries[path].cpu()[rows[is_checked]].to(left_off), left_off):
            raise InputError(
                "These steps have the traj_ids of a stored episode, but do not continue it. If "
                "they come from another collector, add an offset to their traj_ids."
            )

    def _allocate(self, entries: Mapping[Path, Tensor], adopt: bool = False) -> None:
        # Sorted, so that batches have one layout before and after a resume.
        self.tensors = {
            path: value
            if adopt and value.device == self._allocator.device and value.is_contiguous()
            else self._allocator.empty((self.capacity, *value.shape[1:]), value.dtype)
            for path, value in sorted(entries.items())
        }

    def _oldest(self, name: Key) -> int:
        kept = np.ones(self.capacity, bool)
        kept[self.size :] = kept[self._overwriting] = False
        return int(self._frame_ids[name][kept].min(initial=2**62))

    def _pool_of(self, path: Path) -> FramePool | None:
        path = path[1:] if path[0] == "next" else path
        return self._pools.get(path[0] if len(path) == 1 else path)

    def index(self, slots: np.ndarray) -> Tensor:
        flat = torch.from_numpy(np.ascontiguousarray(slots).reshape(-1))
        return moved(flat, self._allocator.device)

    def read(self, path: Path, slots: np.ndarray | Tensor) -> Tensor:
        """The entry at `slots`: an array of any shape, or the result of `index`."""
        if isinstance(slots, np.ndarray):
            return self.read(path, self.index(slots)).unflatten(0, slots.shape)
        column = self.tensors[path]
        if path in self._padded:
            column = column[:, : self._longest_instruction]
        values = column.index_select(0, slots)
        pool = self._pools and self._pool_of(path)
        return pool.get(values) if pool else values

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
        if state["capacity"] != self.capacity or state["frames"].keys() - self._pools.keys():
            raise InputError("The stored replay has another capacity, or stores other frames once.")
        self._stacks = {name: x for name, x in self._stacks.items() if name in state["frames"]}
        self.clear()
        columns = {tuple(path): rows for path, rows in state["columns"]}
        self._allocate(columns)
        for path, rows in columns.items():
            self.tensors[path][: len(rows)] = rows
        for name, pool in self._pools.items():
            pool.load_state_dict(state["frames"][name])
        self.size, self.head = state["size"], state["head"]
        self._longest_instruction = state["longest_instruction"]
        if not self.size:
            return
        for name, oldest in self._frame_ids.items():
            both = torch.stack([columns[path] for path in _sides(name)], 1)
            oldest[: self.size] = _host(both.reshape(self.size, -1).amin(1))
        order = np.roll(np.arange(self.size), -self.head)
        if self._order == "index":
            self.episodes.add(order, _host(columns[TRAJ_IDS])[order], _host(columns[DONE])[order])
        elif self.links is not None:
            slots = self.index(order)
            ids, done = (self.read(path, slots).view(-1) for path in (TRAJ_IDS, DONE))
            gaps = _before_gaps(self.tensors, slots)
            self.links.add(slots, ids, done | gaps, torch.zeros_like(done))


def _before_gaps(entries: Mapping[Path, Tensor], rows: Tensor | None = None) -> Tensor:
    """Which of `rows`, in the order of time, lead elsewhere than to their episode's next one."""
    ids, done = (entries[path].reshape(-1) for path in (TRAJ_IDS, DONE))
    rows = torch.arange(len(ids), device=ids.device) if rows is None else rows
    gaps = torch.zeros_like(rows, dtype=torch.bool)
    if (path := _telling(entries)) is None or len(rows) < 2:
        return gaps
    order = ids[rows].argsort(stable=True)
    count = max(1, _COMPARED_AT_ONCE // max(1, entries[path][0].numel()))
    for places, next_places in zip(order[:-1].split(count), order[1:].split(count), strict=True):
        this, following = rows[places], rows[next_places]
        differs = entries["next", *path][this] != entries[path][following]
        goes_on = (ids[this] == ids[following]) & done[this].logical_not()
        gaps[places] = goes_on & differs.reshape(len(this), -1).any(1)
    return gaps


def _sides(key: Key) -> tuple[Path, Path]:
    return path_of(key), ("next", *path_of(key))


def _host(values: Tensor) -> np.ndarray:
    return values.cpu().numpy().reshape(-1)


def _is_optional(path: Path, known: set[Path]) -> bool:
    """An entry of info that has a flag, that flag, or a mask that earlier steps did without."""
    if path in ((ACTION_MASK,), ("next", ACTION_MASK)):
        return True
    name = path[-1].removeprefix("_")
    return path[:2] == ("next", "info") and {(*path[:-1], name), (*path[:-1], f"_{name}")} <= known


def observed_paths(paths: Collection[Path]) -> list[Path]:
    """Those that a step has both before and after."""
    flags = ("done", "terminated", "truncated", IS_INIT)
    return [path for path in paths if ("next", *path) in paths and path[-1] not in flags]


def _telling(entries: Mapping[Path, Tensor]) -> Path | None:
    """The entry that best tells one observation from another."""
    paths = [path for path in observed_paths(entries) if path[-1] not in (INSTRUCTION, ACTION_MASK)]
    return max(paths, key=lambda path: entries[path].shape[1:].numel(), default=None)
