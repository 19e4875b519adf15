"""Learning curves over seeds and tasks."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from trl_components.reports.grouping import Group
from trl_components.reports.records import Series, StoredRun
from trl_components.reports.scales import Scale, scaled
from trl_components.reports.statistics import interquartile_mean, stratified_interval

Axis = Literal["steps", "updates", "seconds", "cpu_minutes"]
ALL_TASKS = "all tasks"


@dataclass(frozen=True)
class Curve:
    """One line: the interquartile mean over `seeds`, and its interval if there are several."""

    panel: str
    label: str
    metric: str
    axis: Axis
    seeds: int
    is_finished: bool
    x: np.ndarray
    y: np.ndarray
    low: np.ndarray | None
    high: np.ndarray | None


def env_curves(groups: list[Group], metric: str, axis: Axis) -> list[Curve]:
    """The panel of one environment."""
    runs = [run for group in groups for run in group.runs if run.has_rows]
    axis = _shared_axis(runs, axis)
    for run in runs:
        values = run.series[metric].values
        if not _points(run, metric, axis).size:
            _warn(f"{run.path} has no {metric} over {axis} to draw.")
        elif not np.isfinite(values).all():
            _warn(f"{run.path} has values of {metric} that are not finite, and are not drawn.")
        elif axis == "steps" and not run.last("env_steps"):
            _warn(f"{run.path} took no steps, so it is drawn at 0. Compare it by updates.")
    curves = (_curve([group], group.env, metric, axis, {}) for group in groups)
    return [curve for curve in curves if curve is not None]


def overall_curves(
    methods: Sequence[list[Group]], metric: str, axis: Axis, scale: Scale
) -> list[Curve]:
    """The panel over all tasks. Each method has one group for each."""
    axis = _shared_axis([run for each in methods for g in each for run in g.runs], axis)
    curves = (_curve(groups, ALL_TASKS, metric, axis, scale) for groups in methods)
    return [curve for curve in curves if curve is not None]


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)


def _shared_axis(runs: list[StoredRun], axis: Axis) -> Axis:
    is_offline = axis == "steps" and not any(run.last("env_steps") for run in runs)
    return "updates" if is_offline else axis


def _x(run: StoredRun, series: Series, axis: Axis) -> np.ndarray:
    if axis != "cpu_minutes":
        return {"steps": series.steps, "updates": series.updates, "seconds": series.seconds}[axis]
    work = (run.last("env_steps") or 0) + (run.last("updates") or 0)
    minutes = ((run.summary or {}).get("cpu_s") or np.nan) / 60
    return minutes * (series.steps + np.nan_to_num(series.updates)) / max(work, 1)


def _points(run: StoredRun, metric: str, axis: Axis) -> np.ndarray:
    """[3, points]: the progress by which runs are lined up, the x axis, and the metric."""
    series = run.series[metric]
    points = np.stack([series.progress, _x(run, series, axis), series.values])
    return points[:, np.isfinite(points).all(0)]


def _shared_marks(measured: list[np.ndarray]) -> np.ndarray:
    """Only where every run has been measured, so that no curve is extended past its data."""
    marks = np.unique(np.concatenate(measured))
    marks = marks[(marks >= max(x[0] for x in measured)) & (marks <= min(x[-1] for x in measured))]
    if len(marks) > (most := max(map(len, measured))):
        marks = marks[np.linspace(0, len(marks) - 1, most).round().astype(int)]
    return marks


def _curve(groups: list[Group], panel: str, metric: str, axis: Axis, scale: Scale) -> Curve | None:
    points = [[_points(run, metric, axis) for run in group.runs] for group in groups]
    points = [[each for each in task if each.size] for task in points]
    first, seeds = groups[0], len(points[0])
    if not seeds or len(set(map(len, points))) > 1:
        return None
    if not len(marks := _shared_marks([each[0] for task in points for each in task])):
        _warn(f"The runs of {first.name} on {panel} share no steps, so they have no curve.")
        return None
    lined_up = [[[np.interp(marks, e[0], row) for row in e[1:]] for e in task] for task in points]
    x, y = np.array(lined_up).transpose(2, 3, 0, 1)  # Each is [marks, tasks, seeds].
    y = scaled(y, groups, scale)
    low, high = np.array([stratified_interval(each) for each in y]).T if seeds > 1 else (None, None)
    return Curve(
        panel,
        first.name,
        f"normalized {metric}" if scale else metric,
        axis,
        seeds,
        first.is_finished,
        x.mean((1, 2)),
        interquartile_mean(y),
        low,
        high,
    )
