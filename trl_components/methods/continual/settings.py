"""Settings of a run over a sequence of tasks."""

import functools
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator

from trl_components.errors import InputError, suggest
from trl_components.settings.actor_critic import NoisyActorSettings, SACSettings
from trl_components.settings.base import (
    CountOrZero,
    Expand,
    Layer,
    MakeEnv,
    NonNegative,
    Number,
    Positive,
    Section,
    Size,
    updated,
)
from trl_components.settings.sources import CONFIGS, packaged
from trl_components.yaml_files import Typed, read_yaml

if TYPE_CHECKING:
    import gymnasium as gym

_Indices = Annotated[
    list[CountOrZero] | Literal["all"], BeforeValidator(lambda x: [x] if type(x) is int else x)
]


@dataclass
class Task:
    """`kwargs` go to `make_env`, and the rest to `change_env`."""

    __pydantic_config__ = Section.__pydantic_config__

    name: str = ""
    kwargs: dict[str, Any] = field(default_factory=dict)
    gravity: Number = 1.0
    friction: NonNegative = 1.0
    mass: dict[str, Positive] = field(default_factory=dict)
    negate_actions: _Indices = field(default_factory=list)
    zero_actions: _Indices = field(default_factory=list)
    negate_observations: _Indices = field(default_factory=list)
    zero_observations: _Indices = field(default_factory=list)


@dataclass(kw_only=True)
class ContinualSettings(SACSettings, NoisyActorSettings):
    """The settings of `continual`, which configs/continual.yaml explains."""

    recipe: ClassVar[str] = "continual"
    plays_tasks: ClassVar[bool] = True
    # Tasks that are over cannot get another budget, or be scored on other episodes.
    free_on_resume: ClassVar[tuple[str, ...]] = (
        *(x for x in SACSettings.free_on_resume if x not in ("total_steps", "max_seconds", "eval")),
        "eval.every",
    )

    scenario: str
    tasks: list[Task]
    method: Literal["finetune", "l2", "ewc", "packnet", "scratch"]
    algorithm: Literal["sac", "td3"]
    reset_critics: bool
    l2_coefficient: NonNegative
    ewc_coefficient: NonNegative
    fisher_states: Size
    finetune_updates: CountOrZero

    @classmethod
    def completed(cls, layers: list[Layer], expand: Expand) -> list[Layer]:
        """Add TD3's defaults if it is chosen, and the scenario under the layer that names it."""
        layers = list(layers)
        position = max(index for index, layer in enumerate(layers) if "scenario" in layer)
        if "tasks" not in layers[position]:
            name = layers[position]["scenario"]
            place = max(1, position)
            layers[place:place] = expand(
                *_scenario(name.text if isinstance(name, Typed) else str(name))
            )
        if [layer["algorithm"] for layer in layers if "algorithm" in layer][-1] == "td3":
            layers.insert(1, packaged("continual_td3"))
        return layers

    def check(self) -> None:
        super().check()
        if not self.tasks:
            raise InputError("A scenario needs at least one task.")
        if self.data.source is not None or self.memory.cell is not None:
            raise InputError(
                "continual takes neither data.source, which is of one task, nor memory.cell, as "
                "its methods anchor and prune networks of single states."
            )
        if self.images.fine_tune:
            raise InputError(
                "continual draws trained layers anew, so it takes no images.fine_tune."
            )
        if self.env.is_batch:
            raise InputError("continual changes single environments, so it takes no native_vector.")
        if self.init_from is not None and self.method in ("packnet", "scratch"):
            raise InputError(f"init_from does not combine with method={self.method}.")

    def loss_options(self) -> dict[str, Any]:
        return (SACSettings if self.algorithm == "sac" else NoisyActorSettings).loss_options(self)

    def collector_options(self) -> dict[str, Any]:
        method = SACSettings if self.algorithm == "sac" else NoisyActorSettings
        return method.collector_options(self)

    def for_evaluation(self, episodes: int | None = None, as_in_training: bool = False) -> Self:
        """`eval.env.kwargs` also override those of a task."""
        settings = super().for_evaluation(episodes, as_in_training)
        last = {} if as_in_training else self.eval.env.kwargs
        settings.tasks = [replace(task, kwargs=updated(task.kwargs, last)) for task in self.tasks]
        return settings

    def env_factory(self, task: int | None = None) -> MakeEnv:
        """Makes the environment of `task`, by default the last."""
        if self.env.id is None:
            raise InputError("A sequence of tasks needs an environment. Give env.id.")
        changes = asdict(self.tasks[-1 if task is None else task])
        kwargs = updated(self.env.kwargs, changes.pop("kwargs"))
        del changes["name"]
        return self.env.wrapping(functools.partial(_changed_env, self.env.id, changes, **kwargs))


def _changed_env(env_id: str, changes: dict[str, Any], **kwargs: object) -> "gym.Env":
    from trl_components.envs.make import make_env
    from trl_components.methods.continual.changes import change_env  # Their package imports torch.

    return change_env(make_env(env_id, **kwargs), **changes)


def _scenario(name: str) -> tuple[Layer, Path]:
    known = {file.stem: file for file in sorted((CONFIGS / "scenario").glob("*.yaml"))}
    file = known.get(name, Path(name).expanduser())
    if not file.is_file():
        raise InputError(
            f"There is no scenario or file {name!r}.{suggest(name, known)} "
            f"Built in: {', '.join(known)}."
        )
    layer = read_yaml(file)
    if "tasks" not in layer:
        raise InputError(f"The scenario {file} needs a list under `tasks:`.")
    return layer, file
