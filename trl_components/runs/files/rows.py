"""The entries of metrics.csv and summary.json that every recipe has."""

import contextlib
import importlib.metadata
import platform
import statistics
from collections.abc import Mapping

from trl_components.collectors import Evaluation
from trl_components.collectors.episodes import success_rate
from trl_components.protocols import Episode
from trl_components.runs.files.metrics import Row

_LIBRARIES = ("trl-components", "torch", "torchrl", "tensordict", "gymnasium", "numpy")


def training_row(episodes: list[Episode]) -> Row:
    if not episodes:
        return {}
    return _measured(
        train_return=statistics.fmean(episode.total_reward for episode in episodes),
        train_length=statistics.fmean(episode.length for episode in episodes),
        train_success=success_rate(episodes),
    )


def evaluation_row(result: Evaluation) -> Row:
    return _measured(
        eval_return=result.mean_return,
        eval_return_std=result.std_return,
        eval_success=result.success_rate,
    )


def from_hook(result: object) -> Row:
    """A hook may be any callable, so only a mapping counts as metrics."""
    return {name: float(x) for name, x in result.items()} if isinstance(result, Mapping) else {}


def _measured(**values: float | None) -> Row:
    return {name: value for name, value in values.items() if value is not None}


def library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions
