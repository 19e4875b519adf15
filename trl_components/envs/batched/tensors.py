"""What all environments that step in tensors have in common.

Their edge copies what they give and checks its shapes. It reads no value, so nothing waits.
"""

import functools
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from gymnasium import Space
from torch import Tensor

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


def _where(chosen: Tensor, these: Tensors, others: Tensors) -> Tensors:
    return {
        key: torch.where(chosen.view(-1, *[1] * (x.ndim - 1)), x, others[key])
        for key, x in these.items()
    }
