"""Image augmentations, drawn for each sample on the images' device."""

import torch
from torch import Tensor


def shift_images(images: Tensor, offsets: Tensor) -> Tensor:
    """Move each of `images` [N, C, H, W] by its `offsets` [N, 2], repeating the edge pixels."""
    for axis, offset in zip((2, 3), offsets.unbind(-1), strict=True):
        size = images.shape[axis]
        source = (torch.arange(size, device=images.device) - offset[:, None]).clamp(0, size - 1)
        source = source[:, None, :, None] if axis == 2 else source[:, None, None, :]
        images = images.gather(axis, source.expand_as(images))
    return images


def random_shift(images: Tensor, limit: int) -> Tensor:
    """Shift each image by its own offset, of up to `limit` pixels each way."""
    if limit == 0:
        return images
    offsets = torch.randint(-limit, limit + 1, (len(images), 2), device=images.device)
    return shift_images(images, offsets)


def random_intensity(images: Tensor, deviation: float) -> Tensor:
    """Multiply each image by its own factor near 1, which is within two deviations of it."""
    if deviation == 0:
        return images
    noise = torch.randn((len(images), 1, 1, 1), device=images.device)
    return images * (1 + deviation * noise.clamp(-2, 2))


def rotate_images(images: Tensor, turns: Tensor) -> Tensor:
    """Turn each of the square `images` [N, C, H, H] anticlockwise by its `turns` [N] quarters."""
    turns = turns.view(-1, 1, 1, 1)
    images = torch.where(turns % 2 == 1, images.rot90(1, (2, 3)), images)
    return torch.where(turns >= 2, images.flip(2, 3), images)
