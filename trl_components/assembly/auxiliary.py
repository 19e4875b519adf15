"""Settings and wiring of auxiliary losses, for any recipe whose encoder reads an image."""

import functools
from typing import Any

from pydantic.dataclasses import dataclass
from torchrl.objectives import LossModule, SoftUpdate

from trl_components import objectives
from trl_components.assembly import settings as types
from trl_components.assembly.settings import RULES
from trl_components.errors import InputError
from trl_components.modules.images import SMALL_IMAGE


@dataclass(config=RULES)
class AuxiliarySettings:
    coefficient: types.NonNegative
    future: types.NonNegative
    reward: types.NonNegative
    byol: types.NonNegative
    autoencoder: types.NonNegative
    rotation: types.NonNegative
    shift: types.CountOrZero | None
    shift_main: bool

    @property
    def needs_one_step(self) -> bool:
        return self.coefficient * (self.future + self.reward) > 0


def with_auxiliary(
    settings: AuxiliarySettings, main: LossModule, encoder: Any, action_space: Any
) -> tuple[LossModule, list[str], list[Any], list[SoftUpdate]]:
    """The loss to train, and the loss keys, parameters and target updaters that were added."""
    makers: dict[str, Any] = {
        "future": functools.partial(objectives.FutureLoss, action_space=action_space),
        "reward": objectives.RewardLoss,
        "byol": objectives.BYOLLoss,
        "autoencoder": objectives.AutoencoderLoss,
        "rotation": objectives.RotationLoss,
    }
    weights = {name: settings.coefficient * getattr(settings, name) for name in makers}
    chosen = [name for name, weight in weights.items() if weight]
    if not chosen and not settings.shift_main:
        return main, [], [], []
    images = getattr(encoder, "images", [encoder] if hasattr(encoder, "image_space") else [])
    if len(images) != 1:
        raise InputError(f"The auxiliary settings need one image to observe, not {len(images)}.")
    (image,) = images
    usual_shift = 4 if image.layout.height >= SMALL_IMAGE else 1
    shift = usual_shift if settings.shift is None else settings.shift
    device = next(image.parameters()).device
    losses = {makers[n](image, shift=shift).to(device): weights[n] for n in chosen or ["reward"]}
    loss = objectives.CombinedLoss(main, losses, shift_main=settings.shift_main)
    known = set(main.parameters())
    heads = [parameter for parameter in loss.auxiliary.parameters() if parameter not in known]
    updaters = [SoftUpdate(loss.auxiliary["byol"], eps=0.999)] if "byol" in chosen else []
    return loss, [f"loss_{name}" for name in chosen], heads, updaters
