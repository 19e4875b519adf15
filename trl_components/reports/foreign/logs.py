"""What a reader finds out about one run."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from trl_components.reports.records import Series

SEED = re.compile(r"(?<![a-z])(seed[-_= ]?)\d+", re.IGNORECASE)
"""A seed in the name of a file or a folder."""


@dataclass(frozen=True)
class Log:
    """None stands for what the files do not say."""

    path: Path
    library: str
    series: Mapping[str, Series]
    """Under the names of metrics.csv, in order of steps."""
    env: str | None = None
    seed: int | str | None = None
    algorithm: str | None = None
    """Only if `settings` are recorded with it, so that its seeds can be told from other runs."""
    settings: Mapping[str, str] = field(default_factory=dict)
    planned_steps: float | None = None
    file: Path | None = None
    """The file that holds it, if that may hold other runs too."""
    episodes_of: int | None = None
    """If the `train_` series hold single episodes, the number of environments that played them."""


def series_of(steps: np.ndarray, seconds: np.ndarray, values: np.ndarray) -> Series:
    """No other library logs its number of updates."""
    steps, seconds, values = (np.asarray(x, float) for x in (steps, seconds, values))
    return Series(steps, np.full(len(steps), np.nan), seconds, values)
