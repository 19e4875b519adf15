"""Implicit Q-learning. It uses only the public names that a loss of your own has."""

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from trl_components import functional, protocols
from trl_components.errors import InputError
from trl_components.objectives.base import BootstrapLoss
from trl_components.objectives.weights import frozen
from trl_components.spaces import Key
from trl_components.training import Part, Roles


class IQLLoss(BootstrapLoss):
    """Implicit Q-learning (Kostrikov et al. 2021, arXiv:2110.06169).

    With d = gamma^n (1 - terminated), target critics Q' and u = min_k Q'_k(s, a) - V(s):

        loss_value  = |expectile - [u < 0]| u^2
        loss_qvalue = sum_k (Q_k(s, a) - reward_scale r - d V(s'))^2
        loss_actor  = -min(exp(beta u), max_weight) log pi(a|s)

    Each trains only its own network, and no action but the batch's is ever valued. In a `Learner`,
    weights that the critics share with another network are trained by the critics' loss alone.

    Reads the networks' keys at the root, and those of V under `next`; `action` [..., A]; `reward`
    and `terminated` [..., 1] under `next`; and, if present, `steps_to_next_obs` and
    `priority_weight` [...]. Writes `td_error` [...], the largest absolute error of a critic.

    Args:
        actor_network: a `protocols.DensityActor`, such as `GaussianActor`.
        qvalue_network: a `protocols.Critic`, such as a `CriticEnsemble` without a head.
        value_network: a TensorDictModule that writes `state_value`, such as `ValueNetwork`.
        expectile: 0.5 values the data's own policy, and nearer to 1 its best actions.
        beta: how much more an action with an advantage counts. 0 is behaviour cloning.

    Example:
        >>> from trl_components.collectors import GymCollector
        >>> from trl_components.modules import CriticEnsemble, GaussianActor, ValueNetwork
        >>> collector = GymCollector("Pendulum-v1", None, frames_per_batch=8)
        >>> spaces = collector.observation_space, collector.action_space
        >>> loss = IQLLoss(GaussianActor(*spaces), CriticEnsemble(*spaces), ValueNetwork(spaces[0]))
        >>> out = loss(collector.collect())
        >>> (out["loss_actor"] + out["loss_qvalue"] + out["loss_value"]).backward()
    """

    reuses_features = True
    expectile: Tensor
    beta: Tensor
    max_weight: Tensor
    reward_scale: Tensor

    def __init__(
        self,
        actor_network: nn.Module,
        qvalue_network: nn.Module,
        value_network: nn.Module,
        *,
        gamma: float = 0.99,
        expectile: float = 0.7,
        beta: float = 3.0,
        max_weight: float = 100.0,
        reward_scale: float = 1.0,
    ) -> None:
        if not (0 < expectile < 1 and beta >= 0 and max_weight >= 1):
            raise InputError(
                "IQL needs an expectile between 0 and 1, a beta of 0 or more and a max_weight of 1 "
                f"or more, not {expectile}, {beta} and {max_weight}."
            )
        if not isinstance(actor_network, protocols.DensityActor):
            raise InputError(
                f"IQL needs the density of logged actions, and {type(actor_network).__name__} has "
                "no log_prob(observation, action). Use modules.GaussianActor."
            )
        has_head = getattr(qvalue_network, "head", None) is not None
        if has_head or not isinstance(qvalue_network, protocols.Critic):
            raise InputError("IQL needs a protocols.Critic, such as CriticEnsemble, with no head.")
        if "state_value" not in getattr(value_network, "out_keys", ()):
            raise InputError("IQL needs a value network that writes state_value.")
        super().__init__(gamma, device=next(actor_network.parameters()).device)
        self.actor_network, self.qvalue_network = actor_network, qvalue_network
        self.value_network = value_network
        self.add_target("qvalue_network")
        self.add_coefficients(
            expectile=expectile, beta=beta, max_weight=max_weight, reward_scale=reward_scale
        )
        self.out_keys = ["loss_actor", "loss_qvalue", "loss_value"]

    def roles(self) -> Roles:
        parts = {
            "critic": Part("loss_qvalue", self.qvalue_network),
            "value": Part("loss_value", self.value_network),
            "actor": Part("loss_actor", self.actor_network, period="policy_delay"),
        }
        return Roles(self, actor=self.actor_network, critics=self.qvalue_network, parts=parts)

    @property
    def in_keys(self) -> list[Key]:
        read = [key for part in self.children() for key in getattr(part, "in_keys", ())]
        return self.transition_keys([key for key in read if key != "action"])

    def forward(self, tensordict: TensorDictBase) -> TensorDict:
        batch, critics = tensordict, self.qvalue_network
        action = batch[self.tensor_keys.action].float()
        reward, discount = self.reward_and_discount(batch)
        with torch.no_grad():
            with frozen(self.value_network):
                following = self._value(batch["next"])
            with self.using_target("qvalue_network"):
                logged = critics.values(batch, action, critics.members).amin(0)

        q, v = critics.values(batch, action, critics.members), self._value(batch)
        error = q - functional.td_target(self.reward_scale * reward, discount, following)
        weight = functional.advantage_weights(logged - v, self.beta, self.max_weight)
        log_prob = self.actor_network.log_prob(batch, action)
        batch[self.tensor_keys.priority] = td_error = error.detach().abs().amax(0)

        losses = {
            "loss_actor": -weight * log_prob,
            "loss_qvalue": error.square().sum(0),
            "loss_value": functional.expectile_loss(logged - v, self.expectile),
        }
        shown = {"q": q.mean(0), "v": v, "weight": weight, "log_prob": log_prob}
        shown |= {"capped_weights": (weight >= self.max_weight).float(), "mean_td_error": td_error}
        total = self.reduced(torch.ones_like(weight), batch)  # Of the importance weights.
        return TensorDict(
            {name: self.reduced(x, batch) for name, x in losses.items()}
            | {name: self.reduced(x.detach(), batch) / total for name, x in shown.items()}
        )

    def _value(self, states: TensorDictBase) -> Tensor:
        return self.value_network(states.copy())["state_value"].reshape(states.shape)
