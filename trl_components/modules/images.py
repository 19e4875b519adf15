"""Convolutional trunks, and the layout of the images that they read."""

import math
from typing import Any, Literal

import torch
from gymnasium import spaces
from torch import Tensor, nn

from trl_components.errors import InputError, check_choice
from trl_components.modules.base import Encoder, is_tracing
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
SYMBOLS = 12
"""How many classes the symbols trunk reads."""


Channels = Literal["auto", "first", "last"]


class ImageLayout:
    """Reads [H, W], or [C, H, W] or [H, W, C] with or without a leading stack of frames."""

    def __init__(self, space: spaces.Box, channels: Channels = "auto") -> None:
        top = float(space.high.max())
        self.shape, self.brightest = space.shape, top if 0 < top < 1e30 else 1.0
        first, middle, last = (1, *space.shape)[-3:]
        looks_last = first == middle or (middle != last and last < first)
        self.channels_last = len(space.shape) > 2 and (
            looks_last if channels == "auto" else channels == "last"
        )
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
        image_space: a `Box` with two axes or more. Values are divided by its upper bound.
        trunk: "data_efficient" and "canonical" are Rainbow's. "canonical_padded" pads its first
            layer by one pixel. "grid" is for small boards, and "symbols" for those whose cells
            hold class numbers below 12, as MiniGrid's do. "auto" is "canonical" or "grid", by size.
        key: the entry to read.
        channels: where the channel axis is. "auto" takes the odd one out, or else the smaller end.
    """

    def __init__(
        self,
        image_space: Space,
        *,
        trunk: str = "auto",
        key: Key = "pixels",
        channels: Channels = "auto",
    ) -> None:
        check_choice("trunk", trunk, ["auto", *TRUNKS])
        image_space = as_space(image_space)
        if not isinstance(image_space, spaces.Box) or len(image_space.shape) < 2:
            raise InputError(f"An image needs a Box with two axes or more, not {image_space}.")
        check_choice("channels", channels, ("auto", "first", "last"))
        layout = ImageLayout(image_space, channels)
        if trunk == "auto":
            trunk = "grid" if min(layout.height, layout.width) < SMALL_IMAGE else "canonical"
        depth = layout.channels * (SYMBOLS if trunk == "symbols" else 1)
        sides, layers = [layout.height, layout.width], list[Any]()
        for width, kernel, stride, padding in TRUNKS[trunk]:
            layers += [nn.Conv2d(depth, width, kernel, stride, padding), nn.ReLU()]
            depth, sides = width, [(x + 2 * padding - kernel) // stride + 1 for x in sides]
            if min(sides) < 1:
                raise InputError(f"Images of {image_space.shape} are too small for trunk={trunk}.")
        super().__init__([key], depth * math.prod(sides))
        self.image_space, self.layout, self.trunk = image_space, layout, trunk
        self.convs = nn.Sequential(*layers)

    def encode(self, observation: Observation) -> Tensor:
        images = observation[self.in_keys[0]]
        planes = self.layout.planes(images)
        if self.trunk == "symbols":
            if planes.is_cpu and not is_tracing() and planes.numel() and planes.max() >= SYMBOLS:
                raise InputError(
                    f"trunk=symbols reads classes below {SYMBOLS}, and {self.in_keys[0]!r} "
                    f"has {planes.max()}."
                )
            classes = torch.arange(SYMBOLS, device=planes.device).view(-1, 1, 1)
            x = (planes.unsqueeze(2) == classes).flatten(1, 2).float()
        else:
            x = planes * (1 / self.layout.brightest)
        batch = images.shape[: images.ndim - len(self.layout.shape)]
        return self.convs(x).reshape(*batch, self.out_features)
