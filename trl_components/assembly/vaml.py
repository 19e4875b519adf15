"""Settings and wiring of model-based SAC."""

import functools
import pkgutil
from collections.abc import Callable
from typing import Any, ClassVar, Literal

import gymnasium as gym
from gymnasium import spaces
from pydantic.dataclasses import dataclass

from trl_components.assembly import settings as types
from trl_components.assembly.actor_critic import SACOptimizers, SACSettings
from trl_components.assembly.devices import check_replay_fits, learner_device
from trl_components.assembly.optimizers import build_group
from trl_components.assembly.replay import replay_place
from trl_components.assembly.settings import RULES, OptimizerSettings
from trl_components.collectors import ModelCollector
from trl_components.data import ReplayBuffer, ReplayStorage
from trl_components.envs import Distractors, termination_rule
from trl_components.envs.termination import never
from trl_components.errors import InputError
from trl_components.modules import DynamicsModel
from trl_components.objectives import CriticValues, LikelihoodLoss, VAMLLoss
from trl_components.training import Learner, ModelFitter


@dataclass(config=RULES)
class ModelSettings:
    loss: Literal["vagram", "first_order", "weighted_nll", "mean_gradient", "likelihood"]
    likelihood_steps: types.CountOrZero
    critics: Literal["both", "online", "target"]
    clip_quantile: types.PositiveShare | None
    reward_weight: types.NonNegative
    likelihood_weight: types.NonNegative
    weight_floor: types.NonNegative
    head: Literal["mixture", "gaussian", "deterministic"]
    components: types.Count
    hidden: list[types.Count]
    members: types.Count
    elites: types.Count
    termination: str
    fit_every: types.Count
    batch_size: types.Count
    patience: types.Count
    max_epochs: types.Count


@dataclass(config=RULES)
class RolloutSettings:
    per_step: types.Count
    length: types.Count
    final_length: types.Count | None
    length_steps: tuple[types.CountOrZero, types.CountOrZero]
    keep_steps: types.Count
    real_share: types.Share
    ramp_steps: types.CountOrZero


@dataclass(config=RULES)
class VAMLOptimizers(SACOptimizers):
    model: OptimizerSettings


@dataclass(config=RULES)
class VAMLSettings(SACSettings):
    recipe: ClassVar[str] = "vaml"

    optim: VAMLOptimizers
    distractors: types.CountOrZero
    model: ModelSettings
    rollout: RolloutSettings

    def env_factory(self, task: int | None = None) -> Callable[..., gym.Env]:
        make = super().env_factory()
        return functools.partial(_distracted, make, self.distractors) if self.distractors else make

    def check(self) -> None:
        super().check()
        if self.replay.n_step > 1 or self.replay.prioritized:
            raise InputError(
                "vaml takes neither replay.n_step nor replay.prioritized: its model learns from "
                "one-step transitions, and imagined rows have no priorities to compare with."
            )
        if self.warmup_steps < 2:
            raise InputError("vaml needs warmup_steps of at least 2, for its first model.")

    def real_share_at(self, step: int) -> float:
        """It falls from 1 over `rollout.ramp_steps` steps after warm-up."""
        ramp = self.rollout.ramp_steps
        progress = min(1.0, max(0, step - self.warmup_steps) / ramp) if ramp else 1.0
        return 1 - (1 - self.rollout.real_share) * progress


def _distracted(make: Callable[..., gym.Env], count: int, **options: Any) -> gym.Env:
    return Distractors(make(**options), count)


def build_imagination(
    cfg: VAMLSettings, actor: Any, observation_space: Any, action_space: Any
) -> tuple[ModelCollector, ReplayBuffer]:
    """A collector with a new dynamics model, and the buffer for what it imagines."""
    if not isinstance(observation_space, spaces.Box) or len(observation_space.shape) != 1:
        raise InputError(f"vaml needs flat vectors, not {observation_space}. Use the sac recipe.")
    rule, rollout = _termination(cfg), cfg.rollout
    model = DynamicsModel(
        observation_space,
        action_space,
        head=cfg.model.head,
        members=cfg.model.members,
        hidden=cfg.model.hidden,
        components=cfg.model.components,
        learn_termination=rule is None,
    ).to(learner_device(cfg))
    lengths = rollout.length, rollout.final_length or rollout.length
    collector = ModelCollector(
        model, actor, terminated=rule, length=(*lengths, *rollout.length_steps)
    )
    capacity, (device, scratch_dir) = (
        rollout.per_step * rollout.keep_steps * max(lengths),
        replay_place(cfg),
    )
    row_bytes = 8 * observation_space.shape[0] + 4 * model.scale.size + 15
    check_replay_fits(capacity * row_bytes, device, scratch_dir, "rollout.keep_steps")
    return collector, ReplayBuffer(ReplayStorage(capacity, device=device, scratch_dir=scratch_dir))


def _termination(cfg: VAMLSettings) -> Callable | None:
    choice = cfg.model.termination
    if choice == "auto":
        # Arguments can change what is observed, and when an episode ends.
        is_standard = not cfg.env.kwargs.keys() - {"max_episode_steps"}
        return termination_rule(cfg.env.id) if is_standard else None
    if choice in ("never", "learned"):
        return never if choice == "never" else None
    try:
        return pkgutil.resolve_name(choice)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"Cannot use model.termination={choice}: it should be auto, never, learned or "
            f"module:function. ({error})"
        ) from error


def build_fitters(
    cfg: VAMLSettings, model: DynamicsModel, actor_critic_loss: Any
) -> tuple[ModelFitter, ModelFitter]:
    """The fitter for while the critics are young, which is plain likelihood, and the one after."""
    settings, fits = cfg.model, cfg.total_steps // cfg.model.fit_every

    def fitter(loss: LikelihoodLoss, fits: int) -> ModelFitter:
        # About ten epochs a fit, over half of the final data.
        updates = fits * 10 * fits * settings.fit_every // 2 // settings.batch_size
        groups = {"model": build_group(cfg, cfg.optim.model, "loss_model", model.parameters())}
        return ModelFitter(
            Learner(
                loss,
                groups,
                compile=cfg.compile,
                total_updates=updates,
                cuda_graphs=cfg.cuda_graphs,
            ),
            batch_size=settings.batch_size,
            patience=settings.patience,
            max_epochs=settings.max_epochs,
            elites=settings.elites,
        )

    plain = LikelihoodLoss(model, reward_weight=settings.reward_weight)
    if settings.loss == "likelihood":
        return (fitter(plain, fits),) * 2
    aware = VAMLLoss(
        model,
        CriticValues(actor_critic_loss, settings.critics),
        mode=settings.loss,
        clip_quantile=settings.clip_quantile,
        reward_weight=settings.reward_weight,
        likelihood_weight=settings.likelihood_weight,
        weight_floor=settings.weight_floor,
    )
    return fitter(plain, settings.likelihood_steps // settings.fit_every), fitter(aware, fits)
