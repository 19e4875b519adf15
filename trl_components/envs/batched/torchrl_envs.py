"""TorchRL's environments, which step in tensors."""

import functools
import operator
from collections.abc import Collection
from typing import Any

import torch
from gymnasium import Space
from gymnasium.vector import AutoresetMode
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import Composite, NonTensor
from torchrl.envs import AutoResetTransform, EnvBase, GymLikeEnv, TransformedEnv
from torchrl.envs.batched_envs import BatchedEnvBase

from trl_components.envs.batched.masks import response_of
from trl_components.envs.batched.tensors import Action, TensorEnv, Tensors, TensorStep
from trl_components.envs.batched.torchrl_resets import TorchRLTrial, masked_reset
from trl_components.envs.edge import Wanted
from trl_components.errors import InputError
from trl_components.spaces import (
    IS_INIT,
    Key,
    as_action_space,
    as_space,
)
from trl_components.tensordicts import path_of


def torchrl_spaces(env: EnvBase, primed: Collection[Key] = ()) -> tuple[Space, Space]:
    """Without what a collector provides itself: `is_init`, and the policy's `primed` state."""
    if not env.action_keys or len(env.reward_keys) != 1 or "done" not in env.done_keys:
        raise InputError("A TorchRL environment needs an action, one reward and a done flag.")
    spec: Composite = env.observation_spec.clone()
    for key, leaf in list(spec.items(True, True)):
        if key in (IS_INIT, *primed) or isinstance(leaf, NonTensor):
            del spec[key]
    actions, group = env.full_action_spec, _group_of(env.action_keys)
    if len(env.action_keys) == 1:
        return as_space(spec), as_action_space(actions)
    return as_space(spec), as_space(actions[group] if group else actions)


def _group_of(action_keys: list[Key]) -> tuple[str, ...]:
    """Where several actions are, if all are under `action`, as a Gymnasium `Dict`'s are."""
    return ("action",) if {path_of(key)[0] for key in action_keys} == {"action"} else ()


class TorchRLEnv(TensorEnv):
    def __init__(self, env: EnvBase, wanted: Wanted, carried: Collection[Key]) -> None:
        # A primer adds its keys to both specs. An observation that a policy predicts is in one.
        both = {*env.observation_spec.keys(True)} & {*env.state_spec.keys(True)}
        self._primed = [key for key in carried if key in both]
        super().__init__(env, torchrl_spaces(env, self._primed), wanted)
        self._env, self._action_keys = env, env.action_keys
        self.action_key = env.action_key if len(self._action_keys) == 1 else "action"
        base, transforms = _unwrapped(env)
        if getattr(vars(base).get("_env"), "autoreset_mode", None) == AutoresetMode.NEXT_STEP:
            raise InputError(
                "TorchRL takes this vector environment's resets for steps. In place of "
                "GymEnv(num_envs=...), pass a SerialEnv, a ParallelEnv or Gymnasium's own."
            )
        # Isaac Lab's and mjlab's wrappers have this mode, in which `reset` must not be called.
        self._resets_natively = vars(env).get("_torchrl_native_autoreset", False)
        takes_masks = self.count > 1 and not (
            self._resets_natively
            or isinstance(base, BatchedEnvBase | GymLikeEnv)
            or any(isinstance(x, AutoResetTransform) for x in transforms)
        )
        # Of the innermost, since transforms obey the mask even where it does not.
        self._response = response_of(base, TorchRLTrial(base)) if takes_masks else "unknown"
        self._resets_lightly = takes_masks and not self.normalizers.learns
        # Asking whether any episode has ended would wait, so a simulator on a device gets a reset
        # mask at each step, unless a reset of nothing could have an effect.
        self._always_resets = (
            self._resets_lightly
            and self._response == "obeys"
            and env.device is not None
            and env.device.type != "cpu"
            and not TorchRLTrial(base).counts_resets()
        )

    def _reset(self, seed: int) -> None:
        self._env.set_seed(seed)
        self._show(self._env.reset())

    def _show(self, now: TensorDictBase) -> None:
        self._now, self.observations = now, self._read(now, {})
        self.initial_state = {key: self._copy(repr(key), now[key], None) for key in self._primed}

    def _step(self, action: Action) -> TensorStep:
        env, depth = self._env, len(_group_of(self._action_keys))
        for key in self._action_keys:
            spec, path = env.full_action_spec[key], path_of(key)[depth:]
            own: Any = action
            own = own if isinstance(own, Tensor) else functools.reduce(operator.getitem, path, own)
            self._now.set(key, own.reshape(spec.shape).to(spec.dtype, copy=True))
        stepped, now = (
            env.step_and_maybe_reset(self._now)
            if self._resets_natively
            else (env.step(self._now), None)
        )
        after = stepped["next"]
        done, terminated = after["done"], after.get("terminated", after["done"])
        # The three flags may disagree. Any of them ends the episode, here and in the environment.
        truncated = after.get("truncated", torch.zeros_like(done)) | (done & ~terminated)
        step = self._outcome(
            self._read(after, {}), [after[env.reward_key], terminated, truncated], after
        )
        if any_ended := self._always_resets or bool(step.done.any()):
            step = self._without_last(step, self.observations, step.done & _has_nan(step.following))
        if now is None:  # Only now that the step is copied, since a reset may overwrite it.
            now = env.step_mdp(stepped).set("done", terminated | truncated)
            restarts_all = self._response == "restarts all"
            if any_ended and restarts_all and self.is_for_training:
                now, step = now.set("done", torch.ones_like(done)), self._with_others_cut(step)
            if any_ended and (self.is_for_training or not restarts_all):
                is_light = self._resets_lightly and not step.reward.is_cpu
                now = masked_reset(env, now)[0] if is_light else self._reset_as_usual(now)
        self._show(now)
        return step

    def _reset_as_usual(self, now: TensorDictBase) -> TensorDictBase:
        return self._env.reset() if self._response == "restarts all" else self._env.maybe_reset(now)


def _has_nan(observations: Tensors) -> Tensor:
    """TorchRL's mark for a last observation that an environment has not given."""
    found = [x.isnan().reshape(len(x), -1).any(1) for x in observations.values()]
    return functools.reduce(operator.or_, found)


def _unwrapped(env: EnvBase) -> tuple[EnvBase, list[torch.nn.Module]]:
    """The innermost environment, and all transforms around it."""
    transforms: list[torch.nn.Module] = []
    while isinstance(env, TransformedEnv):
        transforms += env.transform.modules()
        env = env.base_env
    return env, transforms
