"""Deep Q-learning."""

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from trl_components import functional
from trl_components.errors import InputError
from trl_components.modules.heads import LossFunction, ScalarHead
from trl_components.modules.q_network import action_values, gives_values
from trl_components.objectives import weights
from trl_components.objectives.base import Reduction
from trl_components.objectives.masks import with_legal_moves
from trl_components.objectives.q_learning import QLearningLoss, of_action


class DQNLoss(QLearningLoss):
    """Double Q-learning (Mnih et al. 2015; van Hasselt et al. 2016, arXiv:1509.06461).

    With d = gamma^n (1 - terminated), and Q' the target network:

        a*          = argmax_a Q(s', a), among those that the next `action_mask` allows
        loss_qvalue = (Q(s, a) - r - d Q'(s', a*))^2

    Reads the network's keys at the root and under `next`; `action`; `reward` and `terminated`
    [..., 1] under `next`; and, if present, `steps_to_next_obs` and `priority_weight` [...]. Writes
    the absolute error as `td_error` [...].

    Args:
        value_network: a `QActor`, such as `QNetwork`, or TorchRL's `QValueActor`.
        double_dqn: without it, Q' also picks a*.
        loss_function: "smooth_l1" is the Huber loss of the papers. It resists large errors, and so
            underrates rare large rewards.

    Example:
        >>> from trl_components.collectors import GymCollector
        >>> from trl_components.modules import QNetwork
        >>> collector = GymCollector("CartPole-v1", None, frames_per_batch=8)
        >>> loss = DQNLoss(QNetwork(collector.observation_space, collector.action_space))
        >>> loss(collector.collect())["loss_qvalue"].backward()
    """

    def __init__(
        self,
        value_network: nn.Module,
        *,
        gamma: float = 0.99,
        double_dqn: bool = True,
        loss_function: LossFunction = "l2",
        reduction: Reduction = "mean",
    ) -> None:
        if not gives_values(value_network):
            raise InputError("DQNLoss needs a QActor, or an actor that writes action_value.")
        super().__init__(value_network, gamma, reduction)
        self.double_dqn, self.head = double_dqn, ScalarHead(loss_function)

    def forward(self, tensordict: TensorDictBase) -> TensorDict:
        target = self._target(tensordict)
        values = action_values(self.value_network, tensordict).unsqueeze(-1)
        value = of_action(values, self._taken(tensordict))
        error = (value.detach() - target).abs().squeeze(-1)
        tensordict.set(self.tensor_keys.priority, error)
        return self._outputs(
            {"loss_qvalue": self.reduced(self.head.loss(value, target), tensordict)},
            {"q": value.squeeze(-1), "mean_td_error": error},
            tensordict,
        )

    @torch.no_grad()
    def _target(self, batch: TensorDictBase) -> Tensor:
        """[..., 1]"""
        network, following = self.value_network, with_legal_moves(batch, self.choices)
        with self.using_target("value_network"):
            ranks = values = action_values(network, following)
        if self.double_dqn:
            with weights.frozen(network):
                ranks = action_values(network, following)
        value = of_action(values.unsqueeze(-1), self._best(ranks, following)).squeeze(-1)
        return functional.td_target(*self.reward_and_discount(batch), value).unsqueeze(-1)
