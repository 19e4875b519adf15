"""What DQN and Rainbow share."""

from tensordict import TensorDictBase, TensorDictParams
from torch import Tensor, nn

from trl_components.actions.choices import one_choice
from trl_components.graphs.tracing import is_tracing
from trl_components.modules.actors import act
from trl_components.objectives import weights
from trl_components.objectives.base import BootstrapLoss, Reduction
from trl_components.spaces import Key
from trl_components.training.convention import action_space_of
from trl_components.training.roles import Roles


class QLearningLoss(BootstrapLoss):
    """Holds one network that values every action and acts by that, and its target."""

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

    def _chosen(self, batch: TensorDictBase, explore: bool) -> Tensor:
        return act(self.value_network, batch, explore)  # type: ignore[arg-type]

    def _of_action(self, outputs: Tensor, action: Tensor) -> Tensor:
        """From `outputs` [..., actions, size], those [..., size] of stored actions."""
        batch = outputs.shape[:-2]
        if self.choices is not None:
            index = self.choices.chosen_in(action.reshape((*batch, *self.choices.shape)))
        else:  # TorchRL's actors need no spec. They give numbers from 0, or one-hot flags.
            index = action if action.numel() == batch.numel() else action.long().argmax(-1)
        index = index.long().reshape(*batch, 1, 1)
        if is_tracing():  # The compiler tries its kernels on zeros, which may not be actions.
            index = index.clamp(0, outputs.shape[-2] - 1)
        return outputs.gather(-2, index.expand(*batch, 1, outputs.shape[-1])).squeeze(-2)
