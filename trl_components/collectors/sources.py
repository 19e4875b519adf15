"""The ways to name an environment, and the runner that each one gets."""

import functools
from collections.abc import Callable

import gymnasium as gym
from gymnasium.vector import VectorEnv

from trl_components.collectors.processes import ProcessRunner
from trl_components.collectors.runners import LocalRunner, Runner
from trl_components.collectors.vector_runners import VectorRunner
from trl_components.envs import make_env
from trl_components.envs.edge import Wanted
from trl_components.errors import InputError

EnvSource = str | Callable[[], gym.Env] | gym.Env | VectorEnv


def open_runner(env: EnvSource, count: int, subprocesses: bool, wanted: Wanted) -> Runner:
    if count < 1:
        raise InputError(f"num_envs must be at least 1, not {count}.")
    if isinstance(env, gym.Env | VectorEnv):
        own = env.num_envs if isinstance(env, VectorEnv) else 1
        if subprocesses or count not in (1, own):
            raise InputError("To run several copies or subprocesses, pass an id or a factory.")
        if isinstance(env, VectorEnv):
            return VectorRunner(env, wanted)
        return LocalRunner([env], wanted)
    factory = functools.partial(make_env, env) if isinstance(env, str) else env
    if not callable(factory) or hasattr(factory, "observation_spec"):
        raise InputError(f"env must be a Gymnasium id, factory or environment, not {type(env)}.")
    if subprocesses:
        return ProcessRunner(factory, count, wanted)
    first = factory()
    if isinstance(first, VectorEnv):
        return open_runner(first, count, subprocesses, wanted)
    envs = [first, *(factory() for _ in range(count - 1))]
    if len({id(env.unwrapped) for env in envs}) < count:
        raise InputError("The factory must make a new environment at each call.")
    return LocalRunner(envs, wanted)
