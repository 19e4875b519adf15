"""Settings and wiring of SAC and TD3."""

from typing import Any, ClassVar, Literal

from gymnasium import spaces
from pydantic.dataclasses import dataclass
from torch import nn
from torchrl.objectives import SoftUpdate

from trl_components import distributed
from trl_components.assembly import settings as types
from trl_components.assembly.auxiliary import AuxiliarySettings, with_auxiliary
from trl_components.assembly.devices import learner_device
from trl_components.assembly.encoders import build_encoder
from trl_components.assembly.optimizers import build_group, build_learner
from trl_components.assembly.parts import scorer
from trl_components.assembly.settings import RULES, OptimizerSettings, Settings
from trl_components.assembly.warm_start import warm_start
from trl_components.errors import InputError
from trl_components.modules import CriticEnsemble
from trl_components.objectives import FinetuneLoss, SACLoss, TD3Loss
from trl_components.training import ControlRollouts, Learner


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
    init_from: str | None
    tau: types.PositiveShare
    policy_delay: types.Count
    target_delay: types.Count | None
    reward_scale: types.Positive
    critic: CriticSettings
    control: ControlSettings
    optim: ActorCriticOptimizers
    auxiliary: AuxiliarySettings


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
class HERSettings:
    strategy: Literal["future", "final", "episode", "none"]
    probability: types.Share
    ends_on_success: bool | Literal["auto"]
    info_keys: list[str]


@dataclass(config=RULES)
class TD3Settings(ActorCriticSettings):
    recipe: ClassVar[str] = "td3"

    exploration_noise: types.NonNegative
    policy_noise: types.NonNegative
    noise_clip: types.NonNegative
    actor_value: Literal["first", "min", "mean"]
    her: HERSettings


def build_networks(
    cfg: ActorCriticSettings, actor_class: type, observation_space: Any, action_space: Any
) -> tuple[Any, CriticEnsemble]:
    """An actor and critics on the learner's device."""
    if not isinstance(action_space, spaces.Box):
        fits = " Use the rainbow recipe." if isinstance(action_space, spaces.Discrete) else ""
        raise InputError(
            f"{cfg.recipe} needs continuous actions, and {cfg.env.id} has {action_space}.{fits}"
        )
    encoder = build_encoder(cfg, observation_space)
    actor = actor_class(encoder, action_space, hidden=cfg.hidden)
    critics = CriticEnsemble(
        encoder.sibling(),
        action_space,
        members=cfg.critic.members,
        hidden=cfg.hidden,
        layer_norm=cfg.critic.layer_norm,
    )
    return actor.to(learner_device(cfg)), critics.to(learner_device(cfg))


def build_sac(cfg: SACSettings, actor: nn.Module, critics: nn.Module) -> Learner:
    """A `Learner` over `SACLoss`, and any auxiliary losses that have a weight."""
    return actor_critic_learner(cfg, sac_loss(cfg, actor, critics))


def build_td3(cfg: TD3Settings, actor: nn.Module, critics: nn.Module) -> Learner:
    """A `Learner` over `TD3Loss`, and any auxiliary losses that have a weight."""
    return actor_critic_learner(cfg, td3_loss(cfg, actor, critics))


def sac_loss(cfg: Any, actor: nn.Module, critics: nn.Module) -> SACLoss:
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
    return _warmed(cfg, loss)


def td3_loss(cfg: Any, actor: nn.Module, critics: nn.Module) -> TD3Loss:
    loss = TD3Loss(
        actor,
        critics,
        policy_noise=cfg.policy_noise,
        noise_clip=cfg.noise_clip,
        actor_value=cfg.actor_value,
        **_common_options(cfg),
    )
    return _warmed(cfg, loss)


def _warmed(cfg: ActorCriticSettings, loss: Any) -> Any:
    if cfg.init_from is not None and not cfg.has_checkpoint:
        warm_start(cfg.init_from, loss)
    return loss


def _common_options(cfg: ActorCriticSettings) -> dict[str, Any]:
    return {"gamma": cfg.gamma, "reward_scale": cfg.reward_scale, "loss_function": cfg.critic.loss}


def actor_critic_learner(
    cfg: Any, main: SACLoss | TD3Loss, anchored: FinetuneLoss | None = None
) -> Learner:
    """New optimisers for `main`, or for `anchored`, which wraps it. Targets restart as copies."""
    actor, critics = main.actor_network, main.qvalue_network
    encoder, action_space = getattr(critics, "encoder", None), getattr(actor, "action_space", None)
    loss, keys, heads, updaters = with_auxiliary(
        cfg.auxiliary, anchored or main, encoder, action_space
    )
    shared, delay = set(critics.parameters()), cfg.policy_delay
    own = [parameter for parameter in actor.parameters() if parameter not in shared]
    # A trunk that the actor shares is the critics' to train, so its anchor goes to them.
    anchor = ["loss_anchor"] if anchored else []
    keys += anchor if shared & set(actor.parameters()) else []
    groups = {
        "critic": build_group(
            cfg, cfg.optim.critic, ["loss_qvalue", *keys], [*critics.parameters(), *heads]
        ),
        "actor": build_group(cfg, cfg.optim.actor, ["loss_actor", *anchor], own, delay),
    }
    if isinstance(main, SACLoss) and main.log_alpha.requires_grad:
        groups["alpha"] = build_group(cfg, cfg.optim.alpha, "loss_alpha", [main.log_alpha], delay)
    target = (SoftUpdate(main, tau=cfg.tau), cfg.target_delay or delay)
    return build_learner(cfg, loss, groups, [target, *updaters])


def build_control(
    cfg: ActorCriticSettings, actor: nn.Module, learner: Learner, **options: Any
) -> ControlRollouts | None:
    """Control rollouts of `actor`, or None if they are off. `options` go to `evaluate`."""
    if not cfg.control.every:
        return None
    score = scorer(cfg, "control", episodes=cfg.control.episodes, **options)
    return ControlRollouts(
        learner.loss,
        lambda: distributed.on_first(lambda: score(actor)),
        every=cfg.control.every,
        keep_best=cfg.control.keep == "best",
        charge=cfg.control.charge,
    )
