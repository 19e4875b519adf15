"""Summaries over seeds and tasks, after Agarwal et al. 2021, arXiv:2108.13264.

Scores are [tasks, seeds], or [seeds] for one task. Further axes in front are a batch.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from trl_components.errors import InputError

_RESAMPLES = 2_000


def _as_scores(scores: ArrayLike) -> np.ndarray:
    try:
        array = np.atleast_2d(np.asarray(scores, float))
    except (TypeError, ValueError) as error:
        raise InputError(f"Scores must be numbers, as many for each task: {error}") from error
    if not array.size or not np.isfinite(array).all():
        raise InputError("Scores must be finite, and there must be at least one.")
    return array


def interquartile_mean(scores: ArrayLike) -> np.ndarray:
    """The mean of all n scores [tasks, seeds], without the lowest and the highest floor(n / 4)."""
    array = _as_scores(scores)
    pooled = np.sort(array.reshape(*array.shape[:-2], -1))
    count = pooled.shape[-1]
    return pooled[..., count // 4 : count - count // 4].mean(-1)


def probability_of_improvement(scores: ArrayLike, others: ArrayLike) -> np.ndarray:
    """The chance that a run of `scores` beats one of `others` on a random task. A tie is half.

    Both are [tasks, seeds], and may differ in their number of seeds.
    """
    first, second = _as_scores(scores), _as_scores(others)
    if first.shape[:-1] != second.shape[:-1]:
        raise InputError(
            f"Scores are [tasks, seeds], and need the same tasks: {first.shape}, {second.shape}."
        )
    signs = np.sign(first[..., :, None] - second[..., None, :])
    return (signs.mean((-3, -2, -1)) + 1) / 2


def stratified_interval(
    *scores: ArrayLike, statistic: Callable[..., np.ndarray] | None = None
) -> tuple[float, float]:
    """The 95% percentile interval of `statistic(*scores)`, resampling seeds within each task.

    Args:
        scores: each is [tasks, seeds].
        statistic: from arrays [resamples, tasks, seeds] to [resamples]. By default the
            interquartile mean.
    """
    statistic, generator = statistic or interquartile_mean, np.random.default_rng(0)
    arrays = [_as_scores(each) for each in scores]
    if {each.ndim for each in arrays} != {2}:
        raise InputError(f"Scores must be [tasks, seeds], not {[each.shape for each in arrays]}.")
    piece = 200 if len(arrays) == 1 else 10  # So that memory stays small with hundreds of seeds.

    def resampled(each: np.ndarray) -> np.ndarray:
        draws = generator.integers(each.shape[1], size=(piece, *each.shape))
        return each[np.arange(len(each))[:, None], draws]

    values = np.array([statistic(*map(resampled, arrays)) for _ in range(_RESAMPLES // piece)])
    if values.shape[1:] != (piece,):
        raise InputError("The statistic must reduce the last two axes, and keep the first.")
    low, high = np.percentile(values, [2.5, 97.5])
    return float(low), float(high)
