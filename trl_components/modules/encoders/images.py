"""Convolutional trunks, and the layout of the images that they read."""

import math
from typing import Literal, NamedTuple

import torch
from gymnasium import spaces
from torch import Tensor, nn

from trl_components.errors import InputError, check_choice
from trl_components.graphs.tracing import is_tracing
from trl_components.modules.encoders.base import Encoder
from trl_components.modules.encoders.pretrained import EachFrame, PretrainedTrunk
from trl_components.spaces import Key, Observation, Space, as_space


class _Trunk(NamedTuple):
    layers: list[tuple[int, int, int, int]]
    """The channels, kernel, stride and padding of each."""
    centre: float = 0.0
    """What is subtracted from its inputs."""


_TRUNKS = {
    "data_efficient": _Trunk([(32, 5, 5, 0), (64, 5, 5, 0)]),
    "canonical": _Trunk([(32, 8, 4, 0), (64, 4, 2, 0), (64, 3, 1, 0)]),
    "canonical_padded": _Trunk([(32, 8, 4, 1), (64, 4, 2, 0), (64, 3, 1, 0)]),
    "drqv2": _Trunk([(32, 3, 2, 0), (32, 3, 1, 0), (32, 3, 1, 0), (32, 3, 1, 0)], centre=0.5),
    "grid": _Trunk([(16, 3, 1, 0)]),
    "symbols": _Trunk([(16, 1, 1, 0), (16, 2, 1, 0)]),
}
SMALL_IMAGE = 36
"""The canonical trunk needs at least this many pixels a side."""
SYMBOLS = 12
"""How many classes the symbols trunk reads."""


Channels = Literal["auto", "first", "last", "by_last_three"] | int
"""A number says how many axes follow the width. Only `stored_channels` gives "by_last_three"."""
_SMALLEST_SIDE, _USUAL_CHANNELS = 3, 4


class ImageLayout:
    """Height and width are neighbouring axes. All others, such as colours and stacked frames, are
    read as channels.
    """

    def __init__(self, space: spaces.Box, channels: Channels = "auto") -> None:
        top = float(space.high.max())
        self.shape, self.brightest = space.shape, top if 0 < top < 1e30 else 1.0
        self._trailing = _axes_after_width(space.shape, channels)
        self.height, self.width = _sides(space.shape, self._trailing)
        self.channels = math.prod(space.shape) // (self.height * self.width)
        others = space.shape if self._trailing else space.shape[:-2]
        self.colours = 3 if others[-1:] == (3,) else 1
        """It is RGB if the last of its other axes has the length 3."""

    def planes(self, images: Tensor) -> Tensor:
        """Any batch of images as [N, C, H, W]."""
        for _ in range(self._trailing):
            images = images.movedim(-1, -2 - self._trailing)
        return images.reshape(-1, self.channels, self.height, self.width)

    def images(self, planes: Tensor) -> Tensor:
        """The inverse of `planes`, with one batch dimension."""
        end = len(self.shape) - self._trailing
        split = planes.reshape(
            -1, *self.shape[: end - 2], *self.shape[end:], self.height, self.width
        )
        return split.movedim((-2, -1), (end - 1, end))


def _sides(shape: tuple[int, ...], trailing: int) -> tuple[int, int]:
    return shape[-trailing - 2], shape[-trailing - 1]


def _axes_after_width(shape: tuple[int, ...], channels: Channels) -> int:
    if not (type(channels) is int and channels >= 0) and channels != "by_last_three":
        check_choice("channels", channels, ("auto", "first", "last"))
    if len(shape) == 2 or channels == "first":
        return 0
    if isinstance(channels, int):
        if channels > len(shape) - 2:
            raise InputError(f"An image of {shape} cannot have {channels} axes after its width.")
        return channels
    options = {x: _sides(shape, x) for x in range(len(shape) - 1)}
    options = {x: sides for x, sides in options.items() if min(sides) >= _SMALLEST_SIDE}
    squares = [x for x, (height, width) in options.items() if height == width]
    largest = next((x for x in options if _stands_out(shape, x)), None)
    if largest is not None and set(squares) - {largest}:  # A square must be clearly outdone.
        side, other = min(options[largest]), max(options[x][0] for x in squares if x != largest)
        is_clear = side > _USUAL_CHANNELS if largest in squares else side >= 4 * other
        largest, squares = largest if is_clear else None, []
    if channels == "last":
        return largest or 1
    if channels == "by_last_three" or not options:  # With no options, no kernel fits anywhere.
        first, middle, last = shape[-3:]
        return int(first == middle or (middle != last and last < first))
    if largest is not None:
        return largest
    if len(squares) == 1:
        return squares[0]
    if squares == [0, 1] or (squares == [1, 2] and shape[-4] <= _USUAL_CHANNELS):
        return 1  # As many channels, or frames, as rows. Gymnasium has colours last, frames first.
    names = {0: "first", 1: "last" if len(shape) == 3 else "1"}
    ways = (
        f"{names.get(x, x)} for {' x '.join(map(str, _sides(shape, x)))}"
        for x in range(len(shape) - 1)
    )
    raise InputError(
        f"The shape {shape} does not show which axes are an image's height and width. Set "
        f"images.channels, or an encoder's channels, to {', or '.join(ways)}."
    )


def _stands_out(shape: tuple[int, ...], trailing: int) -> bool:
    """Whether these two axes are too long to be the channels, beside the others."""
    end = len(shape) - trailing
    side, rest = min(_sides(shape, trailing)), max(*shape[: end - 2], *shape[end:], 0)
    return side >= 2 * rest or (rest < side and rest <= _USUAL_CHANNELS)


class ImageEncoder(Encoder):
    """A convolutional trunk over one image entry, whose values it scales to [0, 1].

    Args:
        image_space: a `Box` with two axes or more. Values are divided by its upper bound.
        trunk: "data_efficient" and "canonical" are Rainbow's. "canonical_padded" pads its first
            layer by one pixel. "grid" is for small boards, and "symbols" for those whose cells
            hold class numbers below 12, as MiniGrid's do. "auto" is "canonical" or "grid", by size.
            "drqv2" is that method's, and scales to [-0.5, 0.5]. A `PretrainedTrunk` is given each
            of the stacked frames apart.
        key: the entry to read.
        channels: where colours and stacked frames are: "first", "last", or the number of axes
            that follow the width. "auto" takes the two axes that are clearly the longest for
            height and width, or else two of one length, and refuses any other shape.
    """

    is_repeatable = True

    def __init__(
        self,
        image_space: Space,
        *,
        trunk: str | PretrainedTrunk = "auto",
        key: Key = "pixels",
        channels: Channels = "auto",
    ) -> None:
        image_space = as_space(image_space)
        if not isinstance(image_space, spaces.Box) or len(image_space.shape) < 2:
            raise InputError(f"An image needs a Box with two axes or more, not {image_space}.")
        layout = ImageLayout(image_space, channels)
        is_large = min(layout.height, layout.width) >= SMALL_IMAGE
        if trunk == "auto":
            trunk = "canonical" if is_large else "grid"
        convs, features = _layers(trunk, layout)
        super().__init__([key], features)
        self.image_space, self.layout, self.convs = image_space, layout, convs
        self.trunk = trunk if isinstance(trunk, str) else trunk.blueprint["name"]
        self._centre = _TRUNKS[trunk].centre if isinstance(trunk, str) else 0.0
        self._prefers_channels_last = is_large and isinstance(trunk, str)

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
            if self._prefers_channels_last and planes.is_cpu:
                # oneDNN would otherwise copy each layer's input and output to a layout of its own.
                planes = planes.contiguous(memory_format=torch.channels_last)
            x = planes * (1 / self.layout.brightest)
            x = x - self._centre if self._centre else x
        batch = images.shape[: images.ndim - len(self.layout.shape)]
        return self.convs(x).reshape(*batch, self.out_features)


def _layers(trunk: str | PretrainedTrunk, layout: ImageLayout) -> tuple[nn.Module, int]:
    """With the number of features that they give."""
    sides = [layout.height, layout.width]
    if isinstance(trunk, PretrainedTrunk):
        each, name = EachFrame(trunk, layout.colours), trunk.blueprint["name"]
        try:
            with torch.no_grad():
                return each, each(trunk.mean.new_zeros(1, layout.channels, *sides)).numel()
        except (RuntimeError, AssertionError) as error:
            raise InputError(f"{name} cannot read images of {layout.shape}: {error}") from error
    check_choice("trunk", trunk, ["auto", *_TRUNKS])
    depth, layers = layout.channels * (SYMBOLS if trunk == "symbols" else 1), list[nn.Module]()
    for width, kernel, stride, padding in _TRUNKS[trunk].layers:
        layers += [nn.Conv2d(depth, width, kernel, stride, padding), nn.ReLU()]
        depth, sides = width, [(x + 2 * padding - kernel) // stride + 1 for x in sides]
        if min(sides) < 1:
            raise InputError(f"Images of {layout.shape} are too small for trunk={trunk}.")
    return nn.Sequential(*layers), depth * math.prod(sides)
