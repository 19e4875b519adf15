"""TorchRL's environments, which step in tensors."""

import functools
import operator
from collections.abc import Collection

import torch
from gymnasium import Space
from gymnasium.vector import AutoresetMode
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import Composite, NonTensor
from torchrl.envs import AutoResetTransform, EnvBase, GymLikeEnv, TransformedEnv
from torchrl.envs.batched_envs import BatchedEnvBase

from trl_components.envs.batched.masks import response_of, seeded
from trl_components.envs.batched.tensors import TensorEnv, Tensors, TensorStep, as_rows
from trl_components.envs.edge import Wanted
from trl_components.errors import InputError
from trl_components.spaces import (
    IS_INIT,
    Key,
    as_action_space,
    as_space,
)
from trl_components.tensordicts import leaves, moved


def torchrl_spaces(env: EnvBase, primed: Collection[Key] = ()) -> tuple[Space, Space]:
    """Without what a collector provides itself: `is_init`, and the policy's `primed` state."""
    if len(env.action_keys) != 1 or len(env.reward_keys) != 1 or "done" not in env.done_keys:
        raise InputError("A TorchRL environment needs one action, one reward and a done flag.")
    spec: Composite = env.observation_spec.clone()
    for key, leaf in list(spec.items(True, True)):
        if key in (IS_INIT, *primed) or isinstance(leaf, NonTensor):
            del spec[key]
    return as_space(spec), as_action_space(env.full_action_spec)


class TorchRLEnv(TensorEnv):
    def __init__(self, env: EnvBase, wanted: Wanted, carried: Collection[Key]) -> None:
        # A primer adds its keys to both specs. An observation that a policy predicts is in one.
        both = {*env.observation_spec.keys(True)} & {*env.state_spec.keys(True)}
        self._primed = [key for key in carried if key in both]
        super().__init__(env, torchrl_spaces(env, self._primed), wanted)
        self._env, self.action_key = env, env.action_key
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
        with self.normalizers.held([]):
            self._response = response_of(env, _Trial(self)) if takes_masks else "unknown"
        self._resets_lightly = takes_masks and not self.normalizers.learns
        # Asking whether any episode has ended would wait, so a simulator on a device gets a reset
        # mask at each step, unless a reset of nothing could have an effect.
        self._always_resets = (
            self._resets_lightly
            and self._response == "obeys"
            and env.device is not None
            and env.device.type != "cpu"
            and not self._counts_resets(base)
        )

    def _counts_resets(self, base: EnvBase) -> bool:
        """Whether a reset of nothing changes one of its numbers, such as a step that all share."""

        def numbers() -> dict[str, float]:
            return {name: x for name, x in vars(base).items() if isinstance(x, int | float)}

        with seeded(0):
            (trial := _Trial(self)).start()
            trial.step()
            before = numbers()
            self._masked_reset(self._now.set("done", torch.zeros_like(self._now["done"])))
        return numbers() != before

    def _reset(self, seed: int) -> None:
        self._env.set_seed(seed)
        self._show(self._env.reset())

    def _show(self, now: TensorDictBase) -> None:
        self._now, self.observations = now, self._read(now, {})
        self.initial_state = {key: self._copy(repr(key), now[key], None) for key in self._primed}

    def _step(self, action: Tensor) -> TensorStep:
        env, spec = self._env, self._env.full_action_spec[self.action_key]
        self._now.set(self.action_key, action.reshape(spec.shape).to(spec.dtype, copy=True))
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
                now = self._masked_reset(now)[0] if is_light else self._reset_as_usual(now)
        self._show(now)
        return step

    def _reset_as_usual(self, now: TensorDictBase) -> TensorDictBase:
        return self._env.reset() if self._response == "restarts all" else self._env.maybe_reset(now)

    def _masked_reset(self, now: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase]:
        """What `EnvBase.reset` does, without its checks, which read from the device five times.

        Also returns what the environment gave, before the other copies' rows were put back.
        """
        now, done = now.clone(), now["done"].reshape(self._batch).clone()
        fresh = self._env._reset(now.empty().set("_reset", done[..., None].clone()))
        for path, value in leaves(fresh.exclude("_reset")).items():
            chosen = done.view(*self._batch, *[1] * (value.ndim - done.ndim))
            # Some transforms, such as `InitTracker`, may write on the host.
            sides = (moved(x, done.device) for x in (value, now.get(path, value)))
            now.set(path, torch.where(chosen, *sides))
        return now.update({key: torch.zeros_like(now[key]) for key in self._env.done_keys}), fresh

    def random_action(self, seed: int) -> Tensor:
        with seeded(seed):
            action = self._env.full_action_spec[self.action_key].rand()
        return action.reshape(self.count, *action.shape[len(self._batch) :])


class _Trial:
    def __init__(self, env: TorchRLEnv) -> None:
        self._env = env

    def start(self) -> Tensor:
        self._env._reset(0)
        return as_rows(self._env.observations)

    def step(self) -> Tensor:
        env, spec = self._env, self._env._env.full_action_spec[self._env.action_key]
        given = env._now.set(env.action_key, env.random_action(0).reshape(spec.shape))
        stepped = env._env.step(given)
        env._show(env._env.step_mdp(stepped).set("done", stepped["next", "done"].clone()))
        return as_rows(env.observations)

    def reset(self, only_first: bool) -> Tensor:
        env, done = self._env, self._env._now["done"]
        numbers = torch.arange(env.count, device=done.device).view_as(done)
        now, fresh = env._masked_reset(env._now.set("done", (numbers == 0) | (not only_first)))
        shown = as_rows(env._read(now.clone().update(fresh), {}))
        env._show(now)
        return shown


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
