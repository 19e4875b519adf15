"""Showing a loss randomly changed images."""

from collections.abc import Mapping

from tensordict import TensorDictBase
from torch import nn

from trl_components import functional
from trl_components.modules.encoders.images import ImageLayout
from trl_components.objectives.base import WrappingLoss
from trl_components.spaces import Key


def on_changed_images(
    loss: nn.Module,
    batch: TensorDictBase,
    images: Mapping[Key, tuple[ImageLayout, int]],
    intensity: float,
) -> TensorDictBase:
    """The outputs of `loss`. `images` has each entry's layout and largest shift."""
    changed = batch.copy()
    for key, (layout, limit) in images.items():
        for side in (changed, changed["next"]):
            planes = functional.random_shift(layout.planes(side[key]), limit)
            planes = functional.random_intensity(planes, intensity)
            side[key] = layout.images(planes).reshape(side[key].shape)
    outputs = loss(changed)
    priority = getattr(getattr(loss, "tensor_keys", None), "priority", "td_error")
    batch.update(changed.select(priority, strict=False))
    return outputs


class AugmentedLoss(WrappingLoss):
    """DrQ's augmentation (Kostrikov et al. 2021, arXiv:2004.13649), around any loss.

    Each image, now and next, is moved by its own whole number of pixels, and its edge is repeated.
    Stacked frames move together.

    Args:
        images: for each entry, its `ImageEncoder`'s `layout` and the largest shift.
        intensity: the deviation of a random factor on each image's brightness.
    """

    def __init__(
        self,
        main: nn.Module,
        images: Mapping[Key, tuple[ImageLayout, int]],
        *,
        intensity: float = 0.0,
    ) -> None:
        super().__init__(main)
        self.images, self.intensity = dict(images), intensity

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        return on_changed_images(self.main, tensordict, self.images, self.intensity)
