"""A stored run's settings and policy, for the commands that play it."""

import argparse
import copy
import re
import warnings
from pathlib import Path

from gymnasium import Space

from trl_components.assembly.envs import env_spaces
from trl_components.assembly.statistics import wrappers_of_source
from trl_components.commands.catalog import find_recipe, recipe_of
from trl_components.commands.launch import seed_process
from trl_components.commands.origins import warn_of_edited_code
from trl_components.commands.recipe import Recipe
from trl_components.commands.scripts import Origin
from trl_components.errors import InputError
from trl_components.runs import Policy
from trl_components.runs.files.folder import RunFolder
from trl_components.runs.policies.policy import load_policy, read_policy
from trl_components.settings import Settings
from trl_components.settings.base import name_and_arguments
from trl_components.settings.loading import stored_settings
from trl_components.settings.outside import announce_imports
from trl_components.spaces import observation_entries, same_actions


def stored_policy(
    options: argparse.Namespace, recipe: Recipe | None, cfg: Settings | None
) -> Policy:
    """The stored policy, in the recipe's own network if the library cannot rebuild it."""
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
        cfg = copy.copy(cfg)
        cfg.run_dir, cfg.resume = str(options.run_dir), True  # Builders then go by what is stored.
        actor = recipe.make_policy(cfg, *env_spaces(cfg.for_evaluation()))
    return load_policy(options.run_dir, options.task, step=options.step, actor=actor)


def reopened(options: argparse.Namespace, env_id: str | None = None) -> tuple[Settings, Policy]:
    """A run's settings and policy, for playing it. `env_id` is for a run that has none."""
    folder = RunFolder(options.run_dir)
    config, origin = folder.read_settings(), Origin.read(folder)
    own_env = origin and origin.own_env
    try:
        recipe = recipe_of(options.run_dir, config)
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
    cfg = stored_settings((recipe or find_recipe(config["recipe"])).settings, config, changes)
    if cfg.has_env and env_id is not None:
        raise InputError(f"--env is for a run without an environment, and this has {cfg.env.id}.")
    if not cfg.has_env and env_id is None:
        raise InputError(
            f"{options.run_dir} learnt from logged data alone, and has no environment to play. To "
            "score it in one, use eval with --env ID."
        )
    cfg.env.id = env_id or cfg.env.id
    if env_id is not None:
        _wrap_as_source(cfg)
    announce_imports(cfg)
    warn_of_edited_code(folder)
    policy = stored_policy(options, recipe, cfg)
    if env_id is not None:
        _check_fits(policy, env_id, *env_spaces(cfg))
    if (recipe is None and own_env is None) or (origin is not None and origin.own_score):
        warnings.warn(
            f"{config['script']} made this run. If it changes the environment or the scoring in "
            f"code, this score is of the plain {cfg.env.id}, and not comparable with the run's.",
            stacklevel=1,
        )
    return cfg, policy


def _wrap_as_source(cfg: Settings) -> None:
    """A policy that learnt from a run's replay must see and act through that run's wrappers."""
    source = Path(cfg.data.source or "").expanduser()
    if RunFolder(source).config.is_file():
        cfg.env.wrappers = list(wrappers_of_source(str(source)))
        for wrapper in cfg.env.wrappers:
            print(f"Applying {name_and_arguments(wrapper)[0]}, as {source} did.")
    elif not (source.exists() or re.search(r"(-v\d+|\.(npz|hdf5|h5))$", source.name)):
        warnings.warn(
            f"data.source={source} is not found from here. If it is a run with wrappers, this "
            "score is without them.",
            stacklevel=1,
        )


def _check_fits(policy: Policy, env_id: str, observations: Space, actions: Space) -> None:
    """A policy finds its entries by name, and data need not list them in an environment's order."""
    needed, given = (
        {(x.key, x.kind, None if x.kind == "text" else x.space.shape) for x in entries}
        for entries in (policy.entries, observation_entries(observations, policy.text_key))
    )
    if not same_actions(actions, policy.action_space) or any(
        x[1] != "info_mask" for x in needed - given
    ):
        raise InputError(
            f"{env_id} has the spaces {observations} and {actions}, and the policy has "
            f"{policy.observation_space} and {policy.action_space}."
        )
