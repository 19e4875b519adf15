"""The types and ranges of the settings that every recipe has. Defaults are in configs/."""

import functools
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal

import gymnasium as gym
from pydantic import BeforeValidator, ConfigDict, Field
from pydantic.dataclasses import dataclass

from trl_components.envs import make_env
from trl_components.errors import InputError
from trl_components.runs.folder import RunFolder

RULES = ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True)


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    return value


_NUMBER = BeforeValidator(_not_boolean)
Count = Annotated[int, Field(ge=1, lt=2**62), _NUMBER]
CountOrZero = Annotated[int, Field(ge=0, lt=2**62), _NUMBER]
Number = Annotated[float, _NUMBER]
Positive = Annotated[float, Field(gt=0), _NUMBER]
NonNegative = Annotated[float, Field(ge=0), _NUMBER]
Share = Annotated[float, Field(ge=0, le=1), _NUMBER]
PositiveShare = Annotated[float, Field(gt=0, le=1), _NUMBER]


@dataclass(config=RULES)
class EnvSettings:
    id: str
    kwargs: dict[str, Any]
    num_envs: Count
    subprocesses: bool


@dataclass(config=RULES)
class EvalSettings:
    every: CountOrZero
    episodes: Count
    max_steps: Count


@dataclass(config=RULES)
class CheckpointSettings:
    every: CountOrZero
    keep: Count


@dataclass(config=RULES)
class LogSettings:
    every: CountOrZero
    logger: Literal["tensorboard", "wandb", "mlflow"] | None
    project: str


@dataclass(config=RULES)
class ReplaySettings:
    capacity: Count
    device: str | None
    memmap: bool
    n_step: Annotated[int, Field(ge=1, le=1000), _NUMBER]
    prioritized: bool
    alpha: NonNegative
    beta: Share
    beta_updates: Count | None


@dataclass(config=RULES)
class TextSettings:
    key: str
    max_length: Annotated[int, Field(ge=1, le=1000), _NUMBER]
    max_words: Annotated[int, Field(ge=1, le=1_000_000), _NUMBER]


@dataclass(config=RULES)
class OptimizerSettings:
    name: str
    lr: Positive | None
    clip: Positive | None
    kwargs: dict[str, Any]


@dataclass(config=RULES)
class Settings:
    recipe: ClassVar[str]
    """The name of the recipe's YAML file in configs/."""

    preset: str | None
    env: EnvSettings
    seed: Annotated[int, Field(ge=0, lt=2**32), _NUMBER]
    total_steps: Count
    max_seconds: Positive | None
    warmup_steps: CountOrZero
    round_steps: Count
    updates_per_step: Annotated[float, Field(ge=1e-4), _NUMBER]
    batch_size: Count
    hidden: list[Count]
    lr: Positive
    gamma: Share
    normalize: bool
    trunk: Literal["auto", "data_efficient", "canonical", "canonical_padded", "grid", "symbols"]
    text: TextSettings
    replay: ReplaySettings
    device: str
    act_device: str | None
    threads: Count | None
    compile: bool | Literal["auto"]
    cuda_graphs: bool
    rank_timeout: Positive
    run_dir: str | None
    resume: bool
    eval: EvalSettings
    checkpoint: CheckpointSettings
    log: LogSettings

    script: ClassVar[str | None] = None
    """The file name of the user's own recipe, when one is running."""

    free_on_resume: ClassVar[tuple[str, ...]] = (
        "total_steps",
        "max_seconds",
        "device",
        "act_device",
        "replay.device",
        "replay.memmap",
        "env.subprocesses",
        "threads",
        "compile",
        "cuda_graphs",
        "rank_timeout",
        "eval",
        "checkpoint",
        "log",
    )

    @classmethod
    def completed(cls, layers: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Add any layers of settings that these imply. The first holds the defaults."""
        return layers

    @property
    def has_checkpoint(self) -> bool:
        """Whether this launch resumes from stored weights."""
        return self.resume and any(RunFolder(self.run_dir or "").checkpoints.glob("step-*"))

    def env_factory(self, task: int | None = None) -> Callable[..., gym.Env]:
        """Makes the environment. Override it to wrap the environment everywhere it is used."""
        return functools.partial(make_env, self.env.id, **self.env.kwargs)

    def evaluation_options(self) -> dict[str, Any]:
        """Further arguments of `evaluate`."""
        return {}

    def check(self) -> None:
        """Refuse settings that are wrong together."""
        if self.resume and self.run_dir is None:
            raise InputError("resume=true needs the folder: add run_dir=PATH.")
