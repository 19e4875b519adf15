"""The types and ranges of the settings that every recipe has. Defaults are in configs/."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, ConfigDict, Field

from trl_components.errors import InputError
from trl_components.runs.folder import RunFolder

if TYPE_CHECKING:
    import gymnasium as gym

Layer = dict[str, Any]
"""Some settings, nested as in a YAML file."""
MakeEnv = Callable[..., "gym.Env"]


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
Activation = Literal["relu", "silu", "elu", "gelu", "tanh", "mish", "leaky_relu"]


class Section:
    """A dataclass of settings. It notes which were read, so that one that nothing applied shows."""

    __pydantic_config__ = ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True)

    if not TYPE_CHECKING:  # Or a type checker would accept any name.

        def __getattribute__(self, name: str) -> object:
            object.__getattribute__(self, "__dict__").get("_read", set()).add(name)
            return object.__getattribute__(self, name)


@dataclass(kw_only=True)
class EnvSettings(Section):
    id: str
    kwargs: dict[str, Any]
    num_envs: Count
    subprocesses: bool


@dataclass(kw_only=True)
class EvalSettings(Section):
    every: CountOrZero
    episodes: Count
    max_steps: Count
    stop_return: Number | None
    stop_success: Share | None


@dataclass(kw_only=True)
class CheckpointSettings(Section):
    every: CountOrZero
    keep: Count
    policy_every: CountOrZero


@dataclass(kw_only=True)
class LogSettings(Section):
    every: CountOrZero
    logger: Literal["tensorboard", "wandb", "mlflow"] | None
    project: str


@dataclass(kw_only=True)
class ReplaySettings(Section):
    capacity: Count
    device: str | None
    memmap: bool
    n_step: Annotated[int, Field(ge=1, le=1000), _NUMBER]
    prioritized: bool
    alpha: NonNegative
    beta: Share
    beta_updates: Count | None


@dataclass(kw_only=True)
class TextSettings(Section):
    key: str
    max_length: Annotated[int, Field(ge=1, le=1000), _NUMBER]
    max_words: Annotated[int, Field(ge=1, le=1_000_000), _NUMBER]


@dataclass(kw_only=True)
class OptimizerSettings(Section):
    name: str
    lr: Positive | None
    clip: Positive | None
    kwargs: dict[str, Any]


@dataclass(kw_only=True)
class AuxiliarySettings(Section):
    coefficient: NonNegative
    future: NonNegative
    reward: NonNegative
    byol: NonNegative
    autoencoder: NonNegative
    rotation: NonNegative
    shift: CountOrZero | None
    shift_main: bool

    @property
    def needs_one_step(self) -> bool:
        return self.coefficient * (self.future + self.reward) > 0


@dataclass(kw_only=True)
class RateSettings(Section):
    kind: Literal["constant", "linear", "cosine"]
    updates: Count | None
    warmup_updates: CountOrZero
    final: NonNegative


@dataclass(kw_only=True)
class Settings(Section):
    """What every recipe has. A subclass may add fields and change defaults."""

    recipe: ClassVar[str] = "common"
    """The recipe's name. Defaults come from the nearest class whose name is a file in configs/."""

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
    activation: Activation
    lr: Positive
    lr_schedule: RateSettings
    gamma: Share
    normalize: bool
    normalize_rewards: Literal["none", "std", "bounded"]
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
    def completed(cls, layers: list[Layer]) -> list[Layer]:
        """Add any layers of settings that these imply. The first holds the defaults."""
        return layers

    @property
    def has_checkpoint(self) -> bool:
        """Whether this launch resumes from stored weights."""
        return self.resume and any(RunFolder(self.run_dir or "").checkpoints.glob("step-*"))

    def env_factory(self, task: int | None = None) -> MakeEnv:
        """Makes the environment. Override it to wrap the environment everywhere it is used."""
        from trl_components.envs.make import make_env  # Its package imports torch.

        return functools.partial(make_env, self.env.id, **self.env.kwargs)

    def evaluation_options(self) -> dict[str, Any]:
        """Further arguments of `evaluate`."""
        return {}

    def check(self) -> None:
        """Refuse settings that are wrong together."""
        if self.resume and self.run_dir is None:
            raise InputError("resume=true needs the folder: add run_dir=PATH.")
        stops = self.eval.stop_return is not None or self.eval.stop_success is not None
        if stops and not self.eval.every:
            raise InputError("Stopping at a score needs evaluations on the way: set eval.every.")
