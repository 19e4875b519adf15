"""What a loss says of its parts, for every tool that trains, saves or wraps it."""

import dataclasses
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Literal

from torch import Tensor, nn
from torchrl.objectives import TargetNetUpdater

from trl_components import protocols
from trl_components.errors import InputError
from trl_components.spaces import Space
from trl_components.training import convention
from trl_components.training.groups import OTHER_LOSSES
from trl_components.training.targets import Target


class Part:
    """The weights of one optimiser, and the outputs of the loss that train them.

    Args:
        loss_keys: as for `Group`.
        weights: modules and parameters.
        period: step at every `period`-th update. "policy_delay" stands for that setting.
    """

    def __init__(
        self,
        loss_keys: str | Sequence[str],
        *weights: nn.Module | Tensor,
        period: int | Literal["policy_delay"] = 1,
    ) -> None:
        self.loss_keys = [loss_keys] if isinstance(loss_keys, str) else list(loss_keys)
        self.parameters, self.period = _parameters_of(weights), period


@dataclasses.dataclass
class Roles:
    """What a loss's method `roles()` returns. The method is called often, and changes nothing.

    Args:
        loss: the loss itself. A wrapper passes on the inner one, whose state `init_from` takes.
        actor: the module that acts.
        critics: the module that values actions. If it is a `protocols.Critic`, saved policies
            give its Q-values.
        temperature: a parameter that only `loss_alpha` trains, and that starts anew in each task.
        parts: the optimisers, under their names in the `optim` settings. A parameter that two
            parts list belongs to the first. By default, `loss_actor` trains the actor and
            `loss_qvalue` the rest, and any other loss trains all that it reaches.
        targets: networks that follow others, beside those from `add_target`.
        updater: moves the targets in place of `tau`.
        actor_loss: the output that imitation is added to.
        action_space: by default, the actor's.
        reward_scale: the factor on rewards in the critics' targets. By default it is the loss's
            attribute of that name, or 1.
    """

    loss: nn.Module
    _: dataclasses.KW_ONLY
    actor: nn.Module | None = None
    critics: nn.Module | None = None
    temperature: Tensor | None = None
    parts: Mapping[str, Part] = dataclasses.field(default_factory=dict)
    targets: Sequence[Target] = ()
    updater: protocols.Updater | None = None
    actor_loss: str = "loss_actor"
    action_space: Space | None = None
    reward_scale: float | Tensor | None = None

    def __post_init__(self) -> None:
        if isinstance(self.updater, TargetNetUpdater):
            raise InputError(
                "Making one of TorchRL's updaters resets the targets, and roles() is called often. "
                "Give a Target its own tau, or pass target_updaters to build_learner."
            )
        added = [Target(*pair) for pair in convention.targets_in(self.loss)]
        added += [] if self.parts else _loose_targets(self.loss)
        self.targets = list({target.copy: target for target in (*added, *self.targets)}.values())
        taken = self.followers
        roles = self.actor, self.critics, self.temperature
        parts = self.parts or _usual_parts(self.loss, *roles, taken)
        self.parts = {}
        for name, part in parts.items():
            own = [parameter for parameter in part.parameters if parameter not in taken]
            self.parts[name] = Part(part.loss_keys, *own, period=part.period)
            taken.update(own)
        if self.action_space is None:
            self.action_space = convention.action_space_of(self.actor)
        if self.reward_scale is None:
            self.reward_scale = convention.reward_scale_of(self.loss)

    @property
    def followers(self) -> set[Tensor]:
        """The parameters that only targets have."""
        pairs = [(x.copy, x.network) for x in self.targets if x.network is not None]
        return {p for copy, source in pairs for p in {*copy.parameters()} - {*source.parameters()}}

    @property
    def actors_own(self) -> set[Tensor]:
        """The actor's parameters, but for those that another part has taken."""
        parts = [x for x in self.parts.values() if self.actor_loss in x.loss_keys]
        trained = {p for part in parts or self.parts.values() for p in part.parameters}
        return set() if self.actor is None else trained.intersection(self.actor.parameters())

    def adding(
        self,
        loss_keys: Sequence[str],
        *weights: nn.Module | Tensor,
        targets: Sequence[Target] = (),
    ) -> "Roles":
        """The roles of a wrapper. Its further losses join each part that has any of `weights`.

        Weights that no part has yet go to the first part.
        """
        reached = _parameters_of(weights)
        known = {parameter for part in self.parts.values() for parameter in part.parameters}
        new, parts = [p for p in reached if p not in known], {}
        for name, part in self.parts.items():
            parameters, new = [*part.parameters, *new], []
            keys = loss_keys if set(parameters) & set(reached) else ()
            keys = list(dict.fromkeys([*part.loss_keys, *keys]))
            parts[name] = Part(keys, *parameters, period=part.period)
        return dataclasses.replace(self, parts=parts, targets=[*self.targets, *targets])


def roles_of(loss: nn.Module) -> Roles:
    """What `loss.roles()` says. For a loss without that method, what its names say."""
    if callable(declared := getattr(loss, "roles", None)):
        if not isinstance(roles := declared(), Roles):
            raise InputError(f"{type(loss).__name__}.roles() must return a training.Roles.")
    elif (inner := convention.wrapped_by(loss)) is not None:
        roles = roles_of(inner)
        known = {key for part in roles.parts.values() for key in part.loss_keys}
        keys = [key for key in _loss_keys(loss) or [OTHER_LOSSES] if key not in known]
        roles = roles.adding(keys, *(p for p in loss.parameters() if p is not roles.temperature))
    else:
        return _by_names(loss)
    if roles.loss is loss:
        return roles
    further = [Target(*pair) for pair in convention.targets_in(loss)]  # A wrapper's own.
    listed = {target.copy for target in roles.targets}
    return roles.adding((), targets=[target for target in further if target.copy not in listed])


def _by_names(loss: nn.Module) -> Roles:
    (actor, acting), (critics, valuing) = convention.actor_of(loss), convention.critics_of(loss)
    temperature = convention.temperature_of(loss)
    return Roles(
        loss,
        actor=actor,
        critics=critics if critics is valuing else None,  # Or its own weights are not trained.
        temperature=temperature,
        parts=_usual_parts(loss, acting, valuing, temperature),
        targets=_loose_targets(loss),
        action_space=convention.bounds_of(loss, actor),
    )


def _loose_targets(loss: nn.Module) -> list[Target]:
    return [Target(None, copy) for copy in convention.loose_targets_of(loss)]


def _parameters_of(weights: Iterable[nn.Module | Tensor]) -> list[Tensor]:
    each = (x.parameters() if isinstance(x, nn.Module) else [x] for x in weights)
    return list(dict.fromkeys(parameter for found in each for parameter in found))


def _loss_keys(loss: nn.Module) -> list[str]:
    """Beside `loss_*` outputs, a bare `loss` is their sum."""
    declared = getattr(loss, "out_keys", None) or ()
    keys = [key for key in declared if isinstance(key, str) and key.startswith("loss")]
    return [key for key in keys if key != "loss" or len(keys) == 1]


def _usual_parts(
    loss: nn.Module,
    actor: nn.Module | None,
    critics: nn.Module | None,
    temperature: Tensor | None,
    followers: Container[Tensor] = (),
) -> dict[str, Part]:
    """A critic, an actor and a temperature. A loss with nothing beside its actor is one part."""
    keys = _loss_keys(loss)
    rest: list[nn.Module | Tensor] = [*loss.parameters(recurse=False), *loss.children()]
    rest = [x for x in rest if x is not actor and x is not temperature]
    rest = [
        x for x in rest if any(p.requires_grad and p not in followers for p in _parameters_of([x]))
    ]
    valuing = _parameters_of(rest if critics is None else [critics])
    if actor is None or not valuing or (keys and critics is None and "loss_actor" not in keys):
        return {"critic": Part(keys or OTHER_LOSSES, loss)}
    own = {"critic": "loss_qvalue", "actor": "loss_actor", "alpha": "loss_alpha"}
    others = [key for key in keys if key not in own.values()] if keys else [OTHER_LOSSES]

    def keys_of(name: str) -> list[str]:
        is_usual = not keys and (critics is not None or name != "critic")
        chosen = [own[name]] if is_usual or own[name] in keys else []
        # Where the critics' loss has a name of its own, it cannot be told from a further one.
        is_alone = name == "alpha" or (name == "actor" and not keys and critics is None)
        return chosen if chosen and is_alone else chosen + others

    delayed = {"actor": actor} | ({} if temperature is None else {"alpha": temperature})
    taken = set(_parameters_of(delayed.values()))
    parts = {name: Part(keys_of(name), x, period="policy_delay") for name, x in delayed.items()}
    further = [parameter for parameter in loss.parameters() if parameter not in taken]
    return {"critic": Part(keys_of("critic"), *valuing, *further), **parts}
