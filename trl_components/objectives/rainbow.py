"""Rainbow's distributional loss."""

import torch
from tensordict import TensorDict, TensorDictBase, TensorDictParams
from torch import Tensor

from trl_components import functional
from trl_components.modules import RainbowNetwork
from trl_components.objectives import weights
from trl_components.objectives.base import BootstrapLoss, Reduction
from trl_components.spaces import Key


class RainbowLoss(BootstrapLoss):
    """Categorical double Q-learning (Hessel et al. 2018, arXiv:1710.02298).

    With d = gamma^n (1 - terminated), support z, and p' from the target network:

        a*          = argmax_a sum_i z_i p_i(s', a)
        m           = p'(s', a*) at the atoms r + d z, projected onto z
        loss_qvalue = -sum_i m_i log p_i(s, a)

    Each of the three passes draws its own weight noise. In `eval()` mode there is none.

    Reads the network's keys at the root and under `next`; `action` [...], in the environment's
    numbering; `reward` and `terminated` [..., 1] under `next`; and, if present,
    `steps_to_next_obs` and `priority_weight` [...]. Writes the unweighted cross-entropy as
    `td_error` [...].

    Example:
        >>> import gymnasium as gym
        >>> from trl_components.collectors import GymCollector
        >>> env = gym.make("CartPole-v1")
        >>> loss = RainbowLoss(RainbowNetwork(env.observation_space, env.action_space))
        >>> loss(GymCollector(env, None, frames_per_batch=8).collect())["loss_qvalue"].backward()
    """

    def __init__(
        self, value_network: RainbowNetwork, *, gamma: float = 0.99, reduction: Reduction = "mean"
    ) -> None:
        super().__init__(gamma, reduction, value_network.support.device)
        self.value_network = value_network
        self.target_value_network_params = weights.target_copy(value_network)
        self._has_update_associated["value_network"] = False
        self.out_keys = ["loss_qvalue"]

    @property
    def value_network_params(self) -> TensorDictParams:
        return weights.parameters_of(self.value_network)

    @property
    def in_keys(self) -> list[Key]:
        return self._transition_keys(self.value_network.in_keys)

    def forward(self, tensordict: TensorDictBase) -> TensorDict:
        network = self.value_network
        target, outside = self._target(tensordict)
        taken = tensordict[self.tensor_keys.action].reshape(tensordict.batch_size)
        logits = _of_action(network.logits(tensordict, self.training), taken - network.first_action)
        cross_entropy = -(target * logits.log_softmax(-1)).sum(-1)
        tensordict.set(self.tensor_keys.priority, cross_entropy.detach())
        return self._outputs(
            {"loss_qvalue": self._reduce(cross_entropy, tensordict)},
            {"q": (logits.softmax(-1) * network.support).sum(-1), "outside_support": outside},
        )

    @torch.no_grad()
    def _target(self, batch: TensorDictBase) -> tuple[Tensor, Tensor]:
        """The target distribution, and how much of its mass the support cut off."""
        network, following, support = self.value_network, batch["next"], self.value_network.support
        with weights.frozen(network):
            best = network.q_values(following, self.training).argmax(-1)
        with weights.with_target(network, self.target_value_network_params):
            masses = _of_action(network.logits(following, self.training), best).softmax(-1)
        reward, discount = self._reward_and_discount(batch)
        atoms = reward.unsqueeze(-1) + discount.unsqueeze(-1) * support
        outside = (masses * ((atoms < support[0]) | (atoms > support[-1]))).sum(-1)
        return functional.project_categorical(atoms, masses, support), outside


def _of_action(logits: Tensor, index: Tensor) -> Tensor:
    index = index.long()[..., None, None].expand(*index.shape, 1, logits.shape[-1])
    return logits.gather(-2, index).squeeze(-2)
