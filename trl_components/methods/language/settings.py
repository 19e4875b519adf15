"""Settings of SAC with hindsight instructions."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Literal

from trl_components.errors import InputError
from trl_components.settings.actor_critic import SACSettings
from trl_components.settings.base import Count, Number, PositiveShare, Section, Share


@dataclass(kw_only=True)
class InstructionSettings(Section):
    method: Literal["none", "heir", "hipss"]
    share: PositiveShare
    horizon: Count
    success_reward: Number | None
    threshold: Share
    fit_every: Count
    fit_updates: Count


@dataclass(kw_only=True)
class LanguageSACSettings(SACSettings):
    """The settings of `language_sac`, which configs/language_sac.yaml explains."""

    recipe: ClassVar[str] = "language_sac"

    hindsight: InstructionSettings

    def conditions(self) -> dict[str, tuple[str, bool]]:
        method = self.hindsight.method
        relabelled = "hindsight.method=heir or hipss", method != "none"
        written = "hindsight.method=hipss", method == "hipss"
        return {
            **super().conditions(),
            **{f"hindsight.{x}": relabelled for x in ("share", "horizon", "success_reward")},
            **{f"hindsight.{x}": written for x in ("threshold", "fit_every", "fit_updates")},
        }

    def check(self) -> None:
        super().check()
        if self.hindsight.method == "hipss" and self.text.model is not None:
            raise InputError(
                "hindsight.method=hipss writes words, and text.model keeps none. Use heir or none."
            )

    def _against_memory(self) -> Iterator[str]:
        yield from super()._against_memory()
        if self.hindsight.method != "none":
            yield "hindsight, which gives each step its own instruction. Set hindsight.method=none"
