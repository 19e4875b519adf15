"""Ensembles of action-value functions."""

import copy
import functools
from collections.abc import Iterable, Sequence
from typing import cast

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torch.nn.utils import parametrize

from trl_components.actions.choices import Choices, action_code
from trl_components.errors import InputError
from trl_components.graphs.internals import on_copied_buffers, replaced_parameters
from trl_components.modules.backbones import (
    Backbone,
    PlainBackbone,
    build_ensemble,
    chosen_backbone,
)
from trl_components.modules.encoders.base import Encoder
from trl_components.modules.encoders.observation import as_encoder
from trl_components.modules.heads import ValueHead
from trl_components.modules.redrawing import redraw_layer
from trl_components.spaces import Key, Observation, Space, as_action_space


class CriticEnsemble(TensorDictModuleBase):
    """Q-functions over one encoder. With our backbones, each layer is one batched product.

    Reads the encoder's keys and `action`. Writes `state_action_value` [..., members].

    If actions make choices, a critic values every option of one open choice at once, and reads the
    rest of the action. For a `Discrete` space that is one output for each action.

    Args:
        encoder: an `Encoder`, or an observation space or spec to build the default one from.
        action_space: any, as a Gymnasium space or a TorchRL spec, with finite bounds.
        members: the number of critics.
        hidden, layer_norm: those of a `PlainBackbone`, if there is no `backbone`.
        backbone: a callable from `(in_features, out_features)` to a module. It is called once
            for each member.
        head: a `ValueHead`. Without one, a critic gives one number, and the loss picks the error.
    """

    def __init__(
        self,
        encoder: Encoder | Space,
        action_space: Space,
        *,
        members: int = 2,
        hidden: Sequence[int] = (256, 256),
        layer_norm: bool = False,
        backbone: Backbone | None = None,
        head: ValueHead | None = None,
    ) -> None:
        super().__init__()
        if members < 1:
            raise InputError(f"An ensemble needs at least one member, not {members}.")
        self.members, self.action_space = members, as_action_space(action_space)
        self.encoder = as_encoder(encoder)
        self.scale, self.head = action_code(action_space), head
        self.backbone = chosen_backbone(backbone, PlainBackbone(hidden, layer_norm=layer_norm))
        code, size = self.scale, 1 if head is None else head.size
        read, valued = (
            (code.rest_size, code.options) if isinstance(code, Choices) else (code.size, 1)
        )
        inputs = self.encoder.out_features + read
        self.net = build_ensemble(self.backbone, members, inputs, valued * size)
        self.in_keys = [*self.encoder.in_keys, "action"]
        self.out_keys = ["state_action_value"]

    def _through(self, tensordict: Observation, coded: Tensor, members: int) -> Tensor:
        x = torch.cat([self.encoder.encode(tensordict), coded], -1)
        rows = x.reshape(1, -1, x.shape[-1]).expand(members, -1, -1)
        return self.net(rows).reshape(members, *x.shape[:-1], -1)

    def outputs(self, tensordict: Observation, action: Tensor, members: int) -> Tensor:
        """What the leading `members` critics give to the head: [members, ..., head.size]."""
        if isinstance(self.scale, Choices):
            return self._opening(0, tensordict, action, members)
        return self._through(tensordict, self.scale.to_unit(action), members)

    def option_outputs(self, tensordict: Observation, rest: Tensor, members: int) -> Tensor:
        """[members, ..., options, head.size], given the `rest` of an action that makes choices.

        Only the open choice's options mean anything.
        """
        return self._through(tensordict, rest, members).unflatten(-1, (self.scale.options, -1))

    def _opening(
        self, choice: int, tensordict: Observation, action: Tensor, members: int
    ) -> Tensor:
        choices = cast("Choices", self.scale)
        is_open = choices.owner == choice
        outputs = self.option_outputs(tensordict, choices.rest(action, is_open), members)
        return (outputs * (choices.one_hot(action) & is_open).unsqueeze(-1)).sum(-2)

    def _value_of(self, outputs: Tensor) -> Tensor:
        return outputs.squeeze(-1) if self.head is None else self.head.value(outputs)

    def values(self, tensordict: TensorDictBase, action: Tensor, members: int) -> Tensor:
        """The values [members, ...] that the leading `members` critics give to `action`.

        With several choices it is the mean over which of them is open.
        """
        if not isinstance(self.scale, Choices):
            return self._value_of(self.outputs(tensordict, action, members))
        each = [self._opening(x, tensordict, action, members) for x in range(self.scale.count)]
        return self._value_of(torch.stack(each)).mean(0)

    def drawn_outputs(self, tensordict: Observation, action: Tensor, drawn: Tensor) -> Tensor:
        """What a loss trains, of the members `drawn`, and if possible without the others' work.

        That is `outputs`, or with choices `option_outputs`.
        """
        outputs = self.option_outputs if isinstance(self.scale, Choices) else self.outputs
        is_usual = type(self).outputs is CriticEnsemble.outputs
        if not (is_usual and getattr(self.backbone, "members_first", False)):
            return outputs(tensordict, action, self.members).index_select(0, drawn)
        pick = functools.partial(torch.index_select, dim=0, index=drawn)
        with replaced_parameters(self.net, pick), on_copied_buffers(self.net.modules(), pick):
            return outputs(tensordict, action, len(drawn))

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        values = self.values(tensordict, tensordict["action"], self.members)
        return tensordict.set(self.out_keys[0], values.movedim(0, -1))


class CriticList(nn.Module):
    """Any TensorDictModule critics as one `protocols.Critic`, run one after another."""

    def __init__(self, critics: Sequence[nn.Module]) -> None:
        super().__init__()
        self.critics = nn.ModuleList(critics)
        self.members = len(critics)
        self.in_keys: Sequence[Key] = list(critics[0].in_keys)  # type: ignore[arg-type]
        self.action_key: Key = "action"
        self.value_key: Key = "state_action_value"

    @classmethod
    def replicate(cls, critic: nn.Module, members: int, shared: Iterable[Tensor]) -> "CriticList":
        """`critic` beside freshly initialised copies, which keep the `shared` parameters."""
        kept = {id(parameter): parameter for parameter in shared}
        copies = [copy.deepcopy(critic, dict(kept)) for _ in range(members - 1)]
        for replica in copies:
            for layer in replica.modules():
                own = layer.parameters(recurse=parametrize.is_parametrized(layer))
                if any(p.requires_grad and id(p) not in kept for p in own):
                    redraw_layer(layer)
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
