"""Rainbow's distributional loss."""

import warnings

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from trl_components.errors import InputError
from trl_components.modules.actors import Actor, act
from trl_components.modules.heads import CategoricalHead
from trl_components.modules.q_network import ACTION_VALUE, action_values
from trl_components.objectives import weights
from trl_components.objectives.base import Reduction
from trl_components.objectives.masks import with_legal_moves
from trl_components.objectives.q_learning import QLearningLoss, of_action


class RainbowLoss(QLearningLoss):
    """Categorical double Q-learning (Hessel et al. 2018, arXiv:1710.02298).

    With d = gamma^n (1 - terminated), support z, and p' from the target network:

        a*          = argmax_a sum_i z_i p_i(s', a), among those that the next `action_mask` allows
        m           = p'(s', a*) at the atoms r + d z, projected onto z
        loss_qvalue = -sum_i m_i log p_i(s, a)

    Each of the three passes draws its own weight noise. In `eval()` mode there is none.

    Reads the network's keys at the root and under `next`; `action` [...], in the environment's
    numbering; `reward` and `terminated` [..., 1] under `next`; and, if present,
    `steps_to_next_obs` and `priority_weight` [...]. Writes the unweighted cross-entropy as
    `td_error` [...].

    Args:
        value_network: a `RainbowNetwork`, or TorchRL's `DistributionalQValueActor`.

    Example:
        >>> import gymnasium as gym
        >>> from trl_components.collectors import GymCollector
        >>> from trl_components.modules import RainbowNetwork
        >>> env = gym.make("CartPole-v1")
        >>> spaces = env.observation_space, env.action_space
        >>> loss = RainbowLoss(RainbowNetwork(*spaces, v_min="auto", v_max="auto"))
        >>> loss(GymCollector(env, None, frames_per_batch=8).collect())["loss_qvalue"].backward()
    """

    def __init__(
        self, value_network: nn.Module, *, gamma: float = 0.99, reduction: Reduction = "mean"
    ) -> None:
        super().__init__(value_network, gamma, reduction)
        has_logits = hasattr(value_network, "logits")
        self._own_head = None if has_logits else _head_for(value_network)
        if has_logits and type(value_network).forward is not Actor.forward:
            warnings.warn(
                f"{type(value_network).__name__} overrides forward, and this loss trains `logits`. "
                "A change to what the network sees belongs there, or in the encoder.",
                stacklevel=2,
            )

    @property
    def _head(self) -> CategoricalHead:
        return self._own_head or self.value_network.head  # type: ignore[return-value]

    def forward(self, tensordict: TensorDictBase) -> TensorDict:
        target, diagnostics = self._target(tensordict)
        logits = self._logits(tensordict, self._taken(tensordict))
        cross_entropy = self._head.loss(logits, target)
        tensordict.set(self.tensor_keys.priority, cross_entropy.detach())
        return self._outputs(
            {"loss_qvalue": self.reduced(cross_entropy, tensordict)},
            {"q": self._head.value(logits), **diagnostics},
            tensordict,
        )

    def _logits(self, batch: TensorDictBase, action: Tensor) -> Tensor:
        if self._own_head is None:
            return of_action(self.value_network.logits(batch, self.training), action)  # type: ignore[operator]
        return of_action(self.value_network(batch.copy())[ACTION_VALUE].mT, action)

    def _next_action(self, following: TensorDictBase) -> Tensor:
        network = self.value_network
        if self._own_head is None:
            return self._number(act(network, following, self.training), following.shape)  # type: ignore[arg-type]
        # TorchRL's actors obey a mask only if they were told its key.
        return self._best(action_values(network, following), following)

    @torch.no_grad()
    def _target(self, batch: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        following = with_legal_moves(batch, self.choices)
        with weights.frozen(self.value_network):
            best = self._next_action(following)
        with self.using_target("value_network"):
            logits = self._logits(following, best)
        reward, discount = (x.unsqueeze(-1) for x in self.reward_and_discount(batch))

        def backup(returns: Tensor) -> Tensor:
            return reward + discount * returns

        return self._head.target(logits, backup), self._head.diagnostics(logits, backup)


def _head_for(network: nn.Module) -> CategoricalHead:
    support = getattr(network, "support", None)
    if not isinstance(support, Tensor) or ACTION_VALUE not in network.out_keys:  # type: ignore[operator]
        raise InputError(
            "RainbowLoss needs a RainbowNetwork, or a DistributionalQValueActor that writes "
            f"{ACTION_VALUE}."
        )
    head = CategoricalHead(len(support), support[0].item(), support[-1].item()).to(support.device)
    if (head.support - support).abs().max() > 1e-4 * (support[-1] - support[0]):
        raise InputError("The atoms of the network's support must be evenly spaced.")
    return head
