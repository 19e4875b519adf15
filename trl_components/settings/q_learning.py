"""Settings of DQN and Rainbow."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

from trl_components.errors import InputError
from trl_components.settings.base import (
    Atoms,
    AuxiliarySettings,
    Count,
    Expand,
    HERSettings,
    Layer,
    NonNegative,
    Number,
    OptimizerSettings,
    RampSettings,
    Section,
    Settings,
    Share,
)
from trl_components.settings.spelling import as_declared
from trl_components.yaml_files import plain


@dataclass(kw_only=True)
class QOptimizers(Section):
    critic: OptimizerSettings


@dataclass(kw_only=True)
class QLearningSettings(Settings):
    """What DQN and Rainbow share."""

    target_period: Count
    clip_rewards: bool | Literal["auto"]
    life_loss_terminal: bool
    eval_epsilon: Share
    optim: QOptimizers
    her: HERSettings
    auxiliary: AuxiliarySettings

    @property
    def clips_rewards(self) -> bool:
        from trl_components.envs.make import is_atari  # Its package imports torch.

        return is_atari(self.env.id or "") if self.clip_rewards == "auto" else self.clip_rewards

    def check(self) -> None:
        super().check()
        if self.life_loss_terminal and self.env.is_batch and self.env.action_repeat > 1:
            from trl_components.envs.make import is_atari

            if is_atari(self.env.id or ""):
                raise InputError(
                    "In a vector of Atari games, env.action_repeat would hide lost lives. Use "
                    "env.kwargs.frameskip, or set life_loss_terminal=false."
                )

    def target_rate(self) -> float:
        return 1.0

    def evaluation_options(self) -> dict[str, Any]:
        return {"epsilon": self.eval_epsilon}


@dataclass(kw_only=True)
class EpsilonSettings(Section):
    start: Share | Literal["auto"]
    end: Share
    steps: Count


@dataclass(kw_only=True)
class DQNSettings(QLearningSettings):
    """The settings of `dqn`, which configs/dqn.yaml explains."""

    recipe: ClassVar[str] = "dqn"

    init_from: str | None
    double: bool
    dueling: bool
    loss: Literal["l2", "l1", "smooth_l1"]
    epsilon: EpsilonSettings

    def collector_options(self) -> dict[str, Any]:
        start, end, steps = self.epsilon.start, self.epsilon.end, self.epsilon.steps
        if start == "auto":
            start = end if self.data.updates or self.init_from is not None else 1.0
        return {"epsilon": RampSettings(start=start, end=end, steps=steps).schedule()}

    def loss_options(self) -> dict[str, Any]:
        """The keyword arguments that these settings give to `DQNLoss`."""
        return {"gamma": self.gamma, "double_dqn": self.double, "loss_function": self.loss}


@dataclass(kw_only=True)
class RainbowSettings(QLearningSettings):
    """The settings of `rainbow`, which configs/rainbow.yaml explains."""

    recipe: ClassVar[str] = "rainbow"

    atoms: Atoms
    v_min: Number | Literal["auto"]
    v_max: Number | Literal["auto"]
    sigma0: NonNegative
    kaixhin_weights: str | None

    @classmethod
    def completed(cls, layers: list[Layer], expand: Expand) -> list[Layer]:
        """Add the network's shape, if it is that of a file in `kaixhin_weights`."""
        given = {name: value for layer in layers for name, value in layer.items()}
        file = as_declared(given["kaixhin_weights"], str | None, "kaixhin_weights")
        if not isinstance(file, str) or not Path(file).expanduser().is_file():
            return layers
        from trl_components.modules.kaixhin import shape_in  # It imports torch.

        # The file does not hold the support, so "auto" is the one that its authors trained with.
        ends = {k: x for k, x in (("v_min", -10), ("v_max", 10)) if plain(given[k]) == "auto"}
        return [*layers, shape_in(file) | ends]

    def _against_memory(self) -> Iterator[str]:
        yield from super()._against_memory()
        if self.kaixhin_weights is not None:
            yield "kaixhin_weights, which is a whole network"

    def return_bounds(self) -> tuple[float | str, float | str]:
        return self.v_min, self.v_max

    def network_options(self) -> dict[str, Any]:
        """The keyword arguments that these settings give to `RainbowNetwork`."""
        names = ("hidden", "activation", "atoms", "v_min", "v_max", "sigma0")
        return {name: getattr(self, name) for name in names}
