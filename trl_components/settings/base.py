"""The types and ranges of the settings that every recipe has. Defaults are in configs/."""

import copy
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field

from trl_components.errors import InputError
from trl_components.runs.files.folder import RunFolder
from trl_components.settings.section import Section, group_of

Layer = dict[str, Any]
"""Some settings, nested as in a YAML file."""
Expand = Callable[[Layer, Path], list[Layer]]
"""Gives a file's settings, after those of the preset and the defaults that it names."""
MakeEnv = Callable[..., Any]
"""Gives a Gymnasium environment, which with `env.native_vector` is a vector environment."""
_EVALUATION_ENVS = 5
_MJLAB = "mjlab/"
_FOR_PLAYING = (
    "eval.every",
    "eval.episodes",
    "eval.max_steps",
    "env.num_envs",
    "env.pixels",
    "env.frames",
)


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    return value


def _not_too_many_weights(widths: list[int]) -> list[int]:
    if sum(map(math.prod, itertools.pairwise(widths))) > 2**28:
        raise ValueError(f"the limit is {2**28:,} weights between its layers")
    return widths


_NUMBER = BeforeValidator(_not_boolean)
_PAIR = Field(min_length=2, max_length=2)
Count = Annotated[int, Field(ge=1, lt=2**62), _NUMBER]
CountOrZero = Annotated[int, Field(ge=0, lt=2**62), _NUMBER]
Number = Annotated[float, _NUMBER]
Positive = Annotated[float, Field(gt=0), _NUMBER]
NonNegative = Annotated[float, Field(ge=0), _NUMBER]
Share = Annotated[float, Field(ge=0, le=1), _NUMBER]
PositiveShare = Annotated[float, Field(gt=0, le=1), _NUMBER]
Activation = Literal["relu", "silu", "elu", "gelu", "tanh", "mish", "leaky_relu"]
Size = Annotated[int, Field(ge=1, le=2**20), _NUMBER]
"""Rows that are held at once."""
Widths = Annotated[
    list[Annotated[int, Field(ge=1, le=16_384), _NUMBER]],
    Field(max_length=64),
    AfterValidator(_not_too_many_weights),
]
Members = Annotated[int, Field(ge=1, le=1_000), _NUMBER]
Atoms = Annotated[int, Field(ge=1, le=10_001), _NUMBER]


def name_and_arguments(wrapper: object) -> tuple[str, dict[str, Any]]:
    if isinstance(wrapper, str):
        return wrapper, {}
    if isinstance(wrapper, dict) and "name" in wrapper and wrapper.keys() <= {"name", "kwargs"}:
        wrapper = {wrapper["name"]: wrapper.get("kwargs")}
    if isinstance(wrapper, dict) and len(wrapper) == 1:
        ((name, arguments),) = wrapper.items()
        if isinstance(name, str) and isinstance(arguments, dict | None):
            return name, arguments or {}
    raise ValueError("a wrapper should be module:Name, or {name: module:Name, kwargs: {...}}")


Wrapper = Annotated[Any, BeforeValidator(lambda x: name_and_arguments(x) and x)]


@dataclass(kw_only=True)
class EnvSettings(Section):
    id: str | None
    kwargs: dict[str, Any]
    wrappers: list[Wrapper]
    num_envs: Count
    subprocesses: bool
    native_vector: bool
    single_instance: bool
    action_bounds: Positive | Annotated[list[Number | list[Number]], _PAIR] | None
    action_repeat: Annotated[Count, Field(le=1_000)]
    pixels: bool | Literal["auto"]
    pixel_size: Annotated[Count, Field(le=2_048)]
    frames: Annotated[Count, Field(le=64)]

    @property
    def is_batch(self) -> bool:
        """Whether the environment steps `num_envs` copies by itself."""
        return self.native_vector or (self.id or "").startswith(_MJLAB)

    def wrapping(self, make: MakeEnv) -> MakeEnv:
        """`make`, with the actions' bounds and repeats, pixels, wrappers and stacked frames."""
        actions = self.action_bounds, self.action_repeat
        if not (self.wrappers or self.pixels) and (*actions, self.frames) == (None, 1, 1):
            return make
        from trl_components.envs.make import Camera, wrapped  # Its package imports torch.

        wrappers = [name_and_arguments(x) for x in self.wrappers]
        camera = Camera.of(self.id or "", self.kwargs, self.pixels, self.pixel_size)
        return functools.partial(wrapped, make, *actions, camera, wrappers, self.frames)

    def check(self, prefix: str = "env") -> None:
        most = 65_536 if self.is_batch else 256 if self.subprocesses else 4_096
        if self.num_envs > most:
            raise InputError(
                f"{prefix}.num_envs={self.num_envs} is above the limit of {most:,}. It is 4,096 "
                "in one process, 256 with subprocesses, and 65,536 with native_vector."
            )
        if self.is_batch and self.subprocesses:
            raise InputError(f"{prefix}.native_vector does not combine with {prefix}.subprocesses.")
        if self.single_instance and not self.is_batch and (self.subprocesses or self.num_envs > 1):
            raise InputError(
                f"{prefix}.single_instance needs {prefix}.num_envs=1 and no subprocesses, or else "
                f"{prefix}.native_vector=true."
            )


@dataclass(kw_only=True)
class EvalEnvSettings(Section):
    """Each that is None is as in training. `kwargs` are added to those of training."""

    id: str | None
    kwargs: dict[str, Any]
    wrappers: list[Wrapper] | None
    num_envs: Count | None
    subprocesses: bool | None
    native_vector: bool | None
    single_instance: bool | None


@dataclass(kw_only=True)
class EvalSettings(Section):
    every: CountOrZero
    episodes: Annotated[Count, Field(le=1_000_000)]
    env: EvalEnvSettings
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
    recent: PositiveShare
    recent_draws: Share
    prioritized: bool
    alpha: NonNegative
    beta: Share
    beta_updates: Count | None
    unit_weight: Literal["mean", "largest"]


@dataclass(kw_only=True)
class TextSettings(Section):
    key: str
    model: str | None
    float_ids: bool
    max_length: Annotated[int, Field(ge=1, le=1000), _NUMBER]
    max_words: Annotated[int, Field(ge=1, le=1_000_000), _NUMBER]


@dataclass(kw_only=True)
class ImageSettings(Section):
    entries: list[str] | Literal["auto"]
    channels: Literal["auto", "first", "last"] | CountOrZero
    neck: Annotated[Count, Field(le=16_384)] | Literal["auto"] | None
    model: str | None
    fine_tune: bool


@dataclass(kw_only=True)
class HERSettings(Section):
    strategy: Literal["future", "final", "episode", "none"]
    probability: Share
    ends_on_success: bool | Literal["auto"]
    info_keys: list[str]
    keep_reward_difference: bool
    moving_share: Share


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
    intensity: Share

    @property
    def needs_one_step(self) -> bool:
        return self.coefficient * (self.future + self.reward) > 0


@dataclass(kw_only=True)
class MemorySettings(Section):
    cell: Literal["gru"] | None
    size: Annotated[Count, Field(le=4_096)]
    window: Annotated[Count, Field(le=4_096)]
    burn_in: Annotated[CountOrZero, Field(le=4_096)]


@dataclass(kw_only=True)
class DataSettings(Section):
    source: str | None
    filter_key: str | None
    updates: CountOrZero
    share: Share
    limit_is_terminal: bool | Literal["auto"]
    rescale_actions: bool | Literal["auto"]


@dataclass(kw_only=True)
class RateSettings(Section):
    kind: Literal["constant", "linear", "cosine"]
    updates: Count | None
    warmup_updates: CountOrZero
    final: NonNegative
    own_steps: bool
    optimizers: Annotated[list[str], Field(min_length=1)] | Literal["all"]


@dataclass(kw_only=True)
class RampSettings(Section):
    start: NonNegative
    end: NonNegative
    steps: Count

    def schedule(self) -> Callable[[int], float]:
        """The value after a number of steps."""
        start, end, steps = self.start, self.end, self.steps
        return lambda done: end + (start - end) * max(0.0, 1 - done / steps)


@dataclass(kw_only=True)
class Settings(Section):
    """What every recipe has. A subclass may add fields and change defaults."""

    recipe: ClassVar[str] = "common"
    """The recipe's name. Defaults come from the nearest class whose name is a file in configs/."""
    plays_tasks: ClassVar[bool] = False
    """Whether `env_factory` makes another environment for each task."""

    preset: str | None
    env: EnvSettings
    seed: Annotated[int, Field(ge=0, lt=2**32), _NUMBER]
    total_steps: CountOrZero
    max_seconds: Positive | None
    warmup_steps: CountOrZero
    round_steps: Size
    updates_per_step: Annotated[float, Field(ge=1e-4, le=1e4), _NUMBER]
    batch_size: Size
    hidden: Widths
    activation: Activation
    lr: Positive
    lr_schedule: RateSettings
    gamma: Share
    normalize: bool
    normalize_rewards: Literal["none", "std", "bounded"]
    trunk: Literal[
        "auto", "data_efficient", "canonical", "canonical_padded", "drqv2", "grid", "symbols"
    ]
    images: ImageSettings
    text: TextSettings
    replay: ReplaySettings
    memory: MemorySettings
    data: DataSettings
    device: str
    act_device: str | None
    threads: Annotated[int, Field(ge=1, le=1_024), _NUMBER] | None
    compile: bool | Literal["auto"]
    precision: Literal["float32", "bfloat16", "auto"]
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
        "precision",
        "cuda_graphs",
        "rank_timeout",
        # Each answers a refusal. The digest of the data, or the weights' shapes, guard the rest.
        "data.limit_is_terminal",
        "data.rescale_actions",
        "her.keep_reward_difference",
        "images.channels",
        "eval",
        "checkpoint",
        "log",
    )

    input_paths: ClassVar[tuple[str, ...]] = (
        "data.source",
        "init_from",
        "kaixhin_weights",
        "images.model",
        "text.model",
    )
    """The settings that may name a file or a folder to read, in any recipe that has them."""

    def imports(self) -> Iterator[tuple[str, str]]:
        """Each setting that names a module, with its `module:Name`."""
        for prefix, env in (("env", self.env), ("eval.env", self.eval.env)):
            if env.id is not None and ":" in env.id:
                yield f"{prefix}.id", env.id
            for wrapper in env.wrappers or ():
                yield f"{prefix}.wrappers", name_and_arguments(wrapper)[0]

    @classmethod
    def completed(cls, layers: list[Layer], expand: Expand) -> list[Layer]:
        """Add any layers of settings that these imply. The first holds the defaults."""
        return layers

    @property
    def has_checkpoint(self) -> bool:
        """Whether this launch resumes from stored weights."""
        return self.resume and any(RunFolder(self.run_dir or "").checkpoints.glob("step-*"))

    @property
    def has_env(self) -> bool:
        """Without one, the spaces are those of `data.source`, and nothing is played."""
        return self.env.id is not None or type(self).env_factory is not Settings.env_factory

    def env_factory(self, task: int | None = None) -> MakeEnv:
        """Makes the environment. Override it to wrap the environment everywhere it is used."""
        from trl_components.envs import make  # Its package imports torch.

        env = self.env
        if env.id is None:
            raise InputError("These settings name no environment. Give env.id.")
        if env.id.startswith(_MJLAB):
            given = env.id, env.num_envs, self.device, env.action_bounds is None
            return env.wrapping(functools.partial(make.make_mjlab, *given, **env.kwargs))
        if env.native_vector:
            return env.wrapping(
                functools.partial(make.make_native_vector, env.id, env.num_envs, **env.kwargs)
            )
        return env.wrapping(functools.partial(make.make_env, env.id, **env.kwargs))

    def for_evaluation(self, episodes: int | None = None, as_in_training: bool = False) -> Self:
        """These settings, with a few environments, which `eval.env` may change."""
        own, changes = dataclasses.asdict(self.env), dataclasses.asdict(self.eval.env)
        changes["kwargs"] = updated(own["kwargs"], changes["kwargs"])
        changes = {
            name: value
            for name, value in changes.items()
            if value is not None and not as_in_training
        }
        settings = copy.copy(self)
        env = settings.env = EnvSettings(**{**own, "subprocesses": False, **changes})
        if env.is_batch and not env.single_instance:  # One size, so that one batch serves all.
            env.num_envs = min(self.eval.episodes, self.env.num_envs)
        elif not env.is_batch:
            env.num_envs = min(episodes or self.eval.episodes, _EVALUATION_ENVS)
            env.num_envs = 1 if env.single_instance else env.num_envs
        env.num_envs = changes.get("num_envs", env.num_envs)
        return settings

    def evaluation_options(self) -> dict[str, Any]:
        """Further arguments of `evaluate`."""
        return {}

    def collector_options(self) -> dict[str, Any]:
        """Further arguments of a `GymCollector` that explores as training does."""
        return {}

    def target_rate(self) -> float | None:
        """How far targets move at a time: `tau`, or all the way if there is a `target_period`."""
        return getattr(self, "tau", 1.0 if hasattr(self, "target_period") else None)

    def target_interval(self) -> int:
        """The updates from one move of the targets to the next."""
        return getattr(self, "target_period", 1)

    def return_bounds(self) -> tuple[float | str, float | str]:
        """The ends of the critics' support."""
        return "auto", "auto"

    @property
    def clips_rewards(self) -> bool:
        """Whether replay clips them to [-1, 1]."""
        return False

    def conditions(self) -> dict[str, tuple[str, bool]]:
        """For settings that work only beside another: that one, and whether it is there."""
        falling = "lr_schedule.kind=linear or cosine", self.lr_schedule.kind != "constant"
        drawn = "replay.prioritized=true", self.replay.prioritized
        remembered = "memory.cell", self.memory.cell is not None
        relabelled = "a her.strategy", self._has_her
        auxiliary = group_of(self, AuxiliarySettings)
        her = (f"her.{x.name}" for x in dataclasses.fields(HERSettings) if x.name != "strategy")
        return {
            **dict.fromkeys(her, relabelled),
            **dict.fromkeys(_FOR_PLAYING, ("env.id", self.has_env)),
            **dict.fromkeys(
                ("data.share", "data.filter_key", "data.limit_is_terminal", "data.rescale_actions"),
                ("data.source", self.data.source is not None),
            ),
            **dict.fromkeys(("memory.size", "memory.window", "memory.burn_in"), remembered),
            **dict.fromkeys(("lr_schedule.updates", "lr_schedule.final"), falling),
            "lr_schedule.optimizers": (
                f"{falling[0]}, or lr_schedule.warmup_updates",
                falling[1] or self.lr_schedule.warmup_updates > 0,
            ),
            "replay.recent": (
                "replay.n_step above 1, or replay.recent_draws",
                self.replay.n_step > 1 or self.replay.recent_draws > 0,
            ),
            "replay.recent_draws": (
                "replay.recent below 1, and replay.prioritized=false",
                self.replay.recent < 1 and not self.replay.prioritized,
            ),
            **dict.fromkeys(("replay.alpha", "replay.beta", "replay.beta_updates"), drawn),
            "replay.unit_weight": drawn,
            "trunk": ("images.model=null", self.images.model is None),
            "images.fine_tune": ("images.model", self.images.model is not None),
            **dict.fromkeys(
                ("text.max_length", "text.max_words"), ("text.model=null", self.text.model is None)
            ),
            "auxiliary.intensity": (
                "auxiliary.shift_main=true",
                auxiliary is None or auxiliary.shift_main,
            ),
            "env.pixel_size": ("env.pixels", bool(self.env.pixels)),
        }

    @property
    def _has_her(self) -> bool:
        her = group_of(self, HERSettings)
        return her is not None and her.strategy != "none"

    def _against_memory(self) -> Iterator[str]:
        """What these settings ask for that cannot work with memory, and why."""
        if self._has_her:
            yield "hindsight, which gives each step its own goal. Set her.strategy=none"
        if (auxiliary := group_of(self, AuxiliarySettings)) is not None:
            weights = (auxiliary.future, auxiliary.reward, auxiliary.byol, auxiliary.autoencoder)
            if auxiliary.shift_main:
                yield "shifting images, which takes single steps. Set auxiliary.shift_main=false"
            if auxiliary.coefficient * (sum(weights) + auxiliary.rotation):
                yield "the auxiliary losses, which take single steps"

    def _needing_env(self) -> Iterator[str]:
        """The settings that cannot do without an environment."""
        env, played = self.env, dataclasses.asdict(self.eval.env).values()
        needs = {
            f"total_steps={self.total_steps}": self.total_steps,
            "her.strategy": self._has_her,
            "eval.env": any(value not in (None, {}) for value in played),
            "eval.stop_return": self.eval.stop_return is not None,
            "eval.stop_success": self.eval.stop_success is not None,
        }
        names = ("kwargs", "wrappers", "subprocesses", "native_vector", "single_instance")
        needs |= {f"env.{name}": getattr(env, name) for name in names}
        return (name for name, is_set in needs.items() if is_set)

    def check(self) -> None:
        """Refuse settings that are wrong together."""
        if not self.has_env and self.data.source is None:
            raise InputError(
                "A run needs an environment or logged data: set env.id or data.source."
            )
        if not self.has_env and (setting := next(self._needing_env(), None)):
            offline = ", or total_steps=0 and data.updates=N to learn from the data alone"
            raise InputError(
                f"{setting} needs an environment, and with data.source there is no default one. "
                f"Give env.id{offline if self.total_steps else ''}."
            )
        if self.resume and self.run_dir is None:
            raise InputError("resume=true needs the folder: add run_dir=PATH.")
        stops = self.eval.stop_return is not None or self.eval.stop_success is not None
        if stops and not self.eval.every:
            raise InputError("Stopping at a score needs evaluations on the way: set eval.every.")
        if self.data.source is not None and not (self.data.updates or self.data.share):
            raise InputError("data.source would not be used. Set data.updates or data.share.")
        if not self.total_steps and not self.data.updates:
            raise InputError("total_steps=0 is offline training: set data.source and data.updates.")
        if self.memory.cell is not None and (reason := next(self._against_memory(), None)):
            raise InputError(f"memory.cell does not combine with {reason}.")
        self.env.check()
        (played := self.for_evaluation().env).check("eval.env")
        if self.env.single_instance and self.env.is_batch and played != self.env:
            raise InputError("Evaluation shares a single batch with training. Leave out eval.env.")


def updated(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    both = {k: updated(old[k], x) for k, x in new.items() if type(x) is type(old.get(k)) is dict}
    return {**old, **new, **both}
