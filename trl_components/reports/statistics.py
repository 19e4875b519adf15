"""Summaries over seeds, after Agarwal et al. 2021, arXiv:2108.13264."""

import numpy as np

_RESAMPLES = 2_000


def interquartile_mean(scores: np.ndarray) -> np.ndarray:
    """The mean along the last axis, without the lowest and highest floor(n / 4) scores."""
    count = scores.shape[-1]
    return np.sort(scores, axis=-1)[..., count // 4 : count - count // 4].mean(-1)


def bootstrap_interval(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The 95% percentile interval of the interquartile mean, resampling the last axis."""
    count = scores.shape[-1]
    draws = np.random.default_rng(0).integers(count, size=(_RESAMPLES, count))
    low, high = np.percentile(interquartile_mean(scores[..., draws]), [2.5, 97.5], axis=-1)
    return low, high
