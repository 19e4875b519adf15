"""What every loss here shares: key names, importance weights and reduction."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.objectives import LossModule, ValueEstimators

from trl_components import functional
from trl_components.errors import InputError, check_choice
from trl_components.spaces import Key

Reduction = Literal["mean", "sum", "none"]


class TransitionLoss(LossModule):
    """A loss over a batch of transitions, of any batch shape."""

    @dataclass
    class _AcceptedKeys:
        action: Key = "action"
        reward: Key = "reward"
        done: Key = "done"
        terminated: Key = "terminated"
        steps_to_next_obs: Key = "steps_to_next_obs"
        priority: Key = "td_error"
        priority_weight: Key = "priority_weight"

    default_keys = _AcceptedKeys

    def __init__(self, reduction: Reduction) -> None:
        super().__init__()
        check_choice("reduction", reduction, ("mean", "sum", "none"))
        self.reduction = reduction

    def _reduce(self, loss: Tensor, batch: TensorDictBase) -> Tensor:
        """Weight and reduce a per-sample loss. Weights are not divided by their sum."""
        weight = batch.get(self.tensor_keys.priority_weight, None)
        if weight is not None:
            loss = loss * weight.to(loss.device).reshape(loss.shape)
        return self._reduce_loss(loss, batch)

    def _transition_keys(self, observation_keys: list[Key]) -> list[Key]:
        keys = self.tensor_keys
        observed = [key for key in dict.fromkeys(observation_keys) if key != keys.action]
        following = [keys.reward, keys.terminated, *observed]
        nested = [("next", *key) if isinstance(key, tuple) else ("next", key) for key in following]
        return [keys.action, *observed, *nested]

    @staticmethod
    def _outputs(losses: dict[str, Tensor], diagnostics: dict[str, Tensor]) -> TensorDict:
        means = {name: value.detach().mean() for name, value in diagnostics.items()}
        return TensorDict({**losses, **means})


class BootstrapLoss(TransitionLoss):
    """A loss whose target is a reward plus a discounted next value."""

    _schedulable_buffers = frozenset({"gamma"})
    gamma: Tensor

    def __init__(self, gamma: float, reduction: Reduction, device: torch.device) -> None:
        super().__init__(reduction)
        if not 0 <= gamma <= 1:
            raise InputError(f"gamma must lie in [0, 1], not {gamma}.")
        self._add_coefficients(device, gamma=gamma)

    def _add_coefficients(self, device: torch.device, **values: float) -> None:
        # Buffers, so that assigning a new value later also reaches a compiled update.
        for name, value in values.items():
            self.register_buffer(name, torch.tensor(float(value), device=device), persistent=False)

    def make_value_estimator(self, value_type: Any = None, **hyperparams: Any) -> None:
        """Set `gamma`, the way TorchRL scripts do. Only TD(0) applies; n-step is in replay."""
        hyperparams.pop("device", None)
        if value_type not in (None, ValueEstimators.TD0) or set(hyperparams) - {"gamma"}:
            raise InputError(f"{type(self).__name__} takes only TD0, and only its gamma.")
        self.gamma.fill_(hyperparams.get("gamma", self.gamma))

    def _reward_and_discount(self, batch: TensorDictBase) -> tuple[Tensor, Tensor]:
        keys, shape = self.tensor_keys, batch.batch_size
        steps = batch.get(keys.steps_to_next_obs, None)
        terminated = batch["next", keys.terminated].reshape(shape)
        discount = functional.discount(
            self.gamma, terminated, None if steps is None else steps.reshape(shape)
        )
        return batch["next", keys.reward].reshape(shape).float(), discount
