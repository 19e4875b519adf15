"""The trl-components command."""

import argparse
import importlib
import importlib.metadata
import shlex
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trl_components.errors import InputError, suggest

RECIPES = {
    "sac": "soft actor-critic, for continuous actions",
    "td3": "TD3, for continuous actions",
    "goal_sac": "SAC with hindsight goals, for goal environments",
    "language_sac": "SAC with hindsight instructions, for tasks given in words",
    "rainbow": "Rainbow with auxiliary losses, for discrete actions",
    "vaml": "model-based SAC with a value-aware dynamics model",
    "continual": "SAC or TD3 over a sequence of tasks",
}
_TOOLS = {
    "resume": "RUN_DIR [total_steps=N]: continue or extend a run",
    "eval": "RUN_DIR [--episodes N] [--video FILE]: score or film a run's policy",
    "report": "RUN_DIR... [--out DIR]: a table and curves over seeds",
    "export": "RUN_DIR [--out FILE]: the policy as a torch.export program",
}


def main(argv: Sequence[str] | None = None) -> None:
    command, *rest = list(sys.argv[1:] if argv is None else argv) or ["--help"]
    if command in ("-h", "--help"):
        print(_usage())
    elif command == "--version":
        print(importlib.metadata.version("trl-components"))
    elif command in RECIPES:
        _recipe(command).main(rest)
    elif command in _TOOLS:
        # Imported late, like all that needs torch, so that --help answers at once.
        from trl_components.assembly.command import messages

        options = _parser(command).parse_intermixed_args(rest)
        with messages():
            {"resume": _resume, "eval": _eval, "report": _report, "export": _export}[command](
                options
            )
    else:
        hint = suggest(command, [*RECIPES, *_TOOLS])
        print(f"error: There is no command {command!r}.{hint}\n\n{_usage()}", file=sys.stderr)
        raise SystemExit(2)


def _usage() -> str:
    def listed(commands: dict[str, str]) -> str:
        return "\n".join(f"  {name:<14}{text}" for name, text in commands.items())

    return (
        "usage: trl-components RECIPE [name=value ...]    (RECIPE --help lists the settings)\n\n"
        f"Recipes:\n{listed(RECIPES)}\n\nCommands on run folders:\n{listed(_TOOLS)}"
    )


def _parser(command: str) -> argparse.ArgumentParser:
    about = _TOOLS[command].partition(": ")[2]
    parser = argparse.ArgumentParser(f"trl-components {command}", description=about)
    parser.add_argument("run_dir", type=_path, nargs="+" if command == "report" else None)
    if command == "resume":
        parser.add_argument("overrides", nargs="*", metavar="name=value")
    if command == "eval":
        parser.add_argument("--episodes", type=int, help="by default, the run's eval.episodes")
        parser.add_argument("--seed", type=int, help="by default, the run's own seed")
        parser.add_argument("--video", type=_path, metavar="FILE", help="a .gif or .mp4 to write")
    if command in ("eval", "export"):
        parser.add_argument("--task", type=int, help="of a run over several tasks, from 0")
    if command == "report":
        parser.add_argument("--out", type=_path, metavar="DIR", default=Path("report"))
        ignored = "a setting that is not to tell runs apart, such as init_from"
        parser.add_argument("--ignore", action="append", default=[], metavar="NAME", help=ignored)
    if command == "export":
        parser.add_argument("--out", type=_path, metavar="FILE", help="default: RUN_DIR/policy.pt2")
    return parser


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _recipe(name: str) -> Any:
    if name not in RECIPES:
        raise InputError(f"This release has no recipe {name!r}. Upgrade trl-components.")
    return importlib.import_module(f"trl_components.recipes.{name}")


def _resume(options: argparse.Namespace) -> None:
    from trl_components.runs.folder import RunFolder

    config = RunFolder(options.run_dir).read_config()
    if "script" in config:
        raise InputError(
            f"This run was made by your own recipe, so only that can continue it:\n"
            f"  python {config['script']} run_dir={shlex.quote(str(options.run_dir))} resume=true"
        )
    folder = str(options.run_dir).replace("${", r"\${")
    _recipe(config["recipe"]).main([*options.overrides, f"run_dir='{folder}'", "resume=true"])


def _eval(options: argparse.Namespace) -> None:
    from trl_components.assembly.command import allow_local_modules
    from trl_components.assembly.loading import stored_settings
    from trl_components.assembly.parts import scorer
    from trl_components.runs import load_policy
    from trl_components.runs.folder import RunFolder
    from trl_components.runs.video import check_video_path, record_video
    from trl_components.seeding import derive_seed

    if options.video is not None:
        check_video_path(options.video)
    config = RunFolder(options.run_dir).read_config()
    changes = {"seed": options.seed, "eval.episodes": options.episodes}
    cfg = stored_settings(_recipe(config["recipe"]).main.settings, config, changes)
    policy = load_policy(options.run_dir, options.task)
    allow_local_modules()
    if "script" in config:
        warnings.warn(
            f"{config['script']} made this run. If it changes the environment in code, this "
            f"score is of the plain {cfg.env.id}, and not comparable with the run's.",
            stacklevel=1,
        )
    make = cfg.env_factory(policy.task)
    if cfg.recipe == "continual":
        print(f"Task {policy.task}.")
    result = scorer(cfg, env=make)(policy)
    success = "" if result.success_rate is None else f", success {result.success_rate:.0%}"
    spread = f"standard deviation {result.std_return:.2f}"
    print(
        f"Return {result.mean_return:.2f} ({spread}){success} over {len(result.episodes)} episodes."
    )
    if options.video is not None:
        frames = record_video(make, policy, options.video, derive_seed(cfg.seed, "evaluation"))
        print(f"Wrote {frames} frames to {options.video}.")


def _report(options: argparse.Namespace) -> None:
    from trl_components.runs.report import write_report

    print(write_report(options.run_dir, options.out, options.ignore))
    print(f"\nWrote the report to {options.out}.")


def _export(options: argparse.Namespace) -> None:
    from trl_components.runs import load_policy
    from trl_components.runs.export import export_policy

    path = options.out or options.run_dir / "policy.pt2"
    inputs = export_policy(load_policy(options.run_dir, options.task), path)
    print(f"Wrote {path}. torch.export.load(path).module() takes, in this order:")
    print("\n".join(f"  {line}" for line in inputs))


if __name__ == "__main__":
    main()
