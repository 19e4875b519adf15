"""Imitating logged actions, beside any actor's loss."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torchrl.objectives import LossModule

from trl_components import protocols
from trl_components.errors import InputError
from trl_components.modules.actors import act
from trl_components.modules.layers import ActionScale
from trl_components.objectives import weights
from trl_components.objectives.actor_critic import find_action_spec
from trl_components.objectives.base import masked_mean
from trl_components.spaces import IS_LOGGED, MASK, Key, Space


class ImitationLoss(LossModule):
    """Any loss with an actor, whose `loss_actor` also imitates (TD3+BC, arXiv:2106.06860).

    With L the `loss_actor` of `main`, pi the deterministic policy, and actions scaled to [-1, 1]:

        loss_actor = L / mean |Q(s, pi(s))| + weight mean (pi(s) - a)^2

    The divisor is detached, and Q is the first critic. Where `main` has no `protocols.Critic` as
    its `qvalue_network`, the divisor is |L|. The last mean is over the action's dimensions and the
    rows that `("collector", "is_logged")` marks, or all rows if the batch has no such entry. It is
    also logged, as `imitation`.

    It reads and writes the keys of `main`. Give target updaters `main`.

    Args:
        main: a loss with an `actor_network`, ours or TorchRL's, or a wrapper of one, such as
            `FinetuneLoss`.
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
    weight: Tensor

    def __init__(
        self,
        main: nn.Module,
        weight: float = 0.4,
        *,
        normalize: bool = True,
        action_spec: Space | None = None,
    ) -> None:
        super().__init__()
        actor = getattr(_acting(main), "actor_network", None)
        if not isinstance(actor, nn.Module) or weight < 0:
            raise InputError(
                "ImitationLoss needs a loss with an actor_network, and a weight of 0 or more."
            )
        device = next(main.parameters()).device
        self.main, self.normalize = main, normalize
        self._tensor_keys = getattr(main, "tensor_keys", None)
        self.scale = ActionScale(find_action_spec(action_spec, actor)).to(device)
        self.register_buffer("weight", torch.tensor(float(weight), device=device), persistent=False)
        self.out_keys = list(getattr(main, "out_keys", ()))

    @property
    def in_keys(self) -> list[Key]:
        return self.main.in_keys  # type: ignore[return-value]

    def set_keys(self, **keys: Key) -> None:
        self.main.set_keys(**keys)  # type: ignore[operator]

    def reset_parameters_recursive(self) -> None:
        self.main.reset_parameters_recursive()  # type: ignore[operator]

    def forward(self, tensordict: TensorDictBase) -> TensorDict:
        outputs = dict(self.main(tensordict).items())
        if outputs.get("loss_actor", torch.zeros(0)).numel() != 1:
            raise InputError("ImitationLoss adds to a loss_actor that is one number.")
        key, critics = (
            getattr(self.tensor_keys, "action", "action"),
            getattr(_acting(self.main), "qvalue_network", None),
        )
        with self._actor() as actor:
            action = act(actor, tensordict, explore=False, key=key)
        error = self.scale.to_unit(action) - self.scale.to_unit(tensordict[key].float())
        mask = tensordict.get(MASK, None)
        imitation = masked_mean(error.square().mean(-1), tensordict.get(IS_LOGGED, mask))
        own = outputs["loss_actor"]
        if self.normalize:
            size = own.detach().abs()
            if isinstance(critics, protocols.Critic) and isinstance(critics, nn.Module):
                with torch.no_grad(), weights.frozen(critics):
                    size = masked_mean(critics.values(tensordict, action, 1)[0].abs(), mask)
            own = own / size.clamp(min=1e-6)
        total = own + self.weight * imitation
        return TensorDict({**outputs, "loss_actor": total, "imitation": imitation.detach()})

    @contextlib.contextmanager
    def _actor(self) -> Iterator[protocols.Actor]:
        """With the weights that train, and without moving its statistics a second time."""
        main = _acting(self.main)
        actor: Any = main.actor_network
        if "actor_network" not in main._modules:  # TorchRL's losses keep the weights apart.
            with main.actor_network_params.to_module(actor):  # type: ignore[union-attr,operator]
                yield actor
            return
        critics = main._modules.get("qvalue_network")
        shared = {id(parameter) for parameter in (critics.parameters() if critics else ())}
        with weights.partly_frozen(actor, shared), weights.holding_statistics(actor):
            yield actor


def _acting(loss: nn.Module) -> nn.Module:
    """The loss that has the actor, inside any wrappers that hold it as `main`."""
    inner = loss._modules.get("main")
    return loss if inner is None or hasattr(loss, "actor_network") else _acting(inner)
