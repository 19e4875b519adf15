"""What all environments that step in tensors have in common.

Their edge copies what they give and checks its shapes. It reads no value, so nothing waits.
"""

import functools
import operator
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from gymnasium import Space
from torch import Tensor
from torchrl.envs import EnvBase

from trl_components.actions.masks import check_first
from trl_components.actions.space import ActionSpace
from trl_components.envs.actions import repeat_of, repeat_under_normalizer
from trl_components.envs.batched.autoreset import warn_of_lost_observation
from trl_components.envs.batched.interfaces import Batch, size_of
from trl_components.envs.batched.lending import BATCHES, Turns
from trl_components.envs.batched.masks import seeded
from trl_components.envs.edge import OPTIONAL, REQUIRED, Wanted
from trl_components.envs.statistics.normalizers import Normalizers
from trl_components.errors import InputError, brief
from trl_components.spaces import (
    ACTION_MASK,
    Entry,
    Key,
    observation_entries,
)
from trl_components.tensordicts import moved

Tensors = dict[Key, Tensor]
Action = Tensor | dict[Any, "Action"] | tuple["Action", ...]

CUT = "cut_by_reset"
"""In info: the copy is truncated only because another's reset restarts it too."""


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
    earlier: Tensor | None = None
    """What its episode earned before this first step, from the last episode's repeated action."""

    @property
    def done(self) -> Tensor:
        return self.terminated | self.truncated


class TensorEnv:
    """It resets what ends. `observations` holds what each environment shows now."""

    action_key: Key = "action"
    observations: Tensors

    def __init__(self, env: Batch, sides: tuple[Space, Space], wanted: Wanted) -> None:
        self._batch = env.batch_size if isinstance(env, EnvBase) else torch.Size([env.num_envs])
        self.count, (self.observation_space, self.action_space) = size_of(env), sides
        self.entries: list[Entry] = observation_entries(self.observation_space, wanted.text_key)
        self._given, self._wanted, self.normalizers = env, wanted, Normalizers(env)
        self._repeat, self.turns = repeat_of(env), Turns(env)
        if self._repeat > 1 and self.normalizers.taps:
            raise repeat_under_normalizer()
        self.initial_state: Tensors = {}
        """What a policy's state is to be in the environments that have just been reset."""
        self.is_for_training = True
        """If not, only each copy's first episode counts, so none is cut for another's reset."""
        self._has_lost_last: Tensor | bool = False
        self._has_cut: Tensor | bool = False
        self._warned: set[Callable[[], None]] = set()

    def reset(self, seed: int) -> None:
        self.turns.claim()
        self._earned: Tensor | None = None
        with seeded(seed):
            self._reset(seed)
        check_first(ActionSpace(self.action_space), self.observations, 1)

    def step(self, action: Action) -> TensorStep:
        """A copy whose episode ends before the last repeat spends the rest in its next episode."""
        step = self._step(action)
        if self._repeat == 1:
            return step
        earlier, self._earned = self._earned, torch.zeros_like(step.reward)
        for _ in range(self._repeat - 1):
            is_open = ~step.done if step.is_real is None else ~step.done & step.is_real
            if is_open.is_cpu and not is_open.any():
                break
            later = self._step(action)
            is_over = later.done if later.is_real is None else later.done | ~later.is_real
            self._earned = (self._earned + later.reward).masked_fill(is_open | is_over, 0)
            step = _joined(step, later, is_open)
        return step._replace(earlier=earlier)

    def _reset(self, seed: int) -> None:
        raise NotImplementedError

    def _step(self, action: Action) -> TensorStep:
        raise NotImplementedError

    def check(self) -> None:
        """Report what the steps so far have shown. It waits for the device."""
        found = {warn_of_lost_observation: self._has_lost_last, _warn_of_cuts: self._has_cut}
        for warn, has_happened in found.items():
            if self.is_for_training and warn not in self._warned and has_happened:
                self._warned.add(warn)
                warn()

    def _without_last(self, step: TensorStep, before: Tensors, is_lost: Tensor) -> TensorStep:
        """The observation before stands in, so that no target is taken from the next episode."""
        self._has_lost_last = self._has_lost_last | (is_lost & ~step.terminated).any()
        return step._replace(following=where(is_lost, before, step.following))

    def _with_others_cut(self, step: TensorStep) -> TensorStep:
        is_cut = ~step.done
        self._has_cut = self._has_cut | is_cut.any()
        info = {**step.info, CUT: is_cut, f"_{CUT}": torch.ones_like(is_cut)}
        return step._replace(truncated=step.truncated | is_cut, info=info)

    def close(self) -> None:
        BATCHES.give_back(self._given)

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

    def _outcome(self, following: Tensors, outcome: list, info: Mapping[str, Any]) -> TensorStep:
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
                chosen |= where(has_given(key), {key: given}, chosen)
        return chosen


def where(chosen: Tensor, these: Tensors, others: Tensors) -> Tensors:
    return {
        key: torch.where(chosen.view(-1, *[1] * (x.ndim - 1)), x, others[key])
        for key, x in these.items()
    }


def _warn_of_cuts() -> None:
    warnings.warn(
        "The simulator restarts every copy when one ends, so the others' episodes are cut. "
        "Training misses their later steps, and train_return counts only those that ended first.",
        stacklevel=1,
    )


def _joined(first: TensorStep, later: TensorStep, is_open: Tensor) -> TensorStep:
    """Two steps as one. The later counts only where `is_open`."""
    success = first.success
    if later.success is not None:
        success = later.success.where(is_open, 0 * later.success if success is None else success)
    absent = {name: torch.zeros_like(x) for name, x in (first.info | later.info).items()}
    return TensorStep(
        where(is_open, later.following, first.following),
        first.reward + later.reward.where(is_open, 0),
        first.terminated | (later.terminated & is_open),
        first.truncated | (later.truncated & is_open),
        where(is_open, absent | later.info, absent | first.info),
        success,
        first.is_real,
    )
