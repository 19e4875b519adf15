"""The numbers of a report."""

import itertools
import warnings
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from trl_components.errors import InputError, check_choice
from trl_components.reports import sequences, tables
from trl_components.reports.curves import Axis, Curve, env_curves, overall_curves
from trl_components.reports.fairness import check_comparable
from trl_components.reports.grouping import Group, group_runs, implied_settings
from trl_components.reports.reading import read_runs
from trl_components.reports.records import NO_ENV
from trl_components.reports.scales import References, scale_of
from trl_components.reports.tables import Row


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
    implied: Collection[str] = ()
    """Settings in `table` that only follow from a recipe or a preset. report.md leaves them out."""


def compare(
    paths: Iterable[str | Path] = (),
    *,
    labels: Mapping[str, str | Path] | None = None,
    metric: str | None = None,
    x: Axis = "steps",
    references: References | None = None,
    ignore: Collection[str] = (),
    envs: Collection[str] = (),
) -> Report:
    """The data behind every table and figure of `trl-components report`.

    Args:
        paths: run folders, or folders that hold some. They may also be or hold the logs of
            Stable-Baselines3 or CleanRL, or CSV files.
        labels: further paths, each under the name of the method that its runs are.
        metric: a column of metrics.csv. By default success where it is reported, or else return.
        x: "cpu_minutes" spreads each run's total evenly over its steps and updates.
        references: for each environment, the returns that count as 0 and 1 across tasks, or the
            values of `metric` if that is given.
        ignore: settings that are not to tell runs apart.
        envs: the environment of logs that name none. Of several, each run's path must name one.
    """
    check_choice("x", x, get_args(Axis))
    paths = [paths] if isinstance(paths, str | Path) else paths
    ignore = [ignore] if isinstance(ignore, str) else ignore
    envs = [envs] if isinstance(envs, str) else envs
    if not (runs := read_runs(paths, labels or {}, ignore, metric, envs)):
        raise InputError("Name a run folder, or a folder that holds some.")
    metric = metric or (None if references is None else "eval_return")
    sequences.add_transfer(runs)
    groups = group_runs(runs)
    check_comparable(groups, metric or "eval_return", x)
    curves = []
    for env in dict.fromkeys(group.env for group in groups):
        members = [group for group in groups if group.env == env]
        if env == NO_ENV and metric is None:
            message = (
                "Runs without an environment have no score. --metric shows any of their columns."
            )
            warnings.warn(message, stacklevel=2)
        else:
            curves += env_curves(members, _metric(members, metric), x)

    finished = [group for group in groups if group.is_finished and group.env != NO_ENV]
    envs, overall = list(dict.fromkeys(group.env for group in finished)), _metric(finished, metric)
    methods = tables.whole_methods(finished, envs) if len(envs) > 1 else {}
    scale = scale_of(references, envs) if methods and references is not None else {}
    scores = tables.final_scores(methods, overall, scale)
    measure = f"normalized {overall}" if scale else overall
    return Report(
        tables.group_rows(groups, metric),
        [tables.aggregate(name, measure, each) for name, each in scores.items()],
        [tables.improvement(*pair, scores) for pair in itertools.combinations(scores, 2)],
        curves + overall_curves(list(methods.values()), overall, x, scale),
        sequences.matrices(groups),
        implied_settings(groups),
    )


def _metric(groups: list[Group], given: str | None) -> str:
    scored = [run for g in groups for run in g.runs if run.result("eval_return") is not None]
    has_success = scored and all(run.result("eval_success") is not None for run in scored)
    return given or ("eval_success" if has_success else "eval_return")
