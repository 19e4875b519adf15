"""Soft actor-critic."""

import math
import warnings
from collections.abc import Sequence
from typing import Literal

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torchrl.envs import ExplorationType, set_exploration_type

from trl_components import protocols
from trl_components.actions.choices import Choices, action_code
from trl_components.errors import InputError, check_choice
from trl_components.modules.actors import Actor, act_with_log_prob
from trl_components.modules.heads import LossFunction
from trl_components.objectives import weights
from trl_components.objectives.actor_critic import ActorCriticLoss
from trl_components.objectives.base import Reduction
from trl_components.objectives.masks import with_legal_moves
from trl_components.spaces import Space


class SACLoss(ActorCriticLoss):
    """Soft actor-critic (Haarnoja et al. 2018, arXiv:1812.05905).

    With d = gamma^n (1 - terminated), target critics Q' and a' sampled at s':

        y           = reward_scale r + d (min_k Q'_k(s', a') - alpha log pi(a'|s'))
        loss_qvalue = sum_k (Q_k(s, a) - y)^2
        loss_actor  = alpha log pi(a~|s) - min_k Q_k(s, a~)
        loss_alpha  = -log(alpha) (log pi(a~|s) + target_entropy)

    log pi is the density of the action scaled to [-1, 1], whatever its units. If the critics
    have a `ValueHead`, it says what the minimum and the squared error become.

    If actions make choices, their part of log pi is minus their exact entropy, and Q is the exact
    mean over the options of one choice (Christodoulou 2019, arXiv:1910.07207). With several, each
    row draws which one that is, and samples the others. The gradient is unbiased.

    Reads the networks' keys at the root and under `next`; `action` [..., A]; `reward` and
    `terminated` [..., 1] under `next`; and, if present, `steps_to_next_obs` and
    `priority_weight` [...]. Writes `td_error` [...], the largest absolute error of a critic.

    Args:
        actor_network: a `protocols.StochasticActor` or a TorchRL `ProbabilisticActor`. For actions
            that make choices, a `protocols.ChoosingActor`.
        qvalue_network: a `protocols.Critic`, such as `CriticEnsemble`; or a list of TorchRL
            critics; or one, which is trained beside freshly initialised copies.
        action_spec: the bounds of one action, if the actor does not state them.
        num_qvalue_nets: how many critics a single one becomes. The default is 2.
        subset_size: take the target's minimum over this many random critics, and train the
            actor on the mean of all (REDQ, Chen et al. 2021).
        target_entropy: "auto" is -`entropy_multiplier` for each continuous number, plus
            `choice_entropy` times the largest entropy that the legal options allow.
        min_alpha, max_alpha: the temperature is kept between them.
        alpha_loss: "linear" has alpha in the place of log(alpha).
        joint_batch: the online and the target critics each see (s, a) and (s', a') as one batch,
            with its statistics. By default they do if a layer asks for it, as our batch norm does.
        delay_actor, delay_qvalue: taken at their usual values, for scripts written for TorchRL.

    Example:
        >>> import gymnasium as gym
        >>> from trl_components.collectors import GymCollector
        >>> from trl_components.modules import CriticEnsemble, SquashedGaussianActor
        >>> env = gym.make("Pendulum-v1")
        >>> spaces = env.observation_space, env.action_space
        >>> loss = SACLoss(SquashedGaussianActor(*spaces), CriticEnsemble(*spaces))
        >>> out = loss(GymCollector(env, None, frames_per_batch=8).collect())
        >>> (out["loss_actor"] + out["loss_qvalue"] + out["loss_alpha"]).backward()
    """

    target_entropy: Tensor
    choice_entropy: Tensor
    _code = staticmethod(action_code)

    def __init__(
        self,
        actor_network: nn.Module,
        qvalue_network: nn.Module | Sequence[nn.Module],
        *,
        action_spec: Space | None = None,
        gamma: float = 0.99,
        num_qvalue_nets: int | None = None,
        subset_size: int | None = None,
        alpha_init: float = 1.0,
        fixed_alpha: bool = False,
        target_entropy: float | Literal["auto"] = "auto",
        entropy_multiplier: float = 1.0,
        choice_entropy: float = 0.2,
        min_alpha: float | None = None,
        max_alpha: float | None = None,
        alpha_loss: Literal["log", "linear"] = "log",
        reward_scale: float = 1.0,
        loss_function: LossFunction = "l2",
        joint_batch: bool | None = None,
        reduction: Reduction = "mean",
        delay_actor: Literal[False] = False,
        delay_qvalue: Literal[True] = True,
    ) -> None:
        check_choice("alpha_loss", alpha_loss, ("log", "linear"))
        check_choice("delay_actor", delay_actor, [False])
        check_choice("delay_qvalue", delay_qvalue, [True])
        if alpha_init <= 0:
            raise InputError(f"alpha_init must be positive, not {alpha_init}.")
        least, most = min_alpha or 0.0, math.inf if max_alpha is None else max_alpha
        if not (0 <= least <= most and most > 0):
            raise InputError(f"No temperature lies between {min_alpha} and {max_alpha}.")
        if not 0 <= choice_entropy < 1:
            raise InputError(f"choice_entropy is a share below 1, not {choice_entropy}.")
        super().__init__(
            actor_network,
            qvalue_network,
            action_spec=action_spec,
            gamma=gamma,
            num_qvalue_nets=num_qvalue_nets,
            reward_scale=reward_scale,
            loss_function=loss_function,
            joint_batch=joint_batch,
            reduction=reduction,
        )
        _check_actor(actor_network, self.choices)
        if subset_size is not None and not 1 <= subset_size <= self.num_qvalue_nets:
            raise InputError(
                f"subset_size must lie between 1 and the {self.num_qvalue_nets} critics, "
                f"not {subset_size}."
            )
        self.subset_size, self._log_alpha_loss = subset_size, alpha_loss == "log"
        if target_entropy == "auto":
            numbers = self.scale.size if self.choices is None else self.choices.continuous
            target_entropy = -entropy_multiplier * numbers
        else:
            choice_entropy = 0.0
        self.add_coefficients(target_entropy=target_entropy, choice_entropy=choice_entropy)
        self._log_alpha_range = math.log(least) if least else -math.inf, math.log(most)
        log_alpha = torch.tensor(math.log(alpha_init), device=self.gamma.device)
        self.log_alpha = nn.Parameter(log_alpha, requires_grad=not fixed_alpha)
        self.out_keys = ["loss_actor", "loss_qvalue", "loss_alpha"]

    def forward(self, tensordict: TensorDictBase) -> TensorDict:
        if self._log_alpha_range != (-math.inf, math.inf):
            self.log_alpha.detach().clamp_(*self._log_alpha_range)
        loss_qvalue, details = self.qvalue_loss(tensordict)
        self._write_priority(tensordict, details)
        loss_actor, sampled = self.actor_loss(tensordict)
        log_prob = sampled["log_prob"]
        if self.choices is not None:
            log_prob = log_prob + self.choice_entropy * sampled["most_entropy"]
        loss_alpha = self.reduced(self.alpha_loss(log_prob), tensordict)
        return self._outputs(
            {"loss_actor": loss_actor, "loss_qvalue": loss_qvalue, "loss_alpha": loss_alpha},
            {"alpha": self._alpha, "entropy": -sampled["log_prob"], **details},
            tensordict,
        )

    def qvalue_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        with torch.no_grad(), weights.frozen(self.actor_network):
            action, log_prob, chances = self._draw(with_legal_moves(tensordict, self.choices))
        penalty = self._alpha * log_prob
        return self._critic_loss(tensordict, action, penalty, self._subset(), chances)

    def _subset(self) -> Tensor | None:
        if self.subset_size is None:
            return None
        lots = torch.rand(self.num_qvalue_nets, device=self.gamma.device)
        return lots.argsort()[: self.subset_size]

    def actor_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        with self._own_actor_weights():
            action, log_prob, chances = self._draw(tensordict)
        details, choices = {"log_prob": log_prob.detach()}, self.choices
        if choices is None or chances is None:
            value = self._climbed(self._frozen_values(tensordict, action, self.num_qvalue_nets))
        else:
            is_open = choices.open_one(tensordict.shape)
            with weights.frozen(self.qvalue_network):
                outputs = self._critic_outputs(tensordict, choices.rest(action, is_open))
            # A choice is open in one row of `count`, so there its gradient counts that many times.
            chances = chances.detach().lerp(chances, choices.count)
            value = (chances * is_open * self._climbed(self._head.value(outputs))).sum(-1)
            legal = choices.legal(tensordict, tensordict.ndim)
            counts = choices.counts(torch.ones_like(is_open) if legal is None else legal)
            details["most_entropy"] = counts.log().sum(-1)
        return self.reduced(self._alpha * log_prob - value, tensordict), details

    def _climbed(self, values: Tensor) -> Tensor:
        return values.amin(0) if self.subset_size is None else values.mean(0)

    def alpha_loss(self, log_prob: Tensor) -> Tensor:
        """The temperature's loss for each sample."""
        factor = self.log_alpha if self._log_alpha_loss else self.log_alpha.exp()
        return -factor * (log_prob.detach() + self.target_entropy)

    @property
    def _temperature(self) -> Tensor:
        return self.log_alpha

    @property
    def _alpha(self) -> Tensor:
        return self.log_alpha.detach().exp()

    def _draw(self, batch: TensorDictBase) -> tuple[Tensor, Tensor, Tensor | None]:
        """An action, log pi, and the chances [..., options] if it makes choices."""
        if self.choices is None:
            return *self._sample(batch), None
        action, log_chances, log_density = self.actor_network.sample_choices(batch)
        chances, finite = log_chances.exp(), log_chances.masked_fill(log_chances.isneginf(), 0)
        return action, log_density + (chances * finite).sum(-1), chances

    def _sample(self, batch: TensorDictBase) -> tuple[Tensor, Tensor]:
        actor = self.actor_network
        if not hasattr(actor, "get_dist"):
            return act_with_log_prob(actor, batch)
        with set_exploration_type(ExplorationType.RANDOM):
            distribution = actor.get_dist(batch.select(*actor.in_keys, strict=False))
        if hasattr(distribution, "rsample_and_log_prob"):
            # TanhNormal.log_prob(sample) is far off where tanh saturates.
            action, log_prob = distribution.rsample_and_log_prob()
        else:
            action = distribution.rsample()
            log_prob = distribution.log_prob(action)
        log_prob = log_prob.reshape(*batch.batch_size, -1).sum(-1)
        return action, log_prob + self.scale.get_buffer("divisor").log().sum()


def _check_actor(actor: nn.Module, choices: Choices | None) -> None:
    if choices is None:
        if not (hasattr(actor, "get_dist") or isinstance(actor, protocols.StochasticActor)):
            raise InputError("SAC needs an actor with a `sample` method, or a ProbabilisticActor.")
    elif not isinstance(actor, protocols.ChoosingActor):
        raise InputError(
            "For actions that make choices, SAC needs a ChoiceActor, or another actor with a "
            "`sample_choices` method."
        )
    elif isinstance(actor, Actor) and type(actor).forward is not Actor.forward:
        warnings.warn(
            f"{type(actor).__name__} overrides forward, and this loss trains `sample_choices`. A "
            "change to what the network sees belongs in `distribution`, or in the encoder.",
            stacklevel=3,
        )
