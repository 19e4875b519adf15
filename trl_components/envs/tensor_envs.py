"""Environments that step in tensors: TorchRL's, and vector environments such as GPU simulators.

Their edge copies what they give and checks its shapes. It reads no value, so nothing waits.
"""

import contextlib
import functools
import operator
import warnings
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from gymnasium import Space, spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import Composite, NonTensor
from torchrl.envs import AutoResetTransform, EnvBase, GymLikeEnv, TransformedEnv
from torchrl.envs.batched_envs import BatchedEnvBase

from trl_components.envs.edge import OPTIONAL, REQUIRED, Wanted
from trl_components.envs.statistics.normalizers import Normalizers
from trl_components.errors import InputError, brief
from trl_components.process.seeding import preserved_random_state
from trl_components.spaces import (
    ACTION_MASK,
    IS_INIT,
    Entry,
    Key,
    as_action_space,
    as_space,
    mask_entry,
    observation_entries,
)
from trl_components.tensordicts import leaves, moved

Tensors = dict[Key, Tensor]

_LOST_LAST = (
    "The environment resets itself and gives no final_obs. The observation before stands in for a "
    "truncated episode's last one, so that step's target is approximate."
)


class TensorStep(NamedTuple):
    """Each tensor's first axis counts environments. Rewards and flags have no other."""

    following: Tensors
    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    info: Tensors
    success: Tensor | None
    is_real: Tensor | None
    """False for an environment that spent the step on a reset. None if none ever does."""


class TensorEnv:
    """It resets what ends. `observations` holds what each environment shows now."""

    action_key: Key = "action"
    observations: Tensors
    normalizers: Normalizers

    def __init__(self, count: int, sides: tuple[Space, Space], wanted: Wanted) -> None:
        self.count, (self.observation_space, self.action_space) = count, sides
        self.entries: list[Entry] = observation_entries(self.observation_space, wanted.text_key)
        self._wanted, self._batch = wanted, torch.Size([count])
        self.initial_state: Tensors = {}
        """What a policy's state is to be in the environments that have just been reset."""

    def reset(self, seed: int) -> None:
        raise NotImplementedError

    def step(self, action: Tensor) -> TensorStep:
        raise NotImplementedError

    def random_action(self, seed: int) -> Tensor:
        raise InputError(f"Actions must be a Box or Discrete space, not {self.action_space}.")

    def close(self) -> None:
        raise NotImplementedError

    def _copy(self, what: str, value: object, shape: tuple[int, ...] | None) -> Tensor:
        """With the shape [count, *shape]. A last axis of 1 may be added or left out."""
        if not isinstance(value, Tensor):
            raise InputError(f"{what} must be a tensor, as the observations are: {brief(value)}.")
        own = tuple(value.shape[len(self._batch) :])
        shape = own if shape is None else shape
        if value.shape[: len(self._batch)] != self._batch or own not in (shape, (*shape, 1)):
            expected = (*self._batch, *shape)
            raise InputError(f"{what} has shape {tuple(value.shape)}, not {expected}.")
        dtype = torch.float32 if value.dtype == torch.float64 else value.dtype
        return value.detach().reshape(self.count, *shape).to(dtype=dtype, copy=True)

    def _read(self, observation: Any, info: Mapping[str, Any]) -> Tensors:
        found = {}
        for entry in self.entries:
            what, is_mask = f"The observation entry {entry.name!r}", entry.kind == "info_mask"
            try:
                path, source = ((ACTION_MASK,), info) if is_mask else (entry.path, observation)
                value: Any = functools.reduce(operator.getitem, path, source)  # type: ignore[arg-type]
            except (KeyError, IndexError, TypeError):
                raise InputError(f"{what} is missing.") from None
            found[entry.key] = self._copy(what, value, entry.space.shape)
            if entry.kind in ("image", "category", "tokens") and value.is_floating_point():
                raise InputError(f"{what} is {value.dtype}, and its space is {brief(entry.space)}.")
        return found

    def _step(self, following: Tensors, outcome: list, info: Mapping[str, Any]) -> TensorStep:
        names = ("The reward", "terminated", "truncated")
        reward, *flags = (self._copy(name, x, ()) for name, x in zip(names, outcome, strict=True))
        chosen = self._chosen(info, reward.device)
        if self._wanted.terminal_key is not None and self._wanted.terminal_key in info:
            raise InputError("terminal_info_key does not work with an environment of tensors.")
        name = next((name for name in ("is_success", "success") if name in info), None)
        success = self._copy(f"info[{name!r}]", info[name], ()).float() if name else None
        return TensorStep(
            following, reward.float(), flags[0].bool(), flags[1].bool(), chosen, success, None
        )

    def _chosen(self, info: Mapping[str, Any], device: torch.device) -> Tensors:
        """As in Gymnasium, `_name` may say which environments have given `name`."""

        def has_given(key: str) -> Tensor:
            if f"_{key}" in info:
                return self._copy(f"info['_{key}']", info[f"_{key}"], ()).bool()
            return torch.ones(self.count, dtype=torch.bool, device=device)

        chosen: Tensors = {}
        for key, need in self._wanted.info_keys.items():
            if key in info:
                chosen[key] = self._copy(f"info[{key!r}]", info[key], None)
                chosen |= {f"_{key}": has_given(key)} if need == OPTIONAL else {}
            elif need == REQUIRED:
                raise InputError(f"The environment's info has no {key!r}. It has {[*info.keys()]}.")
        for key, default in self._wanted.info_defaults.items():
            usual = torch.as_tensor(default)
            usual = moved(usual.float() if usual.is_floating_point() else usual, device)
            chosen[key] = usual.expand(self.count, *usual.shape)
            if key in info:
                given = self._copy(f"info[{key!r}]", info[key], tuple(usual.shape))
                chosen |= _where(has_given(key), {key: given}, chosen)
        return chosen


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


class TensorVectorEnv(TensorEnv):
    """A Gymnasium vector environment that takes and gives tensors, in any autoreset mode."""

    def __init__(self, env: VectorEnv, mode: AutoresetMode, wanted: Wanted) -> None:
        sides = env.single_observation_space, env.single_action_space
        super().__init__(env.num_envs, sides, wanted)
        self._env, self._mode, self.normalizers = env, mode, Normalizers(env)

    def reset(self, seed: int) -> None:
        observation, info = self._env.reset(seed=seed)
        is_free = all(entry.key != ACTION_MASK for entry in self.entries)
        if ACTION_MASK in info and is_free and isinstance(self.action_space, spaces.Discrete):
            self.entries.append(mask_entry(self.action_space))
        self.observations = self._read(observation, info)
        device = next(iter(self.observations.values())).device
        self._ended = torch.zeros(self.count, dtype=torch.bool, device=device)

    def step(self, action: Tensor) -> TensorStep:
        observation, *outcome, info = self._env.step(action.clone())
        before, self.observations = self.observations, self._read(observation, info)
        step = self._step(self.observations, outcome, info)
        done = step.terminated | step.truncated
        if self._mode == AutoresetMode.NEXT_STEP:
            is_real, self._ended = ~self._ended, done & ~self._ended
            return step._replace(is_real=is_real)
        if self._mode == AutoresetMode.DISABLED:
            fresh = self._read(*self._env.reset(options={"reset_mask": done.clone()}))
            self.observations = _where(done, fresh, step.following)
            return step
        key = next((key for key in ("final_obs", "final_observation") if key in info), None)
        if key is None:
            if step.truncated.any():  # Only such an environment makes us wait.
                warnings.warn(_LOST_LAST, stacklevel=1)
            return step._replace(following=_where(done, before, step.following))
        final = {**info, **info.get("final_info", {})}
        last = self._step(self._read(info[key], final), outcome, final)
        absent = {name: torch.zeros_like(value) for name, value in last.info.items()}
        following = _where(done, last.following, step.following)
        return last._replace(following=following, info=_where(done, last.info, absent | step.info))

    def close(self) -> None:
        self._env.close()


def _where(chosen: Tensor, these: Tensors, others: Tensors) -> Tensors:
    return {
        key: torch.where(chosen.view(-1, *[1] * (x.ndim - 1)), x, others[key])
        for key, x in these.items()
    }
