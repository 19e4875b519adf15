"""Networks that value each action, and take the best."""

from collections.abc import Sequence

from tensordict import TensorDictBase
from torch import Tensor, nn

from trl_components import protocols
from trl_components.actions.choices import one_choice
from trl_components.errors import InputError
from trl_components.modules.actors import Actor
from trl_components.modules.backbones import (
    Backbone,
    PlainBackbone,
    build_member,
    chosen_backbone,
    through,
)
from trl_components.modules.encoders.base import Encoder
from trl_components.spaces import Observation, Space

ACTION_VALUE = "action_value"
"""Where TorchRL's value actors write."""


class QActor(Actor):
    """Base class. Implement `q_values`, and it takes the best action that `action_mask` allows.

    Its actions are one choice, as a Gymnasium `Discrete` or a TorchRL `OneHot` is.
    """

    def __init__(self, encoder: Encoder | Space, action_space: Space) -> None:
        super().__init__(encoder, action_space)
        self.choices = one_choice(action_space, type(self).__name__)
        self.actions = self.choices.options

    def q_values(self, observation: Observation) -> Tensor:
        """[..., actions]"""
        raise NotImplementedError

    def best(self, values: Tensor, observation: Observation) -> Tensor:
        legal = self.choices.legal(observation, values.ndim - 1)
        return self.choices.action(self.choices.best(values, legal))

    def choose(self, observation: Observation, explore: bool = False) -> Tensor:
        return self.best(self.q_values(observation), observation)


class QNetwork(QActor):
    """DQN's network. It is always greedy, so give its collector an `epsilon`.

    Args:
        encoder, hidden, backbone: as for `DeterministicActor`.
        dueling: the last layer gives a state's value and each action's advantage, whose mean is
            taken off (Wang et al. 2016, arXiv:1511.06581).
    """

    def __init__(
        self,
        encoder: Encoder | Space,
        action_space: Space,
        *,
        hidden: Sequence[int] = (256, 256),
        backbone: Backbone | None = None,
        dueling: bool = False,
    ) -> None:
        super().__init__(encoder, action_space)
        self.backbone, self.dueling = chosen_backbone(backbone, PlainBackbone(hidden)), dueling
        self.net = build_member(self.backbone, self.encoder.out_features, self.actions + dueling)

    def q_values(self, observation: Observation) -> Tensor:
        outputs = through(self.net, self.encoder.encode(observation), self.actions + self.dueling)
        if not self.dueling:
            return outputs
        value, advantages = outputs.split([1, self.actions], -1)
        return value + advantages - advantages.mean(-1, keepdim=True)


def gives_values(network: nn.Module) -> bool:
    return isinstance(network, protocols.ActionValues) or ACTION_VALUE in network.out_keys  # type: ignore[operator]


def action_values(network: nn.Module, batch: TensorDictBase) -> Tensor:
    """[..., actions], from `q_values` or as TorchRL's value actors write them."""
    if hasattr(network, "q_values"):
        return network.q_values(batch)  # type: ignore[operator]
    values = network(batch.copy())[ACTION_VALUE]
    if values.ndim == batch.ndim + 1:
        return values
    if (support := getattr(network, "support", None)) is None:
        raise InputError(
            f"{ACTION_VALUE} must have one number for each action, and its shape is "
            f"{tuple(values.shape[batch.ndim :])}."
        )
    return (values.exp() * support[:, None]).sum(-2)
