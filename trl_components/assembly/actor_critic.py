"""Settings and wiring of SAC and TD3."""

from typing import Any, ClassVar, Literal

from gymnasium import spaces
from pydantic.dataclasses import dataclass
from torch import nn
from torchrl.objectives import SoftUpdate

from trl_components.assembly import settings as types
from trl_components.assembly.devices import learner_device
from trl_components.assembly.optimizers import build_group, build_learner
from trl_components.assembly.parts import scorer
from trl_components.assembly.settings import RULES, OptimizerSettings, Settings
from trl_components.errors import InputError
from trl_components.modules import CriticEnsemble
from trl_components.objectives import SACLoss, TD3Loss
from trl_components.training import ControlRollouts, Group, Learner, distributed


@dataclass(config=RULES)
class CriticSettings:
    members: types.Count
    layer_norm: bool
    loss: Literal["l2", "l1", "smooth_l1"]


@dataclass(config=RULES)
class ControlSettings:
    every: types.CountOrZero
    episodes: types.Count
    keep: Literal["best", "last"]
    charge: bool


@dataclass(config=RULES)
class ActorCriticOptimizers:
    actor: OptimizerSettings
    critic: OptimizerSettings


@dataclass(config=RULES)
class ActorCriticSettings(Settings):
    tau: types.PositiveShare
    policy_delay: types.Count
    target_delay: types.Count | None
    reward_scale: types.Positive
    critic: CriticSettings
    control: ControlSettings
    optim: ActorCriticOptimizers


@dataclass(config=RULES)
class AlphaSettings:
    init: types.Positive
    fixed: bool
    target_entropy: types.Number | Literal["auto"]
    entropy_multiplier: types.Number
    loss: Literal["log", "linear"]


@dataclass(config=RULES)
class SACOptimizers(ActorCriticOptimizers):
    alpha: OptimizerSettings


@dataclass(config=RULES)
class SACSettings(ActorCriticSettings):
    recipe: ClassVar[str] = "sac"

    optim: SACOptimizers
    alpha: AlphaSettings
    subset_size: types.Count | None


@dataclass(config=RULES)
class TD3Settings(ActorCriticSettings):
    recipe: ClassVar[str] = "td3"

    exploration_noise: types.NonNegative
    policy_noise: types.NonNegative
    noise_clip: types.NonNegative
    actor_value: Literal["first", "min", "mean"]


def build_networks(
    cfg: ActorCriticSettings, actor_class: type, observation_space: Any, action_space: Any
) -> tuple[Any, CriticEnsemble]:
    """An actor and critics on the learner's device."""
    if not isinstance(action_space, spaces.Box):
        fits = " Use the rainbow recipe." if isinstance(action_space, spaces.Discrete) else ""
        raise InputError(
            f"{cfg.recipe} needs continuous actions, and {cfg.env.id} has {action_space}.{fits}"
        )
    actor = actor_class(observation_space, action_space, hidden=cfg.hidden)
    critics = CriticEnsemble(
        observation_space,
        action_space,
        members=cfg.critic.members,
        hidden=cfg.hidden,
        layer_norm=cfg.critic.layer_norm,
    )
    return actor.to(learner_device(cfg)), critics.to(learner_device(cfg))


def build_sac(cfg: SACSettings, actor: nn.Module, critics: nn.Module) -> Learner:
    """A `Learner` over `SACLoss`, which is its `loss`."""
    loss = SACLoss(
        actor,
        critics,
        subset_size=cfg.subset_size,
        alpha_init=cfg.alpha.init,
        fixed_alpha=cfg.alpha.fixed,
        target_entropy=cfg.alpha.target_entropy,
        entropy_multiplier=cfg.alpha.entropy_multiplier,
        alpha_loss=cfg.alpha.loss,
        **_common_options(cfg),
    )
    groups = _groups(cfg, loss)
    if not cfg.alpha.fixed:
        temperature = [loss.log_alpha]
        groups["alpha"] = build_group(
            cfg, cfg.optim.alpha, "loss_alpha", temperature, cfg.policy_delay
        )
    return build_learner(cfg, loss, groups, [_target_updater(cfg, loss)])


def build_td3(cfg: TD3Settings, actor: nn.Module, critics: nn.Module) -> Learner:
    """A `Learner` over `TD3Loss`, which is its `loss`."""
    loss = TD3Loss(
        actor,
        critics,
        policy_noise=cfg.policy_noise,
        noise_clip=cfg.noise_clip,
        actor_value=cfg.actor_value,
        **_common_options(cfg),
    )
    return build_learner(cfg, loss, _groups(cfg, loss), [_target_updater(cfg, loss)])


def _common_options(cfg: ActorCriticSettings) -> dict[str, Any]:
    return {"gamma": cfg.gamma, "reward_scale": cfg.reward_scale, "loss_function": cfg.critic.loss}


def _groups(cfg: ActorCriticSettings, loss: SACLoss | TD3Loss) -> dict[str, Group]:
    critic = list(loss.qvalue_network.parameters())
    shared = set(critic)
    actor = [parameter for parameter in loss.actor_network.parameters() if parameter not in shared]
    return {
        "critic": build_group(cfg, cfg.optim.critic, "loss_qvalue", critic),
        "actor": build_group(cfg, cfg.optim.actor, "loss_actor", actor, cfg.policy_delay),
    }


def _target_updater(cfg: ActorCriticSettings, loss: SACLoss | TD3Loss) -> tuple[SoftUpdate, int]:
    return SoftUpdate(loss, tau=cfg.tau), cfg.target_delay or cfg.policy_delay


def build_control(cfg: ActorCriticSettings, loss: Any, **options: Any) -> ControlRollouts | None:
    """Control rollouts of the loss's actor, or None if they are off. `options` go to `evaluate`."""
    if not cfg.control.every:
        return None
    score = scorer(cfg, "control", episodes=cfg.control.episodes, **options)
    return ControlRollouts(
        loss,
        lambda: distributed.on_first(lambda: score(loss.actor_network)),
        every=cfg.control.every,
        keep_best=cfg.control.keep == "best",
        charge=cfg.control.charge,
    )
