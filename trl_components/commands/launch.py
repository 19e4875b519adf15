"""One call of a recipe's function, and what the builders need to know of it."""

import contextvars
import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from trl_components.assembly.devices import learner_device
from trl_components.assembly.envs import close_kept
from trl_components.commands.scripts import Script
from trl_components.process import distributed, working_folder
from trl_components.process.seeding import derive_seed, seed_globals
from trl_components.process.threads import THREADS
from trl_components.runs.files.loggers import check_logger
from trl_components.settings import Settings, usage
from trl_components.settings.outside import announce_imports, pin_paths

S = TypeVar("S", bound=Settings)


@dataclasses.dataclass
class Launch:
    script: Script
    summary: dict[str, Any] | None = None
    at_end: Callable[[], None] | None = None


current: contextvars.ContextVar[Launch | None] = contextvars.ContextVar("launch", default=None)


def launch(function: Callable[[S], object], script: Script, cfg: S) -> dict[str, Any] | None:
    """Returns the summary of the last run that the function finished."""
    pin_paths(cfg)
    announce_imports(cfg)
    usage.start_noting(cfg)
    device = learner_device(cfg)
    if cfg.log.logger is not None:
        check_logger(cfg.log.logger)
    record = Launch(script)
    token = current.set(record)
    try:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        with (
            working_folder.remembered(),
            THREADS.chosen(cfg.threads),
            distributed.joined(device, cfg.rank_timeout),
        ):
            seed_process(cfg)
            function(cfg)
        if record.at_end is not None:
            record.at_end()
    finally:
        current.reset(token)
        close_kept()
    return record.summary


def seed_process(cfg: Settings) -> None:
    seed_globals(derive_seed(cfg.seed, "process", distributed.rank()))
