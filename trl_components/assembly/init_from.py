"""The `init_from` setting."""

import weakref

from torch import nn

from trl_components.runs.policies.saving import interface_of
from trl_components.runs.warm_start import check_spaces, warm_start
from trl_components.settings import ActorCriticSettings, Settings
from trl_components.training.groups import actor_of, innermost

_started: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def init_from(cfg: Settings) -> str | None:
    """The run to start from, unless this one resumes and has its own weights."""
    folder = cfg.init_from if isinstance(cfg, ActorCriticSettings) else None
    return None if cfg.has_checkpoint else folder


def apply_init_from(cfg: Settings, loss: nn.Module) -> None:
    """Only once for a loss, so that new optimisers do not undo its training."""
    if (folder := init_from(cfg)) is not None and innermost(loss) not in _started:
        actor = getattr(innermost(loss), actor_of(innermost(loss)) or "", None)
        if actor is not None and (own := interface_of(actor)) is not None:
            check_spaces(folder, own)
        warm_start(folder, loss)
    _started.add(innermost(loss))
