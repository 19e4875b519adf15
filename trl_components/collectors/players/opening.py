"""The ways to name an environment, and what plays each one."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import gymnasium as gym
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv
from torch import Tensor
from torchrl.envs import EnvBase, SerialEnv

from trl_components import protocols
from trl_components.collectors.acting.recurrence import carried_keys
from trl_components.collectors.players.processes import ProcessRunner
from trl_components.collectors.players.runners import LocalRunner, Runner
from trl_components.collectors.players.vector_runners import VectorRunner, autoreset_mode
from trl_components.envs import make_env
from trl_components.envs.batched.tensors import TensorEnv
from trl_components.envs.batched.torchrl_envs import TorchRLEnv
from trl_components.envs.batched.vectors import TensorVectorEnv
from trl_components.envs.edge import Wanted
from trl_components.envs.statistics.normalizers import Normalizers
from trl_components.errors import InputError
from trl_components.graphs.internals import tree_leaves
from trl_components.process.seeding import preserved_random_state

Env: TypeAlias = gym.Env | VectorEnv | EnvBase
EnvSource: TypeAlias = str | Callable[[], Env] | Env


def open_envs(
    env: EnvSource, count: int, subprocesses: bool, wanted: Wanted, policy: protocols.Actor | None
) -> Runner | TensorEnv:
    """A factory may give a batch of environments. Its own size then holds, in place of `count`."""
    if count < 1:
        raise InputError(f"num_envs must be at least 1, not {count}.")
    if isinstance(env, Env):
        opened = _opened(env, wanted, policy)
        if subprocesses or count not in (1, opened.count):
            raise InputError("To run several copies or subprocesses, pass an id or a factory.")
        return opened
    factory: Callable[[], Any] = functools.partial(make_env, env) if isinstance(env, str) else env
    if not callable(factory):
        raise InputError(f"env must be an id, a factory or an environment, not {type(env)}.")
    if subprocesses:
        return ProcessRunner(factory, count, wanted)
    first = factory()
    if isinstance(first, EnvBase) and not first.batch_size and count > 1:
        first.close(raise_if_closed=False)
        first = SerialEnv(count, factory)
    if isinstance(first, VectorEnv | EnvBase):
        return _opened(first, wanted, policy)
    envs = [first, *(factory() for _ in range(count - 1))]
    if len({id(getattr(env, "unwrapped", env)) for env in envs}) < count:
        raise InputError("The factory must make a new environment at each call.")
    return LocalRunner(envs, wanted)


def _opened(env: Env, wanted: Wanted, policy: protocols.Actor | None) -> Runner | TensorEnv:
    if isinstance(env, EnvBase):
        return TorchRLEnv(env, wanted, carried_keys(policy))
    if not isinstance(env, VectorEnv):
        return LocalRunner([env], wanted)
    if type(env) not in (SyncVectorEnv, AsyncVectorEnv):
        # Nothing but an observation tells what an environment steps in.
        with preserved_random_state(), Normalizers(env).held([]):
            shown = tree_leaves(env.reset(seed=0)[0])
        if all(isinstance(value, Tensor) for value in shown):
            return TensorVectorEnv(env, autoreset_mode(env), wanted)
    return VectorRunner(env, wanted)
