"""The statistics of a finished episode."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trl_components import protocols

MAX_UNREAD = 10_000
"""A collector keeps this many finished episodes until they are asked for."""


@dataclass(frozen=True)
class Episode:
    """`success` is the last step's `is_success` or `success` info, or None without either."""

    total_reward: float
    length: int
    success: bool | None


def success_rate(episodes: Sequence[protocols.Episode]) -> float | None:
    if all(episode.success is None for episode in episodes):
        return None
    return float(np.mean([bool(episode.success) for episode in episodes]))
