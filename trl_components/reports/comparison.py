"""Reading many runs, and grouping them by the settings that differ."""

import warnings
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trl_components.errors import InputError
from trl_components.runs.folder import RunFolder, flatten
from trl_components.runs.metrics import Row, parse_metrics

# These say where and how a run was made, not what was learnt.
_INCIDENTAL = ("seed", "compile", "cuda_graphs", "threads", "rank_timeout", "replay.memmap")
_NEEDED = ("seed", "recipe", "env.id")
_INCIDENTAL_ENDS = ("device", "subprocesses")
_INCIDENTAL_STARTS = ("log.", "checkpoint.", "eval.every")


@dataclass(frozen=True)
class FinishedRun:
    path: Path
    config: dict[str, Any]
    """Under dotted names."""
    summary: dict[str, Any]
    rows: list[Row]

    @property
    def settings(self) -> dict[str, Any]:
        chosen = {
            name: value
            for name, value in self.config.items()
            if name not in _INCIDENTAL
            and not name.endswith(_INCIDENTAL_ENDS)
            and not name.startswith(_INCIDENTAL_STARTS)
        }
        return {**chosen, "processes": self.summary["processes"]}


def read_runs(paths: Iterable[str | Path], ignore: Collection[str] = ()) -> list[FinishedRun]:
    """The finished runs in or under `paths`, without the settings in `ignore`.

    Each unfinished one gets a warning.
    """
    folders: dict[Path, RunFolder] = {}
    for path in (Path(path).expanduser() for path in paths):
        found = [RunFolder(file.parent) for file in sorted(path.rglob("metrics.csv"))]
        found = [folder for folder in found if folder.config.exists()]
        if not found:
            raise InputError(f"There is no run folder in or under {path}.")
        folders.update({folder.path.resolve(): folder for folder in found})
    runs = []
    for folder in folders.values():
        config, summary = flatten(folder.read_config()), folder.read_summary()
        config.update({name: None for name in ignore if name not in _NEEDED})
        if summary is None:
            warnings.warn(f"{folder.path} is unfinished, and is left out.", stacklevel=2)
            continue
        text = folder.metrics.read_text(encoding="utf-8-sig", errors="replace")
        runs.append(FinishedRun(folder.path, config, summary, parse_metrics(text, folder.metrics)))
    if not runs:
        raise InputError("None of these runs has finished. Resume them first.")
    return runs


def group_runs(runs: list[FinishedRun]) -> list[tuple[dict[str, Any], list[FinishedRun]]]:
    """(the settings that tell a group from the others, its runs), one run for each seed."""
    groups: dict[str, dict[int, FinishedRun]] = {}
    for run in runs:
        # A setting that an earlier release lacked is the same as one that is not set.
        given = sorted(item for item in run.settings.items() if item[1] is not None)
        by_seed = groups.setdefault(repr(given), {})
        twin = by_seed.setdefault(run.config["seed"], run)
        if twin is not run:
            warnings.warn(
                f"{run.path} has the settings and seed of {twin.path}. It is no independent "
                "sample, and is left out.",
                stacklevel=2,
            )
    members = [list(by_seed.values()) for by_seed in groups.values()]
    names = _differing([group[0].settings for group in members])
    if "scenario" in names and "tasks" in names:
        names.remove("tasks")  # Its name says the same in one word.
    labels = [{n: g[0].settings[n] for n in names if n in g[0].settings} for g in members]
    return list(zip(labels, members, strict=True))


def _differing(settings: list[dict[str, Any]]) -> list[str]:
    names = dict.fromkeys(name for each in settings for name in each)

    def differs(name: str) -> bool:
        # A setting that only some recipes have adds nothing to the recipe's name.
        having = {each["recipe"] for each in settings if name in each}
        return len({repr(each.get(name)) for each in settings if each["recipe"] in having}) > 1

    return [name for name in names if differs(name)]
