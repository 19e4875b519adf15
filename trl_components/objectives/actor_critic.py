"""The critic's half of SAC and TD3."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from tensordict import TensorDictBase, TensorDictParams
from torch import Tensor, nn
from torchrl.data import Composite
from torchrl.objectives.utils import distance_loss

from trl_components import functional
from trl_components.errors import InputError, check_choice
from trl_components.modules.critics import CriticEnsemble, CriticList
from trl_components.modules.layers import ActionScale
from trl_components.objectives import weights
from trl_components.objectives.base import BootstrapLoss, Reduction
from trl_components.spaces import Key

LossFunction = Literal["l2", "l1", "smooth_l1"]


class ActorCriticLoss(BootstrapLoss):
    """Holds an actor, critics and their targets, and regresses the critics on a TD target.

    Parameters that the actor shares with the critics, such as an image encoder, are trained by
    the critics' loss alone.
    """

    @dataclass
    class _AcceptedKeys(BootstrapLoss._AcceptedKeys):
        state_action_value: Key = "state_action_value"

    default_keys = _AcceptedKeys
    _schedulable_buffers = frozenset({"reward_scale"})
    reward_scale: Tensor

    def __init__(
        self,
        actor_network: Any,
        qvalue_network: nn.Module | Sequence[nn.Module],
        *,
        action_spec: Any,
        gamma: float,
        num_qvalue_nets: int | None,
        reward_scale: float,
        loss_function: LossFunction,
        reduction: Reduction,
    ) -> None:
        device = next(actor_network.parameters()).device
        super().__init__(gamma, reduction, device)
        check_choice("loss_function", loss_function, ("l2", "l1", "smooth_l1"))
        self.loss_function = loss_function
        self.actor_network = actor_network
        self.qvalue_network = _as_ensemble(qvalue_network, num_qvalue_nets, actor_network)
        self.num_qvalue_nets = self.qvalue_network.members
        self.target_qvalue_network_params = weights.target_copy(self.qvalue_network)
        self._has_update_associated["qvalue_network"] = False
        self.scale = ActionScale(_find_action_spec(action_spec, actor_network)).to(device)
        self._add_coefficients(device, reward_scale=reward_scale)

    @property
    def actor_network_params(self) -> TensorDictParams:
        return weights.parameters_of(self.actor_network)

    @property
    def qvalue_network_params(self) -> TensorDictParams:
        return weights.parameters_of(self.qvalue_network)

    @property
    def in_keys(self) -> list[Key]:
        read = [*self.actor_network.in_keys, *self.qvalue_network.in_keys]
        return self._transition_keys([key for key in read if key != "action"])

    def _forward_value_estimator_keys(self, **kwargs: Any) -> None:
        if isinstance(self.qvalue_network, CriticList):
            self.qvalue_network.action_key = self.tensor_keys.action
            self.qvalue_network.value_key = self.tensor_keys.state_action_value

    def _own_actor_weights(self) -> contextlib.AbstractContextManager:
        shared = {id(parameter) for parameter in self.qvalue_network.parameters()}
        return weights.partly_frozen(self.actor_network, shared)

    def _frozen_values(self, batch: TensorDictBase, action: Tensor, members: int) -> Tensor:
        with weights.frozen(self.qvalue_network):
            return self.qvalue_network.values(batch, action, members)

    def _target_values(self, batch: TensorDictBase, action: Tensor) -> Tensor:
        with weights.with_target(self.qvalue_network, self.target_qvalue_network_params):
            return self.qvalue_network.values(batch, action, self.num_qvalue_nets)

    def _critic_loss(
        self, batch: TensorDictBase, next_value: Tensor, target_values: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The TD loss summed over critics; per-sample `td_error` and diagnostics."""
        reward, discount = self._reward_and_discount(batch)
        target = functional.td_target(self.reward_scale * reward, discount, next_value)
        action = batch[self.tensor_keys.action].float()
        if action.shape[batch.ndim :] != self.scale.shape:
            raise InputError(
                f"Actions have shape {tuple(action.shape[batch.ndim :])}, but action_spec has "
                f"{tuple(self.scale.shape)}. For a batched environment, pass the spec of one "
                "action: env.action_spec_unbatched."
            )
        values = self.qvalue_network.values(batch, action, self.num_qvalue_nets)
        loss = distance_loss(values, target.expand_as(values), self.loss_function).sum(0)
        details = {"td_error": (values.detach() - target).abs().amax(0)}
        for member in range(self.num_qvalue_nets):
            details[f"q{member}"] = values[member].detach()
            details[f"target_q{member}"] = target_values[member]
        return self._reduce(loss, batch), details

    def _write_priority(self, batch: TensorDictBase, details: dict[str, Tensor]) -> None:
        batch.set(self.tensor_keys.priority, details["td_error"])
        details["mean_td_error"] = details.pop("td_error")


def _as_ensemble(critic: Any, members: int | None, actor: nn.Module) -> CriticEnsemble | CriticList:
    listed = isinstance(critic, list | tuple | nn.ModuleList)
    weights.check_initialized(actor, *(critic if listed else [critic]))
    if members is not None and members < 1:
        raise InputError(f"num_qvalue_nets must be at least 1, not {members}.")
    if listed:
        critic = CriticList(list(critic))
    elif not isinstance(critic, CriticEnsemble):
        critic = CriticList.replicate(critic, members or 2, actor.parameters())
    if members not in (None, critic.members):
        raise InputError(f"num_qvalue_nets is {members}, but {critic.members} critics were given.")
    return critic


def _find_action_spec(action_spec: Any, actor: Any) -> Any:
    if action_spec is None:
        action_spec = getattr(actor, "action_space", None)
    if action_spec is None:
        action_spec = getattr(actor, "spec", None)
    if isinstance(action_spec, Composite):
        while action_spec.ndim:  # The leading dimensions count environments.
            action_spec = action_spec[0]
        leaves = [spec for spec in action_spec.values(True, True) if spec is not None]
        action_spec = leaves[0] if len(leaves) == 1 else action_spec.get("action", None)
    if action_spec is None:
        raise InputError("The actor does not state its action bounds. Pass action_spec.")
    return action_spec
