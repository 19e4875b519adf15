"""The dynamics model of model-based SAC, and its fitting, from settings."""

import dataclasses
from copy import deepcopy

import numpy as np
import torch
from gymnasium import spaces
from torch import nn

from trl_components.assembly.devices import learner_device
from trl_components.assembly.envs import glimpse
from trl_components.assembly.learners import build_group
from trl_components.assembly.replay import replay_place
from trl_components.data import ReplayBuffer, ReplayStorage
from trl_components.data.storage.sizing import check_replay_fits
from trl_components.envs.statistics.normalizers import Normalizers
from trl_components.envs.statistics.records import in_words, names_of
from trl_components.errors import InputError
from trl_components.methods.model_based.fitting import ModelFitter
from trl_components.methods.model_based.imagination import ModelCollector
from trl_components.methods.model_based.settings import VAMLSettings
from trl_components.methods.model_based.termination import (
    OwnRule,
    checked_rule,
    never,
    termination_rule,
)
from trl_components.modules import DynamicsModel
from trl_components.objectives import CriticValues, LikelihoodLoss, VAMLLoss
from trl_components.objectives.actor_critic import ActorCriticLoss
from trl_components.process import importing
from trl_components.training import Learner


def build_imagination(
    cfg: VAMLSettings, actor: nn.Module, observation_space: spaces.Space, action_space: spaces.Space
) -> tuple[ModelCollector, ReplayBuffer]:
    """A collector with a new dynamics model, and the buffer for what it imagines."""
    if not isinstance(observation_space, spaces.Box) or len(observation_space.shape) != 1:
        raise InputError(f"vaml needs flat vectors, not {observation_space}. Use the sac recipe.")
    rule, rollout = _termination(cfg), dataclasses.replace(cfg.rollout)
    if rule is not None:  # Now, and not after the warm-up.
        (space := deepcopy(observation_space)).seed(0)
        examples = torch.from_numpy(np.array([space.sample() for _ in range(16)], np.float32))
        checked_rule(rule, examples, f"model.termination={cfg.model.termination}")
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


def _termination(cfg: VAMLSettings) -> OwnRule | None:
    choice = cfg.model.termination
    if choice == "auto":
        # Arguments can change what is observed, and when an episode ends.
        is_standard = not (cfg.env.kwargs.keys() - {"max_episode_steps"} or cfg.env.wrappers)
        return termination_rule(cfg.env.id or "") if is_standard else None
    if choice in ("never", "learned"):
        return never if choice == "never" else None
    with glimpse(cfg) as env:
        scaling = names_of(Normalizers(env).statistics(), "observations")
    if scaling and not cfg.has_checkpoint:
        raise InputError(
            f"model.termination={choice} would be given observations as {in_words(scaling)} scales "
            "them. Use normalize=true in its place, or model.termination=learned."
        )
    try:
        return importing.resolve(choice)  # type: ignore[return-value]
    except importing.NotFoundError as error:
        raise InputError(
            f"Cannot use model.termination={choice}: it should be auto, never, learned or "
            f"module:function. ({error})"
        ) from error


def build_fitters(
    cfg: VAMLSettings, model: DynamicsModel, actor_critic_loss: ActorCriticLoss
) -> tuple[ModelFitter, ModelFitter]:
    """The fitter for while the critics are young, which is plain likelihood, and the one after."""
    settings, fits = dataclasses.replace(cfg.model), cfg.total_steps // cfg.model.fit_every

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
                precision=cfg.precision,
            ),
            batch_size=settings.batch_size,
            patience=settings.patience,
            max_epochs=settings.max_epochs,
            elites=settings.elites,
        )

    reward_weight = cfg.model_reward_weight()
    plain = LikelihoodLoss(model, reward_weight=reward_weight)
    if settings.loss == "likelihood":
        return (fitter(plain, fits),) * 2
    aware = VAMLLoss(
        model,
        CriticValues(actor_critic_loss, settings.critics),
        mode=settings.loss,
        clip_quantile=settings.clip_quantile,
        reward_weight=reward_weight,
        likelihood_weight=settings.likelihood_weight,
        weight_floor=settings.weight_floor,
    )
    return fitter(plain, settings.likelihood_steps // settings.fit_every), fitter(aware, fits)
