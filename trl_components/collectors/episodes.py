"""The statistics of a finished episode."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trl_components import protocols


@dataclass(frozen=True)
class Episode:
    """`success` is the last step's `is_success` or `success` info, or None without either."""

    total_reward: float
    length: int
    success: bool | None


def success_of(info: dict[str, Any]) -> bool | None:
    value = info.get("is_success", info.get("success"))
    return None if value is None else bool(value)


def success_rate(episodes: Sequence[protocols.Episode]) -> float | None:
    if all(episode.success is None for episode in episodes):
        return None
    return float(np.mean([bool(episode.success) for episode in episodes]))
