"""The final scores of groups, and their aggregates over tasks."""

import dataclasses
import math
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from trl_components.reports.grouping import Group
from trl_components.reports.scales import Scale, scaled
from trl_components.reports.statistics import (
    interquartile_mean,
    probability_of_improvement,
    stratified_interval,
)

Row = dict[str, Any]
"""A score `name` with an interval also has `name_low` and `name_high`."""

_SCORES = ("eval_return", "eval_success", "forgetting", "forward_transfer", "stored_size")


def group_rows(groups: list[Group], metric: str | None) -> list[Row]:
    taken = {"seeds", "status", *(name for group in groups for name in group.settings)}
    with_status, rows = not all(group.is_finished for group in groups), []
    for group in groups:
        row: Row = {**group.settings, "seeds": len(group.runs)}
        if with_status:
            steps = min(run.last("env_steps") or 0 for run in group.runs)
            row["status"] = "finished" if group.is_finished else f"unfinished, at step {steps:,.0f}"
        for name in dict.fromkeys((*_SCORES, metric or "eval_return")):
            results = _results(group, name)
            if (lacking := _first_without(group, results)) is None:
                column = f"logged {name}" if taken & {name, f"{name}_low", f"{name}_high"} else name
                row |= _with_interval(column, interquartile_mean, np.array([results], float))
            elif any(x is not None for x in results):
                _warn(f"{lacking} has no finite {name}, so its group has no such score.")
        rows.append(row)
    return rows


def _results(group: Group, name: str) -> list[float | None]:
    """Each run's final value, or for unfinished ones, the last at a point that all have reached."""
    if group.is_finished:
        return [run.result(name) for run in group.runs]
    if "tasks" in group.runs[0].config:  # Its columns are of one task, and a score is over all.
        return [None] * len(group.runs)
    reached = min(run.series["env_steps"].progress.max(initial=0) for run in group.runs)
    return [run.last(name, reached) for run in group.runs]


def _first_without(group: Group, results: list[float | None]) -> str | None:
    pairs = zip(group.runs, results, strict=True)
    return next((str(run.path) for run, x in pairs if x is None or not math.isfinite(x)), None)


def _with_interval(name: str, statistic: Callable[..., np.ndarray], *scores: np.ndarray) -> Row:
    row: Row = {name: float(statistic(*scores))}
    if min(each.shape[1] for each in scores) > 1:
        row[f"{name}_low"], row[f"{name}_high"] = stratified_interval(*scores, statistic=statistic)
    return row


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)


def whole_methods(groups: list[Group], envs: Collection[str]) -> dict[str, list[Group]]:
    """The finished `groups` of each method that has all of `envs`, in their order."""
    found: dict[str, dict[str, Group]] = {}
    for group in groups:
        found.setdefault(group.name, {})[group.env] = group
    methods = {}
    for name, by_env in found.items():
        if lacking := [env for env in envs if env not in by_env]:
            _warn(f"{name} lacks {', '.join(lacking)}, so it has no aggregate.")
        else:
            methods[name] = _with_equal_seeds([by_env[env] for env in envs])
    return methods


def _with_equal_seeds(groups: list[Group]) -> list[Group]:
    """Or the tasks with more seeds would weigh more. Seeds that all tasks have come first."""
    shared = set.intersection(*({run.seed for run in group.runs} for group in groups))
    count = min(len(group.runs) for group in groups)
    ranked = [sorted(group.runs, key=lambda run: run.seed not in shared) for group in groups]
    if dropped := [str(run.path) for runs in ranked for run in runs[count:]]:
        _warn(
            f"The aggregate of {groups[0].name} needs as many seeds for each task, "
            f"so it leaves out {', '.join(dropped)}."
        )
    return [dataclasses.replace(g, runs=x[:count]) for g, x in zip(groups, ranked, strict=True)]


def final_scores(
    methods: Mapping[str, list[Group]], metric: str, scale: Scale
) -> dict[str, np.ndarray]:
    """[tasks, seeds] for each method."""
    scores = {}
    for name, groups in methods.items():
        results = [_results(group, metric) for group in groups]
        if lacking := next(filter(None, map(_first_without, groups, results)), None):
            _warn(f"{lacking} has no finite {metric}, so {name} has no aggregate.")
        else:
            scores[name] = scaled(np.array(results, float), groups, scale)
    return scores


def aggregate(name: str, measure: str, scores: np.ndarray) -> Row:
    return {
        **{"method": name, "of": measure, "tasks": len(scores), "seeds": scores.shape[1]},
        **_with_interval("iqm", interquartile_mean, scores),
        **_with_interval("mean", lambda each: each.mean((-2, -1)), scores),
    }


def improvement(name: str, other: str, scores: Mapping[str, np.ndarray]) -> Row:
    chance = _with_interval("probability", probability_of_improvement, scores[name], scores[other])
    return {"method": name, "beats": other, **chance}
