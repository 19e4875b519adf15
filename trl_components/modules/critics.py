"""Ensembles of action-value functions."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from gymnasium import spaces
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from trl_components.errors import InputError
from trl_components.modules.base import Encoder
from trl_components.modules.encoders import as_encoder
from trl_components.modules.layers import ActionScale, stacked_mlp
from trl_components.spaces import Key


class CriticEnsemble(TensorDictModuleBase):
    """Q-functions over one encoder, stacked so that each layer is one batched product.

    Reads the encoder's keys and `action`. Writes `state_action_value` [..., members].

    Args:
        encoder: an `Encoder`, or an observation space to build the default one from.
        action_space: a Gymnasium `Box` or a TorchRL `Bounded`, with finite bounds.
        members: the number of critics.
        hidden: the widths of the hidden layers.
        layer_norm: whether LayerNorm comes before each activation.
    """

    def __init__(
        self,
        encoder: Encoder | spaces.Space,
        action_space: Any,
        *,
        members: int = 2,
        hidden: Sequence[int] = (256, 256),
        layer_norm: bool = False,
    ) -> None:
        super().__init__()
        if members < 1:
            raise InputError(f"An ensemble needs at least one member, not {members}.")
        self.members = members
        self.encoder = as_encoder(encoder)
        self.scale = ActionScale(action_space)
        sizes = [self.encoder.out_features + self.scale.size, *hidden, 1]
        self.net = stacked_mlp(members, sizes, layer_norm=layer_norm)
        self.in_keys = [*self.encoder.in_keys, "action"]
        self.out_keys = ["state_action_value"]

    def values(self, tensordict: TensorDictBase, action: Tensor, members: int) -> Tensor:
        """The values [members, ...] that the leading `members` critics give to `action`."""
        x = torch.cat([self.encoder.encode(tensordict), self.scale.to_unit(action)], -1)
        rows = x.reshape(1, -1, x.shape[-1]).expand(members, -1, -1)
        return self.net(rows).reshape(members, *x.shape[:-1])

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        values = self.values(tensordict, tensordict["action"], self.members)
        return tensordict.set(self.out_keys[0], values.movedim(0, -1))


class CriticList(nn.Module):
    """Any TensorDictModule critics behind `CriticEnsemble.values`, run one after another."""

    def __init__(self, critics: Sequence[nn.Module]) -> None:
        super().__init__()
        self.critics = nn.ModuleList(critics)
        self.members = len(critics)
        self.in_keys = list(critics[0].in_keys)  # type: ignore[arg-type]
        self.action_key: Key = "action"
        self.value_key: Key = "state_action_value"

    @classmethod
    def replicate(cls, critic: nn.Module, members: int, shared: Iterable[Tensor]) -> "CriticList":
        """`critic` beside freshly initialised copies, which keep the `shared` parameters."""
        kept = {id(parameter): parameter for parameter in shared}
        copies = [copy.deepcopy(critic, dict(kept)) for _ in range(members - 1)]
        for replica in copies:
            for layer in replica.modules():
                own = [p for p in layer.parameters(recurse=False) if id(p) not in kept]
                if any(p.requires_grad for p in own) and hasattr(layer, "reset_parameters"):
                    layer.reset_parameters()  # type: ignore[operator]
            pairs = zip(critic.parameters(), replica.parameters(), strict=True)
            if all(not old.is_meta and torch.equal(old, new) for old, new in pairs):
                raise InputError(
                    "The critic has no layer with reset_parameters(), so its copies would be "
                    "identical. Pass a list of critics."
                )
        return cls([critic, *copies])

    def values(self, tensordict: TensorDictBase, action: Tensor, members: int) -> Tensor:
        inputs = tensordict.select(*self.in_keys, strict=False).set(self.action_key, action)
        outputs = [critic(inputs.copy())[self.value_key] for critic in list(self.critics)[:members]]
        return torch.stack([value.reshape(tensordict.batch_size) for value in outputs])
