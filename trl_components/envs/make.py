"""Making an environment from its id, with errors that name the fix."""

import re
from typing import Any

import gymnasium as gym

from trl_components.errors import InputError, missing_extra, suggest


def make_env(env_id: str, **kwargs: Any) -> gym.Env:
    """`gymnasium.make`, which also takes ids of the form `module:Name-v0`."""
    try:
        return gym.make(env_id, **kwargs)
    except (gym.error.UnregisteredEnv, gym.error.DeprecatedEnv) as error:
        hint = suggest(env_id.rpartition(":")[2], gym.registry)
        hint = hint or " For your own, write the module that registers it: module:Name-v0."
        raise InputError(f"There is no environment {env_id!r}.{hint}") from error
    except (gym.error.DependencyNotInstalled, ImportError) as error:
        if re.search(r"mujoco is not installed|named 'mujoco'", str(error), re.IGNORECASE):
            raise missing_extra(env_id, "mujoco") from error
        raise InputError(f"Cannot make {env_id!r}: {error}") from error
    except (gym.error.Error, TypeError) as error:
        raise InputError(f"Cannot make {env_id!r} with the arguments {kwargs}: {error}") from error
