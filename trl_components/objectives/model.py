"""The plain likelihood of a dynamics model."""

import math
from dataclasses import dataclass

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from trl_components.errors import InputError
from trl_components.modules import DynamicsModel
from trl_components.modules.dynamics import Prediction
from trl_components.objectives.base import Reduction, TransitionLoss
from trl_components.spaces import Key

_MAX_ROW_WEIGHT = 10.0


class LikelihoodLoss(TransitionLoss):
    """loss_model = sum_j NLL_j + reward_weight NLL_reward, summed over the ensemble's members.

    NLL is the negative log-likelihood of a standardised target. For a deterministic head it is
    half the squared error, plus a constant. A termination head adds its cross-entropy.

    Reads `observation` [..., S] at the root and under `next`; `action`; `reward` and `terminated`
    [..., 1] under `next`; and, if present, `row_weight` [...], which is capped at 10.

    Example:
        >>> from trl_components.collectors import GymCollector
        >>> collector = GymCollector("Pendulum-v1", None, frames_per_batch=8)
        >>> model = DynamicsModel(collector.observation_space, collector.action_space)
        >>> LikelihoodLoss(model)(collector.collect())["loss_model"].backward()
    """

    @dataclass
    class _AcceptedKeys(TransitionLoss._AcceptedKeys):
        observation: Key = "observation"
        row_weight: Key = "row_weight"

    default_keys = _AcceptedKeys
    trains_spread = True
    """Whether the model's samples mean anything. If not, its mean must be rolled out."""

    def __init__(
        self, model: DynamicsModel, *, reward_weight: float = 1.0, reduction: Reduction = "mean"
    ) -> None:
        super().__init__(reduction)
        self.model, self.reward_weight = model, reward_weight
        self.out_keys = ["loss_model"]

    @property
    def in_keys(self) -> list[Key]:
        return self.transition_keys([self.tensor_keys.observation])

    def forward(self, tensordict: TensorDictBase) -> TensorDict:
        loss = self.per_member(tensordict).sum(0).reshape(tensordict.batch_size)
        return self._outputs({"loss_model": self.reduced(loss, tensordict)}, {}, tensordict)

    def prepared(self, rows: TensorDictBase) -> TensorDictBase:
        """Standardise the model on flat `rows`, and return what fitting needs of them."""
        self.model.standardize(*self._transition(rows))
        self.model.stochastic = self.trains_spread
        return rows.select(*self.in_keys, self.tensor_keys.row_weight, strict=False)

    def one_percent_of(self, loss: Tensor) -> Tensor:
        """The fall in `loss` that 1% less squared error gives. A likelihood has no natural zero."""
        outputs = len(self.model.changes.mean) + self.reward_weight
        if self.model.head == "deterministic":
            return 0.01 * (loss - 0.5 * math.log(2 * math.pi) * outputs).abs()
        return torch.full_like(loss, 0.005 * outputs)

    def per_member(self, tensordict: TensorDictBase) -> Tensor:
        """The weighted loss [members, N] of each row of the flattened batch."""
        rows, keys, model = tensordict.reshape(-1), self.tensor_keys, self.model
        observation, action, following, reward = self._transition(rows)
        prediction = model.predict(observation, action)
        targets = model.changes(following - observation), model.rewards(reward.reshape(-1, 1))
        loss = self._terms(rows, prediction, *targets)
        if (logit := prediction.termination_logit) is not None:
            ended = rows["next", keys.terminated].reshape(-1).float().expand_as(logit)
            loss = loss + binary_cross_entropy_with_logits(logit, ended, reduction="none")
        weight = rows.get(keys.row_weight, None)
        return loss if weight is None else loss * weight.reshape(-1).clamp(max=_MAX_ROW_WEIGHT)

    def _terms(
        self, rows: TensorDictBase, prediction: Prediction, change: Tensor, reward: Tensor
    ) -> Tensor:
        reward_term = -prediction.reward.log_prob(reward).squeeze(-1)
        return -prediction.change.log_prob(change).sum(-1) + self.reward_weight * reward_term

    def _transition(self, rows: TensorDictBase) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        keys = self.tensor_keys
        if keys.steps_to_next_obs in rows.keys(True):
            raise InputError("A dynamics model learns from one-step transitions, not n-step ones.")
        following = rows["next"]
        return (
            rows[keys.observation],
            rows[keys.action],
            following[keys.observation],
            following[keys.reward],
        )
