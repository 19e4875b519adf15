"""Fitting a dynamics model, with a holdout and early stopping."""

from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from trl_components.errors import InputError
from trl_components.graphs.internals import copy_each
from trl_components.process import distributed
from trl_components.training.learner import Learner

_HOLD_OUT_EVERY, _MAX_HELD_OUT = 5, 5_000


class ModelFitter:
    """Runs a `Learner` over a `LikelihoodLoss` or a `VAMLLoss` until the holdout stops improving.

    Every fifth row is held out, and later every tenth, twentieth and so on, to stay within 5,000.
    So a row that keeps its position, as it does in a replay ring, is never held out once it has
    been trained on.

    Args:
        patience: stop after this many epochs in which no member gained 1%.
        elites: how many of the best members the model then uses. By default all.
    """

    def __init__(
        self,
        learner: Learner,
        *,
        batch_size: int = 256,
        patience: int = 5,
        max_epochs: int = 100,
        elites: int | None = None,
    ) -> None:
        self.learner, self._batch_size = learner, batch_size
        self._patience, self._max_epochs = patience, max_epochs
        loss: Any = learner.loss
        self._loss = loss
        members = loss.model.members
        self._elites = elites or members
        if self._elites > members:
            raise InputError(f"{elites} elites cannot come from {members} members.")

    def fit(self, transitions: TensorDictBase) -> dict[str, float]:
        """Leave each member with the weights of its best epoch, and say how the fit went."""
        if transitions.numel() < 2:
            raise InputError("Fitting a model needs at least two transitions.")
        model = self._loss.model
        # Value gradients are computed here, once for the whole fit.
        rows = self._loss.prepared(transitions.reshape(-1).to(model.inputs.mean.device))
        position = torch.arange(len(rows))
        stride = _HOLD_OUT_EVERY
        while len(rows) > stride * _MAX_HELD_OUT:
            stride *= 2
        is_held_out = position % stride == 0
        held_out, training = rows[position[is_held_out]], rows[position[~is_held_out]]

        parameters = [parameter.detach() for parameter in model.parameters()]
        best_weights = [parameter.clone() for parameter in parameters]
        best = to_beat = self._score(held_out)
        epochs = stale = 0
        while stale < self._patience and epochs < self._max_epochs:
            self._epoch(training)
            self.learner.check_finite()
            scores = self._score(held_out)
            for kept, parameter in zip(best_weights, parameters, strict=True):
                kept[scores < best] = parameter[scores < best]
            gained = scores < to_beat - self._loss.one_percent_of(to_beat)
            best, to_beat = torch.minimum(best, scores), torch.where(gained, scores, to_beat)
            epochs, stale = epochs + 1, 0 if gained.any() else stale + 1
        copy_each(parameters, best_weights)
        model.elites = sorted(best.argsort(stable=True)[: self._elites].tolist())
        return {"model_holdout": best[model.elites].mean().item(), "model_epochs": epochs}

    def _epoch(self, training: TensorDictBase) -> None:
        # Rows of weight zero fill the last batch, so that a compiled update sees one shape.
        count, key = len(training), self._loss.tensor_keys.row_weight
        position = torch.arange(count + -count % self._batch_size)
        shuffled = training[torch.randperm(count)[position % count]]
        is_real = (position < count).to(self._loss.model.inputs.mean)
        shuffled[key] = is_real * shuffled.get(key, is_real).reshape(-1)
        for batch in shuffled.split(self._batch_size):
            self.learner.update(batch)

    @torch.no_grad()
    def _score(self, held_out: TensorDictBase) -> Tensor:
        scores = self._loss.per_member(held_out).mean(1)
        return distributed.total(scores) / distributed.world_size()

    def state_dict(self) -> dict[str, Any]:
        return {"learner": self.learner.state_dict(), "model": self._loss.model.get_extra_state()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.learner.load_state_dict(state["learner"])
        self._loss.model.set_extra_state(state["model"])
