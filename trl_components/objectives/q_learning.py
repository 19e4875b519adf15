"""What DQN and Rainbow share."""

import math

import torch
from tensordict import TensorDictBase, TensorDictParams
from torch import Tensor, nn

from trl_components.actions.choices import one_choice
from trl_components.graphs.tracing import is_tracing
from trl_components.objectives import weights
from trl_components.objectives.base import BootstrapLoss, Reduction
from trl_components.spaces import ACTION_MASK, Key
from trl_components.training.convention import action_space_of
from trl_components.training.roles import Roles


class QLearningLoss(BootstrapLoss):
    """Holds one network that values every action and acts by that, and its target."""

    reuses_features = True

    def __init__(self, value_network: nn.Module, gamma: float, reduction: Reduction) -> None:
        weights.check_initialized(value_network)
        super().__init__(gamma, reduction, device := next(value_network.parameters()).device)
        self.value_network = value_network
        self.add_target("value_network")
        space = action_space_of(value_network)
        self.choices = None if space is None else one_choice(space, type(self).__name__).to(device)
        self.out_keys = ["loss_qvalue"]

    def roles(self) -> Roles:
        return Roles(self, actor=self.value_network)

    @property
    def value_network_params(self) -> TensorDictParams:
        return weights.parameters_of(self.value_network)

    @property
    def in_keys(self) -> list[Key]:
        return self.transition_keys(self.value_network.in_keys)  # type: ignore[arg-type]

    def _best(self, values: Tensor, batch: TensorDictBase) -> Tensor:
        """The number [...] of the legal action with the highest of `values` [..., actions]."""
        if self.choices is not None:
            return self.choices.best(values, self.choices.legal(batch, batch.ndim))[..., 0]
        if (mask := batch.get(ACTION_MASK, None)) is not None and mask.shape == values.shape:
            values = values.masked_fill((mask == 0) & (mask != 0).any(-1, keepdim=True), -math.inf)
        return values.argmax(-1)

    def _taken(self, batch: TensorDictBase) -> Tensor:
        return self._number(batch[self.tensor_keys.action], batch.shape)

    def _number(self, action: Tensor, batch: torch.Size) -> Tensor:
        if self.choices is not None:
            return self.choices.chosen_in(action.reshape((*batch, *self.choices.shape)))[..., 0]
        # TorchRL's actors need no spec. They give numbers from 0, or one-hot flags.
        is_number = action.numel() == batch.numel()
        return action.long().reshape(batch) if is_number else action.long().argmax(-1)


def of_action(outputs: Tensor, number: Tensor) -> Tensor:
    """From `outputs` [..., actions, size], those [..., size] of the action with this number."""
    if is_tracing():  # The compiler tries its kernels on zeros, which may not be actions.
        number = number.clamp(0, outputs.shape[-2] - 1)
    index = number[..., None, None].expand(*number.shape, 1, outputs.shape[-1])
    return outputs.gather(-2, index).squeeze(-2)
