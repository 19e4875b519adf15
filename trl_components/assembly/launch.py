"""One call of a recipe's function, and what the builders need to know of it."""

import contextvars
import dataclasses
import inspect
import random
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch

from trl_components import distributed
from trl_components.assembly.devices import learner_device
from trl_components.assembly.envs import SINGLE
from trl_components.assembly.scripts import Script
from trl_components.runs.loggers import check_logger
from trl_components.seeding import derive_seed
from trl_components.settings import Settings, usage

S = TypeVar("S", bound=Settings)


@dataclasses.dataclass
class Launch:
    function: Callable[..., object]
    script: Script
    cfg: Settings
    summary: dict[str, Any] | None = None

    def unapplied_settings(self) -> list[str]:
        variable = next(iter(inspect.signature(self.function).parameters))
        source = usage.source_of(self.function) + self.script.nearby_source()
        return usage.unapplied(self.cfg, source, variable)


current: contextvars.ContextVar[Launch | None] = contextvars.ContextVar("launch", default=None)


def launch(function: Callable[[S], object], script: Script, cfg: S) -> dict[str, Any] | None:
    """Returns the summary of the last run that the function finished."""
    usage.start_noting(cfg)
    device, threads = learner_device(cfg), torch.get_num_threads()
    if cfg.log.logger is not None:
        check_logger(cfg.log.logger)
    record = Launch(function, script, cfg)
    token = current.set(record)
    try:
        if cfg.threads is not None:
            torch.set_num_threads(cfg.threads)
        with distributed.joined(device, cfg.rank_timeout):
            seed = derive_seed(cfg.seed, "process", distributed.rank())
            random.seed(seed)
            np.random.seed(seed)
            torch.manual_seed(seed)
            function(cfg)
    finally:
        current.reset(token)
        SINGLE.close()
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
    return record.summary
