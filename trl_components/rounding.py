"""Whether float32 keeps the differences between large numbers."""

import warnings

import numpy as np
from numpy.typing import ArrayLike

COARSE = 8_192
"""From this size on, float32 rounds by a thousandth or more."""
_FEWEST_LEVELS = 100
"""Such a number should span at least this many values of float32."""


def is_blurred(centre: ArrayLike, spread: ArrayLike) -> bool:
    """For any of some numbers, each of which varies by `spread` around its `centre`."""
    size = np.abs(np.asarray(centre, np.float32))
    is_narrow = np.greater(spread, 0) & np.less(spread, _FEWEST_LEVELS * np.spacing(size))
    return bool(((size >= COARSE) & is_narrow).any())


def has_blurred_column(rows: np.ndarray) -> bool:
    return is_blurred(rows[0], np.ptp(rows, axis=0))


def warn_of_rounding(what: str) -> None:
    warnings.warn(
        f"{what} has numbers so large that float32 loses their small differences. If those "
        "matter, subtract an offset.",
        stacklevel=1,
    )
