"""The settings that RL Baselines3 Zoo saves beside a run."""

import dataclasses
from pathlib import Path

import yaml

from trl_components.errors import InputError
from trl_components.reports.foreign.logs import Log

# The other arguments say where and how a run was made, or are repeated in config.yml.
_ARGUMENTS = ("env_kwargs", "eval_env_kwargs", "trained_agent")


def with_zoo_settings(log: Log) -> Log:
    """`log` as it is, unless its folder has ENV/args.yml and ENV/config.yml."""
    found = [x for x in log.path.glob("*/args.yml") if x.with_name("config.yml").exists()]
    if len(found) != 1:
        return log
    try:
        args, config = _read(found[0]), _read(found[0].with_name("config.yml"))
        override = float(args.get("n_timesteps", -1))
        steps = override if override > 0 else float(config["n_timesteps"])
        settings = config | {x: args[x] for x in _ARGUMENTS if args.get(x, "null") != "null"}
        settings["n_timesteps"] = f"{steps:.0f}"
        return dataclasses.replace(
            log,
            env=log.env or args["env"],
            seed=int(args["seed"]),
            algorithm=args["algo"],
            settings={f"args.{name}": value for name, value in settings.items() if value},
            planned_steps=steps,
        )
    except (yaml.YAMLError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"Cannot read the Zoo's settings in {found[0].parent}: {error}") from error


def _read(path: Path) -> dict[str, str]:
    """The file asks for a call of `OrderedDict` on a list of pairs. BaseLoader calls nothing."""
    content = yaml.load(path.read_bytes(), yaml.BaseLoader)
    pairs = content.items() if isinstance(content, dict) else content[0]
    return {name: str(value) for name, value in pairs}
