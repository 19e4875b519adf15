"""The entry point: it reads the command line, and hands over to `commands`."""

import argparse
import importlib
import importlib.metadata
import sys
from collections.abc import Sequence
from pathlib import Path

from trl_components.commands.catalog import RECIPES, TOOLS, find_recipe, registered
from trl_components.commands.recipe import messages
from trl_components.errors import suggest
from trl_components.process import working_folder

_IMPORTS = (
    "This can run code: it imports the script that made the run, or its copy in source/, and the "
    "modules that config.yaml names. Each file is printed first. Use folders that you trust."
)


def main(argv: Sequence[str] | None = None) -> None:
    command, *rest = list(sys.argv[1:] if argv is None else argv) or ["--help"]
    if command in ("-h", "--help"):
        print(_usage())
    elif command == "--version":
        print(importlib.metadata.version("trl-components"))
    elif command in TOOLS:
        options = _parser(command).parse_intermixed_args(rest)
        with messages(), working_folder.remembered():
            # Imported late, so that --help answers at once.
            importlib.import_module(f"trl_components.commands.{command}").run(options)
    elif command in RECIPES or command in registered():
        find_recipe(command)(rest)
    else:
        hint = suggest(command, [*RECIPES, *TOOLS, *registered()])
        print(f"error: There is no command {command!r}.{hint}\n\n{_usage()}", file=sys.stderr)
        raise SystemExit(2)


def _usage() -> str:
    def listed(commands: dict[str, str]) -> str:
        return "\n".join(f"  {name:<13} {text}" for name, text in commands.items())

    others = {name: f"from {point.module}" for name, point in registered().items()}
    return (
        "usage: trl-components RECIPE [name=value ...]    (RECIPE --help lists the settings)\n\n"
        f"Recipes:\n{listed(RECIPES | others)}\n\nCommands on run folders:\n{listed(TOOLS)}\n\n"
        "All but report can import a run's script and the modules that its settings name, and so "
        "run code.\nEach file is printed first. Use folders that you trust."
    )


def _parser(command: str) -> argparse.ArgumentParser:
    about = TOOLS[command].partition(": ")[2]
    caution = None if command == "report" else _IMPORTS
    parser = argparse.ArgumentParser(f"trl-components {command}", description=about, epilog=caution)
    parser.add_argument("run_dir", type=_path, nargs="*" if command == "report" else None)
    if command == "resume":
        parser.add_argument("overrides", nargs="*", metavar="name=value")
    if command == "eval":
        parser.add_argument("--episodes", type=int, help="by default, the run's eval.episodes")
        parser.add_argument("--seed", type=int, help="by default, the run's own seed")
        parser.add_argument("--env", metavar="ID", help="for a run that trained without one")
        parser.add_argument("--video", type=_path, metavar="FILE", help="a .gif or .mp4 to write")
    if command == "dataset":
        parser.add_argument("id", help="the new dataset's, such as hopper/medium-v0")
        parser.add_argument("--episodes", type=int, help="play this many, in place of the replay")
        parser.add_argument("--sample", action="store_true", help="explore as in training")
        parser.add_argument("--seed", type=int, help="by default, the run's own seed")
    if command in ("eval", "export", "dataset"):
        parser.add_argument("--task", type=int, help="of a run over several tasks, from 0")
        parser.add_argument("--step", help="the snapshot of this step, or of update-N offline")
    if command == "report":
        parser.add_argument("--out", type=_path, metavar="DIR", default=Path("report"))
        ignored = "a setting that is not to tell runs apart, such as init_from"
        parser.add_argument("--ignore", action="append", default=[], metavar="NAME", help=ignored)
        parser.add_argument("--metric", metavar="COLUMN", help="any column of metrics.csv")
        axes = ("steps", "updates", "seconds", "cpu_minutes")
        parser.add_argument("--x", choices=axes, default="steps", help="the curves' x axis")
        labelled = "the runs under PATH, ours or another library's, are the method NAME"
        parser.add_argument(
            "--label", action="append", default=[], metavar="NAME=PATH", help=labelled
        )
        unnamed = "the environment of other libraries' runs whose files do not name it"
        parser.add_argument("--env", action="append", default=[], metavar="ID", help=unnamed)
        scale = "a YAML file with the scores that count as 0 and 1 in each environment"
        parser.add_argument("--references", type=_path, metavar="FILE", help=scale)
    if command == "export":
        parser.add_argument(
            "--out", type=_path, metavar="FILE", help="RUN_DIR/policy.pt2, or a .onnx file"
        )
        wrapped = "take observations as the outermost wrapper gives them, and not raw ones"
        parser.add_argument("--as-wrapped", action="store_true", help=wrapped)
    return parser


def _path(text: str) -> Path:
    return Path(text).expanduser().absolute()  # A script or an environment may change folder.
