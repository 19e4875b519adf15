"""What every loss here shares: key names, importance weights and reduction."""

import contextlib
import numbers
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torchrl.objectives import LossModule, ValueEstimators

from trl_components import functional
from trl_components.errors import InputError, check_choice
from trl_components.graphs.tracing import is_tracing
from trl_components.modules.encoders.base import encoders_in, is_frozen
from trl_components.modules.encoders.reuse import reusing_features
from trl_components.objectives import weights
from trl_components.spaces import MASK, STEP_GAMMA, STEP_REWARDS, Key
from trl_components.training.roles import Roles, roles_of
from trl_components.training.targets import copy_to

Reduction = Literal["mean", "sum", "none"]


def masked_mean(values: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None or values.shape != mask.shape:
        return values.mean()
    return values.masked_fill(~mask, 0).sum() / mask.sum().clamp(min=1)


class _ReusingFeatures(LossModule):
    reuses_features = False
    """Whether one pass of a frozen or repeatable encoder may serve all calls on an observation."""

    def __call__(self, *arguments: object, **options: object) -> TensorDictBase:
        if not self.reuses_features or torch.compiler.is_compiling():
            return super().__call__(*arguments, **options)
        encoders = encoders_in(self)
        reused = {x for x in encoders if (x.is_repeatable or is_frozen(x)) and not x.carried}
        with reusing_features(reused):
            return super().__call__(*arguments, **options)


class TransitionLoss(_ReusingFeatures):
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
        self._current: dict[str, set[str]] = {}
        self._frozen: dict[str, set[str]] = {}

    def add_target(self, name: str, *, current: Iterable[Tensor] = ()) -> None:
        """Keep target parameters for the child module `name`.

        The target computes with the network's own values of the parameters `current`, and with
        those of an encoder that is frozen now, for as long as it stays so.
        """
        weights.check_initialized(network := self.get_submodule(name))
        self._current[name] = weights.names_of(network, current)
        self._frozen[name] = weights.in_frozen_encoders(network)
        setattr(self, f"target_{name}_params", weights.target_copy(network))
        self._has_update_associated[name] = False

    @torch.no_grad()
    def reset_parameters_recursive(self) -> None:
        """Draw new weights in place, for every layer with `reset_parameters` that is not frozen.

        The targets become copies of the new weights. A parameter outside such a layer, as SAC's
        temperature is, keeps its value. So do observation statistics and optimisers' moments.
        """
        weights.redraw(self)
        self.copy_to_targets()
        copy_to(roles_of(self).targets)

    @torch.no_grad()
    def copy_to_targets(self) -> None:
        """Give every target its network's parameters, for a loss that moves its own targets."""
        for name in self._has_update_associated:
            self._has_update_associated[name] = True
            source = getattr(self, f"{name}_params")
            getattr(self, f"target_{name}_params").data.update_(source.data)

    def using_target(
        self, name: str, *, batch_statistics: bool = False
    ) -> contextlib.AbstractContextManager:
        """Inside, the child `name` computes with its target parameters.

        Its norms use their running statistics, or the batch's. Either way they move none.
        """
        network, stored = self.get_submodule(name), getattr(self, f"target_{name}_params")
        current = self._current.get(name, set())
        if frozen := self._frozen.get(name):
            current = current | (frozen & weights.in_frozen_encoders(network))
        return weights.with_target(
            network, stored, batch_statistics=batch_statistics, current=current
        )

    def __getattr__(self, name: str) -> Any:
        # TorchRL's updaters find the source of `target_x_params` under `x_params`.
        if name.endswith("_params") and f"target_{name}" in vars(self).get("_modules", ()):
            return weights.parameters_of(self.get_submodule(name.removesuffix("_params")))
        return super().__getattr__(name)

    def reduced(self, loss: Tensor, batch: TensorDictBase) -> Tensor:
        """Weight and reduce a per-sample loss. Weights are not divided by their sum."""
        weight = batch.get(self.tensor_keys.priority_weight, None)
        if weight is not None:
            loss = loss * weight.to(loss.device).reshape(loss.shape)
        return self._reduce_loss(loss, batch)

    def transition_keys(self, observation_keys: Sequence[Key]) -> list[Key]:
        """The `in_keys` of a loss whose networks read `observation_keys`."""
        keys = self.tensor_keys
        observed = [key for key in dict.fromkeys(observation_keys) if key != keys.action]
        following = [keys.reward, keys.terminated, *observed]
        nested = [("next", *key) if isinstance(key, tuple) else ("next", key) for key in following]
        return [keys.action, *observed, *nested]

    @staticmethod
    def _outputs(
        losses: dict[str, Tensor], diagnostics: dict[str, Tensor], batch: TensorDictBase
    ) -> TensorDict:
        means = {
            name: masked_mean(x.detach(), batch.get(MASK, None)) for name, x in diagnostics.items()
        }
        return TensorDict({**losses, **means})


class BootstrapLoss(TransitionLoss):
    """Base class of a loss whose target is a reward plus a discounted next value.

    It gives a subclass target networks that TorchRL's updaters move, the discount of n-step
    samples, and importance weights.
    """

    gamma: Tensor
    _met_edited_sum: Tensor
    takes_n_steps = False
    """`reward_and_discount` sets it. Set it yourself if you discount by `steps_to_next_obs`."""

    def __init__(
        self, gamma: float = 0.99, reduction: Reduction = "mean", device: torch.device | None = None
    ) -> None:
        super().__init__(reduction)
        if not 0 <= gamma <= 1:
            raise InputError(f"gamma must lie in [0, 1], not {gamma}.")
        self.register_buffer("gamma", torch.tensor(float(gamma), device=device), persistent=False)
        unset = torch.zeros(1, dtype=torch.bool, device=device)  # With no axis it would be saved.
        self.register_buffer("_met_edited_sum", unset, persistent=False)

    def add_coefficients(self, **values: float) -> None:
        """Keep numbers as tensors, so that assigning a new value also reaches a compiled update."""
        for name, value in values.items():
            self.register_buffer(name, self.gamma.new_tensor(float(value)), persistent=False)

    def __setattr__(self, name: str, value: object) -> None:
        held = vars(self).get("_buffers", {}).get(name)
        if held is not None and not held.ndim and isinstance(value, numbers.Real):
            held.fill_(float(value))
        else:
            super().__setattr__(name, value)

    def make_value_estimator(self, value_type: Any = None, **hyperparams: Any) -> None:
        """Set `gamma`, the way TorchRL scripts do. Only TD(0) applies; n-step is in replay."""
        hyperparams.pop("device", None)
        if value_type not in (None, ValueEstimators.TD0) or set(hyperparams) - {"gamma"}:
            raise InputError(f"{type(self).__name__} takes only TD0, and only its gamma.")
        self.gamma.fill_(hyperparams.get("gamma", self.gamma))

    def reward_and_discount(self, batch: TensorDictBase) -> tuple[Tensor, Tensor]:
        """The reward [...] over a sample's n steps, and gamma^n (1 - terminated) [...]."""
        keys, shape, self.takes_n_steps = self.tensor_keys, batch.batch_size, True
        steps = batch.get(keys.steps_to_next_obs, None)
        if steps is not None and "nonterminal" in batch:
            raise InputError(
                "TorchRL's MultiStep does not move `terminated` to a sample's last step, so "
                "targets would bootstrap past an episode's end. Use ReplayStorage(n_step=...)."
            )
        terminated = batch["next", keys.terminated].reshape(shape)
        discount = functional.discount(
            self.gamma, terminated, None if steps is None else steps.reshape(shape)
        )
        reward = batch["next", keys.reward].reshape(shape).float()
        if (rewards := batch.get(STEP_REWARDS, None)) is not None:
            self._check_n_step_keys()
            reward = self._with_own_gamma(reward, rewards, batch[STEP_GAMMA])
        return reward, discount

    def _with_own_gamma(self, reward: Tensor, rewards: Tensor, summed_with: Tensor) -> Tensor:
        """It adds the difference to replay's sum, which is exactly zero if the gammas agree."""
        delays = torch.arange(rewards.shape[-1], device=reward.device)
        theirs, differs = summed_with.unsqueeze(-1) ** delays, summed_with != self.gamma
        change = (rewards * (self.gamma**delays - theirs)).sum(-1) * differs
        is_edited = (reward - (rewards * theirs).sum(-1)).abs() > 1e-4 * rewards.abs().sum(-1)
        if self._met_edited_sum.device != reward.device:  # Only the networks were moved.
            self._met_edited_sum = torch.zeros(1, dtype=torch.bool, device=reward.device)
        self._met_edited_sum.logical_or_((is_edited & (change != 0)).any())
        if reward.is_cpu and not is_tracing():
            self.advise()
        return reward + change

    def advise(self) -> None:
        """Raise for what could not be read during an update. It waits for the device."""
        if self._met_edited_sum:
            self._met_edited_sum.zero_()
            raise InputError(
                "The reward of an n-step sample was changed, and the loss must sum its steps "
                "again, since it has another gamma than replay. Make the same change to "
                f"{STEP_REWARDS}, or give both the same gamma."
            )

    def _check_n_step_keys(self) -> None:
        keys = self.tensor_keys
        for name, known in (("reward", ["reward"]), ("terminated", ["terminated", "done"])):
            if (key := getattr(keys, name)) not in known:
                raise InputError(
                    f"The loss reads {key!r} as {name}, and an n-step sample has only its last "
                    f"step's. Write it under ('next', {name!r}), or use n_step=1."
                )


class WrappingLoss(_ReusingFeatures):
    """Base class of a loss that adds to another, `main`, and has its keys and its roles."""

    def __init__(self, main: nn.Module, *further_keys: str) -> None:
        super().__init__()
        self.main: Any = main
        self._tensor_keys = getattr(main, "tensor_keys", None)
        self.out_keys = [*getattr(main, "out_keys", ()), *further_keys]

    def roles(self) -> Roles:
        return roles_of(self.main)

    @property
    def in_keys(self) -> list[Key]:
        return self.main.in_keys

    def set_keys(self, **keys: Key) -> None:
        self.main.set_keys(**keys)

    def reset_parameters_recursive(self) -> None:
        self.main.reset_parameters_recursive()

    def _actor(self) -> nn.Module:
        if (actor := roles_of(self.main).actor) is None:
            raise InputError(
                f"{type(self).__name__} needs a loss with an actor, and {type(self.main).__name__} "
                "names none. Give it a method roles()."
            )
        return actor

    @property
    def _action_key(self) -> Key:
        return getattr(self.tensor_keys, "action", "action")
