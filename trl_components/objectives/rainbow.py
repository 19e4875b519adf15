"""Rainbow's distributional loss."""

import warnings

import torch
from tensordict import TensorDict, TensorDictBase, TensorDictParams
from torch import Tensor

from trl_components.graphs.tracing import is_tracing
from trl_components.modules import RainbowNetwork
from trl_components.modules.actors import Actor, act
from trl_components.objectives import weights
from trl_components.objectives.base import BootstrapLoss, Reduction
from trl_components.spaces import ACTION_MASK, Key
from trl_components.training.roles import Roles


class RainbowLoss(BootstrapLoss):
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

    Example:
        >>> import gymnasium as gym
        >>> from trl_components.collectors import GymCollector
        >>> env = gym.make("CartPole-v1")
        >>> spaces = env.observation_space, env.action_space
        >>> loss = RainbowLoss(RainbowNetwork(*spaces, v_min="auto", v_max="auto"))
        >>> loss(GymCollector(env, None, frames_per_batch=8).collect())["loss_qvalue"].backward()
    """

    def __init__(
        self, value_network: RainbowNetwork, *, gamma: float = 0.99, reduction: Reduction = "mean"
    ) -> None:
        super().__init__(gamma, reduction, value_network.support.device)
        self.value_network = value_network
        self.add_target("value_network")
        if type(value_network).forward is not Actor.forward:
            warnings.warn(
                f"{type(value_network).__name__} overrides forward, and this loss trains `logits`. "
                "A change to what the network sees belongs there, or in the encoder.",
                stacklevel=2,
            )
        self.out_keys = ["loss_qvalue"]

    def roles(self) -> Roles:
        return Roles(self, actor=self.value_network)

    @property
    def value_network_params(self) -> TensorDictParams:
        return weights.parameters_of(self.value_network)

    @property
    def in_keys(self) -> list[Key]:
        return self.transition_keys(self.value_network.in_keys)

    def forward(self, tensordict: TensorDictBase) -> TensorDict:
        network = self.value_network
        target, diagnostics = self._target(tensordict)
        taken = tensordict[self.tensor_keys.action].reshape(tensordict.batch_size)
        logits = _of_action(network.logits(tensordict, self.training), taken - network.first_action)
        cross_entropy = network.head.loss(logits, target)
        tensordict.set(self.tensor_keys.priority, cross_entropy.detach())
        return self._outputs(
            {"loss_qvalue": self.reduced(cross_entropy, tensordict)},
            {"q": network.head.value(logits), **diagnostics},
            tensordict,
        )

    @torch.no_grad()
    def _target(self, batch: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        network, following = self.value_network, _with_legal_moves(batch)
        with weights.frozen(network):
            best = act(network, following, explore=self.training) - network.first_action
        with self.using_target("value_network"):
            logits = _of_action(network.logits(following, self.training), best)
        reward, discount = (x.unsqueeze(-1) for x in self.reward_and_discount(batch))

        def backup(returns: Tensor) -> Tensor:
            return reward + discount * returns

        return network.head.target(logits, backup), network.head.diagnostics(logits, backup)


def _with_legal_moves(batch: TensorDictBase) -> TensorDictBase:
    """`next`. An episode that was cut may end on a mask of zeros, and then keeps the one before."""
    following = batch["next"]
    before, after = (side.get(ACTION_MASK, None) for side in (batch, following))
    if before is None or after is None:
        return following
    return following.copy().set(ACTION_MASK, after.where(after.any(-1, keepdim=True), before))


def _of_action(logits: Tensor, index: Tensor) -> Tensor:
    if is_tracing():  # The compiler tries its kernels on zeros, which may not be actions.
        index = index.clamp(0, logits.shape[-2] - 1)
    index = index.long()[..., None, None].expand(*index.shape, 1, logits.shape[-1])
    return logits.gather(-2, index).squeeze(-2)
