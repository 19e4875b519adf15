"""Where logged episodes end and why, from the flags that other libraries save."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

import numpy as np

from trl_components.datasets.arrays import DONES, OLD_TIMEOUTS, TERMINATED, TIMEOUTS
from trl_components.datasets.reader import Reader
from trl_components.errors import InputError, suggest

Answer = bool | Literal["auto"]

_FEWEST_AT_A_LIMIT, _SHORTEST_LIMIT = 3, 10
"""With less than this, episodes of one length are no sign of a time limit that is not known."""
_FEWEST_AT_A_SHORTER_LIMIT = 8
_NEAR = 3
"""A limit has more episodes than this many lengths below it have together."""
_IN_DISORDER = 0.3
"""If more of the rows than this break off without a mark, episodes have no known lengths."""
_ROUND = 50
"""People cut episodes at its multiples. Pairing each row with the next leaves one step fewer."""


@dataclass
class Endings:
    """Each array has a flag for each row."""

    terminated: np.ndarray
    """No value follows."""
    last: np.ndarray
    """The next row is of another recording. A recording may go on after a termination."""
    timeouts: np.ndarray | None
    """None if no array marks the time limits."""
    doubted: str | None
    """The array behind `terminated`, if it could also mark the time limits."""

    def of(self, rows: np.ndarray | slice) -> "Endings":
        timeouts = None if self.timeouts is None else self.timeouts[rows]
        return Endings(self.terminated[rows], self.last[rows], timeouts, self.doubted)


def read_endings(reader: Reader, names: Collection[str], has_next: bool) -> Endings:
    """The first of these says where values stop, and the others mark the ends of recordings:
    `masks`, Gymnasium's `terminated`, D4RL's `terminals`, and `dones`.
    """
    told, timeouts, dones = (_agreed(reader, names, x) for x in (TERMINATED, TIMEOUTS, DONES))
    if timeouts is None:
        timeouts = _agreed(reader, names, [OLD_TIMEOUTS])
    terminals = _agreed(reader, names, ["terminals"])
    marks = [x for x in (told, terminals, dones, timeouts) if x is not None]
    if "masks" not in names and len(marks) == (timeouts is not None):
        raise InputError(
            f"There is no array 'terminals'.{suggest('terminals', names)} There are {list(names)}."
        )
    shows_cuts = timeouts is not None or dones is not None or len(marks) + ("masks" in names) > 1
    if not (has_next or shows_cuts):
        raise InputError(
            f"There is no array 'timeouts'.{suggest('timeouts', names)} Without "
            "next_observations, only it shows where a time limit cut an episode. If none did, "
            "save it as zeros."
        )
    is_compact = "valids" in names and "masks" in names and not has_next
    if "valids" in names and not is_compact and not reader.flags("valids").all():
        raise InputError(
            "valids marks some rows as invalid, and is read only in OGBench's compact layout. "
            "Leave those rows out."
        )
    if "masks" in names:
        terminated, name = ~reader.flags("masks"), "masks"
        is_odd = np.zeros_like(terminated) if told is None else told != terminated
        if terminals is not None and timeouts is not None:  # Then terminals marks no time limits.
            is_odd |= (terminals != terminated) & ~timeouts
        if (odd := np.flatnonzero(is_odd)).size:
            raise InputError(
                f"masks must be 0 just where the task has terminated, and is not in row {odd[0]}. "
                "If it means something else, save it under another name."
            )
        last = np.any(marks, 0) if marks else terminated.copy()
        if is_compact:  # OGBench keeps a last observation as a row.
            last = ~reader.flags("valids")
            terminated &= ~last
        stops_at_timeouts = timeouts is not None and told is None and terminated[timeouts].all()
        is_doubted = (last == terminated).all() or stops_at_timeouts
        return Endings(terminated, last, timeouts, name if is_doubted else None)
    name = next(x for x in (*TERMINATED, "terminals", *DONES) if x in names)
    terminated, last = marks[0], np.any(marks, 0)
    if name in DONES and timeouts is not None:  # As Stable-Baselines3 reads its own buffer.
        terminated = terminated & ~timeouts
    is_plain = name in TERMINATED and timeouts is not None
    return Endings(terminated, last, timeouts, None if is_plain else name)


def _agreed(reader: Reader, names: Collection[str], usual: Collection[str]) -> np.ndarray | None:
    """The flags that go by any of the `usual` names."""
    found = {name: reader.flags(name) for name in usual if name in names}
    for name, flags in list(found.items())[1:]:
        first = next(iter(found))
        if (odd := np.flatnonzero(flags != found[first])).size:
            raise InputError(f"{first} and {name} mean the same, and differ in row {odd[0]}.")
    return next(iter(found.values()), None)


def steps_so_far(ends: np.ndarray) -> np.ndarray:
    """Each row's number in its episode, from 1."""
    rows = np.arange(1, len(ends) + 1)
    return rows - np.append(0, np.maximum.accumulate(np.where(ends, rows, 0))[:-1])


def settle_time_limits(
    endings: Endings, ends: np.ndarray, limit: int | None, is_terminal: Answer
) -> None:
    """A time limit that is saved as a termination looks just like a task of a fixed length.

    `ends` has the ends of recordings, marked or not.
    """
    if is_terminal is True or (is_terminal == "auto" and endings.doubted is None):
        return
    terminated, timeouts, steps = endings.terminated, endings.timeouts, steps_so_far(ends)
    counts = np.bincount(steps[ends], minlength=2)
    longest = len(counts) - 1
    # A limit shows as a heap of episodes at the greatest length. Where the task ends some of them
    # just in time, as many end a step sooner.
    is_heap = counts[-1] > counts[-2]
    if timeouts is not None and timeouts[:-1].any():
        at_limit, where = timeouts, "at every timeout"
        is_evident = timeouts.sum() > 1 and (
            is_heap or not timeouts[ends & (steps == longest)].any()
        )
    elif (ends & ~endings.last)[:-1].sum() > _IN_DISORDER * len(ends):
        if terminated.any() and (timeouts is None or is_terminal is False):
            raise InputError(
                "The rows are not in the order of their episodes, so nothing shows which of the "
                "terminal ones are only time limits. Save those as timeouts. If there are none, "
                "set data.limit_is_terminal=true."
            )
        return
    else:
        stands_out = counts[-1] == counts.max() or counts[-1] > counts[-1 - _NEAR : -1].sum()
        most, is_round = counts[-1] * stands_out, longest % _ROUND in (0, _ROUND - 1)
        is_limit = longest == limit or most > 1 or (is_round and limit is None)
        at_limit = ends & (steps == longest) & is_limit
        where = f"wherever an episode reaches {longest:,} steps, which "
        if longest == limit:
            is_evident = is_heap or timeouts is None
            where += "is the environment's time limit"
        else:
            is_large = longest >= _SHORTEST_LIMIT and most >= _FEWEST_AT_A_LIMIT - is_round
            if limit is not None and longest < limit:  # Then the task may just take that long.
                is_large &= longest == limit - 1 or is_round
            # Timeouts that are never set may only fill the place.
            is_evident = is_large and (timeouts is None or is_round)
            where += "looks like a time limit"
        if timeouts is None and (shorter := _shorter_limits(counts)):
            if not (is_evident and terminated[:-1][at_limit[:-1]].all()):
                at_limit, is_evident = at_limit & is_evident, True
                where = f"wherever an episode ends after {shorter[0]:,} steps, as at a time limit"
            at_limit |= ends & np.isin(steps, shorter)
    if is_terminal is False:
        endings.terminated = terminated & ~at_limit
    elif is_evident and terminated[at_limit].any() and terminated[:-1][at_limit[:-1]].all():
        raise InputError(
            f"{endings.doubted} says that no value follows {where}. If time only ran out there, "
            "set data.limit_is_terminal=false. If the task itself ends there, set it to true."
        )


def _shorter_limits(counts: np.ndarray) -> list[int]:
    """Round lengths below the greatest at which episodes pile up, as in logs that were joined."""
    return [
        length
        for length in range(_SHORTEST_LIMIT, len(counts) - 1)
        if length % _ROUND in (0, _ROUND - 1)
        and counts[length] >= _FEWEST_AT_A_SHORTER_LIMIT
        and counts[length] > 2 / 3 * counts[length - _NEAR : length + _NEAR + 1].sum()
    ]
