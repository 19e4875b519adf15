"""Optimisers and the Learner, from settings."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trl_components.assembly.parts import schedule_of
from trl_components.assembly.settings import OptimizerSettings, Settings
from trl_components.errors import InputError, suggest
from trl_components.training import Group, Learner

# LBFGS needs a closure, and SparseAdam sparse gradients.
_OPTIMIZERS = {
    name.lower(): cls
    for name, cls in vars(torch.optim).items()
    if isinstance(cls, type) and name not in ("Optimizer", "LBFGS", "SparseAdam")
}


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
    options: dict[str, Any] = {"lr": settings.lr or cfg.lr}
    if cls in (torch.optim.Adam, torch.optim.AdamW) and "foreach" not in settings.kwargs:
        options["fused"] = True
    if cfg.cuda_graphs and "capturable" in inspect.signature(cls).parameters:
        options["capturable"] = True
    try:
        optimizer = cls(list(parameters), **{**options, **settings.kwargs})
    except (TypeError, ValueError) as error:
        raise InputError(f"{cls.__name__} cannot take {settings.kwargs}: {error}") from error
    return Group(loss_keys, optimizer, period=period, clip=settings.clip)


def build_learner(
    cfg: Settings, loss: nn.Module, groups: Mapping[str, Group], target_updaters: Sequence[Any] = ()
) -> Learner:
    schedule = schedule_of(cfg)
    return Learner(
        loss,
        groups,
        target_updaters,
        compile=cfg.compile,
        total_updates=schedule.updates_by(schedule.total_frames),
        cuda_graphs=cfg.cuda_graphs,
    )
