"""Mistakes in saving arrays, which leave each number plausible on its own."""

import warnings
from collections.abc import Sequence

import numpy as np

from trl_components.datasets.arrays import SIDES, Arrays, breaks, differing, pieces
from trl_components.datasets.endings import Endings, steps_so_far
from trl_components.errors import InputError

Pair = tuple[np.ndarray, np.ndarray]
"""An entry of the observations, now and next."""

_FEWEST_RESETS, _ROWS_FOR_LATE_FLAGS = 3, 50_000
_DEVIATIONS = 4
"""Two counts that differ by this many standard deviations do not do so by chance."""


def check_filled(arrays: Arrays, endings: Endings) -> None:
    """Refuse rows that were allocated and never written. Real steps can be all zeros too."""
    is_marked = endings.last.copy()
    if endings.doubted == "masks":  # Its zeros are no marks.
        is_marked[:] = False
    held = {n: x for n, x in arrays.items() if n.split("/")[0] in (*SIDES, "actions", "rewards")}
    if any(x.shape[:1] != is_marked.shape for x in held.values()) or not held:
        return  # Reading them says what is wrong.
    is_blank = _zero_rows(list(held.values()), np.append(~is_marked[:-1], True))
    starts, stops = np.flatnonzero(np.diff(is_blank, prepend=False, append=False)).reshape(-1, 2).T
    if not len(starts):
        return
    lengths, total = stops - starts, len(is_blank)
    at_end = stops == total
    if at_end[-1] and lengths[-1] > max(1, 2 * lengths[:-1].max(initial=0)):
        real = starts[-1]
        raise InputError(
            f"Only the first {real:,} of its {total:,} rows are real. The rest are all zeros, as "
            f"in a buffer that was never filled. Save x[:{real}] of each array."
        )
    if any(name.startswith("next_") for name in held) and not at_end.all():
        # A real step to an observation of zeros is followed by a step from it.
        observed = [x for name, x in held.items() if name.startswith("observations")]
        goes_on = _zero_rows(observed, np.roll(is_blank, 1))[stops % total]
        follows_end = np.append(True, is_marked)[starts]
        if ((follows_end & ~goes_on) | at_end).all() and lengths.max() > 1:
            raise InputError(
                f"Only {total - lengths.sum():,} of its {total:,} rows are real. The others, first "
                f"row {starts[0]}, are all zeros and pad the episodes. Leave them out."
            )


def check_not_shifted(actions: np.ndarray, rewards: np.ndarray, last: np.ndarray) -> None:
    """Refuse rows that hold the action and the reward which led to their observation."""
    is_first = np.append(True, last[:-1])
    if actions.dtype.kind != "f" or is_first.sum() < _FEWEST_RESETS or rewards[is_first].any():
        return
    is_idle = _zero_rows([actions], np.ones_like(is_first))
    if (
        is_idle[is_first].all()
        and is_idle[~is_first].sum() < is_first.sum() / 2 < (~is_first).sum()
    ):
        raise InputError(
            "Each episode begins with an action and a reward of zero, as if a row held those that "
            "led to its observation. A row must hold the action that was taken from its "
            "observation, and that action's reward. If it does, save next_observations too."
        )


def check_not_late(observed: Sequence[Pair], is_break: np.ndarray, last: np.ndarray) -> None:
    """Refuse flags that stand on the next episode's first row, as in CleanRL's PPO."""
    rows = slice(min(len(is_break) - 1, _ROWS_FOR_LATE_FLAGS))
    marked = last[rows] & (np.arange(rows.stop) > 0)
    before, is_break = np.roll(marked, -1), is_break[rows]
    if not observed or marked.sum() < _FEWEST_RESETS or (marked & before).any():
        return
    pairs = [(now[rows], after[rows]) for now, after in observed]
    is_reset = is_break if is_break.any() else _jumps(pairs, ~(marked | before))
    if is_reset[before].mean() > 0.5 and not is_reset[marked].any():
        raise InputError(
            "The observation starts anew one row before each flag that ends an episode, and not "
            "after it. A flag must stand on its episode's last step, so move them one row earlier."
        )


def _zero_rows(arrays: Sequence[np.ndarray], among: np.ndarray) -> np.ndarray:
    for array in sorted(arrays, key=np.size):
        for rows in pieces(len(among)):
            if among[rows].any():
                is_zero = array[rows] == np.zeros((), array.dtype)
                among[rows] &= is_zero.all(tuple(range(1, array.ndim)))
    return among


def check_order(observed: dict[str, Pair], is_break: np.ndarray, last: np.ndarray) -> None:
    """Refuse next observations that are not the next. Rows in no order at all are allowed."""
    goes_on = np.append(~last[:-1], False)
    if (unmarked := (is_break & goes_on).sum()) < 2:
        return
    backwards = breaks((after, now) for now, after in observed.values())
    if 2 * (backwards & goes_on).sum() < unmarked:
        raise InputError(
            "Each row's next_observations is the observations of the row before. The two arrays "
            "are swapped, or the rows are in reverse order."
        )
    still = [name for name, pair in observed.items() if not differing(*pair)[goes_on].any()]
    if moving := [pair for name, pair in observed.items() if name not in still]:
        # A goal stays the same over a step, and changes from row to row if those are shuffled.
        in_order = goes_on & ~breaks(moving)
        goes_on = in_order if 2 * in_order.sum() > goes_on.sum() else np.zeros_like(goes_on)
    for name in still:
        if 10 * (breaks([observed[name]]) & goes_on).sum() > goes_on.sum():
            raise InputError(
                f"next_{name} equals {name} in every row, though it changes from row to row. If "
                "the environment reuses its array, copy the observation before the step. If it "
                "changes only between episodes, mark their ends in timeouts."
            )


def find_resets(
    observed: Sequence[Pair], is_break: np.ndarray, endings: Endings, limit: int | None
) -> np.ndarray:
    """The rows whose next observation is the first of the following episode.

    Autoreset and `next_observations = observations[1:]` both lose an episode's last one.
    """
    is_cut, none = endings.last & ~endings.terminated, np.zeros_like(is_break)
    suspects = np.append(is_cut[:-1], False)
    if not (is_marked := suspects.any()) and limit is not None:
        suspects = (steps_so_far(endings.last | is_break) % limit == 0) & ~endings.last & ~is_break
    usual, suspects = ~(suspects | endings.last), _going_on(suspects, is_break)
    if suspects.sum() < 2:
        return none
    jumps = _jumps(observed, usual, clocks=False)
    if suspects.sum() >= _FEWEST_RESETS and jumps[suspects].mean() > 0.5:
        lost = suspects | (is_cut & jumps)  # Also where an environment's recording ends.
        warnings.warn(
            f"{lost.sum():,} steps at time limits are left out. The observation jumps in them, as "
            "if next_observations held the start of the following episode.",
            stacklevel=1,
        )
        return lost
    if is_marked:
        warnings.warn(
            "At every timeout, next_observations holds the first observation of the following "
            "episode. If that comes from a reset, the step bootstraps from the wrong state. Save "
            "the episode's last observation there. If a vector environment spent the row after it "
            "on the reset, leave that row out.",
            stacklevel=1,
        )
    return none


def find_idle_steps(
    observed: Sequence[Pair], rewards: np.ndarray, is_break: np.ndarray, endings: Endings
) -> np.ndarray:
    """The rows that a vector environment spends on a reset, by Gymnasium's default.

    Each leads from an episode's last observation to the next one's first, and pays nothing.
    """
    suspects, jumps, is_odd = _after_ends(observed, rewards, is_break, endings)
    return suspects & (jumps or is_odd)


def keeps_last_observations(
    observed: Sequence[np.ndarray], rewards: np.ndarray, endings: Endings
) -> bool:
    """As `find_idle_steps`, without next observations: whether such a row follows each end."""
    pairs, no_breaks = [(x[:-1], x[1:]) for x in observed], np.zeros(len(rewards) - 1, bool)
    _, jumps, is_odd = _after_ends(pairs, rewards[:-1], no_breaks, endings.of(slice(-1)))
    if is_odd and not jumps:
        raise InputError(
            "Only the rows after the episodes' ends pay nothing. They may be first steps, or steps "
            "that a vector environment spent on resets. Save next_observations, which tell."
        )
    return jumps


def _after_ends(
    observed: Sequence[Pair], rewards: np.ndarray, is_break: np.ndarray, endings: Endings
) -> tuple[np.ndarray, bool, bool]:
    """Those rows, whether the observation jumps in them, and whether only they pay nothing."""
    ends = np.append((endings.last | endings.terminated)[:-1], False)
    every, ends = ends, _going_on(ends, is_break)
    suspects = np.roll(ends, 1)
    if ends.sum() < _FEWEST_RESETS or rewards[suspects].any():
        return suspects, False, False
    if _lead_to_the_start(observed, suspects):
        return suspects, True, False
    jumps = _jumps(observed, ~(suspects | every) & (np.arange(len(ends)) > 0))
    if jumps[0] and not rewards[0]:  # No reset comes before the first row, and it is like them.
        return suspects, False, False
    is_odd = (rewards[~suspects] != 0).all() and jumps[ends].mean() <= 0.5
    return suspects, bool(jumps[suspects].mean() > max(0.5, jumps[ends].mean())), bool(is_odd)


def _lead_to_the_start(observed: Sequence[Pair], among: np.ndarray) -> bool:
    """Whether those rows end in the first observation far more often than they begin in it.

    It shows resets where starts repeat, also in bits and images, whose changes are all alike.
    """
    rows, counts = np.flatnonzero(among), np.zeros(2, int)
    for part in (rows[x] for x in pieces(len(rows))):
        for side in (0, 1):
            unlike = [differing(pair[side][part], pair[0][0 * part]) for pair in observed]
            counts[side] += (~np.any(unlike, 0)).sum()
    begin, end = counts
    return bool(end > 2 * begin and end - begin > _DEVIATIONS * np.sqrt(end + begin))


def _going_on(ends: np.ndarray, is_break: np.ndarray) -> np.ndarray:
    """The `ends` that the next row goes on from, if most are. The others join two environments."""
    joined = ends & ~is_break
    return joined & (2 * joined.sum() > ends.sum())


def _jumps(observed: Sequence[Pair], usual: np.ndarray, clocks: bool = True) -> np.ndarray:
    """The rows in which some number changes by more than it does in any of the `usual` ones.

    A clock changes by the same in all of those, and may wrap round where the task goes on. Without
    `clocks`, one counts only if nothing else moves.
    """
    spans = [_least_and_most(pair, usual) for pair in observed]
    ticking = [least > 0.99 * most for least, most in spans]
    clocks = clocks or not any(most[~x].any() for (_, most), x in zip(spans, ticking, strict=True))
    found = np.zeros_like(usual)
    for pair, (_, most), is_clock in zip(observed, spans, ticking, strict=True):
        bound = 1.01 * (most if clocks else np.where(is_clock, np.inf, most))
        for rows in pieces(len(usual)):
            found[rows] |= (_change(pair, rows) > bound).any(1)
    return found


def _least_and_most(pair: Pair, among: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of each number's changes."""
    least, most = (np.full(pair[0][0].size, x, np.float32) for x in (np.inf, 0))
    for rows in pieces(len(among)):
        changes = _change(pair, rows)[among[rows]]
        least = np.minimum(least, changes.min(0, initial=np.inf))
        most = np.maximum(most, changes.max(0, initial=0))
    return least, most


def _change(pair: Pair, rows: slice) -> np.ndarray:
    change = np.subtract(pair[1][rows], pair[0][rows], dtype=np.float32)
    return np.abs(change).reshape(len(change), -1)
