"""The critic's half of SAC and TD3."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDictBase, TensorDictParams
from torch import Tensor, nn

from trl_components import functional, protocols
from trl_components.actions.choices import Choices
from trl_components.actions.scale import ActionScale
from trl_components.errors import InputError
from trl_components.modules.critics import CriticEnsemble, CriticList
from trl_components.modules.encoders.reuse import stacked
from trl_components.modules.heads import LossFunction, ScalarHead, ValueHead
from trl_components.objectives import weights
from trl_components.objectives.base import BootstrapLoss, Reduction
from trl_components.spaces import Key, Space
from trl_components.training.convention import action_space_of
from trl_components.training.roles import Roles


class ActorCriticLoss(BootstrapLoss):
    """Holds an actor, critics and their targets, and trains the critics as their head says.

    Parameters that the actor shares with the critics, such as an image encoder, are trained by
    the critics' loss alone.
    """

    @dataclass
    class _AcceptedKeys(BootstrapLoss._AcceptedKeys):
        state_action_value: Key = "state_action_value"

    default_keys = _AcceptedKeys
    reuses_features = True
    reward_scale: Tensor

    def __init__(
        self,
        actor_network: nn.Module,
        qvalue_network: nn.Module | Sequence[nn.Module],
        *,
        action_spec: Space | None,
        gamma: float,
        num_qvalue_nets: int | None,
        reward_scale: float,
        loss_function: LossFunction,
        joint_batch: bool | None,
        reduction: Reduction,
    ) -> None:
        device = next(actor_network.parameters()).device
        super().__init__(gamma, reduction, device)
        # Each is a module that also follows a protocol, which no annotation can say.
        self.actor_network: Any = actor_network
        critics: Any = _as_ensemble(qvalue_network, num_qvalue_nets, actor_network)
        self.qvalue_network = critics
        self.num_qvalue_nets = self.qvalue_network.members
        asks = any(isinstance(x, protocols.JointBatch) and x.joint_batch for x in critics.modules())
        self.joint_batch = asks if joint_batch is None else joint_batch
        self._has_head = _head_of(self.qvalue_network) is not None
        self.loss_function = loss_function
        self.add_target("qvalue_network")
        self.scale = self._code(_known(action_spec, action_space_of(actor_network))).to(device)
        if self.choices is not None and not hasattr(critics, "option_outputs"):
            raise InputError("For actions that make choices, the critics must be a CriticEnsemble.")
        self._action_spec = action_spec
        self.add_coefficients(reward_scale=reward_scale)

    @staticmethod
    def _code(space: Space) -> ActionScale | Choices:
        return ActionScale(space)

    @property
    def choices(self) -> Choices | None:
        return self.scale if isinstance(self.scale, Choices) else None

    def roles(self) -> Roles:
        return Roles(
            self,
            actor=self.actor_network,
            critics=self.qvalue_network,
            temperature=self._temperature,
            action_space=self._action_spec,
            reward_scale=self.reward_scale,
        )

    @property
    def _temperature(self) -> Tensor | None:
        return None

    @property
    def loss_function(self) -> LossFunction:
        return self._scalar_head.loss_function

    @loss_function.setter
    def loss_function(self, name: LossFunction) -> None:
        if self._has_head and name != "l2":
            raise InputError(f"The critics' head has its own loss, so {name} has no use.")
        self._scalar_head = ScalarHead(name)

    @property
    def actor_network_params(self) -> TensorDictParams:
        return weights.parameters_of(self.actor_network)

    @property
    def qvalue_network_params(self) -> TensorDictParams:
        return weights.parameters_of(self.qvalue_network)

    @property
    def in_keys(self) -> list[Key]:
        read = [*self.actor_network.in_keys, *self.qvalue_network.in_keys]
        return self.transition_keys([key for key in read if key != "action"])

    @property
    def _head(self) -> ValueHead:
        return self.qvalue_network.head if self._has_head else self._scalar_head

    def _forward_value_estimator_keys(self, **kwargs: object) -> None:
        if isinstance(self.qvalue_network, CriticList):
            self.qvalue_network.action_key = self.tensor_keys.action
            self.qvalue_network.value_key = self.tensor_keys.state_action_value

    def _own_actor_weights(self) -> contextlib.AbstractContextManager:
        shared = {id(parameter) for parameter in self.qvalue_network.parameters()}
        return weights.partly_frozen(self.actor_network, shared)

    def _frozen_values(self, batch: TensorDictBase, action: Tensor, members: int) -> Tensor:
        with weights.frozen(self.qvalue_network):
            return self.qvalue_network.values(batch, action, members)

    def _critic_outputs(self, batch: TensorDictBase, action: Tensor) -> Tensor:
        """[members, ..., head.size], or with choices [members, ..., options, head.size]."""
        if self.choices is not None:
            return self.qvalue_network.option_outputs(batch, action, self.num_qvalue_nets)
        if self._has_head:
            return self.qvalue_network.outputs(batch, action, self.num_qvalue_nets)
        return self.qvalue_network.values(batch, action, self.num_qvalue_nets).unsqueeze(-1)

    def _drawn_outputs(self, batch: TensorDictBase, action: Tensor, drawn: Tensor | None) -> Tensor:
        critics = self.qvalue_network
        if drawn is None:
            return self._critic_outputs(batch, action)
        if isinstance(critics, CriticEnsemble) and type(critics).values is CriticEnsemble.values:
            return critics.drawn_outputs(batch, action, drawn)
        return self._critic_outputs(batch, action).index_select(0, drawn)

    def _taken(self, batch: TensorDictBase) -> Tensor:
        action = batch[self.tensor_keys.action].float()
        if action.shape[batch.ndim :] != self.scale.shape:
            raise InputError(
                f"Actions have shape {tuple(action.shape[batch.ndim :])}, but action_spec has "
                f"{tuple(self.scale.shape)}. For a batched environment, pass the spec of one "
                "action: env.action_spec_unbatched."
            )
        return action

    def _now_and_next(
        self, batch: TensorDictBase, action: Tensor, next_action: Tensor, drawn: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The online critics' outputs at (s, a), and the `drawn` target critics' at (s', a')."""
        now, following = (batch, action), (batch["next"], next_action)
        if self.joint_batch:
            keys = [key for key in self.qvalue_network.in_keys if key != "action"]
            sides = [side.select(*keys, strict=False) for side in (batch, batch["next"])]
            now = following = stacked(sides), torch.stack([action, next_action])
        with (
            torch.no_grad(),
            self.using_target("qvalue_network", batch_statistics=self.joint_batch),
        ):
            targets = self._drawn_outputs(*following, drawn)
        outputs = self._critic_outputs(*now)
        return (outputs[:, 0], targets[:, 1]) if self.joint_batch else (outputs, targets)

    def _critic_loss(
        self,
        batch: TensorDictBase,
        next_action: Tensor,
        penalty: Tensor | None = None,
        drawn: Tensor | None = None,
        next_chances: Tensor | None = None,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The TD loss summed over critics; per-sample `td_error` and diagnostics.

        `penalty` is taken off the next returns, and `drawn` numbers the target critics to use.
        With choices, one is left open in each row, and its options count by `next_chances`.
        """
        head, (reward, discount) = self._head, self.reward_and_discount(batch)
        reward = self.reward_scale * reward

        def backup(returns: Tensor) -> Tensor:
            returns = returns if penalty is None else returns - penalty.unsqueeze(-1)
            r, d = (x.unsqueeze(-1).expand_as(returns) for x in (reward, discount))
            return functional.td_target(r, d, returns)

        action, choices = self._taken(batch), self.choices
        if choices is None or next_chances is None:
            outputs, targets = self._now_and_next(batch, action, next_action, drawn)
            following, target_values = head.combine(targets), head.value(targets)
        else:
            is_open = choices.open_one(batch.shape)
            rest, next_rest = (choices.rest(x, is_open) for x in (action, next_action))
            outputs, targets = self._now_and_next(batch, rest, next_rest, drawn)
            outputs = (outputs * (choices.one_hot(action) & is_open).unsqueeze(-1)).sum(-2)
            following = head.mix(head.combine(targets), next_chances * is_open)
            target_values = (head.value(targets) * next_chances * is_open).sum(-1)
        loss = head.loss(outputs, head.target(following, backup).detach())
        if loss.shape != outputs.shape[:-1]:
            raise InputError(
                f"A head's loss must be one number for each critic and sample, of shape "
                f"{tuple(outputs.shape[:-1])}. It has the shape {tuple(loss.shape)}."
            )
        values = head.value(outputs.detach())
        expected = backup(head.value(following).unsqueeze(-1)).squeeze(-1)
        details = {"td_error": (values - expected).abs().amax(0)}
        for member in range(self.num_qvalue_nets):
            details[f"q{member}"] = values[member]
            if member < len(target_values):
                details[f"target_q{member}"] = target_values[member]
        return self.reduced(loss.sum(0), batch), details | head.diagnostics(following, backup)

    def _write_priority(self, batch: TensorDictBase, details: dict[str, Tensor]) -> None:
        batch.set(self.tensor_keys.priority, details["td_error"])
        details["mean_td_error"] = details.pop("td_error")


def _head_of(critics: protocols.Critic) -> ValueHead | None:
    head = getattr(critics, "head", None)
    if not isinstance(head, ValueHead):
        return None
    if list(head.parameters()):
        raise InputError("A value head cannot have parameters. Put its layers in the backbone.")
    return head


def _as_ensemble(
    critic: nn.Module | Sequence[nn.Module], members: int | None, actor: nn.Module
) -> protocols.Critic:
    listed = list(critic) if isinstance(critic, Sequence | nn.ModuleList) else None
    weights.check_initialized(actor, *(listed or [critic]))  # type: ignore[list-item]
    if members is not None and members < 1:
        raise InputError(f"num_qvalue_nets must be at least 1, not {members}.")
    ensemble: protocols.Critic
    if listed is not None:
        ensemble = CriticList(listed)
    elif isinstance(critic, protocols.Critic):
        ensemble = critic
    else:
        ensemble = CriticList.replicate(critic, members or 2, actor.parameters())  # type: ignore[arg-type]
    if members not in (None, ensemble.members):
        raise InputError(
            f"num_qvalue_nets is {members}, but {ensemble.members} critics were given."
        )
    return ensemble


def _known(*spaces: Space | None) -> Space:
    if (space := next((x for x in spaces if x is not None), None)) is None:
        raise InputError("The actor does not state its action bounds. Pass action_spec.")
    return space


def action_scale(*spaces: Space | None) -> ActionScale:
    """Of the first that is known."""
    return ActionScale(_known(*spaces))
