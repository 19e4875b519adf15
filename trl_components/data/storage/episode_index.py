"""Finding the other steps of a stored step's episode, in constant time."""

import numpy as np


class EpisodeIndex:
    """Maps (episode, step number) to a storage slot, however episodes were interleaved.

    Each episode owns a block of one arena, in which its slots stand in order. An episode that
    outgrows its block moves to one twice the size. When the arena is used up, it is rebuilt from
    the steps still stored. The oldest steps must be the first to be overwritten.
    """

    # For each episode: step s is at arena[base + s], steps first to end are stored, and its block
    # has room up to step limit.
    _base: np.ndarray
    _first: np.ndarray
    _end: np.ndarray
    _limit: np.ndarray

    def __init__(self, capacity: int) -> None:
        self._episode = np.full(capacity, -1, np.int64)
        self._step = np.zeros(capacity, np.int64)
        self._open: dict[int, int] = {}
        self._rebuild(0)

    def add(self, slots: np.ndarray, traj_ids: np.ndarray, done: np.ndarray) -> None:
        """Record new steps. Those of one trajectory must come in the order of time."""
        old = slots[self._episode[slots] >= 0]
        np.maximum.at(self._first, self._episode[old], self._step[old] + 1)
        self._episode[old] = -1
        order = np.argsort(traj_ids, kind="stable")
        slots, traj_ids, done = slots[order], traj_ids[order], done[order]
        ends = np.flatnonzero(np.append((traj_ids[1:] != traj_ids[:-1]) | done[:-1], True)) + 1
        for start, end in zip([0, *ends[:-1]], ends, strict=True):
            self._append(int(traj_ids[start]), slots[start:end], bool(done[end - 1]))

    def newest(self, traj_ids: np.ndarray) -> np.ndarray:
        """The slot of each trajectory's latest step, or -1 unless it is open and still stored."""
        slots = np.full(len(traj_ids), -1)
        for position, episode in enumerate(map(self._open.get, traj_ids.tolist())):
            if episode is not None and self._end[episode] > self._first[episode]:
                slots[position] = self._arena[self._base[episode] + self._end[episode] - 1]
        return slots

    def extent(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """How many stored steps of its episode come before each slot, and how many after."""
        episode, step = self._episode[slots], self._step[slots]
        return step - self._first[episode], self._end[episode] - 1 - step

    def shift(self, slots: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """The slots `offsets` steps later. They must lie within `extent`."""
        return self._arena[self._base[self._episode[slots]] + self._step[slots] + offsets]

    def _append(self, traj_id: int, slots: np.ndarray, done: bool) -> None:
        known = self._open.get(traj_id)
        length = len(slots) + (0 if known is None else self._end[known] - self._first[known])
        fits = known is not None and self._end[known] + len(slots) <= self._limit[known]
        room = 0 if fits else length if done else 2 * length
        if self._used + room > len(self._arena) or self._episodes == len(self._base):
            room = 2 * length
            self._rebuild(room)
        episode = self._open.get(traj_id)
        if episode is None:
            episode = self._open[traj_id] = self._episodes
            self._episodes += 1
        first, end = self._first[episode], self._end[episode]
        if room:
            kept = self._arena[self._base[episode] + first : self._base[episode] + end]
            self._arena[self._used : self._used + len(kept)] = kept
            self._base[episode], self._limit[episode] = self._used - first, first + room
            self._used += room
        steps = np.arange(end, end + len(slots))
        self._arena[self._base[episode] + steps] = slots
        self._episode[slots], self._step[slots] = episode, steps
        self._end[episode] += len(slots)
        if done:
            del self._open[traj_id]

    def _rebuild(self, room: int) -> None:
        slots = np.flatnonzero(self._episode >= 0)
        old, episode, lengths = np.unique(
            self._episode[slots], return_inverse=True, return_counts=True
        )
        self._episode[slots], self._episodes, self._used = episode, len(old), len(slots)
        renumbered = dict(zip(old.tolist(), range(len(old)), strict=True))
        self._open = {t: renumbered[e] for t, e in self._open.items() if e in renumbered}
        first = self._first[old] if len(old) else lengths
        self._base, self._first, self._end, self._limit = np.zeros(
            (4, 2 * len(old) + 256), np.int64
        )
        live = slice(len(old))
        self._first[live], self._base[live] = first, np.cumsum(lengths) - lengths - first
        self._end[live] = self._limit[live] = first + lengths
        self._arena = np.zeros(2 * len(slots) + room + 1024, np.int64)
        self._arena[self._base[episode] + self._step[slots]] = slots
