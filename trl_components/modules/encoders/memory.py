"""An encoder that remembers its episode."""

from collections.abc import MutableMapping
from typing import Any, cast

import torch
from torch import Tensor, nn
from torchrl.data import Unbounded
from torchrl.envs import TensorDictPrimer

from trl_components.actions.choices import action_code
from trl_components.actions.space import ActionSpace
from trl_components.errors import InputError
from trl_components.modules.encoders import gru
from trl_components.modules.encoders.base import Encoder
from trl_components.modules.encoders.observation import as_encoder
from trl_components.spaces import (
    HISTORY,
    IS_INIT,
    PREVIOUS_ACTION,
    RECURRENT_STATE,
    Observation,
    Space,
    as_action_space,
)

_NEEDS_WINDOWS = "Memory learns from windows. Give the ReplayStorage a window."


def _is_transition(observation: Observation) -> bool:
    return observation.get(("next", "reward"), None) is not None


class MemoryEncoder(Encoder):
    """Gives another encoder's features, and a GRU's state over those and the previous actions.

    For one step [B], it reads `recurrent_state` and `previous_action`, which are zero at first, and
    writes `("next", "recurrent_state")`. For replay's windows [B, T] it starts from zero, and
    under `next` it reads the window's `history`. So our losses train it as they are.

    The layout is that of Ni, Eysenbach and Salakhutdinov 2022 (arXiv:2110.05038). `sibling` gives
    critics a cell of their own.

    Args:
        encoder: an `Encoder`, or an observation space or spec to build the default one from.
        size: the width of the state.
    """

    carried = (RECURRENT_STATE, PREVIOUS_ACTION)

    def __init__(self, encoder: Encoder | Space, action_space: Space, *, size: int = 128) -> None:
        inner, space = as_encoder(encoder), as_action_space(action_space)
        if taken := {HISTORY, IS_INIT, *self.carried} & {*inner.in_keys}:
            raise InputError(f"Memory needs the name {taken.pop()!r}, which the observation has.")
        super().__init__(inner.in_keys, inner.out_features + size)
        self.inner, self.action_space, self.size = inner, space, size
        self.vocabulary, self.text_key = inner.vocabulary, inner.text_key
        self.ignores_padding = inner.ignores_padding
        self.observation_space = getattr(inner, "observation_space", None)
        self.actions = action_code(space)
        self.embedding = nn.Linear(inner.out_features + self.actions.size, max(32, size // 2))
        self.cell = nn.GRUCell(self.embedding.out_features, size)  # Only its weights are used.
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Orthogonal weights keep a signal for many steps."""
        for weights in (*self.cell.weight_ih.data.chunk(3), *self.cell.weight_hh.data.chunk(3)):
            weights.copy_(nn.init.orthogonal_(torch.empty(weights.shape)))
        for bias in (self.cell.bias_ih, self.cell.bias_hh):
            nn.init.zeros_(bias)

    def sibling(self) -> "MemoryEncoder":
        return MemoryEncoder(self.inner.sibling(), self.action_space, size=self.size)

    def make_tensordict_primer(self) -> TensorDictPrimer:
        """The transform with which TorchRL's own rollouts and collectors carry the state."""
        is_whole = ActionSpace(self.action_space).dtype.kind != "f"
        action = Unbounded(self.actions.shape, dtype=torch.long if is_whole else torch.float32)
        specs = {RECURRENT_STATE: Unbounded((self.size,)), PREVIOUS_ACTION: action}
        return TensorDictPrimer(specs, expand_specs=True)

    def encode(self, observation: Observation) -> Tensor:
        if (history := observation.get(HISTORY, None)) is not None:
            return self._of_next(history)
        features = self.inner.encode(observation)
        if features.ndim < 3:
            return torch.cat([features, self._stepped(features, observation)], -1)
        # A collector's workspace has the shape of windows, but its rows cross episodes.
        is_workspace = _is_transition(observation) and ("next", HISTORY) not in observation
        if features.ndim > 3 or PREVIOUS_ACTION not in observation or is_workspace:
            raise InputError(_NEEDS_WINDOWS)
        return self._unrolled(features, observation[PREVIOUS_ACTION])

    def _of_next(self, history: Any) -> Tensor:
        """The next states have seen all that the present ones have, the window's first step too."""
        seen = {
            key: torch.cat([history["before", key][:, :1], history["after", key]], 1)
            for key in self.in_keys
        }
        actions = torch.cat([history[PREVIOUS_ACTION][:, :1], history["action"]], 1)
        features = self._unrolled(self.inner.encode(seen), actions)[:, 1:]
        return features.gather(1, history["row"].unsqueeze(-1).expand_as(features))

    def _gates(self, features: Tensor, action: Tensor) -> Tensor:
        coded = self.actions.encode(action)
        embedded = self.embedding(torch.cat([features, coded], -1)).relu()
        return nn.functional.linear(embedded, self.cell.weight_ih, self.cell.bias_ih)

    def _unrolled(self, features: Tensor, actions: Tensor) -> Tensor:
        gates = self._gates(features.transpose(0, 1), actions.transpose(0, 1))
        states = gru.unroll(gates, self.cell.weight_hh, self.cell.bias_hh)
        return torch.cat([features, states.transpose(0, 1)], -1)

    def _stepped(self, features: Tensor, observation: Observation) -> Tensor:
        batch, shape = features.shape[:-1], self.actions.shape
        state, action = (observation.get(key, None) for key in self.carried)
        # A stored state is the actor's, so a critic must not learn from it.
        if _is_transition(observation) and (state is None or torch.is_grad_enabled()):
            raise InputError(_NEEDS_WINDOWS)
        state = features.new_zeros(*batch, self.size) if state is None else state
        action = features.new_zeros((*batch, *shape)) if action is None else action
        if (is_init := observation.get(IS_INIT, None)) is not None:
            state = state.masked_fill(is_init.view(*batch, 1), 0)
            action = action.masked_fill(is_init.view((*batch, *[1] * len(shape))), 0)
        hidden = nn.functional.linear(state, self.cell.weight_hh, self.cell.bias_hh)
        state = gru.step(self._gates(features, action), hidden, state)
        cast("MutableMapping[Any, Tensor]", observation)["next", RECURRENT_STATE] = state
        return state
