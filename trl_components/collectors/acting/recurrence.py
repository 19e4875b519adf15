"""Carrying a recurrent policy's state from step to step, by TorchRL's convention."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torchrl.modules import (
    MultiStepActorWrapper,
    OrnsteinUhlenbeckProcessModule,
    get_primers_from_module,
)

from trl_components import protocols
from trl_components.errors import InputError
from trl_components.modules.actors import written_keys
from trl_components.spaces import IS_INIT, PREVIOUS_ACTION, Key
from trl_components.tensordicts import moved


def carried_keys(policy: protocols.Actor | None) -> list[Key]:
    """What a policy writes under `("next", key)` is its `key` at the next step."""
    written = [key for key in written_keys(policy) if isinstance(key, tuple)]
    return [key[1] if len(key) == 2 else key[1:] for key in written if key[0] == "next"]


def _following(key: Key) -> tuple[str, ...]:
    return ("next", key) if isinstance(key, str) else ("next", *key)


def root_state_keys(policy: nn.Module) -> list[Key]:
    """These modules of TorchRL read their state where they wrote it, not under `next`."""
    kinds = OrnsteinUhlenbeckProcessModule | MultiStepActorWrapper
    modules = (x for x in policy.modules() if isinstance(x, kinds))
    return [key for x in modules for key in x.out_keys if key not in x.in_keys]


class Memory:
    """Each environment's state. It starts anew at a first step, which `is_init` marks."""

    def __init__(self, policy: nn.Module, count: int) -> None:
        self._policy, self.count = policy, count
        self.keys = carried_keys(cast("protocols.Actor", policy))
        self._root_state_keys = root_state_keys(policy)
        self._state: dict[Key, Tensor] = {}
        self._is_init = torch.ones(count, 1, dtype=torch.bool)

    @functools.cached_property
    def initial(self) -> dict[Key, Tensor]:
        """The state [envs, ...] at a first step, as the primers of the policy's modules declare it.

        Any other starts at zero. Its shape is unknown at the very first step, so it is left out.
        """
        primer = get_primers_from_module(self._policy, warn=False, strict=False)
        declared = TensorDict() if primer is None else primer.forward(TensorDict())
        found = {key: declared[key] for key in self.keys if key in declared}
        return {key: value.expand(self.count, *value.shape) for key, value in found.items()}

    def inputs(self, device: torch.device) -> dict[Key, Tensor]:
        """Copies, since a policy may change its state in place."""
        held = {**(self._state or self.initial), IS_INIT: self._is_init}
        return {key: moved(value, device).clone() for key, value in held.items()}

    def keep(self, outputs: TensorDictBase, action: Tensor) -> dict[Key, Tensor]:
        """Take the policy's next state. Returns the state before and after this step.

        `previous_action` becomes the `action` that is taken, which may not be the policy's.
        """
        after = {key: outputs[_following(key)].detach().clone() for key in self.keys}
        after |= {key: outputs[key].clone() for key in self._root_state_keys if key in outputs}
        if (like := after.get(PREVIOUS_ACTION)) is not None:
            after[PREVIOUS_ACTION] = moved(action, like.device).to(like.dtype, copy=True)
        before = self._state or {key: self._fresh(key, x) for key, x in after.items()}
        step: dict[Key, Tensor] = {_following(key): x for key, x in after.items()}
        step |= {**before, IS_INIT: self._is_init}
        step["next", IS_INIT] = torch.zeros_like(self._is_init)
        self._state, self._is_init = after, step["next", IS_INIT]
        return step

    def _fresh(self, key: Key, like: Tensor) -> Tensor:
        if key not in self.initial:
            return torch.zeros_like(like)
        if self.initial[key].shape != like.shape:
            raise InputError(
                f"The state {key!r} starts with the shape {tuple(self.initial[key].shape)}, and "
                f"the policy writes the next one as {tuple(like.shape)}."
            )
        self.initial[key] = moved(self.initial[key], like.device).to(like.dtype)
        return self.initial[key]

    def reset(self, chosen: Tensor | Sequence[int]) -> None:
        """`chosen` is a list of environments, or a flag [envs] for each."""
        if not isinstance(chosen, Tensor):
            chosen = torch.zeros(len(self._is_init), dtype=torch.bool).index_fill(
                0, torch.tensor(chosen), True
            )
        self._is_init = moved(self._is_init, chosen.device) | chosen[:, None]
        self._state = dict(self._state)
        for key, value in self._state.items():
            flags = moved(chosen, value.device).view(-1, *[1] * (value.ndim - 1))
            self._state[key] = torch.where(flags, self._fresh(key, value), value)

    def state_dict(self) -> dict[str, Any]:
        return {"state": dict(self._state), "is_init": self._is_init}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._state = {key: value.clone() for key, value in state["state"].items()}
        self._is_init = state["is_init"].clone()
