"""Making runs of a report out of other libraries' logs."""

import os
import warnings
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np

from trl_components.errors import InputError
from trl_components.reports.finding import Source
from trl_components.reports.foreign.cleanrl import read_cleanrl
from trl_components.reports.foreign.logs import SEED, Log, series_of
from trl_components.reports.foreign.plain_csv import read_csv
from trl_components.reports.foreign.sb3 import read_sb3
from trl_components.reports.foreign.tasks import with_envs
from trl_components.reports.records import NO_ENV, USUAL_COLUMNS, Series, StoredRun


def foreign_runs(
    sources: Mapping[Source, list[Path]],
    ours: list[StoredRun],
    metric: str | None,
    envs: Collection[str],
) -> list[StoredRun]:
    """The runs in the files of `sources`, measured as `ours` are."""
    found = {source: _read(source, files, metric) for source, files in sources.items()}
    named = [run.config["env.id"] for run in ours] + [x.env for y in found.values() for x in y]
    others = [env for env in dict.fromkeys(named) if env not in (None, NO_ENV)]
    logs = [
        (source.label, log)
        for source, each in found.items()
        for log in with_envs(each, source.root, others, envs)
    ]
    configs = _configs(logs)
    scored = [_scored(log, metric) for _, log in logs]
    kinds = [
        (label, name, repr(sorted(config.items())))
        for (label, _), name, config in zip(logs, scored, configs, strict=True)
    ]
    longest: dict[tuple[str | None, str, str], np.ndarray] = {}
    for (_, log), name, kind in zip(logs, scored, kinds, strict=True):
        steps = _steps(log, name)
        longest[kind] = max(longest.get(kind, steps), steps, key=lambda x: x[-1])
    window = max((run.config.get("log.every") or 1 for run in ours), default=1)
    runs = []
    for (label, log), name, kind, config in zip(logs, scored, kinds, configs, strict=True):
        series = _as_ours(log, window, metric)
        is_finished = _has_ended(log, name, longest[kind])
        summary = {"env_steps": _steps(log, name)[-1]} if is_finished else None
        config["seed"] = str(log.path) if log.seed is None else log.seed
        runs.append(StoredRun(log.path, label, config, summary, series, {}, {}, version=None))
    return runs


def _read(source: Source, files: list[Path], metric: str | None) -> list[Log]:
    if source.kind == "sb3":
        logs = read_sb3(source.root, files)
    elif source.kind == "cleanrl":
        logs = read_cleanrl(files)
    else:
        logs = [log for file in files for log in read_csv(file, metric)]
    if not logs:
        raise InputError(f"There is no run to read in {', '.join(map(str, files[:3]))}.")
    return logs


def _configs(logs: list[tuple[str | None, Log]]) -> list[dict[str, object]]:
    """Without seeds. Where neither settings nor a label say which runs are alike, paths do."""
    places = {
        log.path: Path(SEED.sub(r"\1*", str(log.file or log.path)))
        for label, log in logs
        if label is None and log.algorithm is None
    }
    if len(set(places.values())) > 1:
        warnings.warn(
            f"{next(iter(places))} and others record no settings, so only those whose paths differ "
            "just in seed0, seed1 and so on are pooled. --label NAME=FOLDER pools a folder.",
            stacklevel=1,
        )
    above = os.path.commonpath([place.parent for place in places.values()] or [Path()])
    configs: list[dict[str, object]] = []
    for _, log in logs:
        detail = places[log.path].relative_to(above) if log.path in places else log.algorithm
        recipe = f"{log.library} {detail}" if detail else log.library
        configs.append({"recipe": recipe, "env.id": log.env, **log.settings})
    return configs


def _scored(log: Log, metric: str | None) -> str:
    """The series that says how far the run has come."""
    return next((x for x in (metric, "eval_return") if x and x in log.series), "train_return")


def _steps(log: Log, name: str) -> np.ndarray:
    return np.append(0, log.series[name].steps if name in log.series else [])


def _has_ended(log: Log, name: str, longest: np.ndarray) -> bool:
    """No log says so. A run has ended if no further value was due within its plan.

    Without a plan, it is held against the steps of its group's `longest` run.
    """
    steps, goal = _steps(log, name), log.planned_steps or longest[-1]
    gaps = np.diff(steps[1:])  # Not from step 0, since a run that was fine-tuned starts late.
    if name.startswith("train_"):  # Its last episode may have been as long as any.
        gap = gaps.max(initial=0) * (log.episodes_of or 1)
    elif log.planned_steps:
        gap = gaps[-1:].sum()
    else:  # Seeds may be evaluated at slightly different steps.
        gap = np.diff(longest[1:])[-1:].sum() / 2
    if steps[-1] + gap > goal or (steps[-1] >= 0.98 * goal and name in log.series):
        return True
    warnings.warn(
        f"{log.path} ends at step {steps[-1]:,.0f} of {goal:,.0f}. It counts as unfinished, and is "
        "reported apart.",
        stacklevel=1,
    )
    return False


def _as_ours(log: Log, window: int, metric: str | None) -> dict[str, Series]:
    series = {
        name: _means(each, window) if log.episodes_of and name.startswith("train_") else each
        for name, each in log.series.items()
    }
    steps = np.unique(np.concatenate([[], *(each.steps for each in series.values())]))
    empty = {name: Series.of([], name) for name in (*USUAL_COLUMNS, metric or "eval_return")}
    return empty | series | {"env_steps": series_of(steps, np.full(len(steps), np.nan), steps)}


def _means(episodes: Series, window: int) -> Series:
    """As in metrics.csv, the mean of the episodes that ended in each `window` of steps."""
    _, first, counts = np.unique(
        -(-episodes.steps // window), return_index=True, return_counts=True
    )
    last = first + counts - 1
    means = np.add.reduceat(episodes.values, first) / counts
    return series_of(episodes.steps[last], episodes.seconds[last], means)
