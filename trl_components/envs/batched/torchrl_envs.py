"""TorchRL's environments, which step in tensors."""

import contextlib
import warnings
from collections.abc import Collection, Iterator

import torch
from gymnasium import Space
from gymnasium.vector import AutoresetMode
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import Composite, NonTensor
from torchrl.envs import AutoResetTransform, EnvBase, GymLikeEnv, TransformedEnv
from torchrl.envs.batched_envs import BatchedEnvBase

from trl_components.envs.batched.tensors import _LOST_LAST, TensorEnv, TensorStep, _where
from trl_components.envs.edge import Wanted
from trl_components.envs.statistics.normalizers import Normalizers
from trl_components.errors import InputError
from trl_components.process.seeding import preserved_random_state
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
        super().__init__(env.batch_size.numel(), torchrl_spaces(env, self._primed), wanted)
        self._env, self._batch, self.action_key = env, env.batch_size, env.action_key
        base, transforms = _unwrapped(env)
        if getattr(vars(base).get("_env"), "autoreset_mode", None) == AutoresetMode.NEXT_STEP:
            raise InputError(
                "TorchRL takes this vector environment's resets for steps. In place of "
                "GymEnv(num_envs=...), pass a SerialEnv, a ParallelEnv or Gymnasium's own."
            )
        self.normalizers = Normalizers(env)
        # Isaac Lab's and mjlab's wrappers have this mode, in which `reset` must not be called.
        self._resets_natively = vars(env).get("_torchrl_native_autoreset", False)
        # Asking whether any episode has ended would wait, so a simulator on a device gets a reset
        # mask at each step, unless a reset of nothing would have an effect.
        self._always_resets = (
            env.device is not None
            and env.device.type != "cpu"
            and bool(env.batch_size)
            and not (self._resets_natively or isinstance(base, BatchedEnvBase | GymLikeEnv))
            and not any(isinstance(x, AutoResetTransform) for x in transforms)
            and not self.normalizers.learns
        )

    def reset(self, seed: int) -> None:
        with _seeded(seed):
            self._env.set_seed(seed)
            self._show(self._env.reset())

    def _show(self, now: TensorDictBase) -> None:
        self._now, self.observations = now, self._read(now, {})
        self.initial_state = {key: self._copy(repr(key), now[key], None) for key in self._primed}

    def step(self, action: Tensor) -> TensorStep:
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
        step = self._step(
            self._read(after, {}), [after[env.reward_key], terminated, truncated], after
        )
        if not self._always_resets and (step.terminated | step.truncated).any():
            step = self._with_last_observations(step)
        if now is None:  # Only now that the step is copied, since a reset may overwrite it.
            now = env.step_mdp(stepped).set("done", terminated | truncated)
            now = self._masked_reset(now) if self._always_resets else env.maybe_reset(now)
        self._show(now)
        return step

    def _with_last_observations(self, step: TensorStep) -> TensorStep:
        """TorchRL gives NaN for the last observation of an environment that resets itself."""
        following = {}
        for key, value in step.following.items():
            is_lost = value.isnan()
            if is_lost[step.truncated & ~step.terminated].any():
                warnings.warn(_LOST_LAST, stacklevel=1)
            following[key] = torch.where(is_lost, self.observations[key], value)
        ended = step.terminated | step.truncated
        return step._replace(following=_where(ended, following, step.following))

    def _masked_reset(self, now: TensorDictBase) -> TensorDictBase:
        """What `EnvBase.reset` does, without its checks, which read from the device five times."""
        now, done = now.clone(), now["done"].reshape(self._batch).clone()
        fresh = self._env._reset(now.empty().set("_reset", done[..., None].clone()))
        for path, value in leaves(fresh.exclude("_reset")).items():
            chosen = done.view(*self._batch, *[1] * (value.ndim - done.ndim))
            # Some transforms, such as `InitTracker`, may write on the host.
            sides = (moved(x, done.device) for x in (value, now.get(path, value)))
            now.set(path, torch.where(chosen, *sides))
        return now.update({key: torch.zeros_like(now[key]) for key in self._env.done_keys})

    def random_action(self, seed: int) -> Tensor:
        with _seeded(seed):
            action = self._env.full_action_spec[self.action_key].rand()
        return action.reshape(self.count, *action.shape[len(self._batch) :])

    def close(self) -> None:
        self._env.close(raise_if_closed=False)


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Many environments draw from torch's global generator, or seed it, and it is not theirs."""
    with preserved_random_state():
        torch.manual_seed(seed)
        yield


def _unwrapped(env: EnvBase) -> tuple[EnvBase, list[torch.nn.Module]]:
    """The innermost environment, and all transforms around it."""
    transforms: list[torch.nn.Module] = []
    while isinstance(env, TransformedEnv):
        transforms += env.transform.modules()
        env = env.base_env
    return env, transforms
