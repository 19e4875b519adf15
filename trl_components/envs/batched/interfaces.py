"""Batches that are neither Gymnasium's vector environments nor TorchRL's, as one of those."""

import sys
from collections.abc import Mapping
from typing import Any, Protocol, TypeAlias, runtime_checkable

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase, MJLabWrapper

from trl_components.errors import InputError, brief

Batch: TypeAlias = VectorEnv | EnvBase


@runtime_checkable
class RslRlEnv(Protocol):
    """rsl_rl's `VecEnv`. It resets inside `step`, and gives no last observation."""

    num_envs: int
    num_actions: int

    def get_observations(self) -> TensorDictBase: ...

    def step(self, actions: Tensor) -> tuple[TensorDictBase, Tensor, Tensor, dict[str, Any]]: ...


def as_batch(env: object) -> Batch | None:
    """None if `env` is no batch of a known kind. One of TorchRL's may have no batch axis."""
    if isinstance(env, Batch):
        return env
    if not isinstance(env, gym.Env) and isinstance(env, RslRlEnv):
        return _FromRslRl(env)
    inner = getattr(env, "unwrapped", env)
    if _is_of(inner, "mjlab.envs", "ManagerBasedRlEnv"):
        return MJLabWrapper(env)
    if _is_of(inner, "mani_skill.envs.sapien_env", "BaseEnv") and _gives_batches(env):
        from mani_skill.vector.wrappers.gymnasium import ManiSkillVectorEnv

        return ManiSkillVectorEnv(env)
    if isinstance(env, gym.Env) and getattr(inner, "is_vector_env", False):
        return _FromEnv(env)
    return None


def _is_of(env: object, module: str, name: str) -> bool:
    return isinstance(env, getattr(sys.modules.get(module), name, ()))


def _gives_batches(env: Any) -> bool:
    """ManiSkill's `CPUGymWrapper` makes an ordinary environment of a batch of one."""
    wrappers = "mani_skill.utils.wrappers.gymnasium"
    while isinstance(env, gym.Wrapper) and not _is_of(env, wrappers, "CPUGymWrapper"):
        env = env.env
    return not isinstance(env, gym.Wrapper)


def size_of(env: object) -> int:
    if isinstance(env, EnvBase):
        return env.batch_size.numel()
    return env.num_envs if isinstance(env, VectorEnv) else 1


class _Adapter(VectorEnv):
    def __init__(self, count: int, observations: gym.Space, actions: gym.Space) -> None:
        self.num_envs, self.metadata = count, {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.single_observation_space, self.single_action_space = observations, actions
        self.observation_space = batch_space(observations, count)
        self.action_space = batch_space(actions, count)


class _FromEnv(_Adapter):
    """A `gymnasium.Env` with `is_vector_env`, as Isaac Lab's are."""

    def __init__(self, env: gym.Env) -> None:
        names = ("num_envs", "single_observation_space", "single_action_space")
        super().__init__(*map(env.get_wrapper_attr, names))
        self._env, self.metadata = env, {**self.metadata, **env.metadata}

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> Any:
        return self._env.reset(seed=seed, options=options)

    def step(self, actions: Any) -> Any:
        return self._env.step(actions)

    def close_extras(self, **options: object) -> None:
        self._env.close()


class _FromRslRl(_Adapter):
    def __init__(self, env: RslRlEnv) -> None:
        if not isinstance(groups := env.get_observations(), Mapping):
            raise InputError(
                "get_observations must give a TensorDict of groups, as from rsl_rl 3 on, and it "
                f"gave {brief(groups)}."
            )
        limit = getattr(env, "clip_actions", None) or np.inf
        super().__init__(
            env.num_envs, _space_of(groups), spaces.Box(-limit, limit, (env.num_actions,))
        )
        self._env: Any = env

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> Any:
        env = self._env
        if seed is not None and callable(getattr(env, "seed", None)):
            env.seed(seed)
        if hasattr(env, "reset"):
            env.reset()
        else:  # The interface has no reset, but lets its user move each episode's clock.
            env.episode_length_buf = (
                torch.zeros_like(env.episode_length_buf) + env.max_episode_length
            )
            idle = torch.zeros(self.action_space.shape, device=env.episode_length_buf.device)  # type: ignore[arg-type]
            if not env.step(idle)[2].all():
                raise InputError(
                    "The simulator did not end its episodes at max_episode_length, so new ones "
                    "cannot be started. Give it a method reset()."
                )
        return env.get_observations(), {}

    def step(self, actions: Any) -> Any:
        groups, rewards, dones, extras = self._env.step(actions)
        done = dones.bool()
        # Some simulators write time_outs only at a step that resets a copy.
        cut = done & extras.get("time_outs", torch.zeros_like(done)).bool().view_as(done)
        return groups, rewards, done & ~cut, cut, extras

    def close_extras(self, **options: object) -> None:
        if hasattr(self._env, "close"):
            self._env.close()


def _space_of(observed: Mapping[str, Any] | Tensor) -> gym.Space:
    if not isinstance(observed, Tensor):
        return spaces.Dict([(name, _space_of(x)) for name, x in observed.items()])
    if observed.dtype == torch.uint8:
        return spaces.Box(0, 255, observed.shape[1:], np.uint8)
    return spaces.Box(-np.inf, np.inf, observed.shape[1:])
