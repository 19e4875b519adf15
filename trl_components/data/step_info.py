"""Entries of info over all the steps that an n-step sample spans."""

import torch
from tensordict import TensorDictBase
from torch import Tensor

from trl_components.data.storage.columns import Columns
from trl_components.errors import InputError
from trl_components.spaces import INFO, STEP_INFO, Key
from trl_components.tensordicts import Leaves, path_of


def read_step_info(stored: Columns, spans: Tensor, spanned: Tensor) -> Leaves:
    """[B, n, ...] in float32 for the slots `spans` [B, n], and zero where `spanned` is off."""
    found = {}
    for path, column in stored.tensors.items():
        is_bytes = column.dtype == torch.uint8 and column.ndim > 1  # Text, or an image.
        if path[:2] == INFO and not is_bytes:
            values = stored.read(path, spans.reshape(-1)).float().unflatten(0, spans.shape)
            is_past = ~spanned.view(*spans.shape, *[1] * (column.ndim - 1))
            found[*STEP_INFO, *path[2:]] = values.masked_fill(is_past, 0)
    return found


def discounted_info(batch: TensorDictBase, key: Key, gamma: float | Tensor) -> Tensor:
    """An entry of info, summed over each sample's steps with the discount that rewards get.

    The result is float32 [*batch, ...]. For one-step samples it is the entry itself.
    """
    is_one_step = "steps_to_next_obs" not in batch
    values = batch.get((*(INFO if is_one_step else STEP_INFO), *path_of(key)), None)
    if not isinstance(values, Tensor):
        raise InputError(
            f"The batch has no numbers under info[{key!r}]. Name the entry in the collector's "
            "info_keys. If the batch mixes two buffers, both must hold it."
        )
    if is_one_step:
        return values.float()
    delays = torch.arange(values.shape[batch.ndim], device=values.device)
    return (values.movedim(batch.ndim, -1) * gamma**delays).sum(-1)
