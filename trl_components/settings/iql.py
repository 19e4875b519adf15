"""Settings of implicit Q-learning."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

from pydantic import Field

from trl_components.settings.actor_critic import ActorCriticOptimizers, ActorCriticSettings
from trl_components.settings.base import NonNegative, Number, OptimizerSettings


@dataclass(kw_only=True)
class IQLOptimizers(ActorCriticOptimizers):
    value: OptimizerSettings


@dataclass(kw_only=True)
class IQLSettings(ActorCriticSettings):
    """The settings of `iql`, which configs/iql.yaml explains."""

    recipe: ClassVar[str] = "iql"

    optim: IQLOptimizers
    expectile: Annotated[Number, Field(gt=0, lt=1)]
    beta: NonNegative
    max_weight: Annotated[Number, Field(ge=1)]
    min_log_std: Annotated[Number, Field(lt=0)]

    def loss_options(self) -> dict[str, Any]:
        names = ("gamma", "reward_scale", "expectile", "beta", "max_weight")
        return {name: getattr(self, name) for name in names}
