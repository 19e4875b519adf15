"""TD7: TD3 with learned embeddings of states and actions."""

import copy
import math
from typing import TYPE_CHECKING, cast

import torch
import torch.distributed as dist
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from trl_components import functional, modules
from trl_components.errors import InputError
from trl_components.objectives import BootstrapLoss, frozen
from trl_components.training import Roles

if TYPE_CHECKING:
    from trl_components.modules.td7 import Embedding


class TD7Loss(BootstrapLoss):
    """TD7 (Fujimoto et al. 2023, arXiv:2306.02451).

    With d = gamma^n (1 - terminated), target networks Q' and pi', and TD3's clipped noise e:

        y              = r + d clip(min_k Q'_k(s', clip(pi'(s') + e)), the range of earlier y)
        loss_qvalue    = sum_k huber(Q_k(s, a) - y)
        loss_actor     = -mean_k Q_k(s, pi(s))
        loss_embedding = mean (g(z(s), a) - z(s'))^2, with z(s') detached

    There are three generations of the embedding. The loss trains its own, the networks hold a
    frozen one, and their targets an older one. `step()` moves each on by one, copies the networks
    to their targets, and widens the range of y to all that has been seen. So the loss is its own
    target updater. A `Learner` that you build yourself takes it as `[(loss, 250)]`.

    An actor that reads other entries than the critics has an embedding of its own, trained alike.

    It reads the keys of `TD3Loss`. It writes `td_error` [...], the largest absolute error of a
    critic but at least 1, so that samples in the Huber loss's quadratic part are drawn evenly.

    Args:
        actor_network, qvalue_network: each with an `EmbeddingBackbone` of the same `hidden`.
        policy_noise, noise_clip: as shares of half the action range.

    Example:
        >>> from trl_components.collectors import GymCollector
        >>> collector = GymCollector("Pendulum-v1", None, frames_per_batch=8)
        >>> spaces = collector.observation_space, collector.action_space
        >>> actor = modules.DeterministicActor(*spaces, backbone=modules.EmbeddingBackbone())
        >>> backbone = modules.EmbeddingBackbone(activation="elu", actions=1)
        >>> loss = TD7Loss(actor, modules.CriticEnsemble(*spaces, backbone=backbone))
        >>> out = loss(collector.collect())
        >>> (out["loss_actor"] + out["loss_qvalue"] + out["loss_embedding"]).backward()
    """

    reuses_features = True
    policy_noise: Tensor
    noise_clip: Tensor
    low: Tensor
    high: Tensor
    value_range: Tensor
    seen_range: Tensor

    def __init__(
        self,
        actor_network: modules.DeterministicActor,
        qvalue_network: modules.CriticEnsemble,
        *,
        gamma: float = 0.99,
        policy_noise: float = 0.2,
        noise_clip: float = 0.5,
    ) -> None:
        super().__init__(gamma)
        backbones = actor_network.backbone, qvalue_network.backbone
        widths = [list(x.hidden) for x in backbones if isinstance(x, modules.EmbeddingBackbone)]
        if len(widths) < 2 or widths[0] != widths[1] or qvalue_network.head is not None:
            raise InputError(
                "TD7 needs an actor and scalar critics with EmbeddingBackbones of the same widths."
            )
        self.actor_network, self.qvalue_network = actor_network, qvalue_network
        self.add_coefficients(policy_noise=policy_noise, noise_clip=noise_clip)
        self.embedding = copy.deepcopy(_embedding_of(qvalue_network)).requires_grad_(True)
        encoders = actor_network.encoder, qvalue_network.encoder
        if encoders[0].in_keys != encoders[1].in_keys:
            size = actor_network.scale.size
            layers = modules.EmbeddingBackbone(widths[0], actions=size)
            own = layers(encoders[0].out_features + size, 1).get_submodule("embedding")
            self.embedding.add_module("of_actor", own.requires_grad_(True))
        for name in ("low", "high"):
            self.register_buffer(name, getattr(actor_network.scale, name).clone(), persistent=False)
        self.register_buffer("value_range", torch.zeros(2))
        self.register_buffer("seen_range", torch.tensor([math.inf, -math.inf]))
        self._hand_on_embedding()
        self.add_target("actor_network")
        self.add_target("qvalue_network")
        self.copy_to_targets()
        self.to(next(actor_network.parameters()).device)
        self.out_keys = ["loss_actor", "loss_qvalue", "loss_embedding"]

    def roles(self) -> Roles:
        return Roles(self, actor=self.actor_network, critics=self.qvalue_network, updater=self)

    @property
    def in_keys(self) -> list[str | tuple[str, ...]]:
        return self.transition_keys(
            [*self.actor_network.in_keys, *self.qvalue_network.encoder.in_keys]
        )

    def forward(self, tensordict: TensorDictBase) -> TensorDict:
        critics, action = self.qvalue_network, tensordict[self.tensor_keys.action].float()
        target = self._target(tensordict)
        values = critics.values(tensordict, action, critics.members)
        huber = nn.functional.smooth_l1_loss(values, target.expand_as(values), reduction="none")
        error = (values.detach() - target).abs().amax(0)
        tensordict.set(self.tensor_keys.priority, error.clamp(min=1))
        with frozen(critics):  # And with them any encoder that the actor shares.
            climbed = critics.values(tensordict, self._act(tensordict), critics.members)
        return TensorDict(
            loss_actor=self.reduced(-climbed.mean(0), tensordict),
            loss_qvalue=self.reduced(huber.sum(0), tensordict),
            loss_embedding=self.reduced(self._embedding_error(tensordict, action), tensordict),
            q=values.detach().mean(),
            mean_td_error=error.mean(),
        )

    def _act(self, batch: TensorDictBase) -> Tensor:
        return self.actor_network(batch.select(*self.actor_network.in_keys))["action"]

    @torch.no_grad()
    def _target(self, batch: TensorDictBase) -> Tensor:
        following, critics = batch["next"], self.qvalue_network
        with self.using_target("actor_network"):
            action = self._act(following)
        noise = self.policy_noise, self.noise_clip
        action = functional.smoothed_action(
            action, torch.randn_like(action), self.low, self.high, *noise
        )
        with self.using_target("qvalue_network"):
            value = critics.values(following, action, critics.members).amin(0)
        reward, discount = self.reward_and_discount(batch)
        target = functional.td_target(reward, discount, value.clamp(*self.value_range))
        lowest, highest = self.seen_range
        self.seen_range.copy_(
            torch.stack([lowest.minimum(target.min()), highest.maximum(target.max())])
        )
        return target

    def _embedding_error(self, batch: TensorDictBase, action: Tensor) -> Tensor:
        if "steps_to_next_obs" in batch and "one_step" not in batch:
            raise InputError("TD7 needs one-step pairs. Give the storage one_step=True.")
        # The next state is one step on, also under n-step returns.
        following = batch["one_step" if "one_step" in batch else "next"]
        unit = (2 * action - self.high - self.low) / (self.high - self.low).clamp(min=1e-30)

        def error(embedding: "Embedding", encoder: modules.Encoder) -> Tensor:
            with torch.no_grad():
                state, goal = encoder.encode(batch), embedding.of_state(encoder.encode(following))
            predicted = embedding.of_action(
                embedding.of_state(state), unit.reshape(*batch.shape, -1)
            )
            return (predicted - goal).square().mean(-1)

        found = error(self.embedding, self.qvalue_network.encoder)
        if self._actors_embedding is self.embedding:
            return found
        return found + error(self._actors_embedding, self.actor_network.encoder)

    @property
    def _actors_embedding(self) -> "Embedding":
        return cast("Embedding", getattr(self.embedding, "of_actor", self.embedding))

    @torch.no_grad()
    def step(self) -> None:
        """Copy the networks to their targets, and give them the embedding that is in training."""
        self.copy_to_targets()
        self._hand_on_embedding()
        if dist.is_available() and dist.is_initialized():
            dist.all_reduce(self.seen_range[:1], dist.ReduceOp.MIN)
            dist.all_reduce(self.seen_range[1:], dist.ReduceOp.MAX)
        self.value_range.copy_(self.seen_range.nan_to_num(posinf=0, neginf=0))

    def reset_parameters_recursive(self) -> None:
        """All generations of the embedding, and the range of the targets, start anew too."""
        super().reset_parameters_recursive()
        self._hand_on_embedding()
        self.copy_to_targets()
        self.value_range.zero_()
        self.seen_range.copy_(torch.tensor([math.inf, -math.inf]))

    def _hand_on_embedding(self) -> None:
        critics, actor = _embedding_of(self.qvalue_network), _embedding_of(self.actor_network)
        critics.f.load_state_dict(self.embedding.f.state_dict())
        critics.g.load_state_dict(self.embedding.g.state_dict())
        actor.f.load_state_dict(self._actors_embedding.f.state_dict())


def _embedding_of(network: nn.Module) -> "Embedding":
    return cast("Embedding", network.get_submodule("net.embedding"))
