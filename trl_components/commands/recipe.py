"""A recipe's function as a command. Nothing here imports torch before training starts."""

import contextlib
import functools
import inspect
import os
import re
import shlex
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import yaml

from trl_components.commands.scripts import Script, stop_if_only_importing
from trl_components.errors import InputError, RunError, brief
from trl_components.process.console import forgiving_output
from trl_components.settings import Settings
from trl_components.settings.arguments import Arguments, parse_arguments
from trl_components.settings.loading import as_dataclass, base_recipe, load_settings
from trl_components.settings.sources import presets
from trl_components.settings.sweeps import run_sweep
from trl_components.settings.usage import values_of

if TYPE_CHECKING:
    from gymnasium import Space
    from torch import nn

S = TypeVar("S", bound=Settings)
MakePolicy = Callable[[S, "Space", "Space"], "nn.Module"]

_USAGE = """\
Arguments:
  name=value       change a setting, as in env.id=Hopper-v5 or hidden=[64,64]
  preset=NAME      start from tuned settings: {presets}
  --config FILE    start from a YAML file, such as a run's config.yaml
  -m               sweep over values, as in seed=0,1,2

Settings can name Python modules, which are imported and so run. That holds for --config and for
resume=true too, so use files and folders that you trust. Each module's file is printed first.

Settings:
"""


def recipe(
    kind: type[S], *, policy: MakePolicy[S] | None = None
) -> Callable[[Callable[[S], object]], "Recipe[S]"]:
    """Turn `main(cfg)` into a `Recipe` whose arguments are settings of `kind`.

    Args:
        policy: builds the untrained actor from `(cfg, observation_space, action_space)`. With it,
            `eval` and `export` work on runs whose networks the library cannot rebuild.
    """
    return lambda function: Recipe(function, as_dataclass(kind), policy)


class Recipe(Generic[S]):
    """A training script's `main`. It seeds the process, and joins any job of torchrun."""

    def __init__(
        self, function: Callable[[S], object], settings: type[S], policy: MakePolicy[S] | None
    ) -> None:
        functools.update_wrapper(self, function)
        self.function, self.settings, self.make_policy = function, settings, policy
        self.script = Script.of(function, settings)

    def __call__(self, argv: Sequence[str] | None = None) -> None:
        """Run as a command, on `argv` or `sys.argv`. Bad input prints a message and exits."""
        stop_if_only_importing(self)
        with messages():
            arguments = parse_arguments(self.settings, sys.argv[1:] if argv is None else argv)
            if arguments.help:
                self._print_help(self._load(arguments, arguments.overrides))
            elif arguments.multirun:
                run_sweep(arguments, functools.partial(self._load, arguments), self._launch)
            else:
                self._launch(self._load(arguments, arguments.overrides))

    def run(self, argv: Sequence[str] | str = ()) -> dict[str, Any]:
        """Make one run from arguments such as "lr=1e-3". Returns its summary, or raises."""
        stop_if_only_importing(self)
        arguments = parse_arguments(
            self.settings, shlex.split(argv) if isinstance(argv, str) else argv
        )
        if arguments.help or arguments.multirun:
            raise InputError("run() makes one run. For --help or -m, call the recipe itself.")
        summary = self._launch(self._load(arguments, arguments.overrides))
        if summary is None:
            raise RunError("The recipe ended without run.finish(), so there is no summary.")
        return summary

    def _load(self, arguments: Arguments, overrides: dict[str, Any]) -> S:
        return load_settings(self.settings, overrides, arguments.file)

    def _launch(self, cfg: Any) -> dict[str, Any] | None:
        from trl_components.commands.launch import launch

        allow_local_modules()
        return launch(self.function, self.script, cfg)

    def _print_help(self, cfg: S) -> None:
        print(f"{inspect.getdoc(self.function) or cfg.recipe}\n")
        known = presets(base_recipe(self.settings))
        print(_USAGE.format(presets=", ".join(known) or "(none)"), end="")
        print(yaml.safe_dump(values_of(cfg), sort_keys=False, default_flow_style=None))


@contextlib.contextmanager
def messages() -> Iterator[None]:
    """Inside, our errors end the process with a message, and warnings take one line."""
    usual = warnings.formatwarning
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    with forgiving_output():
        try:
            yield
        except KeyboardInterrupt:
            print("\nInterrupted.", file=sys.stderr)
            raise SystemExit(130) from None
        except Exception as error:
            if os.environ.get("TRL_TRACEBACK") or (told := _told(error)) is None:
                raise
            print(f"error: {told[0]}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
            raise SystemExit(told[1]) from None
        finally:
            warnings.formatwarning = usual


def _told(error: Exception) -> tuple[str, int] | None:
    """The message and the exit code, unless the error needs its traceback."""
    if isinstance(error, InputError | RunError):
        return str(error), getattr(error, "exit_code", 2 if isinstance(error, InputError) else 1)
    if isinstance(error, MemoryError) or re.search(
        "can't allocate memory|out of memory", str(error)
    ):
        sizes = "hidden, batch_size, replay.capacity or env.num_envs"
        return f"Out of memory. Lower {sizes}. {brief(str(error), 200)}", 2
    files = [Path(frame.filename) for frame in traceback.extract_tb(error.__traceback__)]
    standard = Path(os.__file__).parent
    others = [x for x in files if x.parent != standard and not x.name.startswith("<frozen")]
    is_ours = others[-1].is_relative_to(Path(__file__).parents[1])
    return (str(error), 1) if isinstance(error, OSError) and is_ours else None


def allow_local_modules() -> None:
    """Let `env.id=module:Name-v0` find a module in the working directory."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
