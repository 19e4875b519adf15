"""DrQ-v2's loss, without its augmentation."""

from collections.abc import Sequence

import torch
from tensordict import TensorDict, TensorDictBase
from torch import nn

from trl_components.modules.heads import LossFunction
from trl_components.objectives import weights
from trl_components.objectives.base import Reduction
from trl_components.objectives.deterministic import DeterministicLoss
from trl_components.spaces import Space


class DrQV2Loss(DeterministicLoss):
    """DrQ-v2 (Yarats et al. 2022, arXiv:2107.09645). Put it inside an `AugmentedLoss`.

    With d = gamma^n (1 - terminated), target critics Q', and a(s) = clip(pi(s) + clip(e)) for
    noise e in each row:

        y           = reward_scale r + d min_k Q'_k(s', a(s'))
        loss_qvalue = sum_k (Q_k(s, a) - y)^2
        loss_actor  = -min_k Q_k(s, a(s)) + saturation_penalty saturation(pi(s))

    The gradient passes through the outer clip as if it were not there. The actor has no target,
    and neither has what it shares with the critics, such as an image's trunk. The keys read and
    written, and the arguments, are as in `TD3Loss`. Assign `policy_noise` to let it fall. The
    paper has no penalty, and the `drqv2` recipe sets it to 0.001.

    Example:
        >>> from trl_components.collectors import GymCollector
        >>> from trl_components.modules import CriticEnsemble, DeterministicActor
        >>> collector = GymCollector("Pendulum-v1", frames_per_batch=8)
        >>> spaces = collector.observation_space, collector.action_space
        >>> loss = DrQV2Loss(DeterministicActor(*spaces), CriticEnsemble(*spaces))
        >>> out = loss(collector.collect())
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
        policy_noise: float = 1.0,
        noise_clip: float = 0.3,
        saturation_penalty: float = 0.0,
        reward_scale: float = 1.0,
        loss_function: LossFunction = "l2",
        joint_batch: bool | None = None,
        reduction: Reduction = "mean",
    ) -> None:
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
        self.add_target("qvalue_network", current=actor_network.parameters())
        self._set_options(policy_noise, noise_clip, saturation_penalty)

    def forward(self, tensordict: TensorDictBase) -> TensorDict:
        with torch.no_grad(), weights.frozen(self.actor_network):
            next_action = self._smoothed(self._act(tensordict["next"]))
        loss_qvalue, details = self._critic_loss(tensordict, next_action)
        self._write_priority(tensordict, details)
        with self._own_actor_weights():
            action = self._act(tensordict)
        noisy = self._smoothed(action).detach() + (action - action.detach())
        value = self._frozen_values(tensordict, noisy, self.num_qvalue_nets).amin(0)
        loss_actor = self._actor_objective(tensordict, action, value)
        losses = {"loss_actor": loss_actor, "loss_qvalue": loss_qvalue}
        return self._outputs(losses, {**details, "noise": self.policy_noise}, tensordict)
