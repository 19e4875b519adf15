"""Sweeps, run by Hydra's launchers, with one folder for each run."""

import contextlib
import dataclasses
import gc
import itertools
import logging
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from omegaconf import DictConfig

from trl_components.errors import InputError, Interrupted, import_extra
from trl_components.process.signals import WATCH
from trl_components.runs.files.folder import RunFolder
from trl_components.settings.arguments import Arguments, parse_arguments
from trl_components.settings.base import Layer, Settings
from trl_components.settings.checking import check_names, setting_types
from trl_components.settings.loading import literal
from trl_components.settings.sources import own_hydra

Load = Callable[[Layer], Settings]
Launch = Callable[[Settings], dict[str, Any] | None]

_PLUGINS = {"joblib": "launcher", "submitit": "launcher", "optuna": "sweeper"}
_REQUEUES = 100


def run_sweep(arguments: Arguments, load: Load, launch: Launch) -> None:
    """Launch a grid of runs, or the trials of one of Hydra's sweepers."""
    _check_plugins(arguments.hydra)
    chosen = {name: values[0] for name, values in arguments.swept.items()}
    first = load({**arguments.overrides, **chosen, "resume": False})
    default = Path("runs") / f"{first.recipe}-sweep-{time.strftime('%Y%m%d-%H%M%S')}"
    has_sweeper = any(re.match(r"hydra/sweeper=(?!basic$)", x) for x in arguments.hydra)
    plan = _trials if has_sweeper else _grid
    root, config, overrides, settings_of_job = plan(arguments, load, first, default)
    launcher = next((x[15:] for x in arguments.hydra if x.startswith("hydra/launcher=")), "basic")
    job = _Job(lambda job: load(settings_of_job(job)), launch)
    config["hydra"] = {"sweep": {"dir": _literal(root / ".hydra")}, "job": {"chdir": False}}
    ConfigStore.instance().store("trl_components_sweep", config)
    if launcher == "submitit_slurm":  # By default it would requeue no job that times out.
        overrides.append(f"hydra.launcher.max_num_timeout={_REQUEUES}")
    overrides = ["hydra/job_logging=none", *overrides, *arguments.hydra]
    with own_hydra(first.recipe), contextlib.ExitStack() as stack, _logging_kept():
        if launcher == "joblib":
            # This process waits for the jobs to save, where joblib would kill them.
            stack.enter_context(WATCH.watching())
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            job.stop_file = WATCH.stop_file = Path(folder) / "stop"
            job.adapts_threads = not os.environ.get("OMP_NUM_THREADS")
        try:
            GlobalHydra.instance().hydra.multirun("trl_components_sweep", job, overrides)  # type: ignore[union-attr]
        except HydraException as error:
            raise InputError(f"Hydra cannot launch this sweep: {error}") from error


@dataclasses.dataclass
class _Job:
    """Runs one job of a sweep, in whichever process the launcher has chosen."""

    load: Callable[[DictConfig], Settings]
    launch: Launch
    stop_file: Path | None = None
    stop: Interrupted | None = None
    adapts_threads: bool = False

    def __call__(self, job: DictConfig) -> float | None:
        if self.stop_file is not None:
            WATCH.install()  # For good: if a signal killed an idle worker, joblib would kill all.
            WATCH.stop_file = self.stop_file
        if self.adapts_threads:
            # joblib sets this to the worker's share of the cores, which a run would take in full.
            # Its MKL_NUM_THREADS stays, and keeps that share as the most.
            os.environ.pop("OMP_NUM_THREADS", None)
        # After a failed job Hydra goes on to the next, which is wrong if a signal ended it.
        if self.stop is not None:
            raise self.stop
        try:
            if WATCH.requested:
                WATCH.stop("the sweep was stopped. Add resume=true to go on.")
            gc.collect()  # The last job's replay is held by reference cycles.
            return (self.launch(self.load(job)) or {}).get("eval_return")
        except Interrupted as stop:
            self.stop = stop
            raise


Plan = tuple[Path, Layer, list[str], Callable[[DictConfig], Layer]]
"""The sweep's folder, the configuration and overrides for Hydra, and each job's settings."""


@contextlib.contextmanager
def _logging_kept() -> Iterator[None]:
    """Hydra sets up the root logger for itself, and leaves it so."""
    root = logging.getLogger()
    level, handlers = root.level, list(root.handlers)
    try:
        yield
    finally:
        root.setLevel(level)
        root.handlers[:] = handlers


def _grid(arguments: Arguments, load: Load, first: Settings, default: Path) -> Plan:
    """Every combination is checked before the first is launched."""
    combinations = [
        dict(zip(arguments.swept, values, strict=True))
        for values in itertools.product(*arguments.swept.values())
    ]
    jobs = [{**arguments.overrides, **combination} for combination in combinations]
    checked = [load({**job, "resume": False}) for job in jobs]
    if first.run_dir is None:
        load(jobs[0])  # It refuses resume=true, which would start every run anew.
    folders = [Path(cfg.run_dir or default).expanduser() for cfg in checked]
    root = Path(os.path.commonpath([folder.absolute() for folder in folders]))
    if len(set(folders)) < len(folders) or len(folders) == 1:  # Not told apart by interpolation.
        folders = [f / _folder_name(c) for f, c in zip(folders, combinations, strict=True)]
    if len(set(folders)) < len(folders):
        raise InputError("Two runs of this sweep would share a folder. Is a value repeated?")
    for job, folder in zip(jobs, folders, strict=True):
        job["run_dir"] = _literal(folder)
        if _is_requeued(arguments) and not load(job).resume:
            RunFolder(folder).check_unused()
            job["resume"] = True
    # Hydra sweeps over job numbers only, so values need not pass through its grammar again.
    return root, {"job": 0}, [f"job=range({len(jobs)})"], lambda job: jobs[job.job]


def _trials(arguments: Arguments, load: Load, first: Settings, default: Path) -> Plan:
    """The sweeper picks each trial's values, and is told its `eval_return`."""
    root, kind = Path(first.run_dir or default).expanduser().absolute(), type(first)
    if arguments.overrides.get("resume") or arguments.swept:
        raise InputError("A sweeper's trials cannot be resumed, and text in them needs quotes.")
    for searched in arguments.searched:
        check_names(_nested(searched.partition("=")[0]), list(setting_types(kind)))
    # A longer search under the same folder goes on counting.
    start = 1 + max(
        (int(x.name[6:]) for x in root.glob("trial-*") if x.name[6:].isdigit()), default=-1
    )

    def settings_of_job(job: DictConfig) -> Layer:
        own = HydraConfig.get()
        chosen = parse_arguments(kind, list(own.overrides.task)).overrides
        folder = root / f"trial-{start + own.job.num}"
        place = {"run_dir": _literal(folder), "resume": _is_requeued(arguments)}
        return {**arguments.overrides, **chosen, **place}

    # Optuna's sweeper would look for the lowest return.
    is_optuna = "hydra/sweeper=optuna" in arguments.hydra
    direction = ["hydra.sweeper.direction=maximize"] if is_optuna else []
    return root, {}, [*direction, *(f"+{x}" for x in arguments.searched)], settings_of_job


def _is_requeued(arguments: Arguments) -> bool:
    """Such a job starts again with the same settings, and must then go on from its checkpoint."""
    return any(x.startswith("hydra/launcher=submitit") for x in arguments.hydra)


def _nested(name: str) -> Layer:
    first, _, rest = name.partition(".")
    return {first: _nested(rest) if rest else 0}


def _literal(path: Path) -> str:
    return literal(str(path.absolute()))


def _folder_name(combination: dict[str, Any]) -> str:
    name = ",".join(f"{key}={value}" for key, value in combination.items()) or "run"
    return re.sub(r'[<>:"/\\|?*\[\]{}]', "_", name.replace(" ", ""))


def _check_plugins(overrides: list[str]) -> None:
    for extra, role in _PLUGINS.items():
        if any(override.startswith(f"hydra/{role}={extra}") for override in overrides):
            import_extra(f"hydra_plugins.hydra_{extra}_{role}", f"The {extra} {role}", extra)
