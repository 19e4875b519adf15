"""Auxiliary losses, from settings, for any recipe whose encoder reads an image."""

import dataclasses
import functools
from typing import Any

from torch import nn

from trl_components import objectives
from trl_components.errors import InputError
from trl_components.modules import Encoder, ImageEncoder
from trl_components.modules.encoders.images import SMALL_IMAGE, ImageLayout
from trl_components.settings.base import AuxiliarySettings
from trl_components.training import roles_of


def with_auxiliary(settings: AuxiliarySettings, loss: nn.Module) -> nn.Module:
    """`loss`, joined by the auxiliary losses that have a weight."""
    values = dataclasses.asdict(settings)
    coefficient, shift, shift_main = (values.pop(x) for x in ("coefficient", "shift", "shift_main"))
    intensity = values.pop("intensity")
    weights = {
        name: coefficient * weight for name, weight in values.items() if coefficient * weight
    }
    if not weights and not shift_main:
        return loss
    roles = roles_of(loss)
    is_of_critics = weights and roles.critics is not None
    networks = [roles.critics] if is_of_critics else [roles.loss, roles.actor]
    layers = list(nn.ModuleList(x for x in networks if x is not None).modules())
    layers = [x for x in layers if roles.followers.isdisjoint(x.parameters())]
    images = [x for x in layers if isinstance(x, Encoder) and hasattr(x, "image_space")]
    if any(getattr(x, "trunk", None) == "symbols" for x in images) and intensity:
        raise InputError("auxiliary.intensity would change the classes that trunk=symbols reads.")
    if not weights:
        if not images:
            raise InputError(
                "There is no image to shift. Set env.pixels=true, or auxiliary.shift_main=false. "
                "An encoder of your own names its image by the attribute image_space."
            )
        shifts = {x.in_keys[0]: _shifted(x, shift) for x in images}
        return objectives.AugmentedLoss(loss, shifts, intensity=intensity)
    if len(images) != 1:
        raise InputError(f"The auxiliary settings need one image to observe, not {len(images)}.")
    (image,) = images
    makers: dict[str, Any] = {
        "future": functools.partial(objectives.FutureLoss, action_space=roles.action_space),
        "reward": objectives.RewardLoss,
        "byol": objectives.BYOLLoss,
        "autoencoder": objectives.AutoencoderLoss,
        "rotation": objectives.RotationLoss,
    }
    shift = _shifted(image, shift)[1]
    losses = {makers[name](image, shift=shift): weight for name, weight in weights.items()}
    return objectives.CombinedLoss(loss, losses, shift_main=shift_main, intensity=intensity)


def _shifted(image: Encoder, shift: int | None) -> tuple[ImageLayout, int]:
    layout = image.layout if isinstance(image, ImageEncoder) else ImageLayout(image.image_space)
    usual = 4 if layout.height >= SMALL_IMAGE else 1
    return layout, usual if shift is None else shift
