"""Making an environment from its id, with errors that name the fix."""

import importlib
import re
from typing import Any

import gymnasium as gym

from trl_components.envs.games import ATARI_DEFAULTS, FreshMinAtar, prepare_atari
from trl_components.errors import InputError, import_extra, missing_extra, suggest

gym.register(
    "trl/LanguageReach-v0", "trl_components.envs.reach:LanguageReach", max_episode_steps=20
)
gym.register("trl/Catch-v0", "trl_components.envs.catch:Catch")

# (ids, the module that registers them, the extra that installs it)
_FAMILIES = [
    (r"ALE/|\w+NoFrameskip-v", "ale_py", "atari"),
    (r"MinAtar/", "minatar.gym", "minatar"),
    (r"MiniGrid-|BabyAI-", "minigrid", "minigrid"),
    (r"Fetch|Hand[A-Z]|Adroit|PointMaze|AntMaze|FrankaKitchen", "gymnasium_robotics", "robotics"),
    (r"Panda(?!NL)\w+-v3", "panda_gym", "panda"),
]


def make_env(env_id: str, **kwargs: Any) -> gym.Env:
    """`gymnasium.make`, which also takes ids of the form `module:Name-v0`.

    It imports the package behind a well-known id. An Atari game comes prepared as for Rainbow,
    without sticky actions unless `repeat_action_probability` is given.
    """
    name = env_id.rpartition(":")[2]
    try:
        _register(env_id, name)
        atari = is_atari(name) and kwargs.get("obs_type") != "ram"
        env = gym.make(env_id, **({**ATARI_DEFAULTS, **kwargs} if atari else kwargs))
        return prepare_atari(env) if atari else FreshMinAtar(env) if "MinAtar/" in name else env
    except InputError:
        raise
    except (gym.error.UnregisteredEnv, gym.error.DeprecatedEnv) as error:
        hint = suggest(name, gym.registry)
        hint = hint or " For your own, write the module that registers it: module:Name-v0."
        raise InputError(f"There is no environment {env_id!r}.{hint}") from error
    except (gym.error.DependencyNotInstalled, ImportError) as error:
        if re.search(r"mujoco", str(error), re.IGNORECASE):
            raise missing_extra(env_id, "mujoco") from error
        raise InputError(f"Cannot make {env_id!r}: {error}") from error
    except (gym.error.Error, TypeError, ValueError) as error:
        raise InputError(f"Cannot make {env_id!r} with the arguments {kwargs}: {error}") from error


def is_atari(env_id: str) -> bool:
    return re.match(_FAMILIES[0][0], env_id.rpartition(":")[2]) is not None


def _register(env_id: str, name: str) -> None:
    if name.startswith("PandaNL"):
        # lanro-gym calls this function, which Gymnasium has removed.
        vars(gym.logger).setdefault("set_level", lambda level: None)
        importlib.import_module("lanro_gym")
    if name in gym.registry or (":" in env_id and "MinAtar/" not in name):
        return
    for pattern, module, extra in _FAMILIES:
        if re.match(pattern, name):
            imported = import_extra(module, env_id, extra)
            if extra == "minatar" and "MinAtar/Breakout-v1" not in gym.registry:
                imported.register_envs()
