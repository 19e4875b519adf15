"""The commands that there are, and finding the recipe that made a run."""

import importlib
import importlib.metadata
from pathlib import Path
from typing import Any

from trl_components.commands.recipe import Recipe, allow_local_modules
from trl_components.commands.scripts import Origin
from trl_components.errors import InputError
from trl_components.process import importing
from trl_components.runs.files.folder import RunFolder

ENTRY_POINTS = "trl_components.recipes"
RECIPES = {
    "sac": "soft actor-critic, for any action space",
    "td3": "TD3, for continuous actions",
    "td7": "TD7, which is TD3 with learned embeddings and priorities",
    "drqv2": "DrQ-v2, for continuous actions from pixels",
    "iql": "implicit Q-learning from logged data, for continuous actions",
    "goal_sac": "SAC with hindsight goals, for goal environments",
    "language_sac": "SAC with hindsight instructions, for tasks given in words",
    "dqn": "double DQN, for discrete actions",
    "rainbow": "Rainbow with auxiliary losses, for discrete actions",
    "vaml": "model-based SAC with a value-aware dynamics model",
    "continual": "SAC or TD3 over a sequence of tasks",
}
# Each is a module of this package, with a function `run(options)`. cli.py has its options.
TOOLS = {
    "resume": "RUN_DIR [total_steps=N]: continue or extend a run",
    "eval": "RUN_DIR [--episodes N] [--video FILE]: score or film a run's policy",
    "report": "RUN_DIR... [--metric COLUMN] [--out DIR]: tables and curves over seeds and tasks",
    "export": "RUN_DIR [--out FILE]: the policy as a torch.export program, or ONNX",
    "dataset": "RUN_DIR NAME-v0 [--episodes N]: a run's replay, or rollouts, as a Minari dataset",
}


def registered() -> dict[str, importlib.metadata.EntryPoint]:
    """The recipes of other packages. They cannot take the name of one of our commands."""
    points = importlib.metadata.entry_points(group=ENTRY_POINTS)
    return {point.name: point for point in points if point.name not in {*RECIPES, *TOOLS}}


def find_recipe(name: str) -> Recipe:
    if name in RECIPES:
        return importlib.import_module(f"trl_components.recipes.{name}").main
    if name not in registered():
        raise InputError(f"There is no recipe {name!r}. Install it, or upgrade trl-components.")
    return registered()[name].load()


def recipe_of(run_dir: Path, config: dict[str, Any]) -> Recipe | None:
    """The recipe that made a run, or None if it is a script that the folder does not hold."""
    if "recipe" not in config:
        raise InputError(f"{run_dir} was made without a recipe, so only its own program knows it.")
    allow_local_modules()
    if "script" not in config:
        if (point := registered().get(config["recipe"])) is not None:
            importing.announce(f"{point.module}:{point.attr}", f"for the recipe {point.name}")
        return find_recipe(config["recipe"])
    origin = Origin.read(RunFolder(run_dir))
    found = origin and origin.import_recipe()
    return found if isinstance(found, Recipe) else None
