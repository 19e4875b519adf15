"""Optimisers and the Learner, from settings."""

import dataclasses
import inspect
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torchrl.objectives import HardUpdate, SoftUpdate

from trl_components import objectives, protocols
from trl_components.assembly.auxiliary import with_auxiliary
from trl_components.assembly.devices import learner_device
from trl_components.assembly.init_from import apply_init_from
from trl_components.assembly.playing import schedule_of
from trl_components.errors import InputError, suggest
from trl_components.modules import RainbowNetwork
from trl_components.settings import (
    ActorCriticSettings,
    RainbowSettings,
    SACSettings,
    Settings,
    TD3Settings,
)
from trl_components.settings.base import OptimizerSettings
from trl_components.settings.loading import as_library_sees
from trl_components.settings.usage import unnoted
from trl_components.training import Group, Learner, rate_schedule
from trl_components.training.groups import innermost, split_loss

# LBFGS needs a closure, and SparseAdam sparse gradients.
_OPTIMIZERS = {
    name.lower(): cls
    for name, cls in vars(torch.optim).items()
    if isinstance(cls, type) and name not in ("Optimizer", "LBFGS", "SparseAdam")
}


Updaters = Sequence[protocols.Updater | tuple[protocols.Updater, int]]


def build_learner(
    cfg: Settings,
    loss: nn.Module,
    *,
    target_updaters: Updaters | None = None,
    further_updates: int = 0,
) -> Learner:
    """A `Learner` over any loss, on the learner's device, as the settings describe it.

    It adds the imitation and auxiliary losses that have a weight, applies `init_from`, and makes
    optimisers, schedules and target updaters.

    `loss_actor` trains the actor, `loss_alpha` trains `log_alpha`,
    and `loss_qvalue` the rest. Further losses in `loss.out_keys` train whatever they reach.

    Args:
        target_updaters: in place of those that `tau` or `target_period` give.
        further_updates: how many the recipe makes beyond the run's schedule.
    """
    cfg, total = as_library_sees(cfg), schedule_of(cfg).total_updates + further_updates
    if isinstance(cfg, ActorCriticSettings) and unnoted(cfg).data.source and cfg.bc_weight:
        loss = objectives.ImitationLoss(loss, cfg.bc_weight)
    if isinstance(cfg, ActorCriticSettings | RainbowSettings):
        loss = with_auxiliary(cfg.auxiliary, loss)
    loss.to(learner_device(cfg))
    apply_init_from(cfg, loss)
    groups = {}
    for name, (keys, parameters) in split_loss(loss).items():
        own = _optimizer_settings(cfg, name)
        if "loss_actor" in keys and parameters and not any(p.requires_grad for p in parameters):
            raise InputError(
                "The actor has no trainable parameter. Call requires_grad_(True) on it. To hold it "
                "still for a while, freeze it after the learner is built."
            )
        if any(parameter.requires_grad for parameter in parameters):
            has_delay = name != "critic" and isinstance(cfg, ActorCriticSettings)
            period = cfg.policy_delay if has_delay else 1  # type: ignore[attr-defined]
            groups[name] = _scheduled(cfg, build_group(cfg, own, keys, parameters, period), total)
    updaters = list(
        _target_updaters(cfg, innermost(loss)) if target_updaters is None else target_updaters
    )
    slow_copies = [x for x in loss.modules() if isinstance(x, objectives.BYOLLoss)]
    return Learner(
        loss,
        groups,
        updaters + [SoftUpdate(x, eps=0.999) for x in slow_copies],
        compile=cfg.compile,
        total_updates=total,
        cuda_graphs=cfg.cuda_graphs,
    )


def _optimizer_settings(cfg: Settings, name: str) -> OptimizerSettings:
    usual = OptimizerSettings(name="Adam", lr=None, clip=None, kwargs={})
    return dataclasses.replace(getattr(getattr(cfg, "optim", None), name, usual))


def _target_updaters(cfg: Settings, loss: nn.Module) -> Updaters:
    targets = {name: x for name, x in loss.named_children() if "target" in name}
    known = [name for name in targets if name.startswith("target_") and name.endswith("_params")]
    if copies := [name for name, x in targets.items() if name not in known and [*x.parameters()]]:
        raise InputError(
            f"Nothing would move the loss's {copies[0]}. Make it with BootstrapLoss.add_target, or "
            "pass target_updaters, which may be empty if your own code moves it."
        )
    if not known:
        return []
    if isinstance(cfg, RainbowSettings):
        return [HardUpdate(loss, value_network_update_interval=cfg.target_period)]
    if isinstance(cfg, ActorCriticSettings):
        return [(SoftUpdate(loss, tau=cfg.tau), cfg.target_delay or cfg.policy_delay)]
    raise InputError(
        "This loss has targets, and the settings do not move them. Pass target_updaters."
    )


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
    if cfg.cuda_graphs:  # A graph would freeze a plain number.
        for options in (group.optimizer.defaults, *group.optimizer.param_groups):
            options["lr"] = torch.tensor(options["lr"], device=learner_device(cfg))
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


def build_sac(cfg: SACSettings, actor: nn.Module, critics: nn.Module) -> Learner:
    """`build_learner` over the `SACLoss` that the settings describe."""
    return build_learner(cfg, objectives.SACLoss(actor, critics, **SACSettings.loss_options(cfg)))


def build_td3(cfg: TD3Settings, actor: nn.Module, critics: nn.Module) -> Learner:
    """`build_learner` over the `TD3Loss` that the settings describe."""
    return build_learner(cfg, objectives.TD3Loss(actor, critics, **TD3Settings.loss_options(cfg)))


def build_rainbow(cfg: RainbowSettings, network: RainbowNetwork) -> Learner:
    """`build_learner` over `RainbowLoss`."""
    return build_learner(cfg, objectives.RainbowLoss(network, gamma=cfg.gamma))
