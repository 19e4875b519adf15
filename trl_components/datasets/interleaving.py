"""Rows of several environments that took turns."""

from collections.abc import Sequence
from hashlib import blake2b

import numpy as np

from trl_components.datasets.arrays import differing, pieces
from trl_components.datasets.mistakes import Pair
from trl_components.errors import InputError

_SLOW = 0.3
"""In deviations. From one independent draw to another, a number changes by about 1.1."""
_MOST_COPIES, _ROWS_COMPARED, _NUMBERS_COMPARED, _LAGS_TRIED = 4_096, 256, 32, 256


def order_by_environment(observed: Sequence[Pair], last: np.ndarray) -> np.ndarray | None:
    """If N environments took turns, the order that puts each one's steps together."""
    if not (rows := np.flatnonzero(~last[: min(_ROWS_COMPARED, len(last) // 2)])).size:
        return None

    def leads_to(rows: np.ndarray, later: np.ndarray) -> np.ndarray:
        return ~np.any([differing(after[rows], now[later]) for now, after in observed], 0)

    if leads_to(rows, rows + 1).mean() > 0.5:
        return None
    lags = np.arange(2, min(_MOST_COPIES, len(last) // 2) + 1)
    is_next = [
        leads_to(np.full_like(lags[x], rows[0]), rows[0] + lags[x]) for x in pieces(len(lags))
    ]
    for count in lags[np.concatenate([np.zeros(0, bool), *is_next])][:_LAGS_TRIED]:
        if leads_to(rows, rows + count).mean() > 0.9:
            is_apart = [differing(after[:-count], now[count:]) for now, after in observed]
            is_even = not (np.any(is_apart, 0) & ~last[:-count]).any()
            if is_even or (order := _order_by_chains(observed, last)) is None:
                return np.argsort(np.arange(len(last)) % count, kind="stable")
            return order
    return _order_by_chains(observed, last)


def _order_by_chains(observed: Sequence[Pair], last: np.ndarray) -> np.ndarray | None:
    """For uneven turns, if nearly every step leads to exactly one row, and that comes later."""
    now, after = (_hashes([pair[side] for pair in observed]) for side in (0, 1))
    known, places, counts = np.unique(now, return_index=True, return_counts=True)
    found = np.searchsorted(known, after).clip(max=len(known) - 1)
    rows, following = np.arange(len(last)), places[found]
    is_linked = (known[found] == after) & (counts[found] == 1) & (following > rows)
    if is_linked[~last].mean() <= 0.9:
        return None
    first = rows.copy()
    first[following[is_linked]] = rows[is_linked]
    while (first != (earlier := first[first])).any():
        first = earlier
    return np.argsort(first, kind="stable")


def _hashes(entries: Sequence[np.ndarray]) -> np.ndarray:
    """One for each row. A collision costs a link at most, since breaks are found afterwards."""
    rows = zip(*entries, strict=True)
    digests = (blake2b(b"".join(x.tobytes() for x in row), digest_size=8).digest() for row in rows)
    return np.fromiter(digests, "S8", len(entries[0]))


def check_not_interleaved(observed: Sequence[np.ndarray]) -> None:
    """Refuse the rows of N environments that take turns, where no next observations show it.

    Some number then moves slowly over every Nth row, and none does from row to row. A motion that
    repeats differs: it is as near after many periods, or it is farthest at half of one.
    """
    if not observed or (most := min(_MOST_COPIES, len(observed[0]) // 10)) < 2:
        return
    starts = np.random.default_rng(0).integers(len(observed[0]) - 5 * most, size=_ROWS_COMPARED)
    flat = [x.reshape(len(x), -1) for x in observed]
    flat = [x[:, :: -(-x.shape[1] // _NUMBERS_COMPARED)] for x in flat if x.size]

    def numbers(rows: np.ndarray) -> np.ndarray:
        return np.concatenate([x[rows].astype(np.float32) for x in flat], 1)

    first = numbers(starts)
    # A flag that is seldom set would agree at some distance by chance.
    if not (varies := np.diff(np.sort(first, 0), axis=0).astype(bool).sum(0) >= 4).any():
        return
    spread = first.std(0)[varies]

    def change(lag: int) -> np.ndarray:
        return np.abs(numbers(starts + lag) - first).mean(0)[varies] / spread

    changes = np.array([change(lag) for lag in range(1, most + 1)])
    if (least := changes.min(1))[0] < _SLOW:
        return
    count = (least <= min(0.6 * least[0], np.sqrt(least[0] * least.min()))).argmax() + 1
    slowest = changes[count - 1].argmin()
    if count == 1 or changes[count - 1, slowest] >= 0.7 * change(5 * count)[slowest]:
        return
    between = changes[: count - 1].mean(1)
    if between.min() > 0.75 * between[(count - 2) // 2]:
        raise InputError(
            f"Each row of observations is nearer to the row {count:,} later than to the next, as "
            f"if {count:,} environments took turns. Save each environment's steps together, with a "
            "timeout at its last, or save next_observations."
        )
