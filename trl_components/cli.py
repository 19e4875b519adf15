"""The trl-components command."""

import argparse
import importlib
import importlib.metadata
import shlex
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trl_components.errors import InputError, suggest
from trl_components.process import importing, working_folder
from trl_components.runs.files.folder import RunFolder

if TYPE_CHECKING:
    from trl_components.assembly import Recipe
    from trl_components.runs import Policy
    from trl_components.settings import Settings

ENTRY_POINTS = "trl_components.recipes"
RECIPES = {
    "sac": "soft actor-critic, for continuous actions",
    "td3": "TD3, for continuous actions",
    "td7": "TD7, which is TD3 with learned embeddings and priorities",
    "goal_sac": "SAC with hindsight goals, for goal environments",
    "language_sac": "SAC with hindsight instructions, for tasks given in words",
    "rainbow": "Rainbow with auxiliary losses, for discrete actions",
    "vaml": "model-based SAC with a value-aware dynamics model",
    "continual": "SAC or TD3 over a sequence of tasks",
}
_TOOLS = {
    "resume": "RUN_DIR [total_steps=N]: continue or extend a run",
    "eval": "RUN_DIR [--episodes N] [--video FILE]: score or film a run's policy",
    "report": "RUN_DIR... [--metric COLUMN] [--out DIR]: tables and curves over seeds and tasks",
    "export": "RUN_DIR [--out FILE]: the policy as a torch.export program, or ONNX",
    "dataset": "RUN_DIR NAME-v0 [--episodes N]: a run's replay, or rollouts, as a Minari dataset",
}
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
    elif command in _TOOLS:
        # Imported late, as most is here, so that --help answers at once.
        from trl_components.commands.recipe import messages

        options = _parser(command).parse_intermixed_args(rest)
        with messages(), working_folder.remembered():
            tools = {"resume": _resume, "eval": _eval, "report": _report, "export": _export}
            {**tools, "dataset": _dataset}[command](options)
    elif command in RECIPES or command in _registered():
        _recipe(command)(rest)
    else:
        hint = suggest(command, [*RECIPES, *_TOOLS, *_registered()])
        print(f"error: There is no command {command!r}.{hint}\n\n{_usage()}", file=sys.stderr)
        raise SystemExit(2)


def _usage() -> str:
    def listed(commands: dict[str, str]) -> str:
        return "\n".join(f"  {name:<13} {text}" for name, text in commands.items())

    others = {name: f"from {point.module}" for name, point in _registered().items()}
    return (
        "usage: trl-components RECIPE [name=value ...]    (RECIPE --help lists the settings)\n\n"
        f"Recipes:\n{listed(RECIPES | others)}\n\nCommands on run folders:\n{listed(_TOOLS)}\n\n"
        "All but report can import a run's script and the modules that its settings name, and so "
        "run code.\nEach file is printed first. Use folders that you trust."
    )


def _parser(command: str) -> argparse.ArgumentParser:
    about = _TOOLS[command].partition(": ")[2]
    caution = None if command == "report" else _IMPORTS
    parser = argparse.ArgumentParser(f"trl-components {command}", description=about, epilog=caution)
    parser.add_argument("run_dir", type=_path, nargs="*" if command == "report" else None)
    if command == "resume":
        parser.add_argument("overrides", nargs="*", metavar="name=value")
    if command == "eval":
        parser.add_argument("--episodes", type=int, help="by default, the run's eval.episodes")
        parser.add_argument("--seed", type=int, help="by default, the run's own seed")
        parser.add_argument("--video", type=_path, metavar="FILE", help="a .gif or .mp4 to write")
    if command == "dataset":
        parser.add_argument("id", help="the new dataset's, such as hopper/medium-v0")
        parser.add_argument("--episodes", type=int, help="play this many, in place of the replay")
        parser.add_argument("--sample", action="store_true", help="explore as in training")
        parser.add_argument("--seed", type=int, help="by default, the run's own seed")
    if command in ("eval", "export", "dataset"):
        parser.add_argument("--task", type=int, help="of a run over several tasks, from 0")
        parser.add_argument("--step", type=int, help="the snapshot that was taken at this step")
    if command == "report":
        parser.add_argument("--out", type=_path, metavar="DIR", default=Path("report"))
        ignored = "a setting that is not to tell runs apart, such as init_from"
        parser.add_argument("--ignore", action="append", default=[], metavar="NAME", help=ignored)
        parser.add_argument("--metric", metavar="COLUMN", help="any column of metrics.csv")
        axes = ("steps", "updates", "seconds", "cpu_minutes")
        parser.add_argument("--x", choices=axes, default="steps", help="the curves' x axis")
        labelled = "the runs under PATH are the method NAME"
        parser.add_argument(
            "--label", action="append", default=[], metavar="NAME=PATH", help=labelled
        )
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


def _registered() -> dict[str, importlib.metadata.EntryPoint]:
    """The recipes of other packages. They cannot take the name of one of our commands."""
    points = importlib.metadata.entry_points(group=ENTRY_POINTS)
    return {point.name: point for point in points if point.name not in {*RECIPES, *_TOOLS}}


def _recipe(name: str) -> "Recipe":
    if name in RECIPES:
        return importlib.import_module(f"trl_components.recipes.{name}").main
    if name not in _registered():
        raise InputError(f"There is no recipe {name!r}. Install it, or upgrade trl-components.")
    return _registered()[name].load()


def _recipe_of(run_dir: Path, config: dict[str, Any]) -> "Recipe | None":
    """The recipe that made a run, or None if it is a script that the folder does not hold."""
    from trl_components.assembly import Recipe
    from trl_components.commands.recipe import allow_local_modules
    from trl_components.commands.scripts import Origin

    if "recipe" not in config:
        raise InputError(f"{run_dir} was made without a recipe, so only its own program knows it.")
    allow_local_modules()
    if "script" not in config:
        if (point := _registered().get(config["recipe"])) is not None:
            importing.announce(f"{point.module}:{point.attr}", f"for the recipe {point.name}")
        return _recipe(config["recipe"])
    origin = Origin.read(RunFolder(run_dir))
    found = origin and origin.import_recipe()
    return found if isinstance(found, Recipe) else None


def _resume(options: argparse.Namespace) -> None:
    for override in options.overrides:
        if override.lstrip("+").partition("=")[0] in ("run_dir", "resume"):
            raise InputError(f"resume continues a run in its own folder. Leave out {override}.")
    config = RunFolder(options.run_dir).read_settings()
    recipe = _recipe_of(options.run_dir, config)
    if recipe is None:
        raise InputError(
            f"This run was made by your own recipe, so only that can continue it:\n"
            f"  python {config['script']} run_dir={shlex.quote(str(options.run_dir))} resume=true"
        )
    from trl_components.settings.loading import literal

    recipe([*options.overrides, f"run_dir='{literal(str(options.run_dir))}'", "resume=true"])


def _policy(
    options: argparse.Namespace, recipe: "Recipe | None", cfg: "Settings | None"
) -> "Policy":
    """The stored policy, in the recipe's own network if the library cannot rebuild it."""
    from trl_components.assembly import env_spaces
    from trl_components.commands.launch import seed_process
    from trl_components.runs.policies.policy import load_policy, read_policy
    from trl_components.settings.loading import stored_settings

    actor = None
    if read_policy(options.run_dir, options.step)["actor"] is None:
        if recipe is None or recipe.make_policy is None or cfg is None:
            raise InputError(
                f"The policy in {options.run_dir} is not one of the library's networks, and its "
                "recipe does not say how to build it. Give assembly.recipe a `policy` function, "
                "and run the script once more with resume=true."
            )
        # As in training, for a network with random parts that its state does not hold.
        seed_process(stored_settings(type(cfg), RunFolder(options.run_dir).read_settings(), {}))
        actor = recipe.make_policy(cfg, *env_spaces(cfg.for_evaluation()))
    return load_policy(options.run_dir, options.task, step=options.step, actor=actor)


def _reopened(options: argparse.Namespace) -> tuple["Settings", "Policy"]:
    """A run's settings and policy, for playing it."""
    from trl_components.commands.scripts import Origin
    from trl_components.runs.policies.policy import read_policy
    from trl_components.settings.loading import stored_settings
    from trl_components.settings.outside import announce_imports

    folder = RunFolder(options.run_dir)
    config, origin = folder.read_settings(), Origin.read(folder)
    own_env = origin and origin.own_env
    try:
        recipe = _recipe_of(options.run_dir, config)
    except InputError as error:
        if "script" not in config or read_policy(options.run_dir, options.step)["actor"] is None:
            raise
        if own_env:
            error.add_note("It makes the run's environment, so no score is right without it.")
            raise
        warnings.warn(str(error), stacklevel=1)
        recipe = None
    if recipe is None and own_env:
        raise InputError(
            f"{config['script']} makes the run's environment, and holds its recipe under no name "
            "that can be imported. Define the recipe at the top level of the script."
        )
    changes = {"seed": options.seed, "eval.episodes": options.episodes}
    cfg = stored_settings((recipe or _recipe(config["recipe"])).settings, config, changes)
    announce_imports(cfg)
    policy = _policy(options, recipe, cfg)
    if (recipe is None and own_env is None) or (origin is not None and origin.own_score):
        warnings.warn(
            f"{config['script']} made this run. If it changes the environment or the scoring in "
            f"code, this score is of the plain {cfg.env.id}, and not comparable with the run's.",
            stacklevel=1,
        )
    return cfg, policy


def _eval(options: argparse.Namespace) -> None:
    from trl_components.assembly.envs import SINGLE, env_maker
    from trl_components.assembly.playing import scorer
    from trl_components.process.seeding import derive_seed
    from trl_components.runs.policies.video import check_video_path, record_video
    from trl_components.settings import ContinualSettings

    if options.video is not None:
        check_video_path(options.video)
    cfg, policy = _reopened(options)
    task = policy.task if isinstance(cfg, ContinualSettings) else None
    if task is not None:
        print(f"Task {task}.")
    result = scorer(cfg, task=task)(policy)
    success = "" if result.success_rate is None else f", success {result.success_rate:.0%}"
    spread = f"standard deviation {result.std_return:.2f}"
    print(
        f"Return {result.mean_return:.2f} ({spread}){success} over {len(result.episodes)} episodes."
    )
    if options.video is not None:
        played = cfg.for_evaluation()
        played.env.native_vector = False
        frames = record_video(
            env_maker(played, task), policy, options.video, derive_seed(cfg.seed, "evaluation")
        )
        print(f"Wrote {frames} frames to {options.video}.")
    SINGLE.close()


def _dataset(options: argparse.Namespace) -> None:
    from trl_components.commands.dataset import play_episodes
    from trl_components.datasets.minari_format import new_dataset_folder, write_arrays
    from trl_components.datasets.runs import in_whole_episodes, read_replay

    new_dataset_folder(options.id)
    if options.episodes is not None:
        arrays, *spaces = play_episodes(*_reopened(options), options.sample)
    elif options.sample or {options.seed, options.step, options.task} != {None}:
        raise InputError("--sample, --seed, --step and --task are for rollouts: add --episodes.")
    else:
        arrays, *spaces = read_replay(options.run_dir)
    folder = write_arrays(options.id, arrays, *spaces)
    rewards, ends = arrays["rewards"], arrays["terminals"] | arrays["timeouts"]
    print(f"Wrote {len(rewards):,} steps in {ends.sum():,} episodes to {folder}.")
    whole = in_whole_episodes(options.run_dir) if options.episodes is None else slice(None)
    if count := ends[whole].sum():
        mean = rewards[whole].sum(dtype=float) / count
        print(f"{count:,} of them are whole. Their mean return is {mean:.2f}.")


def _report(options: argparse.Namespace) -> None:
    from trl_components.reports import compare, write_report
    from trl_components.settings.spelling import as_declared
    from trl_components.yaml_files import read_yaml

    labels = dict(map(_label, options.label))
    if len(labels) < len(options.label):
        raise InputError("Each label can have one path. Put its runs, or links, in one folder.")
    references = options.references and as_declared(read_yaml(options.references), Any, "")
    chosen = {"metric": options.metric, "x": options.x, "ignore": options.ignore}
    report = compare(options.run_dir, labels=labels, references=references, **chosen)
    print(write_report(report, options.out))
    print(f"\nWrote the report to {options.out}.")


def _label(text: str) -> tuple[str, str]:
    """Both the name and the path may hold an equals sign."""
    for place in (place for place, letter in enumerate(text) if letter == "=" and place):
        if text[place + 1 :] and _path(text[place + 1 :]).is_dir():
            return text[:place], text[place + 1 :]
    raise InputError(f"--label {text} should be NAME=PATH, with a folder that exists.")


def _export(options: argparse.Namespace) -> None:
    from trl_components.runs import export_policy
    from trl_components.runs.policies.policy import read_policy
    from trl_components.settings.loading import stored_settings
    from trl_components.settings.outside import announce_imports

    folder, recipe, cfg = RunFolder(options.run_dir), None, None
    path = options.out or options.run_dir / "policy.pt2"
    if read_policy(options.run_dir, options.step)["actor"] is None:
        recipe = _recipe_of(options.run_dir, config := folder.read_settings())
        cfg = stored_settings(recipe.settings, config, {}) if recipe else None
    if cfg is not None:
        announce_imports(cfg)
    inputs = export_policy(_policy(options, recipe, cfg), path, raw=not options.as_wrapped)
    is_onnx = path.suffix.lower() == ".onnx"
    user = "Its inputs are" if is_onnx else "torch.export.load(path).module() takes, in this order"
    print(f"Wrote {path}. {user}:", *inputs, sep="\n  ")


if __name__ == "__main__":
    main()
