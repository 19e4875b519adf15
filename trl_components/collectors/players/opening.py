"""The ways to name an environment, and what plays each one."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias, TypeGuard

import gymnasium as gym
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv
from torch import Tensor
from torchrl.envs import EnvBase, SerialEnv

from trl_components import protocols
from trl_components.collectors.acting.recurrence import carried_keys
from trl_components.collectors.players.processes import ProcessRunner
from trl_components.collectors.players.runners import LocalRunner, Runner
from trl_components.collectors.players.vector_runners import VectorRunner
from trl_components.envs import make_env
from trl_components.envs.batched.interfaces import RslRlEnv, as_batch
from trl_components.envs.batched.tensors import TensorEnv
from trl_components.envs.batched.torchrl_envs import TorchRLEnv
from trl_components.envs.batched.vectors import TensorVectorEnv
from trl_components.envs.edge import Wanted
from trl_components.envs.statistics.layers import leaves_of
from trl_components.envs.statistics.normalizers import Normalizers
from trl_components.errors import InputError
from trl_components.process.seeding import outliving_seeds, preserved_random_state

Env: TypeAlias = gym.Env | VectorEnv | EnvBase | RslRlEnv
EnvSource: TypeAlias = str | Callable[[], Env] | Env


def is_open(env: EnvSource) -> TypeGuard[Env]:
    """Whether it is an environment, and neither an id nor a factory."""
    return isinstance(env, EnvBase) or (hasattr(env, "step") and not isinstance(env, type))


def open_envs(
    env: EnvSource, count: int, subprocesses: bool, wanted: Wanted, policy: protocols.Actor | None
) -> Runner | TensorEnv:
    """A factory may give a batch of environments. Its own size then holds, in place of `count`."""
    if count < 1:
        raise InputError(f"num_envs must be at least 1, not {count}.")
    if is_open(env):
        opened = _opened(env, wanted, policy)
        if subprocesses or count not in (1, opened.count):
            raise InputError("To run several copies or subprocesses, pass an id or a factory.")
        return opened
    factory: Any = functools.partial(make_env, env) if isinstance(env, str) else env
    if not callable(factory):
        raise InputError(f"env must be an id, a factory or an environment, not {type(env)}.")
    factory = functools.partial(_made, factory)
    if subprocesses:
        return ProcessRunner(factory, count, wanted)
    first = factory()
    if isinstance(first, EnvBase) and not first.batch_size and count > 1:
        first.close(raise_if_closed=False)
        first = SerialEnv(count, factory)
    if (batch := as_batch(first)) is not None:
        return _opened(batch, wanted, policy)
    envs = [first, *(factory() for _ in range(count - 1))]
    if len({id(getattr(env, "unwrapped", env)) for env in envs}) < count:
        raise InputError("The factory must make a new environment at each call.")
    return LocalRunner(envs, wanted)


def _made(factory: Callable[[], Env]) -> Env:
    with outliving_seeds():
        return factory()


def _opened(env: Any, wanted: Wanted, policy: protocols.Actor | None) -> Runner | TensorEnv:
    env = env if (batch := as_batch(env)) is None else batch
    if isinstance(env, EnvBase):
        return TorchRLEnv(env, wanted, carried_keys(policy))
    if not isinstance(env, VectorEnv):
        return LocalRunner([env], wanted)
    if type(env) not in (SyncVectorEnv, AsyncVectorEnv):
        # Nothing but an observation tells what an environment steps in.
        with preserved_random_state(), Normalizers(env).held([]):
            shown = leaves_of(env.reset(seed=0)[0]).values()
        if all(isinstance(value, Tensor) for value in shown):
            return TensorVectorEnv(env, wanted)
    return VectorRunner(env, wanted)
