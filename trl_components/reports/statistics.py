"""Summaries over seeds and tasks, after Agarwal et al. 2021, arXiv:2108.13264."""

from collections.abc import Callable

import numpy as np

_RESAMPLES = 2_000


def interquartile_mean(scores: np.ndarray) -> np.ndarray:
    """The mean along the last axis, without the lowest and highest floor(n / 4) scores."""
    count = scores.shape[-1]
    return np.sort(scores, axis=-1)[..., count // 4 : count - count // 4].mean(-1)


def pooled_iqm(scores: np.ndarray) -> np.ndarray:
    """Of scores [..., tasks, seeds], over all runs."""
    return interquartile_mean(scores.reshape(*scores.shape[:-2], -1))


def probability_of_improvement(scores: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The chance that a run of `scores` beats one of `others` on a random task. A tie is half.

    Both are [..., tasks, seeds], and may differ in their number of seeds.
    """
    signs = np.sign(scores[..., :, None] - others[..., None, :])
    return (signs.mean((-3, -2, -1)) + 1) / 2


def stratified_interval(
    *scores: np.ndarray, statistic: Callable[..., np.ndarray] | None = None
) -> tuple[float, float]:
    """The 95% percentile interval of `statistic(*scores)`, resampling seeds within each task.

    Each of `scores` is [tasks, seeds]. By default the statistic is the interquartile mean.
    """
    statistic, generator = statistic or pooled_iqm, np.random.default_rng(0)

    def resampled(each: np.ndarray, count: int) -> np.ndarray:
        draws = generator.integers(each.shape[1], size=(count, *each.shape))
        return each[np.arange(len(each))[:, None], draws]

    # In pieces, so that memory stays small with hundreds of seeds.
    piece = 200 if len(scores) == 1 else 10
    values = [
        statistic(*(resampled(each, piece) for each in scores)) for _ in range(_RESAMPLES // piece)
    ]
    low, high = np.percentile(np.concatenate(values), [2.5, 97.5])
    return float(low), float(high)
