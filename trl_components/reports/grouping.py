"""Grouping runs by the settings that differ."""

import warnings
from dataclasses import dataclass
from typing import Any

from trl_components.reports.reading import StoredRun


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
    groups: dict[str, dict[int, StoredRun]] = {}
    for run in runs:
        given = sorted(item for item in run.settings.items() if item[1] is not None)
        by_seed = groups.setdefault(repr((run.label, run.summary is None, given)), {})
        twin = by_seed.setdefault(run.config["seed"], run)
        if twin is not run:
            warnings.warn(
                f"{run.path} has the settings and seed of {twin.path}. It is no independent "
                "sample, and is left out.",
                stacklevel=2,
            )
    members = [list(by_seed.values()) for by_seed in groups.values()]
    firsts = [group[0] for group in members]
    shown = {
        label: _differing([run for run in firsts if run.label == label], label is not None)
        for label in {run.label for run in firsts}
    }
    return [_named(group, shown[group[0].label]) for group in members]


def _named(runs: list[StoredRun], names: list[str]) -> Group:
    first = runs[0]
    settings = {name: first.settings[name] for name in names if name in first.settings}
    parts = [f"{name}={value}" for name, value in settings.items() if name != "env.id"]
    if first.label is not None:
        settings, parts = (
            {"label": first.label, "env.id": first.config["env.id"], **settings},
            [first.label, *parts],
        )
    return Group(runs, settings, ", ".join(parts) or first.config["recipe"])


def _differing(runs: list[StoredRun], within_env: bool) -> list[str]:
    """A label names one method, whatever settings it has for each environment."""

    def differs(name: str) -> bool:
        # A setting that only some recipes have adds nothing to the recipe's name.
        having = {run.config["recipe"] for run in runs if name in run.settings}
        values: dict[str, set[str]] = {}
        for run in (run for run in runs if run.config["recipe"] in having):
            env = run.config["env.id"] if within_env else ""
            values.setdefault(env, set()).add(repr(run.settings.get(name)))
        return any(len(each) > 1 for each in values.values())

    names = [x for x in dict.fromkeys(x for run in runs for x in run.settings) if differs(x)]
    # A scenario's name says in one word what its tasks would.
    return [name for name in names if name != "tasks" or "scenario" not in names]
