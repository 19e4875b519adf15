"""Twin delayed deep deterministic policy gradient."""

from collections.abc import Sequence
from typing import Literal

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from trl_components.errors import check_choice
from trl_components.modules.heads import LossFunction
from trl_components.objectives.base import Reduction
from trl_components.objectives.deterministic import DeterministicLoss
from trl_components.spaces import Space


class TD3Loss(DeterministicLoss):
    """TD3 (Fujimoto et al. 2018, arXiv:1802.09477).

    With d = gamma^n (1 - terminated), target networks Q' and pi', and noise e for each row:

        y           = reward_scale r + d min_k Q'_k(s', clip(pi'(s') + clip(e)))
        loss_qvalue = sum_k (Q_k(s, a) - y)^2
        loss_actor  = -Q_0(s, pi(s))

    The delay of the actor and the targets is a period in the `Learner`. The keys read and
    written, and the arguments not listed here, are those of `SACLoss`.

    Args:
        actor_network: a `DeterministicActor`, or any TensorDictModule that writes the action.
        policy_noise, noise_clip: the target noise's standard deviation and limit, as shares of
            half the action range.
        actor_value: which critic, or which summary of them, the actor climbs.
        saturation_penalty: the weight in `loss_actor` of `functional.saturation`, which keeps the
            actor from getting stuck at its bounds. It is in the units of Q.

    Example:
        >>> import gymnasium as gym
        >>> from trl_components.collectors import GymCollector
        >>> from trl_components.modules import CriticEnsemble, DeterministicActor
        >>> env = gym.make("Pendulum-v1")
        >>> spaces = env.observation_space, env.action_space
        >>> loss = TD3Loss(DeterministicActor(*spaces), CriticEnsemble(*spaces))
        >>> out = loss(GymCollector(env, None, frames_per_batch=8).collect())
        >>> (out["loss_actor"] + out["loss_qvalue"]).backward()
    """

    def __init__(
        self,
        actor_network: nn.Module,
        qvalue_network: nn.Module | Sequence[nn.Module],
        *,
        action_spec: Space | None = None,
        gamma: float = 0.99,
        num_qvalue_nets: int | None = None,
        policy_noise: float = 0.2,
        noise_clip: float = 0.5,
        actor_value: Literal["first", "min", "mean"] = "first",
        saturation_penalty: float = 0.0,
        reward_scale: float = 1.0,
        loss_function: LossFunction = "l2",
        joint_batch: bool | None = None,
        reduction: Reduction = "mean",
        delay_actor: Literal[True] = True,
        delay_qvalue: Literal[True] = True,
    ) -> None:
        check_choice("actor_value", actor_value, ("first", "min", "mean"))
        check_choice("delay_actor", delay_actor, [True])
        check_choice("delay_qvalue", delay_qvalue, [True])
        super().__init__(
            actor_network,
            qvalue_network,
            action_spec=action_spec,
            gamma=gamma,
            num_qvalue_nets=num_qvalue_nets,
            reward_scale=reward_scale,
            loss_function=loss_function,
            joint_batch=joint_batch,
            reduction=reduction,
        )
        self.actor_value = actor_value
        self.add_target("actor_network")
        self._set_options(policy_noise, noise_clip, saturation_penalty)

    def forward(self, tensordict: TensorDictBase) -> TensorDict:
        loss_qvalue, details = self.value_loss(tensordict)
        self._write_priority(tensordict, details)
        loss_actor, _ = self.actor_loss(tensordict)
        return self._outputs(
            {"loss_actor": loss_actor, "loss_qvalue": loss_qvalue}, details, tensordict
        )

    def value_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        with torch.no_grad(), self.using_target("actor_network"):
            action = self._smoothed(self._act(tensordict["next"]))
        return self._critic_loss(tensordict, action)

    def actor_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        with self._own_actor_weights():
            action = self._act(tensordict)
        members = 1 if self.actor_value == "first" else self.num_qvalue_nets
        values = self._frozen_values(tensordict, action, members)
        value = values.amin(0) if self.actor_value == "min" else values.mean(0)
        loss = self._actor_objective(tensordict, action, value)
        return loss, {"state_action_value_actor": values.detach()}
