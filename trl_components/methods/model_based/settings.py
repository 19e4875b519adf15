"""Settings of model-based SAC."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

from pydantic import Field

from trl_components.errors import InputError
from trl_components.settings.actor_critic import SACOptimizers, SACSettings
from trl_components.settings.base import (
    Count,
    CountOrZero,
    MakeEnv,
    Members,
    NonNegative,
    OptimizerSettings,
    PositiveShare,
    Section,
    Share,
    Size,
    Widths,
)

if TYPE_CHECKING:
    import gymnasium as gym


@dataclass(kw_only=True)
class ModelSettings(Section):
    loss: Literal["vagram", "first_order", "weighted_nll", "mean_gradient", "likelihood"]
    likelihood_steps: CountOrZero
    critics: Literal["both", "online", "target"]
    clip_quantile: PositiveShare | None
    reward_weight: NonNegative | Literal["auto"]
    likelihood_weight: NonNegative
    weight_floor: NonNegative
    head: Literal["mixture", "gaussian", "deterministic"]
    components: Members
    hidden: Widths
    members: Members
    elites: Count
    termination: str
    fit_every: Count
    batch_size: Size
    patience: Count
    max_epochs: Count


@dataclass(kw_only=True)
class RolloutSettings(Section):
    per_step: Size
    length: Count
    final_length: Count | None
    length_steps: tuple[CountOrZero, CountOrZero]
    keep_steps: Count
    real_share: Share
    ramp_steps: CountOrZero


@dataclass(kw_only=True)
class VAMLOptimizers(SACOptimizers):
    model: OptimizerSettings


@dataclass(kw_only=True)
class VAMLSettings(SACSettings):
    """The settings of `vaml`, which configs/vaml.yaml explains."""

    recipe: ClassVar[str] = "vaml"

    optim: VAMLOptimizers
    distractors: Annotated[CountOrZero, Field(le=4_096)]
    model: ModelSettings
    rollout: RolloutSettings

    def env_factory(self, task: int | None = None) -> MakeEnv:
        make = super().env_factory()
        return functools.partial(_distracted, make, self.distractors) if self.distractors else make

    def imports(self) -> Iterator[tuple[str, str]]:
        yield from super().imports()
        if self.model.termination not in ("auto", "never", "learned"):
            yield "model.termination", self.model.termination

    def conditions(self) -> dict[str, tuple[str, bool]]:
        aware = "a value-aware model.loss", self.model.loss != "likelihood"
        names = "likelihood_steps critics clip_quantile likelihood_weight weight_floor"
        return {**super().conditions(), **{f"model.{name}": aware for name in names.split()}}

    def check(self) -> None:
        if self.replay.n_step > 1 or self.replay.prioritized:
            raise InputError(
                "vaml takes neither replay.n_step nor replay.prioritized: its model learns from "
                "one-step transitions, and imagined rows have no priorities to compare with."
            )
        if self.data.source is not None or self.memory.cell is not None:
            raise InputError(
                "vaml takes neither data.source nor memory.cell: its model learns from its own "
                "steps, and imagines from single states."
            )
        if self.warmup_steps < 2:
            raise InputError("vaml needs warmup_steps of at least 2, for its first model.")
        super().check()

    def model_reward_weight(self) -> float:
        """Normalised values have small gradients, which the reward's term must not drown."""
        if self.model.reward_weight != "auto":
            return self.model.reward_weight
        return 1.0 if self.model.loss == "likelihood" or self.normalize_rewards == "none" else 0.01

    def real_share_at(self, step: int) -> float:
        """It falls from 1 over `rollout.ramp_steps` steps after warm-up."""
        ramp = self.rollout.ramp_steps
        progress = min(1.0, max(0, step - self.warmup_steps) / ramp) if ramp else 1.0
        return 1 - (1 - self.rollout.real_share) * progress


def _distracted(make: MakeEnv, count: int, **options: object) -> "gym.Env":
    from trl_components.methods.model_based.distractors import (
        Distractors,  # Its package imports torch.
    )

    return Distractors(make(**options), count)
