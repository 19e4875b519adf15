"""Telling whether an achieved goal has moved, by the environment's own tolerance."""

from copy import copy

import numpy as np

from trl_components.data.hindsight.goal_rules import RowFunction
from trl_components.errors import InputError

_FAR = 1e3
# Close enough together that a dense reward shows many levels, even if it is clipped near the goal.
_SHIFTS = np.geomspace(1e-5, _FAR, 65)
_MOST_LEVELS, _PROBED_ROWS = 5, 32


def differs_by_reward(
    reward: RowFunction, start: np.ndarray, end: np.ndarray, infos: np.ndarray
) -> np.ndarray:
    """Whether a sparse reward tells each `start` from its `end`."""
    from_start, from_end, from_afar = (reward(x, end, infos) for x in (start, end, end + _FAR))
    # A step may pay the same everywhere, say because its info holds a crash.
    is_unequal = (start != end).reshape(len(start), -1).any(1)
    return np.where(from_end != from_afar, from_start != from_end, is_unequal)


def check_sparse(reward: RowFunction, goals: np.ndarray, infos: np.ndarray) -> None:
    """Under a dense reward, the least jitter would count as a move."""
    probe = copy(reward)  # These rows must not count as the real ones that it still has to check.
    goals, infos = goals[:_PROBED_ROWS], infos[:_PROBED_ROWS]
    paid = [probe(goals + shift, goals, infos) for shift in _SHIFTS]
    if (np.count_nonzero(np.diff(paid, axis=0), axis=0) >= _MOST_LEVELS).any():
        raise InputError(
            "moving_share cannot tell from a dense reward whether a goal has moved. Give the "
            "environment a method _is_success(achieved, desired), or set moving_share to 0."
        )
