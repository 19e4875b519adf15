"""Optimisers and the Learner, from settings."""

import dataclasses
import inspect
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trl_components import objectives
from trl_components.assembly.auxiliary import with_auxiliary
from trl_components.assembly.devices import learner_device
from trl_components.assembly.init_from import take_networks
from trl_components.assembly.playing import schedule_of
from trl_components.errors import InputError, suggest
from trl_components.settings import Settings
from trl_components.settings.base import AuxiliarySettings, OptimizerSettings
from trl_components.settings.section import group_of
from trl_components.settings.usage import unnoted
from trl_components.training import Group, Learner, Roles, Target, rate_schedule, roles_of
from trl_components.training.convention import mark_targets_as_moved
from trl_components.training.learner import Updaters
from trl_components.training.targets import Following, copy_to

# LBFGS needs a closure, and SparseAdam sparse gradients.
_OPTIMIZERS = {
    name.lower(): cls
    for name, cls in vars(torch.optim).items()
    if isinstance(cls, type) and name not in ("Optimizer", "LBFGS", "SparseAdam")
}


def build_learner(
    cfg: Settings,
    loss: nn.Module,
    *,
    target_updaters: Updaters | None = None,
    further_updates: int = 0,
) -> Learner:
    """A `Learner` over any loss, on the learner's device, as the settings describe it.

    It adds the imitation and auxiliary losses that have a weight, applies `init_from`, and makes
    the optimisers, schedules and target updaters that the loss's roles call for.

    Args:
        target_updaters: in place of those that `tau` or `target_period` give.
        further_updates: how many the recipe makes beyond the run's schedule.
    """
    total = schedule_of(cfg).total_updates + further_updates
    if unnoted(cfg).data.source and (weight := getattr(cfg, "bc_weight", 0)):
        loss = objectives.ImitationLoss(loss, weight)
    if (auxiliary := group_of(cfg, AuxiliarySettings)) is not None:
        loss = with_auxiliary(auxiliary, loss)
    loss.to(learner_device(cfg))
    take_networks(cfg, loss)
    roles, groups = roles_of(loss), {}
    _check_trained(loss, roles)
    scheduled = _on_schedule(cfg, list(roles.parts))
    for name, part in roles.parts.items():
        own = _optimizer_settings(cfg, name)
        if any(parameter.requires_grad for parameter in part.parameters):
            period = getattr(cfg, part.period, 1) if part.period == "policy_delay" else part.period
            group = build_group(cfg, own, part.loss_keys, part.parameters, int(period))
            groups[name] = _scheduled(cfg, group, total) if name in scheduled else group
    usual = _usual_updaters(cfg, loss) if target_updaters is None else target_updaters
    own_rates = dict.fromkeys(target.tau for target in roles.targets if target.tau is not None)
    return Learner(
        loss,
        groups,
        [*usual, *(_following(loss, tau, tau) for tau in own_rates)],
        compile=cfg.compile,
        total_updates=total,
        cuda_graphs=cfg.cuda_graphs,
        precision=cfg.precision,
    )


def _check_trained(loss: nn.Module, roles: Roles) -> None:
    listed = {p for part in roles.parts.values() for p in part.parameters}
    listed |= roles.followers
    if left := [name for name, p in loss.named_parameters() if p.requires_grad and p not in listed]:
        raise InputError(f"No part in the loss's roles has {left[0]}. List it, or freeze it.")
    if roles.actors_own and not any(parameter.requires_grad for parameter in roles.actors_own):
        raise InputError(
            "The actor has no trainable parameter. Call requires_grad_(True) on it. To hold it "
            "still for a while, freeze it after the learner is built."
        )


def _optimizer_settings(cfg: Settings, name: str) -> OptimizerSettings:
    usual = OptimizerSettings(name="Adam", lr=None, clip=None, kwargs={})
    return dataclasses.replace(getattr(getattr(cfg, "optim", None), name, usual))


def _usual_updaters(cfg: Settings, loss: nn.Module) -> Updaters:
    """For the targets that have no rate of their own."""
    roles = roles_of(loss)
    if roles.updater is not None:
        copy_to(roles.targets)
        return [(roles.updater, cfg.target_interval())]
    unknown = [target.copy for target in roles.targets if target.network is None]
    if names := [name for name, layer in loss.named_modules() if layer in unknown]:
        raise InputError(
            f"Nothing would move the loss's {names[0]}. Make it with BootstrapLoss.add_target, "
            "list it in the loss's roles, or pass target_updaters, which may be empty if your own "
            "code moves it."
        )
    if all(target.tau is not None for target in roles.targets):
        return []
    if (tau := cfg.target_rate()) is None:
        raise InputError(
            "This loss has targets, and the settings do not move them. Add a setting tau or "
            "target_period, or pass target_updaters."
        )
    return [(_following(loss, None, tau), cfg.target_interval())]


def _following(loss: nn.Module, declared: float | None, tau: float) -> Following:
    """It moves the targets whose own rate is `declared`. They start as copies."""

    def targets() -> list[Target]:
        return [target for target in roles_of(loss).targets if target.tau == declared]

    mark_targets_as_moved(loss)
    copy_to(targets())
    return Following(targets, tau)


def _on_schedule(cfg: Settings, parts: list[str]) -> list[str]:
    if (names := cfg.lr_schedule.optimizers) == "all":
        return parts
    if unknown := [name for name in names if name not in parts]:
        raise InputError(f"lr_schedule.optimizers names {unknown[0]!r}, and there are {parts}.")
    return names


def _scheduled(cfg: Settings, group: Group, total_updates: int) -> Group:
    rates = cfg.lr_schedule
    kind, warmup, final = rates.kind, rates.warmup_updates, rates.final
    updates = rates.updates or max(1, total_updates)
    if kind == "constant" and not warmup:
        return group
    if kind != "constant" and warmup >= updates:
        raise InputError(f"lr_schedule.warmup_updates must be below its {updates} updates.")
    period = 1 if rates.own_steps else group.period
    steps = max(updates // period, warmup // period + 1)
    scheduler = rate_schedule(
        group.optimizer, kind, steps=steps, warmup=warmup // period, final=final
    )
    return dataclasses.replace(group, scheduler=scheduler)


def build_group(
    cfg: Settings,
    settings: OptimizerSettings,
    loss_keys: str | Sequence[str],
    parameters: Iterable[Tensor],
    period: int = 1,
) -> Group:
    cls = _OPTIMIZERS.get(settings.name.lower().removeprefix("torch.optim."))
    if cls is None:
        hint = suggest(settings.name, (known.__name__ for known in _OPTIMIZERS.values()))
        raise InputError(f"{settings.name!r} is not a usable class of torch.optim.{hint}")
    usual_rate = cfg.lr
    options: dict[str, Any] = {"lr": settings.lr or usual_rate}
    if cls in (torch.optim.Adam, torch.optim.AdamW) and "foreach" not in settings.kwargs:
        options["fused"] = True
    if cfg.cuda_graphs and "capturable" in inspect.signature(cls).parameters:
        options["capturable"] = True
    try:
        optimizer = cls(list(parameters), **{**options, **settings.kwargs})
    except (TypeError, ValueError) as error:
        raise InputError(f"{cls.__name__} cannot take {settings.kwargs}: {error}") from error
    return Group(loss_keys, optimizer, period=period, clip=settings.clip)
