"""The numbers of a report."""

import itertools
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from trl_components.errors import InputError, check_choice
from trl_components.reports import sequences
from trl_components.reports.grouping import Group, group_runs
from trl_components.reports.reading import StoredRun, read_runs
from trl_components.reports.statistics import (
    pooled_iqm,
    probability_of_improvement,
    stratified_interval,
)

Axis = Literal["steps", "updates", "seconds", "cpu_minutes"]
Row = dict[str, Any]
"""A score `name` with an interval also has `name_low` and `name_high`."""
References = Mapping[str, Sequence[float]]

ALL_TASKS = "all tasks"
_SCORES = ("eval_return", "eval_success", "forgetting", "forward_transfer", "stored_size")
_COLUMNS = {"steps": "env_steps", "updates": "updates", "seconds": "wall_s"}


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


@dataclass(frozen=True)
class Report:
    """What `compare` finds. Each row is a dict, with the columns of the report's CSV files."""

    table: list[Row]
    """For each group: the settings that tell it from the others, its seeds and its scores."""
    aggregates: list[Row]
    """For each method that finished all the environments, if there are several."""
    improvements: list[Row]
    """For each pair of those methods, the probability that one beats the other."""
    curves: list[Curve]
    matrices: list[sequences.Matrix]
    """For each group of `continual` runs."""


def compare(
    paths: Iterable[str | Path] = (),
    *,
    labels: Mapping[str, str | Path] | None = None,
    metric: str | None = None,
    x: Axis = "steps",
    references: References | None = None,
    ignore: Collection[str] = (),
) -> Report:
    """The data behind every table and figure of `trl-components report`.

    Args:
        paths: run folders, or folders that hold some.
        labels: further paths, each under the name of the method that its runs are.
        metric: a column of metrics.csv. By default success where it is reported, or else return.
        x: "cpu_minutes" spreads each run's total evenly over its steps.
        references: for each environment, the scores that count as 0 and 1 across tasks.
        ignore: settings that are not to tell runs apart.
    """
    check_choice("x", x, (*_COLUMNS, "cpu_minutes"))
    paths = [paths] if isinstance(paths, str | Path) else paths
    if not (runs := read_runs(paths, labels or {}, ignore, metric)):
        raise InputError("Name a run folder, or a folder that holds some.")
    sequences.add_transfer(runs)
    groups = group_runs(runs)
    envs = {group.env: [g for g in groups if g.env == group.env] for group in groups}
    curves = [
        _curve([group], env, _metric(members, metric), x, {})
        for env, members in envs.items()
        for group in members
    ]
    methods, overall = _methods(groups, list(envs)), _metric(groups, metric)
    scale = _scale(references, envs) if methods else {}
    curves += [_curve(each, ALL_TASKS, overall, x, scale) for each in methods.values()]
    scores = {name: _final(each, overall, scale) for name, each in methods.items()}
    scores = {name: each for name, each in scores.items() if np.isfinite(each).all()}
    measure = f"{'normalized ' * bool(scale)}{overall}"
    return Report(
        [_row(group, metric, not all(g.is_finished for g in groups)) for group in groups],
        [_aggregate(name, measure, each) for name, each in scores.items()],
        [_improvement(*pair, scores) for pair in itertools.combinations(scores, 2)],
        [curve for curve in curves if curve is not None],
        sequences.matrices(groups),
    )


def _metric(groups: list[Group], given: str | None) -> str:
    scored = [run for g in groups for run in g.runs if run.result("eval_return") is not None]
    has_success = scored and all(run.result("eval_success") is not None for run in scored)
    return given or ("eval_success" if has_success else "eval_return")


def _with_interval(name: str, value: float, interval: Sequence[float]) -> Row:
    return dict(zip((name, f"{name}_low", f"{name}_high"), (float(value), *interval), strict=False))


def _row(group: Group, metric: str | None, with_status: bool) -> Row:
    row = {**group.settings, "seeds": len(group.runs)}
    if with_status:
        steps = min(run.result("env_steps") or 0 for run in group.runs)
        row["status"] = "finished" if group.is_finished else f"unfinished, at step {steps:,.0f}"
    for name in dict.fromkeys((*_SCORES, metric or "eval_return")):
        values = np.array([[run.result(name) for run in group.runs]], float)
        if np.isfinite(values).all():
            interval = stratified_interval(values) if values.size > 1 else ()
            row |= _with_interval(name, float(pooled_iqm(values)), interval)
    return row


def _methods(groups: list[Group], envs: list[str]) -> dict[str, list[Group]]:
    """The finished groups of each method that has all of several environments, in their order."""
    found: dict[str, dict[str, Group]] = {}
    for group in groups if len(envs) > 1 else ():
        if group.is_finished:
            found.setdefault(group.name, {})[group.env] = group
    methods = {}
    for name, by_env in found.items():
        counts = {len(group.runs) for group in by_env.values()}
        if len(by_env) < len(envs):
            lacking = ", ".join(env for env in envs if env not in by_env)
            warnings.warn(f"{name} lacks {lacking}, so it has no aggregate.", stacklevel=1)
            continue
        if len(counts) > 1:  # Or the tasks with more seeds would weigh more.
            warnings.warn(
                f"The aggregate of {name} takes {min(counts)} seeds of each task.", stacklevel=1
            )
        methods[name] = [
            Group(by_env[env].runs[: min(counts)], by_env[env].settings, name) for env in envs
        ]
    return methods


def _scale(references: References | None, envs: Collection[str]) -> dict[str, tuple[float, float]]:
    """What to subtract from each environment's scores, and to divide them by."""
    scale = {}
    for env in envs if references is not None else ():
        pair = references.get(env) if references else None
        is_pair = isinstance(pair, Sequence) and [type(x) in (int, float) for x in pair] == [1, 1]
        if pair is None or not is_pair or not 0 < abs(pair[1] - pair[0]) < np.inf:
            raise InputError(f"The references need two different numbers for {env}, not {pair}.")
        scale[env] = pair[0], pair[1] - pair[0]
    return scale


def _scaled(values: np.ndarray, groups: list[Group], scale: Mapping[str, tuple]) -> np.ndarray:
    shift, size = np.array([scale.get(group.env, (0, 1)) for group in groups]).T[..., None]
    return (values - shift) / size


def _final(groups: list[Group], metric: str, scale: Mapping[str, tuple]) -> np.ndarray:
    values = np.array([[run.result(metric) for run in group.runs] for group in groups], float)
    return _scaled(values, groups, scale)


def _aggregate(name: str, measure: str, scores: np.ndarray) -> Row:
    row: Row = {"method": name, "of": measure, "tasks": len(scores), "seeds": scores.shape[1]}
    for column, statistic in (("iqm", pooled_iqm), ("mean", lambda x: x.mean((-2, -1)))):
        interval = stratified_interval(scores, statistic=statistic) if row["seeds"] > 1 else ()
        row |= _with_interval(column, float(statistic(scores)), interval)
    return row


def _improvement(name: str, other: str, scores: Mapping[str, np.ndarray]) -> Row:
    pair, statistic = (scores[name], scores[other]), probability_of_improvement
    has_seeds = min(each.shape[1] for each in pair) > 1
    interval = stratified_interval(*pair, statistic=statistic) if has_seeds else ()
    return {
        "method": name,
        "beats": other,
        **_with_interval("probability", float(statistic(*pair)), interval),
    }


def _points(run: StoredRun, metric: str, axis: Axis) -> np.ndarray:
    """[3, points]: the progress by which runs are lined up, the x axis, and the metric."""
    steps = run.columns["env_steps"]
    progress = steps if steps.any() and axis != "updates" else run.columns["updates"]
    if axis == "cpu_minutes":
        x = progress * ((run.summary or {}).get("cpu_s") or np.nan) / 60 / progress.max(initial=1)
    else:
        x = run.columns["wall_s"] if axis == "seconds" else progress
    points = np.stack([progress, x, run.columns[metric]])
    return points[:, np.isfinite(points).all(0)]


def _curve(
    groups: list[Group], panel: str, metric: str, axis: Axis, scale: Mapping[str, tuple]
) -> Curve | None:
    points = [[_points(run, metric, axis) for run in group.runs] for group in groups]
    for run, each in zip(groups[0].runs, points[0], strict=True):
        if not each.size and panel != ALL_TASKS and len(run.columns["env_steps"]):
            warnings.warn(f"{run.path} has no {metric} over {axis} to draw.", stacklevel=1)
    points = [[each for each in task if each.size] for task in points]
    if not points[0] or len(set(map(len, points))) > 1:
        return None
    # Only where every run has been measured, so that no curve is extended past its data.
    measured = [each[0] for task in points for each in task]
    marks = np.unique(np.concatenate(measured))
    marks = marks[(marks >= max(x[0] for x in measured)) & (marks <= min(x[-1] for x in measured))]
    if len(marks) > (most := max(map(len, measured))):
        marks = marks[np.linspace(0, len(marks) - 1, most).round().astype(int)]
    lined_up = [[[np.interp(marks, e[0], row) for row in e[1:]] for e in task] for task in points]
    x, y = np.array(lined_up).transpose(2, 3, 0, 1)  # Each is [marks, tasks, seeds].
    y, seeds, first = _scaled(y, groups, scale), len(points[0]), groups[0]
    has_bounds = seeds > 1 and len(marks) > 0
    low, high = np.array([stratified_interval(each) for each in y]).T if has_bounds else [None] * 2
    if axis == "steps" and not any(run.columns["env_steps"].any() for run in first.runs):
        axis = "updates"
    quantity = f"normalized {metric}" if scale else metric
    middle = pooled_iqm(y) if len(marks) else marks
    return Curve(
        panel,
        first.name,
        quantity,
        axis,
        seeds,
        first.is_finished,
        x.mean((1, 2)),
        middle,
        low,
        high,
    )
