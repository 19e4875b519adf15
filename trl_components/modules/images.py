"""Convolutional trunks, and the layout of the images that they read."""

import math
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from trl_components.errors import InputError, check_choice
from trl_components.modules.base import Encoder
from trl_components.spaces import Key, Observation, Space, as_space

# (channels, kernel, stride, padding) of each layer.
TRUNKS = {
    "data_efficient": [(32, 5, 5, 0), (64, 5, 5, 0)],
    "canonical": [(32, 8, 4, 0), (64, 4, 2, 0), (64, 3, 1, 0)],
    "canonical_padded": [(32, 8, 4, 1), (64, 4, 2, 0), (64, 3, 1, 0)],
    "grid": [(16, 3, 1, 0)],
    "symbols": [(16, 1, 1, 0), (16, 2, 1, 0)],
}
SMALL_IMAGE = 36
"""The canonical trunk needs at least this many pixels a side."""
_SYMBOLS = 12


class ImageLayout:
    """Reads [C, H, W] or [H, W, C], with or without a leading stack of frames."""

    def __init__(self, space: spaces.Box) -> None:
        self.shape, self.brightest = space.shape, float(space.high.max())
        first, middle, last = space.shape[-3:]
        self.channels_last = first == middle or (middle != last and last < first)
        self.height, self.width = (first, middle) if self.channels_last else (middle, last)
        self.channels = math.prod(space.shape) // (self.height * self.width)

    def planes(self, images: Tensor) -> Tensor:
        """Any batch of images as [N, C, H, W]."""
        images = images.movedim(-1, -3) if self.channels_last else images
        return images.reshape(-1, self.channels, self.height, self.width)

    def images(self, planes: Tensor) -> Tensor:
        """The inverse of `planes`, with one batch dimension."""
        if not self.channels_last:
            return planes.reshape(-1, *self.shape)
        split = planes.reshape(-1, *self.shape[:-3], self.shape[-1], self.height, self.width)
        return split.movedim(-3, -1)


class ImageEncoder(Encoder):
    """A convolutional trunk over one image entry, whose values it scales to [0, 1].

    Args:
        image_space: a uint8 or boolean `Box`, with channels first or last.
        trunk: "data_efficient" and "canonical" are Rainbow's. "canonical_padded" pads its first
            layer by one pixel. "grid" is for small boards, and "symbols" for those whose cells
            hold class numbers below 12, as MiniGrid's do. "auto" is "canonical" or "grid", by size.
        key: the entry to read.
    """

    def __init__(self, image_space: Space, *, trunk: str = "auto", key: Key = "pixels") -> None:
        check_choice("trunk", trunk, ["auto", *TRUNKS])
        image_space = as_space(image_space)
        if not isinstance(image_space, spaces.Box) or len(image_space.shape) < 3:
            raise InputError(f"An image needs a Box with three axes or more, not {image_space}.")
        layout = ImageLayout(image_space)
        if trunk == "auto":
            trunk = "grid" if min(layout.height, layout.width) < SMALL_IMAGE else "canonical"
        channels = layout.channels * (_SYMBOLS if trunk == "symbols" else 1)
        sides, layers = [layout.height, layout.width], list[Any]()
        for width, kernel, stride, padding in TRUNKS[trunk]:
            layers += [nn.Conv2d(channels, width, kernel, stride, padding), nn.ReLU()]
            channels, sides = width, [(x + 2 * padding - kernel) // stride + 1 for x in sides]
            if min(sides) < 1:
                raise InputError(f"Images of {image_space.shape} are too small for trunk={trunk}.")
        super().__init__([key], channels * math.prod(sides))
        self.image_space, self.layout, self.trunk = image_space, layout, trunk
        self.convs = nn.Sequential(*layers)

    def encode(self, observation: Observation) -> Tensor:
        images = observation[self.in_keys[0]]
        planes = self.layout.planes(images)
        if self.trunk == "symbols":
            classes = torch.arange(_SYMBOLS, device=planes.device).view(-1, 1, 1)
            x = (planes.unsqueeze(2) == classes).flatten(1, 2).float()
        else:
            x = planes * (1 / self.layout.brightest)
        batch = images.shape[: images.ndim - len(self.layout.shape)]
        return self.convs(x).reshape(*batch, self.out_features)
