"""Sweeps, run by Hydra's launchers, with one folder for each run."""

import itertools
import os
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import hydra
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException

from trl_components.assembly.arguments import Arguments
from trl_components.assembly.settings import Settings
from trl_components.errors import InputError, import_extra
from trl_components.runs.run import Interrupted


def run_sweep(
    arguments: Arguments, load: Callable[[dict], Settings], launch: Callable[[Settings], None]
) -> None:
    """Check every combination of the swept values, then launch them."""
    _check_launcher(arguments.hydra)
    combinations = [
        dict(zip(arguments.swept, values, strict=True))
        for values in itertools.product(*arguments.swept.values())
    ]
    jobs = [{**arguments.overrides, **combination} for combination in combinations]
    checked = [load({**job, "resume": False}) for job in jobs]
    default = Path("runs") / f"{checked[0].recipe}-sweep-{time.strftime('%Y%m%d-%H%M%S')}"
    folders = [Path(cfg.run_dir or default).expanduser() for cfg in checked]
    root = Path(os.path.commonpath([folder.absolute() for folder in folders]))
    if len(set(folders)) < len(folders) or len(folders) == 1:  # Not told apart by interpolation.
        folders = [f / _folder_name(c) for f, c in zip(folders, combinations, strict=True)]
    if len(set(folders)) < len(folders):
        raise InputError("Two runs of this sweep would share a folder. Is a value repeated?")
    for job, folder in zip(jobs, folders, strict=True):
        job["run_dir"] = str(folder.absolute()).replace("${", r"\${")

    stops: list[Interrupted] = []

    def run_job(config: Any) -> None:
        # After a failed job Hydra goes on to the next, which is wrong if a signal ended it.
        if stops:
            raise stops[0]
        try:
            launch(load(jobs[config.job]))
        except Interrupted as stop:
            stops.append(stop)
            raise

    # Hydra sweeps over job numbers only, so values need not pass through its grammar again.
    own = {"sweep": {"dir": str(root / ".hydra")}, "job": {"name": checked[0].recipe}}
    ConfigStore.instance().store("trl_sweep", {"job": 0, "hydra": own})
    argv = [
        sys.argv[0],
        "-m",
        f"job=range({len(jobs)})",
        "hydra/job_logging=none",
        *arguments.hydra,
    ]
    # Hydra reads only sys.argv, and without the variable it prints tracebacks and exits.
    with mock.patch("sys.argv", argv), mock.patch.dict(os.environ, HYDRA_FULL_ERROR="1"):
        try:
            hydra.main(config_path=None, config_name="trl_sweep", version_base="1.3")(run_job)()
        except HydraException as error:
            raise InputError(f"Hydra cannot launch this sweep: {error}") from error


def _folder_name(combination: dict[str, Any]) -> str:
    name = ",".join(f"{key}={value}" for key, value in combination.items()) or "run"
    return re.sub(r'[<>:"/\\|?*\[\]{}]', "_", name.replace(" ", ""))


def _check_launcher(overrides: list[str]) -> None:
    for extra in ("joblib", "submitit"):
        if any(override.startswith(f"hydra/launcher={extra}") for override in overrides):
            import_extra(f"hydra_plugins.hydra_{extra}_launcher", f"The {extra} launcher", extra)
