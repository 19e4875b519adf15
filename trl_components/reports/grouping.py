"""Grouping runs by the settings that differ."""

import functools
import warnings
from dataclasses import dataclass
from typing import Any

from trl_components.reports.records import StoredRun
from trl_components.reports.successes import counting_failures

_OF_THE_TASK = ("env.kwargs", "env.wrappers", "env.action_", "eval.env", "eval.max_steps")


@dataclass(frozen=True)
class Group:
    """Runs that differ only in their seeds. Either all have finished, or none has."""

    runs: list[StoredRun]
    settings: dict[str, Any]
    """Those that tell it from the other groups."""
    name: str
    """The same for one method on every environment."""

    @property
    def env(self) -> str:
        return self.runs[0].config["env.id"]

    @property
    def is_finished(self) -> bool:
        return self.runs[0].summary is not None


def group_runs(runs: list[StoredRun]) -> list[Group]:
    groups: dict[tuple[str | None, bool, str], dict[int | str, StoredRun]] = {}
    for run in runs:
        by_seed = groups.setdefault((run.label, run.summary is None, run.identity), {})
        twin = by_seed.setdefault(run.seed, run)
        if twin is not run:
            warnings.warn(
                f"{run.path} has the settings and seed of {twin.path}. It is no independent "
                "sample, and is left out.",
                stacklevel=2,
            )
    members = [sorted(by_seed.values(), key=_by_seed) for by_seed in groups.values()]
    members = list(map(counting_failures, members))
    for group in (group for group in members if len({run.version for run in group}) > 1):
        oldest = min(group, key=lambda run: run.version or 0)
        warnings.warn(
            f"{oldest.path} is pooled with runs of a later release. The changelog lists the "
            "results that change from one to the next.",
            stacklevel=2,
        )
    firsts = [group[0] for group in members]
    # A label stands for a method's settings, but must not hide that it was scored on another task.
    ours = [run for run in firsts if not run.is_foreign]
    of_tasks = [x for x in _differing(ours, within_env=True) if x.startswith(_OF_THE_TASK)]

    @functools.cache
    def differing(label: str | None, only_finished: bool) -> tuple[list[str], list[str]]:
        peers = [x for x in firsts if x.label == label and (x.summary or not only_finished)]
        names = _differing(peers, within_env=label is not None)
        return names, [name for name in names if not _is_implied(name, peers)]

    def named(runs: list[StoredRun]) -> Group:
        first, label = runs[0], runs[0].label
        # Or a dead trial on one environment would make two methods of one label.
        names, chosen = differing(label, label is not None and first.summary is not None)
        settings = {name: first.settings[name] for name in names if name in first.settings}
        parts = [f"{x}={value}" for x, value in settings.items() if x in chosen and x != "env.id"]
        if label is not None:
            settings = {"label": label, "env.id": first.config["env.id"], **settings}
            parts.insert(0, label)
            settings |= {x: first.settings[x] for x in of_tasks if x in first.settings}
        return Group(runs, settings, ", ".join(parts) or _method_of(first))

    return [named(group) for group in members]


def _method_of(run: StoredRun) -> str:
    """A script's `recipe` says only whose settings it has."""
    script = run.config.get("script")
    return script.removesuffix(".py") if isinstance(script, str) else run.config["recipe"]


def _by_seed(run: StoredRun) -> tuple[bool, int | str]:
    return isinstance(run.seed, str), run.seed


def implied_settings(groups: list[Group]) -> list[str]:
    names = dict.fromkeys(name for group in groups for name in group.settings)
    runs = [group.runs[0] for group in groups]
    return [name for name in names if name != "label" and _is_implied(name, runs)]


def _is_implied(name: str, runs: list[StoredRun]) -> bool:
    """Whether each run has the value that its recipe and its preset give it."""
    return name != "env.id" and all(run.settings.get(name) == run.given.get(name) for run in runs)


def _differing(runs: list[StoredRun], within_env: bool) -> list[str]:
    """A label names one method, whatever settings it has for each environment."""

    def kind(run: StoredRun) -> tuple[str, bool]:
        return run.config["recipe"], run.summary is None

    def differs(name: str) -> bool:
        # A setting that only some recipes have adds nothing to the recipe's name. And only a
        # finished run says how many processes it had.
        having = {kind(run) for run in runs if name in run.settings}
        values: dict[str, set[str]] = {}
        for run in (run for run in runs if kind(run) in having):
            env = run.config["env.id"] if within_env else ""
            values.setdefault(env, set()).add(repr(run.settings.get(name)))
        return any(len(each) > 1 for each in values.values())

    names = [x for x in dict.fromkeys(x for run in runs for x in run.settings) if differs(x)]
    # A scenario's name says in one word what its tasks would.
    pairs = {(repr(x.settings.get("scenario")), repr(x.settings.get("tasks"))) for x in runs}
    says_all = "scenario" in names and len(dict(pairs)) == len(pairs)
    return [name for name in names if name != "tasks" or not says_all]
