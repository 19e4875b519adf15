"""Settings of SAC and TD3, and of their variants."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from trl_components.errors import InputError
from trl_components.settings.base import (
    Activation,
    Atoms,
    AuxiliarySettings,
    Count,
    CountOrZero,
    HERSettings,
    Members,
    NonNegative,
    Number,
    OptimizerSettings,
    Positive,
    PositiveShare,
    RampSettings,
    Section,
    Settings,
    Widths,
)


def _as_names(value: object) -> object:
    """One name needs no brackets, and a tuple's entries are named by their numbers."""
    if value in ("auto", "all") or not isinstance(value, str | int | list | tuple):
        return value
    names = value if isinstance(value, list | tuple) else [value]
    return [str(name) if type(name) is int else name for name in names]


Inputs = Annotated[
    Annotated[list[str], Field(min_length=1)] | Literal["auto", "all"], BeforeValidator(_as_names)
]


@dataclass(kw_only=True)
class NetworkSettings(Section):
    inputs: Inputs
    hidden: Widths | None
    backbone: Literal["plain", "batch_norm", "residual"]


@dataclass(kw_only=True)
class CriticSettings(NetworkSettings):
    members: Members
    layer_norm: bool
    loss: Literal["l2", "l1", "smooth_l1"]
    head: Literal["scalar", "categorical", "quantile"]
    atoms: Atoms
    v_min: Number | Literal["auto"]
    v_max: Number | Literal["auto"]


@dataclass(kw_only=True)
class ControlSettings(Section):
    every: CountOrZero
    episodes: Count
    keep: Literal["best", "last"]
    charge: bool


@dataclass(kw_only=True)
class ActorCriticOptimizers(Section):
    actor: OptimizerSettings
    critic: OptimizerSettings


@dataclass(kw_only=True)
class ActorCriticSettings(Settings):
    """What SAC and TD3 share."""

    recipe: ClassVar[str] = "actor_critic"

    init_from: str | None
    tau: PositiveShare
    policy_delay: Count
    target_delay: Count | None
    reward_scale: Positive
    bc_weight: NonNegative
    unit_norm: bool
    actor: NetworkSettings
    critic: CriticSettings
    control: ControlSettings
    optim: ActorCriticOptimizers
    auxiliary: AuxiliarySettings

    def loss_options(self) -> dict[str, Any]:
        """The keyword arguments that these settings give to the method's loss."""
        scale, function = self.reward_scale, self.critic.loss
        return {"gamma": self.gamma, "reward_scale": scale, "loss_function": function}

    def target_interval(self) -> int:
        return self.target_delay or self.policy_delay

    def return_bounds(self) -> tuple[float | str, float | str]:
        return self.critic.v_min, self.critic.v_max

    def conditions(self) -> dict[str, tuple[str, bool]]:
        head, played = self.critic.head, ("control.every", self.control.every > 0)
        is_bounded = head == "categorical" or self.normalize_rewards == "bounded"
        support = "critic.head=categorical", is_bounded
        is_shared = self.actor.hidden is None or self.critic.hidden is None
        return {
            **super().conditions(),
            "hidden": ("actor.hidden=null or critic.hidden=null", is_shared),
            **dict.fromkeys(("critic.v_min", "critic.v_max"), support),
            "critic.atoms": ("critic.head=categorical or quantile", head != "scalar"),
            "control.every": ("env.id", self.has_env),
            **dict.fromkeys(("control.episodes", "control.keep", "control.charge"), played),
        }

    def _against_memory(self) -> Iterator[str]:
        yield from super()._against_memory()
        if {self.actor.backbone, self.critic.backbone} != {"plain"}:
            yield "batch norm, whose statistics would count padding. Use the plain backbone"

    def check(self) -> None:
        super().check()
        if self.critic.layer_norm and self.critic.backbone != "plain":
            raise InputError(f"critic.backbone={self.critic.backbone} takes no critic.layer_norm.")
        if self.critic.loss != "l2" and self.critic.head != "scalar":
            raise InputError(f"critic.head={self.critic.head} has its own loss: drop critic.loss.")


@dataclass(kw_only=True)
class AlphaSettings(Section):
    init: Positive
    fixed: bool
    target_entropy: Number | Literal["auto"]
    entropy_multiplier: Number
    choice_entropy: Annotated[NonNegative, Field(lt=1)]
    loss: Literal["log", "linear"]


@dataclass(kw_only=True)
class SACOptimizers(ActorCriticOptimizers):
    alpha: OptimizerSettings


@dataclass(kw_only=True)
class SACSettings(ActorCriticSettings):
    """The settings of `sac`, which configs/sac.yaml explains."""

    recipe: ClassVar[str] = "sac"

    optim: SACOptimizers
    alpha: AlphaSettings
    subset_size: Count | None
    min_log_std: Annotated[Number, Field(lt=2)]
    hold_noise: Annotated[Count, Field(le=10_000)]

    def collector_options(self) -> dict[str, Any]:
        return {"hold_noise": self.hold_noise}

    def conditions(self) -> dict[str, tuple[str, bool]]:
        is_own = self.alpha.fixed or self.init_from is None
        return {
            **super().conditions(),
            "alpha.init": ("alpha.fixed=true or init_from=null", is_own),
        }

    def loss_options(self) -> dict[str, Any]:
        return {
            **ActorCriticSettings.loss_options(self),
            "subset_size": self.subset_size,
            "alpha_init": self.alpha.init,
            "fixed_alpha": self.alpha.fixed,
            "target_entropy": self.alpha.target_entropy,
            "entropy_multiplier": self.alpha.entropy_multiplier,
            "choice_entropy": self.alpha.choice_entropy,
            "alpha_loss": self.alpha.loss,
        }


@dataclass(kw_only=True)
class NoisyActorSettings(ActorCriticSettings):
    """What TD3 adds, in its own recipe and in `continual`."""

    exploration_noise: NonNegative | Annotated[list[NonNegative], Field(min_length=2, max_length=2)]
    policy_noise: NonNegative
    noise_clip: NonNegative
    actor_value: Literal["first", "min", "mean"]
    saturation_penalty: NonNegative

    def loss_options(self) -> dict[str, Any]:
        noise = {"policy_noise": self.policy_noise, "noise_clip": self.noise_clip}
        actor = {"actor_value": self.actor_value, "saturation_penalty": self.saturation_penalty}
        return {**ActorCriticSettings.loss_options(self), **noise, **actor}

    def collector_options(self) -> dict[str, Any]:
        return {"exploration_noise": self.exploration_noise}


@dataclass(kw_only=True)
class TD3Settings(NoisyActorSettings):
    """The settings of `td3`, which configs/td3.yaml explains."""

    recipe: ClassVar[str] = "td3"

    her: HERSettings


@dataclass(kw_only=True)
class TD7Settings(TD3Settings):
    """The settings of `td7`, which configs/td7.yaml explains."""

    recipe: ClassVar[str] = "td7"

    critic_activation: Activation

    def _against_memory(self) -> Iterator[str]:
        yield "td7, whose embeddings are of single states. Use td3"


@dataclass(kw_only=True)
class GoalSACSettings(SACSettings):
    """The settings of `goal_sac`, which configs/goal_sac.yaml explains."""

    recipe: ClassVar[str] = "goal_sac"

    her: HERSettings


@dataclass(kw_only=True)
class DrQV2Settings(ActorCriticSettings):
    """The settings of `drqv2`, which configs/drqv2.yaml explains."""

    recipe: ClassVar[str] = "drqv2"

    noise: RampSettings
    noise_clip: NonNegative
    saturation_penalty: NonNegative

    def loss_options(self) -> dict[str, Any]:
        noise = {"policy_noise": self.noise.start, "noise_clip": self.noise_clip}
        penalty = {"saturation_penalty": self.saturation_penalty}
        return {**ActorCriticSettings.loss_options(self), **noise, **penalty}

    def collector_options(self) -> dict[str, Any]:
        return {"exploration_noise": self.noise.schedule()}
