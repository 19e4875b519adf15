"""A stochastic policy for actions that make choices."""

from collections.abc import Sequence

import torch
from torch import Tensor

from trl_components.actions.choices import Choices
from trl_components.actions.space import ActionSpace
from trl_components.functional import squashed_gaussian
from trl_components.functional.gumbel import with_gumbel_noise
from trl_components.modules.actors import Actor, SquashedGaussianActor
from trl_components.modules.backbones import (
    Backbone,
    PlainBackbone,
    build_member,
    chosen_backbone,
    through,
)
from trl_components.modules.encoders.base import Encoder
from trl_components.protocols import ChoiceSample
from trl_components.spaces import Observation, Space


class ChoiceActor(Actor):
    """An independent categorical for each choice, and a squashed Gaussian for any other numbers.

    It takes the arguments of `SquashedGaussianActor`, and any action space with a discrete part.
    An option that `action_mask` forbids has no chance. Override `distribution` to change it.
    """

    def __init__(
        self,
        encoder: Encoder | Space,
        action_space: Space,
        *,
        hidden: Sequence[int] = (256, 256),
        backbone: Backbone | None = None,
        min_log_std: float = -20.0,
    ) -> None:
        super().__init__(encoder, action_space)
        self.choices, self.min_log_std = Choices(action_space), min_log_std
        self.backbone = chosen_backbone(backbone, PlainBackbone(hidden))
        self._widths = [self.choices.options, self.choices.continuous, self.choices.continuous]
        self.net = build_member(self.backbone, self.encoder.out_features, sum(self._widths))

    def distribution(self, observation: Observation) -> tuple[Tensor, Tensor, Tensor]:
        """The options' logits, and the Gaussian's mean and log standard deviation before tanh."""
        outputs = through(self.net, self.encoder.encode(observation), sum(self._widths))
        logits, mean, log_std = outputs.split(self._widths, -1)
        return logits, mean, log_std.clamp(self.min_log_std, 2.0)

    def sample_choices(self, observation: Observation) -> ChoiceSample:
        choices, (logits, mean, log_std) = self.choices, self.distribution(observation)
        log_chances = choices.log_chances(logits, choices.legal(observation, logits.ndim - 1))
        chosen = choices.best(with_gumbel_noise(log_chances.detach()))
        if choices.scale is None:
            return ChoiceSample(
                choices.action(chosen), log_chances, torch.zeros_like(logits[..., 0])
            )
        noise = torch.randn(mean.shape, dtype=mean.dtype, device=mean.device)
        unit, log_density = squashed_gaussian(mean, log_std, noise)
        action = choices.action(chosen, choices.scale.to_env(unit))
        return ChoiceSample(action, log_chances, log_density)

    def choose(self, observation: Observation, explore: bool = False) -> Tensor:
        """Without exploring, it takes the likeliest options and the Gaussian's mean."""
        if explore:
            return self.sample_choices(observation).action
        choices, (logits, mean, _) = self.choices, self.distribution(observation)
        chosen = choices.best(logits, choices.legal(observation, logits.ndim - 1))
        numbers = None if choices.scale is None else choices.scale.to_env(mean.tanh())
        return choices.action(chosen, numbers)


def stochastic_actor(
    encoder: Encoder | Space,
    action_space: Space,
    *,
    hidden: Sequence[int] = (256, 256),
    backbone: Backbone | None = None,
    min_log_std: float = -20.0,
) -> SquashedGaussianActor | ChoiceActor:
    """The actor that `SACLoss` trains on this space."""
    kind = ChoiceActor if ActionSpace(action_space).sizes else SquashedGaussianActor
    return kind(encoder, action_space, hidden=hidden, backbone=backbone, min_log_std=min_log_std)
