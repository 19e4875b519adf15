"""Learned dynamics."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from gymnasium import spaces
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torch.nn.functional import softplus

from trl_components.actions.scale import ActionScale
from trl_components.errors import InputError, check_choice
from trl_components.functional import mixture_nll
from trl_components.modules.backbones import PlainBackbone
from trl_components.process import distributed
from trl_components.spaces import Space, as_space
from trl_components.tensordicts import has_float64, moved

_LOG_STD_RANGE = (-5.0, 1.0)


class Standardizer(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("std", torch.ones(size))

    def fit(self, values: Tensor) -> None:
        """Take the statistics of `values` [N, size], pooled over a job's processes."""
        values = values if has_float64(values.device) else values.cpu()
        values, processes = values.double(), distributed.world_size()
        mean = distributed.total(values.mean(0)) / processes
        std = (distributed.total((values - mean).square().mean(0)) / processes).sqrt()
        # A feature that has never varied keeps its units, or its first change would be huge.
        self.std.copy_(torch.where(std <= 1e-6 * mean.abs() + 1e-12, 1.0, std))
        self.mean.copy_(mean)

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.mean) / self.std

    def inverse(self, values: Tensor) -> Tensor:
        return values * self.std + self.mean


class Mixture(NamedTuple):
    """For each of D standardised outputs, a mixture of C Gaussians. All are [..., D, C]."""

    logits: Tensor
    means: Tensor
    log_stds: Tensor

    @property
    def mean(self) -> Tensor:
        return (self.logits.softmax(-1) * self.means).sum(-1)

    def log_prob(self, target: Tensor) -> Tensor:
        """[..., D]: one for each dimension."""
        return -mixture_nll(*self, target)

    def sample(self) -> Tensor:
        draws = self.means + self.log_stds.exp() * torch.randn_like(self.means)
        if draws.shape[-1] == 1:
            return draws.squeeze(-1)
        gumbel = -torch.empty_like(self.logits).exponential_().log()
        return draws.gather(-1, (self.logits + gumbel).argmax(-1, keepdim=True)).squeeze(-1)


class Prediction(NamedTuple):
    """Every member's, in a leading dimension."""

    change: Mixture
    reward: Mixture
    termination_logit: Tensor | None


class DynamicsModel(TensorDictModuleBase):
    """From an observation and an action to the change in the observation, and the reward.

    Reads `observation` [..., S] and `action`. Writes `observation` and `reward` under `next`, and
    `terminated` if it learns that. Each row is predicted by a random one of the `elites`. It is a
    sample if `stochastic` is set, and the mean otherwise.

    Args:
        head: "deterministic" is a Gaussian whose deviation stays 1, and which is never sampled.
        members: the size of the stacked ensemble.
        components: Gaussians for each output of the "mixture" head.
        learn_termination: add a head for the chance that a step terminates.
    """

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        *,
        head: Literal["mixture", "gaussian", "deterministic"] = "gaussian",
        members: int = 1,
        hidden: Sequence[int] = (200, 200, 200, 200),
        components: int = 10,
        learn_termination: bool = False,
    ) -> None:
        super().__init__()
        check_choice("head", head, ("mixture", "gaussian", "deterministic"))
        observation_space = as_space(observation_space)
        if isinstance(observation_space, spaces.Dict) and list(observation_space) == [
            "observation"
        ]:
            observation_space = observation_space["observation"]
        if not isinstance(observation_space, spaces.Box) or len(observation_space.shape) != 1:
            raise InputError(f"A dynamics model needs flat vectors, not {observation_space}.")
        self.head, self.members, self.learns_termination = head, members, learn_termination
        self.stochastic, self.elites = head != "deterministic", list(range(members))
        self.scale, (size,) = ActionScale(action_space), observation_space.shape
        self.inputs = Standardizer(size + self.scale.size)
        self.changes, self.rewards = Standardizer(size), Standardizer(1)
        parts = {"mixture": 3, "gaussian": 2, "deterministic": 1}[head]
        self._shape = torch.Size([parts, size + 1, components if head == "mixture" else 1])
        sizes = size + self.scale.size, self._shape.numel() + learn_termination
        self.net = PlainBackbone(hidden, activation="silu").stacked(members, *sizes)
        self.in_keys = ["observation", "action"]
        self.out_keys = [("next", "observation"), ("next", "reward")]
        self.out_keys += [("next", "terminated")] * learn_termination

    def standardize(
        self, observation: Tensor, action: Tensor, after: Tensor, reward: Tensor
    ) -> None:
        """Set the statistics of inputs and targets from N transitions."""
        self.inputs.fit(self._joined(observation, action))
        self.changes.fit(after - observation)
        self.rewards.fit(reward.reshape(-1, 1))

    def predict(self, observation: Tensor, action: Tensor) -> Prediction:
        """Every member's prediction for N rows."""
        inputs = self.inputs(self._joined(observation, action))
        return self._heads(self.net(inputs.expand(self.members, -1, -1)))

    def _joined(self, observation: Tensor, action: Tensor) -> Tensor:
        return torch.cat([observation, self.scale.to_unit(action)], -1)

    def _heads(self, outputs: Tensor) -> Prediction:
        means, *rest = outputs[..., : self._shape.numel()].unflatten(-1, self._shape).unbind(-3)
        log_stds = logits = torch.zeros_like(means)
        if rest:
            low, high = _LOG_STD_RANGE  # Soft bounds, which never cut off the gradient.
            log_stds = low + softplus(high - softplus(high - rest[0]) - low)
            logits = rest[1] if self.head == "mixture" else logits
        parts = logits, means, log_stds
        return Prediction(
            change=Mixture(*(part[..., :-1, :] for part in parts)),
            reward=Mixture(*(part[..., -1:, :] for part in parts)),
            termination_logit=outputs[..., -1] if self.learns_termination else None,
        )

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        observation, shape = tensordict["observation"], (*tensordict.batch_size, -1)
        inputs = self.inputs(self._joined(observation, tensordict["action"]))
        prediction = self._heads(self._by_random_elites(inputs.reshape(-1, inputs.shape[-1])))
        sampled = self.stochastic and self.head != "deterministic"
        change, reward = (part.sample() if sampled else part.mean for part in prediction[:2])
        tensordict["next", "observation"] = observation + self.changes.inverse(change).reshape(
            shape
        )
        tensordict["next", "reward"] = self.rewards.inverse(reward).reshape(shape)
        if prediction.termination_logit is not None:
            tensordict["next", "terminated"] = (prediction.termination_logit > 0).reshape(shape)
        return tensordict

    def _by_random_elites(self, inputs: Tensor) -> Tensor:
        """Deal the rows out among the elites, so that each row goes through one member only."""
        share = -(-len(inputs) // len(self.elites))
        seats = torch.randperm(share * len(self.elites), device=inputs.device)[: len(inputs)]
        members = moved(torch.tensor(self.elites), inputs.device)[seats // share]
        dealt = inputs.new_zeros(self.members, share, inputs.shape[-1])
        return self.net(dealt.index_put((members, seats % share), inputs))[members, seats % share]

    def get_extra_state(self) -> dict[str, Any]:
        return {"elites": list(self.elites), "stochastic": self.stochastic}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.elites, self.stochastic = list(state["elites"]), state["stochastic"]
