"""Settings of Rainbow."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from trl_components.settings.base import (
    Atoms,
    AuxiliarySettings,
    Count,
    HERSettings,
    NonNegative,
    Number,
    OptimizerSettings,
    Section,
    Settings,
    Share,
)


@dataclass(kw_only=True)
class RainbowOptimizers(Section):
    critic: OptimizerSettings


@dataclass(kw_only=True)
class RainbowSettings(Settings):
    """The settings of `rainbow`, which configs/rainbow.yaml explains."""

    recipe: ClassVar[str] = "rainbow"

    atoms: Atoms
    v_min: Number | Literal["auto"]
    v_max: Number | Literal["auto"]
    sigma0: NonNegative
    target_period: Count
    clip_rewards: bool | Literal["auto"]
    life_loss_terminal: bool
    eval_epsilon: Share
    kaixhin_weights: str | None
    optim: RainbowOptimizers
    her: HERSettings
    auxiliary: AuxiliarySettings

    @property
    def clips_rewards(self) -> bool:
        from trl_components.envs.make import is_atari  # Its package imports torch.

        return is_atari(self.env.id) if self.clip_rewards == "auto" else self.clip_rewards

    def _against_memory(self) -> Iterator[str]:
        yield from super()._against_memory()
        if self.kaixhin_weights is not None:
            yield "kaixhin_weights, which is a whole network"

    def evaluation_options(self) -> dict[str, Any]:
        return {"epsilon": self.eval_epsilon}

    def network_options(self) -> dict[str, Any]:
        """The keyword arguments that these settings give to `RainbowNetwork`."""
        names = ("hidden", "activation", "atoms", "v_min", "v_max", "sigma0")
        return {name: getattr(self, name) for name in names}
