"""Which losses train which parameters."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from trl_components import protocols
from trl_components.errors import InputError

OTHER_LOSSES = "*"


@dataclass(frozen=True)
class Group:
    """The parameters of one optimiser, and the losses that train them.

    Args:
        loss_keys: the outputs of the loss to add up. Their gradient reaches only this group.
            "*" stands for each output that starts with `loss` and that no group names.
        optimizer: any torch optimiser that steps without a closure.
        period: step at every `period`-th update.
        clip: the largest gradient norm.
        scheduler: any torch scheduler of `optimizer`. It steps after each of the optimiser's
            steps, and is saved with it. `ReduceLROnPlateau` is given the group's loss.
    """

    loss_keys: str | Sequence[str]
    optimizer: torch.optim.Optimizer
    _: KW_ONLY
    period: int = 1
    clip: float | None = None
    scheduler: LRScheduler | None = None

    def __post_init__(self) -> None:
        if self.period < 1:
            raise InputError(f"period must be at least 1, not {self.period}.")
        if self.clip is not None and self.clip <= 0:
            raise InputError(f"clip must be positive, not {self.clip}.")
        if not self.parameters:
            raise InputError(f"The optimiser for {self.label} has no trainable parameter.")
        if self.scheduler is not None and self.scheduler.optimizer is not self.optimizer:
            raise InputError(f"The scheduler for {self.label} belongs to another optimiser.")

    @property
    def parameters(self) -> list[Tensor]:
        return [p for g in self.optimizer.param_groups for p in g["params"] if p.requires_grad]

    @property
    def keys(self) -> list[str]:
        return [self.loss_keys] if isinstance(self.loss_keys, str) else list(self.loss_keys)

    @property
    def label(self) -> str:
        return " + ".join(key for key in self.keys if key != OTHER_LOSSES) or "The loss"


class Part(NamedTuple):
    """What a `Group` is made of, before it has an optimiser."""

    loss_keys: list[str]
    parameters: list[Tensor]


def innermost(loss: nn.Module) -> nn.Module:
    """The loss inside wrappers that hold it as `main`, such as `CombinedLoss`."""
    inner = loss._modules.get("main")
    return innermost(inner) if inner is not None and hasattr(inner, "tensor_keys") else loss


def actor_of(loss: nn.Module) -> str | None:
    """The name of a loss's actor: `actor_network`, or else its one child that acts and trains."""
    acting = [
        name
        for name, child in loss.named_children()
        if isinstance(child, protocols.Actor) and "action" in child.out_keys
    ]
    trained = [name for name, _ in _trained_children(loss) if name in acting]
    return _one(loss, "actor_network", trained or acting)


def critics_of(loss: nn.Module) -> str | None:
    """The name of a loss's critics: `qvalue_network`, or its one trained child that is some."""
    found = [name for name, x in _trained_children(loss) if isinstance(x, protocols.Critic)]
    return _one(loss, "qvalue_network", found)


def _trained_children(loss: nn.Module) -> list[tuple[str, nn.Module]]:
    children = loss.named_children()
    return [(name, x) for name, x in children if any(p.requires_grad for p in x.parameters())]


def _one(loss: nn.Module, usual: str, candidates: list[str]) -> str | None:
    if hasattr(loss, usual):
        return usual
    return candidates[0] if len(candidates) == 1 else None


def split_loss(loss: nn.Module) -> dict[str, Part]:
    """Share a loss's parameters and outputs out among a critic, an actor and a temperature.

    `loss_actor` trains the actor, `loss_alpha` trains `log_alpha`, and `loss_qvalue` all the rest,
    with whatever the actor shares with the critics. Any other loss trains all that it reaches,
    but for the temperature. A loss without an actor, or with nothing else, is one part, "critic".
    """
    main, declared = innermost(loss), getattr(loss, "out_keys", None)
    keys = [key for key in declared or () if isinstance(key, str) and key.startswith("loss")]
    keys = [key for key in keys if key != "loss" or len(keys) == 1]
    actor, critics = actor_of(main), critics_of(main)
    # TorchRL's version of this method has no way to list a shared parameter under both names.
    named = list(nn.Module.named_parameters(main, remove_duplicate=False))

    def under(*children: str) -> dict[Tensor, None]:
        # TorchRL's own losses keep the parameters of `x` under `x_params`.
        return {
            p: None for n, p in named if n.partition(".")[0].removesuffix("_params") in children
        }

    rest = {n.partition(".")[0].removesuffix("_params") for n, p in named if p.requires_grad}
    valuing = under(critics) if critics else under(*rest - {actor or "", "log_alpha"})
    if actor is None or not valuing or (keys and critics is None and "loss_actor" not in keys):
        return {"critic": Part(keys or [OTHER_LOSSES], list(loss.parameters()))}
    owners = {
        "actor": [p for p in under(actor) if p not in valuing],
        "alpha": list(under("log_alpha")),
    }
    taken = {*valuing, *owners["actor"], *owners["alpha"]}
    owners = {"critic": [*valuing, *(p for p in loss.parameters() if p not in taken)], **owners}
    if not owners["alpha"]:
        del owners["alpha"]
    own = {"critic": "loss_qvalue", "actor": "loss_actor", "alpha": "loss_alpha"}
    others = [key for key in keys if key not in own.values()] if keys else [OTHER_LOSSES]
    parts = {}
    for name, parameters in owners.items():
        is_usual = not keys and (critics is not None or name != "critic")
        chosen = [own[name]] if is_usual or own[name] in keys else []
        # Where the critics' loss has a name of its own, it cannot be told from a further one.
        is_alone = chosen and (name == "alpha" or (name == "actor" and not keys and not critics))
        parts[name] = Part(chosen if is_alone else chosen + others, parameters)
    return parts
