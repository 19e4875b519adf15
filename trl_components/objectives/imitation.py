"""Imitating logged actions, beside any actor's loss."""

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from trl_components import protocols
from trl_components.errors import InputError
from trl_components.modules.actors import act
from trl_components.objectives import weights
from trl_components.objectives.actor_critic import action_scale
from trl_components.objectives.base import WrappingLoss, masked_mean
from trl_components.spaces import IS_LOGGED, MASK, Space


class ImitationLoss(WrappingLoss):
    """Any loss with an actor, whose `loss_actor` also imitates (TD3+BC, arXiv:2106.06860).

    With L the `loss_actor` of `main`, pi the deterministic policy, and actions scaled to [-1, 1]:

        loss_actor = L / mean |Q(s, pi(s))| + weight mean (pi(s) - a)^2

    The divisor is detached, and Q is the first critic. Where the critics of `main` are no
    `protocols.Critic`, the divisor is |L|. The last mean is over the action's dimensions and the
    rows that `("collector", "is_logged")` marks, or all rows if the batch has no such entry. It is
    also logged, as `imitation`.

    It reads and writes the keys of `main`. Give target updaters `main`.

    Args:
        main: any loss whose roles name an actor.
        normalize: without it, L is not divided.
        action_spec: the bounds of one action, if the actor does not state them.

    Example:
        >>> from trl_components.collectors import GymCollector
        >>> from trl_components.modules import CriticEnsemble, DeterministicActor
        >>> from trl_components.objectives import TD3Loss
        >>> collector = GymCollector("Pendulum-v1", None, frames_per_batch=8)
        >>> spaces = collector.observation_space, collector.action_space
        >>> loss = ImitationLoss(TD3Loss(DeterministicActor(*spaces), CriticEnsemble(*spaces)))
        >>> loss(collector.collect())["loss_actor"].backward()
    """

    _schedulable_buffers = frozenset({"weight"})
    reuses_features = True
    weight: Tensor

    def __init__(
        self,
        main: nn.Module,
        weight: float = 0.4,
        *,
        normalize: bool = True,
        action_spec: Space | None = None,
    ) -> None:
        super().__init__(main)
        if weight < 0:
            raise InputError(f"ImitationLoss needs a weight of 0 or more, not {weight}.")
        device, roles = next(self._actor().parameters()).device, self.roles()
        self.normalize = normalize
        self.scale = action_scale(action_spec, roles.action_space).to(device)
        self.register_buffer("weight", torch.tensor(float(weight), device=device), persistent=False)

    def forward(self, tensordict: TensorDictBase) -> TensorDict:
        outputs, roles = dict(self.main(tensordict).items()), self.roles()
        own, mask = outputs.get(roles.actor_loss, torch.zeros(0)), tensordict.get(MASK, None)
        if own.numel() != 1:
            raise InputError(
                f"Imitation is added to an output {roles.actor_loss} that is one number. Name "
                "another as actor_loss in the loss's roles()."
            )
        actor, critics, key = self._actor(), roles.critics, self._action_key
        shared = set(map(id, actor.parameters())) - set(map(id, roles.actors_own))
        with weights.partly_frozen(actor, shared), weights.holding_statistics(actor):
            action = act(actor, tensordict, explore=False, key=key)  # type: ignore[arg-type]
        error = self.scale.to_unit(action) - self.scale.to_unit(tensordict[key].float())
        imitation = masked_mean(error.square().mean(-1), tensordict.get(IS_LOGGED, mask))
        if self.normalize:
            size = own.detach().abs()
            if isinstance(critics, protocols.Critic):
                with torch.no_grad(), weights.frozen(critics):
                    size = masked_mean(critics.values(tensordict, action, 1)[0].abs(), mask)
            own = own / size.clamp(min=1e-6)
        total = own + self.weight * imitation
        return TensorDict({**outputs, roles.actor_loss: total, "imitation": imitation.detach()})
