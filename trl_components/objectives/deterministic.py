"""What the losses of a deterministic actor share."""

import torch
from tensordict import TensorDictBase
from torch import Tensor

from trl_components import functional
from trl_components.actions.scale import ActionScale
from trl_components.errors import InputError
from trl_components.modules.actors import act
from trl_components.objectives.actor_critic import ActorCriticLoss


class DeterministicLoss(ActorCriticLoss):
    """Adds clipped noise to an actor's actions, and can keep them away from their bounds."""

    scale: ActionScale
    policy_noise: Tensor
    noise_clip: Tensor

    def _set_options(self, policy_noise: float, noise_clip: float, penalty: float) -> None:
        if min(policy_noise, noise_clip, penalty) < 0:
            raise InputError("policy_noise, noise_clip and saturation_penalty cannot be negative.")
        self.saturation_penalty = penalty
        self.add_coefficients(policy_noise=policy_noise, noise_clip=noise_clip)
        self.out_keys = ["loss_actor", "loss_qvalue"]

    def _act(self, batch: TensorDictBase) -> Tensor:
        return act(self.actor_network, batch, explore=False, key=self.tensor_keys.action)

    def _smoothed(self, action: Tensor) -> Tensor:
        bounds, noise = (self.scale.low, self.scale.high), (self.policy_noise, self.noise_clip)
        return functional.smoothed_action(action, torch.randn_like(action), *bounds, *noise)

    def _actor_objective(self, batch: TensorDictBase, action: Tensor, value: Tensor) -> Tensor:
        """The loss of an actor whose `action` has that `value`."""
        if self.saturation_penalty:
            saturation = functional.saturation(self.scale.to_unit(action))
            value = value - self.saturation_penalty * saturation
        return self.reduced(-value, batch)
