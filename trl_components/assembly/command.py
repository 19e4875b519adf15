"""Running a recipe's function as a command."""

import contextlib
import dataclasses
import functools
import importlib.resources
import inspect
import os
import random
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml

from trl_components import distributed
from trl_components.assembly.arguments import parse_arguments
from trl_components.assembly.devices import learner_device
from trl_components.assembly.loading import load_settings, presets
from trl_components.assembly.settings import Settings
from trl_components.assembly.sweeps import run_sweep
from trl_components.errors import InputError, RunError
from trl_components.runs.loggers import check_logger
from trl_components.seeding import derive_seed

_USAGE = """\
Arguments:
  name=value       change a setting, as in env.id=Hopper-v5 or hidden=[64,64]
  preset=NAME      start from tuned settings: {presets}
  --config FILE    start from a YAML file, such as a run's config.yaml
  -m               sweep over values, as in seed=0,1,2

Settings:
"""


def recipe(kind: type[Settings]) -> Callable[[Callable[[Any], Any]], Callable[..., None]]:
    """Turn `main(cfg)` into a command whose arguments are settings of `kind`.

    The command seeds the process, joins torchrun's job if there is one, and prints bad input as
    a message. It reads `sys.argv`, or the list of arguments that it is called with.
    """

    def decorate(function: Callable[[Any], Any]) -> Callable[..., None]:
        @functools.wraps(function)
        def command(argv: Sequence[str] | None = None) -> None:
            with messages():
                arguments = parse_arguments(kind, sys.argv[1:] if argv is None else argv)
                load = functools.partial(load_settings, kind, file=arguments.file)
                launch = functools.partial(_launch, function, _script_of(function))
                if arguments.help:
                    _print_help(function, load(arguments.overrides))
                elif arguments.multirun:
                    run_sweep(arguments, load, launch)
                else:
                    launch(load(arguments.overrides))

        command.settings = kind  # type: ignore[attr-defined]
        return command

    return decorate


@contextlib.contextmanager
def messages() -> Iterator[None]:
    """Inside, our errors end the process with a message, and warnings take one line."""
    usual = warnings.formatwarning
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        yield
    except (InputError, RunError, OSError) as error:
        if os.environ.get("TRL_TRACEBACK"):
            raise
        print(f"error: {error}", file=sys.stderr)
        code = getattr(error, "exit_code", 2 if isinstance(error, InputError) else 1)
        raise SystemExit(code) from None
    except KeyboardInterrupt:
        print("\nInterrupted.", file=sys.stderr)
        raise SystemExit(130) from None
    finally:
        warnings.formatwarning = usual


def allow_local_modules() -> None:
    """Let `env.id=module:Name-v0` find a module in the working directory."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))


def _launch(function: Callable[[Any], Any], script: str | None, cfg: Settings) -> None:
    allow_local_modules()
    device = learner_device(cfg)
    if cfg.log.logger is not None:
        check_logger(cfg.log.logger)
    if cfg.threads is not None:
        torch.set_num_threads(cfg.threads)
    cfg.script = script  # type: ignore[misc]
    with distributed.joined(device, cfg.rank_timeout):
        seed = derive_seed(cfg.seed, "process", distributed.rank())
        random.seed(seed)
        np.random.seed(seed)
        torch.manual_seed(seed)
        function(cfg)


def _script_of(function: Callable) -> str | None:
    """The file name of a user's recipe, or None for one of the library's."""
    file = Path(inspect.getfile(function))
    own = Path(str(importlib.resources.files("trl_components.recipes"))) / file.name
    unchanged = own.exists() and file.exists() and own.read_bytes() == file.read_bytes()
    return None if unchanged else file.name


def _print_help(function: Callable, cfg: Settings) -> None:
    print(f"{inspect.getdoc(function) or cfg.recipe}\n")
    print(_USAGE.format(presets=", ".join(presets(cfg.recipe)) or "(none)"), end="")
    print(yaml.safe_dump(dataclasses.asdict(cfg), sort_keys=False, default_flow_style=None))
