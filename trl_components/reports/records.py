"""A run, as a report holds it."""

import functools
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from trl_components.runs.files.metrics import Row

# These say where and how a run was made, not what was learnt.
INCIDENTAL = {
    *("seed", "compile", "cuda_graphs", "threads", "rank_timeout", "device", "act_device"),
    *("replay.device", "replay.memmap", "env.subprocesses", "eval.env.subprocesses", "eval.every"),
    *("log.every", "log.logger", "log.project"),
    *("checkpoint.every", "checkpoint.keep", "checkpoint.policy_every"),
}
NO_ENV = "no environment"
USUAL_COLUMNS = ("env_steps", "updates", "eval_return", "eval_success")


@dataclass(frozen=True)
class Series:
    """The rows of metrics.csv in which one column was measured. A value may be NaN."""

    steps: np.ndarray
    updates: np.ndarray
    seconds: np.ndarray
    values: np.ndarray

    @classmethod
    def of(cls, rows: list[Row], name: str) -> "Series":
        measured = [row for row in rows if name in row]
        columns = ("env_steps", "updates", "wall_s", name)
        return cls(*(np.array([row.get(x, math.nan) for row in measured], float) for x in columns))

    @property
    def progress(self) -> np.ndarray:
        """It rises with every row: updates before the first step count as tiny parts of one."""
        return np.where(self.steps == 0, np.nan_to_num(self.updates) * 2.0**-40, self.steps)


@dataclass(frozen=True)
class StoredRun:
    path: Path
    label: str | None
    config: dict[str, Any]
    """Under dotted names."""
    summary: dict[str, Any] | None
    """None if it is unfinished."""
    series: dict[str, Series]
    given: dict[str, object]
    """The settings of its recipe and its preset."""
    origins: dict[str, str]
    """What its settings stood for, each under a setting's name and one more word, and its code."""
    version: int | None
    """That of the folder's format. None if another library logged the run."""

    @property
    def is_foreign(self) -> bool:
        return self.version is None

    @property
    def seed(self) -> int | str:
        return self.config["seed"]

    @property
    def has_rows(self) -> bool:
        return bool(len(self.series["env_steps"].values))

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        return {name: value for name, value in self.config.items() if name not in INCIDENTAL}

    @property
    def identity(self) -> str:
        """Equal for runs whose settings are."""
        return repr(sorted(item for item in self.settings.items() if item[1] is not None))

    @property
    def has_matrix(self) -> bool:
        """Whether it is a finished sequence of tasks. Any recipe may have a result `returns`."""
        return (self.summary or {}).keys() >= {"tasks", "returns", "random_returns"}

    def last(self, name: str, progress: float = math.inf) -> float | None:
        """The last value of a column, up to `progress`."""
        if name not in self.series:
            return None
        values = self.series[name].values[self.series[name].progress <= progress]
        return float(values[-1]) if len(values) else None

    def result(self, name: str) -> Any:
        """The summary's entry, or else the last value of that column, or None."""
        return (self.summary or {}).get(name, self.last(name))
