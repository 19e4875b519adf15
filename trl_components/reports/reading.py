"""Finding run folders, and reading what a report needs of them."""

import contextlib
import functools
import os
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from trl_components.errors import InputError, suggest
from trl_components.runs.folder import RunFolder, flatten
from trl_components.runs.metrics import parse_metrics
from trl_components.settings.sources import is_packaged, packaged

# These say where and how a run was made, not what was learnt.
_INCIDENTAL = ("seed", "compile", "cuda_graphs", "threads", "rank_timeout", "replay.memmap")
_INCIDENTAL_ENDS = ("device", "subprocesses", "float_ids")
_INCIDENTAL_STARTS = ("log.", "checkpoint.", "eval.every")
_NEEDED = ("seed", "recipe", "env.id")
_USUAL_COLUMNS = ("env_steps", "updates", "wall_s", "eval_return", "eval_success")


@dataclass(frozen=True)
class StoredRun:
    path: Path
    label: str | None
    config: dict[str, Any]
    """Under dotted names."""
    summary: dict[str, Any] | None
    """None if it is unfinished."""
    columns: dict[str, np.ndarray]
    """Of metrics.csv, with NaN where a value was not measured."""

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        chosen = {
            name: value
            for name, value in self.config.items()
            if name not in _INCIDENTAL
            and not name.endswith(_INCIDENTAL_ENDS)
            and not name.startswith(_INCIDENTAL_STARTS)
        }
        return {**chosen, "processes": (self.summary or {}).get("processes", 1)}

    def result(self, name: str) -> Any:
        """The summary's entry, or else the last value of that column, or None."""
        if self.summary is not None and name in self.summary:
            return self.summary[name]
        values = self.columns.get(name, np.zeros(0))
        return float(values[~np.isnan(values)][-1]) if (~np.isnan(values)).any() else None


def read_runs(
    paths: Iterable[str | Path],
    labels: Mapping[str, str | Path],
    ignore: Collection[str],
    metric: str | None,
) -> list[StoredRun]:
    """The runs in or under `paths` and the paths of `labels`, without the settings in `ignore`."""
    folders: dict[Path, tuple[RunFolder, str | None]] = {}
    named = [*((None, path) for path in paths), *labels.items()]
    for label, path in named:
        if not (found := list(_folders(Path(path).expanduser(), set()))):
            raise InputError(f"There is no run folder in or under {path}.")
        folders.update({folder.path.resolve(): (folder, label) for folder in found})
    known: dict[str, None] = {}
    runs = [_read(folder, label, ignore, metric, known) for folder, label in folders.values()]
    if metric is not None and metric not in known:
        raise InputError(
            f"No run has logged {metric!r}.{suggest(metric, known)} They have: {', '.join(known)}."
        )
    return runs


def _folders(path: Path, seen: set[Path]) -> Iterator[RunFolder]:
    """It follows links, each once."""
    if not path.is_dir() or path.resolve() in seen:
        return
    seen.add(path.resolve())
    folder = RunFolder(path)
    has_results = any(x.exists() for x in (folder.metrics, folder.summary, folder.checkpoints))
    if folder.config.exists() and (has_results or (path / ".lock").exists()):
        yield folder
    elif folder.summary.exists() or folder.policy.exists():
        warnings.warn(f"{path} has no config.yaml, and is left out.", stacklevel=1)
    for inner in sorted(path.iterdir()) if os.access(path, os.R_OK) else ():
        yield from _folders(inner, seen)


def _read(
    folder: RunFolder,
    label: str | None,
    ignore: Collection[str],
    metric: str | None,
    known: dict[str, None],
) -> StoredRun:
    config, summary = flatten(folder.read_config()), folder.read_summary()
    if "recipe" not in config and not config.keys() & {"env.id", "total_steps"}:
        # A `Run` without settings.
        config = {"recipe": "own", "env.id": "", "seed": str(folder.path), **config}
    if missing := [name for name in _NEEDED if not isinstance(config.get(name), str | int)]:
        raise InputError(f"{folder.config} has no {', '.join(missing)}. Is it cut short?")
    # A run from before a setting existed ran with its default.
    usual = flatten(packaged(config["recipe"])) if is_packaged(config["recipe"]) else {}
    config = {**usual, **config, **{name: None for name in ignore if name not in _NEEDED}}
    if summary is None:
        warnings.warn(f"{folder.path} is unfinished, and is reported apart.", stacklevel=1)
    elif not isinstance(summary.get("eval_return", ""), int | float | None):
        raise InputError(f"{folder.summary} has no number for eval_return.")
    text = ""
    with contextlib.suppress(FileNotFoundError):
        text = folder.metrics.read_text(encoding="utf-8-sig", errors="replace")
    if summary is None:  # Its last line may be half written.
        text = text[: text.rfind("\n") + 1]
    if not (rows := parse_metrics(text, folder.metrics)):
        warnings.warn(f"{folder.metrics} is missing or empty, so it has no curve.", stacklevel=1)
    known.update(dict.fromkeys(name for row in rows for name in row))
    names = {*_USUAL_COLUMNS, metric or "eval_return"}
    columns = {name: np.array([row.get(name, np.nan) for row in rows], float) for name in names}
    return StoredRun(folder.path, label, config, summary, columns)
