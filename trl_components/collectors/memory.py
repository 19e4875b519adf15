"""Carrying a recurrent policy's state from step to step, by TorchRL's convention."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from trl_components import protocols
from trl_components.spaces import IS_INIT, PREVIOUS_ACTION, Key
from trl_components.tensordicts import moved


def carried_keys(policy: protocols.Actor | None) -> list[Key]:
    """What a policy writes under `("next", key)` is its `key` at the next step."""
    written = [
        key for key in (policy.out_keys if policy is not None else ()) if isinstance(key, tuple)
    ]
    return [key[1] if len(key) == 2 else key[1:] for key in written if key[0] == "next"]


def _following(key: Key) -> tuple[str, ...]:
    return ("next", key) if isinstance(key, str) else ("next", *key)


class Memory:
    """Each environment's state. It is zero at an episode's first step, which `is_init` marks.

    Before the very first step its shape is unknown, so the policy is given none.
    """

    def __init__(self, keys: Sequence[Key], count: int) -> None:
        self.keys, self.count = list(keys), count
        self._state: dict[Key, Tensor] = {}
        self._is_init = torch.ones(count, 1, dtype=torch.bool)

    def inputs(self, device: torch.device) -> dict[Key, Tensor]:
        """Copies, since a policy may change its state in place."""
        held = {**self._state, IS_INIT: self._is_init}
        return {key: moved(value, device).clone() for key, value in held.items()}

    def keep(self, outputs: TensorDictBase, action: Tensor) -> dict[Key, Tensor]:
        """Take the policy's next state. Returns the state before and after this step.

        `previous_action` becomes the `action` that is taken, which may not be the policy's.
        """
        after = {key: outputs[_following(key)].detach().clone() for key in self.keys}
        if (like := after.get(PREVIOUS_ACTION)) is not None:
            after[PREVIOUS_ACTION] = moved(action, like.device).to(like.dtype, copy=True)
        before = self._state or {key: torch.zeros_like(x) for key, x in after.items()}
        step: dict[Key, Tensor] = {_following(key): x for key, x in after.items()}
        step |= {**before, IS_INIT: self._is_init}
        step["next", IS_INIT] = torch.zeros_like(self._is_init)
        self._state, self._is_init = after, step["next", IS_INIT]
        return step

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
            self._state[key] = value.masked_fill(flags, 0)

    def state_dict(self) -> dict[str, Any]:
        return {"state": dict(self._state), "is_init": self._is_init}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._state = {key: value.clone() for key, value in state["state"].items()}
        self._is_init = state["is_init"].clone()
