"""Value-aware model learning."""

from typing import Literal, get_args

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from trl_components import functional
from trl_components.errors import InputError, check_choice
from trl_components.functional.value_aware import ValueAwareMode
from trl_components.modules import DynamicsModel
from trl_components.modules.actors import act
from trl_components.modules.dynamics import Prediction
from trl_components.objectives import weights
from trl_components.objectives.actor_critic import ActorCriticLoss
from trl_components.objectives.base import Reduction
from trl_components.objectives.model import LikelihoodLoss

_GRADIENT = "value_gradient"


class VAMLLoss(LikelihoodLoss):
    """Trains a model to be right where value is sensitive (Voelcker et al. 2022, arXiv:2204.01464).

    g is a value function's gradient at the true next state, held constant, times the deviation of
    each dimension's change. e is the standardised error, and NLL is as in `LikelihoodLoss`. So
    nothing depends on a dimension's units. The state's term, averaged over value functions, is:

        vagram          sum_j g_j^2 e_j^2
        first_order     (g . e)^2
        weighted_nll    sum_j max(g_j^2, weight_floor) NLL_j
        mean_gradient   mean_j(g_j^2) mean_j(NLL_j)

    The reward adds `reward_weight` times its e^2 in the first two modes, and its NLL in the
    others. The first two train only the mean, so they make the model roll out its mean.

    The keys are those of `LikelihoodLoss`. If `value_gradient` [..., V, S] is present, it is g.

    Args:
        value_network: any differentiable TensorDictModule whose first output holds V values
            [..., V], such as `CriticValues`. It is no child of the loss, and gets no gradient.
        clip_quantile: each g is shrunk to at most this quantile of the norms. None is no limit.
        likelihood_weight: adds this much of the plain likelihood loss.

    Example:
        >>> from tensordict.nn import TensorDictModule
        >>> from trl_components.collectors import GymCollector
        >>> collector = GymCollector("Pendulum-v1", None, frames_per_batch=8)
        >>> model = DynamicsModel(collector.observation_space, collector.action_space)
        >>> value = TensorDictModule(torch.nn.Linear(3, 1), ["observation"], ["state_value"])
        >>> VAMLLoss(model, value)(collector.collect())["loss_model"].backward()
    """

    def __init__(
        self,
        model: DynamicsModel,
        value_network: TensorDictModuleBase,
        *,
        mode: ValueAwareMode = "vagram",
        clip_quantile: float | None = 0.95,
        reward_weight: float = 1.0,
        likelihood_weight: float = 0.0,
        weight_floor: float = 0.01,
        reduction: Reduction = "mean",
    ) -> None:
        check_choice("mode", mode, get_args(ValueAwareMode))
        if clip_quantile is not None and not 0 < clip_quantile <= 1:
            raise InputError(f"clip_quantile must lie in (0, 1], not {clip_quantile}.")
        super().__init__(model, reward_weight=reward_weight, reduction=reduction)
        self.__dict__["value_network"] = value_network  # Unregistered, so optimisers never see it.
        self.mode, self.clip_quantile = mode, clip_quantile
        self.likelihood_weight, self.weight_floor = likelihood_weight, weight_floor
        self._on_likelihoods = mode in ("weighted_nll", "mean_gradient")
        self.trains_spread = model.stochastic = self._on_likelihoods or likelihood_weight > 0

    def prepared(self, rows: TensorDictBase) -> TensorDictBase:
        return super().prepared(rows).set(_GRADIENT, self.value_gradients(rows))

    def one_percent_of(self, loss: Tensor) -> Tensor:
        return 0.01 * loss.abs()

    def value_gradients(self, tensordict: TensorDictBase) -> Tensor:
        """g [..., V, S], clipped over the whole of `tensordict`."""
        chunks = tensordict["next"].reshape(-1).split(8_192)
        gradients = torch.cat([self._raw_gradients(chunk) for chunk in chunks])
        gradients = gradients * self.model.changes.std
        if self.clip_quantile is not None:
            gradients = functional.clip_by_quantile(gradients, self.clip_quantile)
        return gradients.reshape(*tensordict.batch_size, *gradients.shape[1:])

    @torch.enable_grad()
    def _raw_gradients(self, following: TensorDictBase) -> Tensor:
        key, network = self.tensor_keys.observation, self.value_network
        state = following[key].detach().requires_grad_()
        with weights.frozen(network):
            values = network(following.copy().set(key, state))[network.out_keys[0]]
        if not values.requires_grad:
            raise InputError(f"The value network's output is not differentiable in {key!r}.")
        totals = values.reshape(len(state), -1).sum(0)
        return torch.stack([torch.autograd.grad(v, state, retain_graph=True)[0] for v in totals], 1)

    def _terms(
        self, rows: TensorDictBase, prediction: Prediction, change: Tensor, reward: Tensor
    ) -> Tensor:
        gradients = rows[_GRADIENT] if _GRADIENT in rows else self.value_gradients(rows)
        error, nll = prediction.change.mean - change, -prediction.change.log_prob(change)
        loss = functional.value_aware_error(self.mode, gradients, error, nll, self.weight_floor)
        if self._on_likelihoods:
            reward_term = -prediction.reward.log_prob(reward)
        else:
            reward_term = (prediction.reward.mean - reward).square()
        loss = loss + self.reward_weight * reward_term.squeeze(-1)
        if self.likelihood_weight:
            loss = loss + self.likelihood_weight * super()._terms(rows, prediction, change, reward)
        return loss


class CriticValues(TensorDictModuleBase):
    """The state values Q_i(s, the actor's mean action, detached) of a `SACLoss` or a `TD3Loss`.

    Writes `state_value` [..., V], from the loss's live weights.
    """

    def __init__(
        self, loss: ActorCriticLoss, critics: Literal["both", "online", "target"] = "both"
    ) -> None:
        super().__init__()
        check_choice("critics", critics, ("both", "online", "target"))
        self.__dict__["_loss"], self._critics = loss, critics
        self.in_keys, self.out_keys = list(loss.actor_network.in_keys), ["state_value"]

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        loss, actor, critics = self._loss, self._loss.actor_network, self._loss.qvalue_network
        with torch.no_grad(), weights.frozen(actor):
            action = act(actor, tensordict, explore=False, key=loss.tensor_keys.action)
        passes = {"online": weights.frozen(critics), "target": loss.using_target("qvalue_network")}
        values = []
        for name, weights_in_use in passes.items():
            if self._critics in (name, "both"):
                with weights_in_use:
                    values.append(critics.values(tensordict, action, critics.members))
        return tensordict.set("state_value", torch.cat(values).movedim(0, -1))
