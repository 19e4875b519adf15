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
from trl_components.training.groups import critics_of, innermost


def with_auxiliary(settings: AuxiliarySettings, loss: nn.Module) -> nn.Module:
    """`loss`, joined by the auxiliary losses that have a weight."""
    values = dataclasses.asdict(settings)
    coefficient, shift, shift_main = (values.pop(x) for x in ("coefficient", "shift", "shift_main"))
    weights = {
        name: coefficient * weight for name, weight in values.items() if coefficient * weight
    }
    if not weights and not shift_main:
        return loss
    main = innermost(loss)
    valuing = getattr(main, critics_of(main) or "", main)
    images = [x for x in valuing.modules() if isinstance(x, Encoder) and hasattr(x, "image_space")]
    if len(images) != 1:
        raise InputError(f"The auxiliary settings need one image to observe, not {len(images)}.")
    (image,) = images
    action_space = next(
        (x.action_space for x in main.modules() if hasattr(x, "action_space")), None
    )
    makers: dict[str, Any] = {
        "future": functools.partial(objectives.FutureLoss, action_space=action_space),
        "reward": objectives.RewardLoss,
        "byol": objectives.BYOLLoss,
        "autoencoder": objectives.AutoencoderLoss,
        "rotation": objectives.RotationLoss,
    }
    if shift is None:
        layout = image.layout if isinstance(image, ImageEncoder) else ImageLayout(image.image_space)
        shift = 4 if layout.height >= SMALL_IMAGE else 1
    losses = {makers[n](image, shift=shift): w for n, w in (weights or {"reward": 0.0}).items()}
    return objectives.CombinedLoss(loss, losses, shift_main=shift_main)
