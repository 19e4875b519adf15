"""Reading what a report needs of its runs."""

import contextlib
import hashlib
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from trl_components.errors import InputError, suggest
from trl_components.modules.packnet import weights_of
from trl_components.reports.finding import find
from trl_components.reports.foreign.adopting import foreign_runs
from trl_components.reports.records import INCIDENTAL, NO_ENV, USUAL_COLUMNS, Series, StoredRun
from trl_components.runs.files.folder import RunFolder, flatten
from trl_components.runs.files.metrics import RETURN_BESIDE, parse_metrics
from trl_components.runs.policies.policy import read_policy
from trl_components.settings.sources import is_packaged, packaged, preset, presets

# A user's setting that is named as one of the report's own columns is shown as "setting NAME".
_OWN_COLUMNS = ("label", "seeds", "status", "processes", "script_hash", "policy_size")
_NEEDED = ("seed", "recipe", "env.id")


def read_runs(
    paths: Iterable[str | Path],
    labels: Mapping[str, str | Path],
    ignore: Collection[str],
    metric: str | None,
    envs: Collection[str] = (),
) -> list[StoredRun]:
    """The runs in or under `paths` and the paths of `labels`, without the settings in `ignore`."""
    known: dict[str, None] = {}
    runs, logs = [], defaultdict(list)
    for path, source in find(paths, labels).items():
        if source.kind == "ours":
            runs.append(_read(RunFolder(path), source.label, metric, known))
        else:
            logs[source].append(path)
    others = foreign_runs(logs, runs, metric, envs)
    known |= {name: None for run in others for name, x in run.series.items() if len(x.values)}
    runs += others
    if metric is not None and metric not in known:
        logged = ", ".join(known) or "nothing"
        raise InputError(
            f"No run has logged {metric!r}.{suggest(metric, known)} They have: {logged}."
        )
    _tell_origins_apart(runs)
    _tell_networks_apart(runs)
    settings = {name for run in runs for name in run.config} - {*_NEEDED}
    ignored: dict[str, None] = {}
    for name in ignore:
        meant = [x for x in settings if f"{x}.".startswith((f"{name}.", f"setting {name}."))]
        if not meant:
            hint = suggest(name, settings)
            warnings.warn(f"{name!r} is no setting that can be ignored.{hint}", stacklevel=1)
        ignored |= dict.fromkeys(meant)
    if "preset" in ignored:  # Then what it sets has to name the groups.
        runs = [replace(run, given={}) for run in runs]
    return [replace(run, config=run.config | ignored) for run in runs]


def _tell_origins_apart(runs: list[StoredRun]) -> None:
    """One setting may have named other data, weights or code at another time."""
    found: dict[str, set[str]] = {}
    for name, origin in (item for run in runs for item in run.origins.items()):
        found.setdefault(name, set()).add(origin)
    for run in runs:
        for name, origin in (x for x in run.origins.items() if len(found[x[0]]) > 1):
            setting = name.rpartition(".")[0]
            alike = (x for x in runs if _under(x, setting) == _under(run, setting))
            if any(x.origins.get(name, origin) != origin for x in alike):
                run.config[name] = origin


def _tell_networks_apart(runs: list[StoredRun]) -> None:
    """A later release may build another network from the same settings."""
    alike = defaultdict(list)
    for run in runs:
        if RunFolder(run.path).policy.is_file():
            alike[run.identity].append(run)
    for peers in (x for x in alike.values() if len({run.version for run in x}) > 1):
        stored = (weights_of(read_policy(run.path)["weights"], None) for run in peers)
        sizes = [sum(x.numel() for x in weights.values() if x.ndim > 1) for weights in stored]
        if len(set(sizes)) > 1:
            for run, size in zip(peers, sizes, strict=True):
                run.config["policy_size"] = size


def _under(run: StoredRun, setting: str) -> dict[str, Any]:
    """That setting, or those of that group."""
    names = (x for x in run.config if f"{x}.".startswith(f"{setting}.") and x not in run.origins)
    return {name: run.config[name] for name in names if name not in INCIDENTAL}


def _read(
    folder: RunFolder, label: str | None, metric: str | None, known: dict[str, None]
) -> StoredRun:
    config, summary = flatten(folder.read_config()), folder.read_summary()
    config = {f"setting {name}" if name in _OWN_COLUMNS else name: x for name, x in config.items()}
    # To pass None for an argument is not to leave it out.
    config |= {name: "null" for name, x in config.items() if x is None and ".kwargs." in name}
    if folder.version() == 1:  # It had no such setting, and reading it adds one.
        config.pop("text.float_ids", None)
    if "recipe" not in config and not config.keys() & {"env.id", "total_steps"}:
        # A `Run` without settings.
        config = {"recipe": "own", "env.id": "", "seed": str(folder.path), **config}
    if config.get("env.id", "") is None:
        config["env.id"] = NO_ENV
    if missing := [name for name in _NEEDED if not isinstance(config.get(name), str | int)]:
        raise InputError(f"{folder.config} has no {', '.join(missing)}. Is it cut short?")
    # A run from before a setting existed ran with its default.
    usual = flatten(packaged(config["recipe"])) if is_packaged(config["recipe"]) else {}
    config = {**usual, **config}
    if config.get("preset") in presets(str(config["recipe"])):
        usual |= flatten(preset(config["recipe"], config["preset"]))
    origins = folder.read_origins()
    if "script_hash" in origins:
        config["script_hash"] = origins.pop("script_hash")
    elif (script := folder.source / str(config.get("script"))).is_file():  # Format 2.
        config["script_hash"] = hashlib.sha256(script.read_bytes()).hexdigest()[:8]
    if summary is None:
        warnings.warn(f"{folder.path} is unfinished, and is reported apart.", stacklevel=1)
    elif not isinstance(summary.get("eval_return", ""), int | float | None):
        raise InputError(f"{folder.summary} has no number for eval_return.")
    else:
        config["processes"] = summary.get("processes", 1)
    text = ""
    with contextlib.suppress(FileNotFoundError):
        text = folder.metrics.read_text(encoding="utf-8-sig", errors="replace")
    if summary is None:  # Its last line may be half written.
        text = text[: text.rfind("\n") + 1]
    if not (rows := parse_metrics(text, folder.metrics)):
        warnings.warn(f"{folder.metrics} is missing or empty, so it has no curve.", stacklevel=1)
    known.update(dict.fromkeys(name for row in rows for name in row))
    rows.sort(key=lambda row: (row.get("env_steps", 0), row.get("updates", 0)))
    asked = [metric, RETURN_BESIDE.get(metric, metric)] if metric else []
    series = {name: Series.of(rows, name) for name in {*USUAL_COLUMNS, *asked}}
    if digest := (summary or {}).get("data_digest"):
        origins["data.source.digest"] = digest[:8]
    return StoredRun(folder.path, label, config, summary, series, usual, origins, folder.version())
