"""Anchoring an actor to its earlier weights."""

import math
from typing import Any, Literal, Protocol, runtime_checkable

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torchrl.modules import Delta

from trl_components.errors import InputError, check_choice
from trl_components.modules.actors import act
from trl_components.modules.choice_actor import ChoiceActor
from trl_components.objectives import weights
from trl_components.objectives.actor_critic import action_scale
from trl_components.objectives.base import WrappingLoss
from trl_components.process import distributed
from trl_components.training.roles import Roles


@runtime_checkable
class _Gaussian(Protocol):
    def gaussian(self, observation: TensorDictBase) -> tuple[Tensor, Tensor]: ...


class FinetuneLoss(WrappingLoss):
    """Any actor-critic loss, and loss_anchor = coefficient sum_i F_i (w_i - anchor_i)^2.

    The sum is over the actor's parameters. F is zero until the first `consolidate`. For "l2" it
    is then 1. For "ewc" (Kirkpatrick et al. 2017, arXiv:1612.00796) it is the sum over tasks of a
    diagonal Fisher information: the mean over states of sum_a (dmu_a^2 + 2 dsigma_a^2) / sigma_a^2,
    with sigma = 1 and actions in [-1, 1] for a deterministic actor. Each option of a choice adds
    dp^2 / p.

    It reads and writes the keys of `main`. In a `Learner` of your own, give `loss_anchor` to the
    actor's optimiser, and give target updaters `main`.

    Example:
        >>> from trl_components.collectors import GymCollector
        >>> from trl_components.modules import CriticEnsemble, SquashedGaussianActor
        >>> from trl_components.objectives import SACLoss
        >>> collector = GymCollector("Pendulum-v1", None, frames_per_batch=8)
        >>> spaces = collector.observation_space, collector.action_space
        >>> main = SACLoss(SquashedGaussianActor(*spaces), CriticEnsemble(*spaces))
        >>> loss = FinetuneLoss(main, method="ewc", coefficient=100.0)
        >>> loss.consolidate(collector.collect())
        >>> loss(collector.collect())["loss_anchor"].item()
        0.0
    """

    _schedulable_buffers = frozenset({"coefficient"})
    coefficient: Tensor
    anchor: Tensor
    importance: Tensor

    def __init__(
        self, main: nn.Module, *, method: Literal["l2", "ewc"] = "l2", coefficient: float = 1.0
    ) -> None:
        super().__init__(main, "loss_anchor")
        check_choice("method", method, ("l2", "ewc"))
        self.method = method
        flat = self._flat().detach()
        self.register_buffer("anchor", flat)
        self.register_buffer("importance", torch.zeros_like(flat))
        self.register_buffer("coefficient", flat.new_tensor(coefficient), persistent=False)

    def roles(self) -> Roles:
        return super().roles().adding(["loss_anchor"], self._actor())

    def _anchored(self) -> list[Tensor]:
        return [p for p in self._actor().parameters() if p.requires_grad]

    def _flat(self) -> Tensor:
        return nn.utils.parameters_to_vector(self._anchored())

    def forward(self, tensordict: TensorDictBase) -> TensorDict:
        penalty = self.coefficient * (self.importance * (self._flat() - self.anchor).square()).sum()
        return TensorDict({**dict(self.main(tensordict).items()), "loss_anchor": penalty})

    def consolidate(self, states: TensorDictBase | None = None) -> None:
        """End a task: anchor the present weights. "ewc" needs a sample of the task's `states`."""
        if self.method == "l2":
            self.importance.fill_(1.0)
        elif states is None:
            raise InputError("EWC needs states from the task, to measure the Fisher information.")
        else:
            fisher = self._fisher(states.reshape(-1).to(self.anchor.device))
            self.importance += distributed.total(fisher) / distributed.world_size()
        self.anchor.copy_(self._flat().detach())

    @torch.enable_grad()
    def _fisher(self, states: TensorDictBase) -> Tensor:
        parameters, total, roles = self._anchored(), torch.zeros_like(self.anchor), self.roles()
        # One state at a time: the square of a batch's gradient is not the sum of the squares.
        with weights.holding_statistics(self._actor()):
            for state in states.split(1):
                for output in self._whitened_outputs(roles, state).flatten():
                    grads = torch.autograd.grad(
                        output, parameters, retain_graph=True, materialize_grads=True
                    )
                    total += torch.cat([grad.flatten() for grad in grads]).square()
        return total / len(states)

    def _whitened_outputs(self, roles: Roles, state: TensorDictBase) -> Tensor:
        """Numbers whose squared gradients add up to the Fisher information."""
        actor: Any = roles.actor
        has_dist = hasattr(actor, "get_dist")
        distribution: Any = actor.get_dist(state.select(*actor.in_keys)) if has_dist else None
        of_choices = []
        if isinstance(actor, ChoiceActor):
            logits, mean, log_std = actor.distribution(state)
            log_chances = actor.choices.log_chances(logits, actor.choices.legal(state, 1))
            of_choices.append(2 * (log_chances / 2).exp())
        elif isinstance(actor, _Gaussian):
            mean, log_std = actor.gaussian(state)
        elif has_dist and not isinstance(distribution, Delta):
            mean, log_std = distribution.loc, distribution.scale.log()
        else:
            action = act(actor, state, explore=False, key=self._action_key)
            return action_scale(roles.action_space).to(action.device).to_unit(action)
        of_gaussian = mean * torch.exp(-log_std.detach()), math.sqrt(2) * log_std
        return torch.cat([*of_choices, *of_gaussian], -1)
