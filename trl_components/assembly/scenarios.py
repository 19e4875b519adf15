"""Settings of a run over a sequence of tasks."""

import functools
from collections.abc import Callable
from dataclasses import asdict, field
from pathlib import Path
from typing import Any, ClassVar, Literal

import gymnasium as gym
from pydantic.dataclasses import dataclass

from trl_components.assembly import settings as types
from trl_components.assembly.actor_critic import SACSettings
from trl_components.assembly.loading import CONFIGS, Layer, packaged, read_yaml
from trl_components.assembly.settings import RULES
from trl_components.envs import change_env, make_env
from trl_components.errors import InputError, suggest

_ONLY_FOR = {
    "sac": ("alpha", "subset_size"),
    "td3": ("exploration_noise", "policy_noise", "noise_clip", "actor_value"),
}
_Indices = list[types.CountOrZero] | Literal["all"]


@dataclass(config={**RULES, "extra": "forbid"})
class Task:
    """`kwargs` go to `make_env`, and the rest to `change_env`."""

    name: str = ""
    kwargs: dict[str, Any] = field(default_factory=dict)
    gravity: types.Number = 1.0
    friction: types.NonNegative = 1.0
    mass: dict[str, types.Positive] = field(default_factory=dict)
    negate_actions: _Indices = field(default_factory=list)
    zero_actions: _Indices = field(default_factory=list)
    negate_observations: _Indices = field(default_factory=list)
    zero_observations: _Indices = field(default_factory=list)


@dataclass(config=RULES)
class ContinualSettings(SACSettings):
    recipe: ClassVar[str] = "continual"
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
    l2_coefficient: types.NonNegative
    ewc_coefficient: types.NonNegative
    fisher_states: types.Count
    finetune_updates: types.CountOrZero
    exploration_noise: types.NonNegative
    policy_noise: types.NonNegative
    noise_clip: types.NonNegative
    actor_value: Literal["first", "min", "mean"]

    @classmethod
    def completed(cls, layers: list[Layer]) -> list[Layer]:
        """Add TD3's defaults if it is chosen, and the scenario under the layer that names it."""
        layers = list(layers)
        position = max(index for index, layer in enumerate(layers) if "scenario" in layer)
        if "tasks" not in layers[position]:
            layers.insert(max(1, position), _scenario(str(layers[position]["scenario"])))
        if [layer["algorithm"] for layer in layers if "algorithm" in layer][-1] == "td3":
            layers.insert(1, packaged("continual_td3"))
        return layers

    def check(self) -> None:
        super().check()
        if not self.tasks:
            raise InputError("A scenario needs at least one task.")
        usual = packaged(self.recipe)
        for name in _ONLY_FOR["sac" if self.algorithm == "td3" else "td3"]:
            if asdict(self)[name] != usual[name]:
                raise InputError(f"{name} has no effect with algorithm={self.algorithm}.")

    def env_factory(self, task: int | None = None) -> Callable[..., gym.Env]:
        """Makes the environment of `task`, by default the last."""
        changes = asdict(self.tasks[-1 if task is None else task])
        kwargs = {**self.env.kwargs, **changes.pop("kwargs")}
        del changes["name"]
        return functools.partial(_changed_env, self.env.id, changes, **kwargs)


def _changed_env(env_id: str, changes: dict[str, Any], **kwargs: Any) -> gym.Env:
    return change_env(make_env(env_id, **kwargs), **changes)


def _scenario(name: str) -> Layer:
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
    return layer
