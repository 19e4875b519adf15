"""Batches that mix the transitions of two buffers."""

import math
from collections.abc import Iterator

import torch
from tensordict import TensorDictBase
from torch.nn.functional import pad

from trl_components.data.buffer import ReplayBuffer
from trl_components.errors import InputError
from trl_components.spaces import INFO, STEP_GAMMA, STEP_INFO, STEP_REWARDS
from trl_components.tensordicts import leaves, moved

_BATCHES_PER_GATHER, _BYTES_PER_GATHER = 20, 32 << 20


def mixed_batches(
    real: ReplayBuffer,
    imagined: ReplayBuffer,
    count: int,
    *,
    real_share: float,
    newest: int | None = None,
) -> Iterator[TensorDictBase]:
    """`count` batches of `real`'s batch size, all real while `imagined` is empty.

    Each row comes from its own buffer's sampler, with its own n-step span and importance weight.
    Of the other entries, a batch has those that both buffers have. `index` is for
    `real.update_priority` and `imagined_index` for `imagined`'s: each is -1 in the other's rows.

    Args:
        newest: draw imagined rows, uniformly, from this many of the latest.
    """
    size = real.batch_size
    if size is None or not 0 <= real_share <= 1:
        raise InputError(
            "mixed_batches needs a real buffer with a batch_size, and a share in [0, 1]."
        )
    if newest is not None and not imagined.is_uniform:
        raise InputError(
            "newest draws uniformly, so it would bypass the imagined buffer's sampler."
        )
    if imagined.reward_scaler is not None:
        raise InputError("The real buffer's reward_scaler scales all rows. The other needs none.")
    real_rows = round(size * real_share) if len(imagined) else size
    for together in gathers(count, real, imagined):
        own = drawn = None
        if real_rows:
            own = real.sample(together * real_rows)
        if rows := together * (size - real_rows):
            drawn = imagined.sample(rows) if newest is None else _recent(imagined, rows, newest)
            drawn = real.reward_scaler.scale(drawn) if real.reward_scaler else drawn
        yield from side_by_side(own, drawn, together).unbind(0)


def gathers(count: int, first: ReplayBuffer, second: ReplayBuffer) -> Iterator[int]:
    """How many of `count` batches to draw together at each turn."""
    row_bytes = max(
        x.nbytes // x.max_size * math.prod(x.sample_shape) for x in (first.storage, second.storage)
    )
    most = min(_BATCHES_PER_GATHER, _BYTES_PER_GATHER // max(1, row_bytes * first.batch_size) or 1)
    if not (first.is_uniform and second.is_uniform):
        most = 1  # A sampler with priorities must see those of the batch before.
    return (min(most, count - done) for done in range(0, count, most))


def side_by_side(
    real: TensorDictBase | None, imagined: TensorDictBase | None, count: int
) -> TensorDictBase:
    """`count` batches [count, rows], each with an equal part of both samples."""
    samples = {"index": real, "imagined_index": imagined}
    parts = _alike([_indexed(rows, name) for name, rows in samples.items() if rows is not None])
    return torch.cat([part.unflatten(0, (count, len(part) // count)) for part in parts], 1)


def _recent(buffer: ReplayBuffer, rows: int, newest: int) -> TensorDictBase:
    ages = torch.randint(min(newest or len(buffer), len(buffer)), (rows,))
    slots = (buffer.storage.head - 1 - ages) % buffer.storage.max_size
    return buffer[slots].set("index", moved(slots, buffer.storage.device))


def _indexed(rows: TensorDictBase, name: str) -> TensorDictBase:
    slots = rows["index"].reshape(rows.shape)
    none = torch.full_like(slots, -1)
    return rows.update({"index": none, "imagined_index": none, name: slots})


def _alike(parts: list[TensorDictBase]) -> list[TensorDictBase]:
    """The parts with one layout. What a plain one-step sample leaves unsaid is filled in."""
    present = {key for part in parts for key in part.keys(True)}
    span = max((p[STEP_REWARDS].shape[-1] for p in parts if STEP_REWARDS in p), default=0)
    for part in parts:
        reward = part["next", "reward"].reshape(*part.shape, -1).float()
        usual = {
            "steps_to_next_obs": torch.ones_like(reward[..., 0], dtype=torch.long),
            "priority_weight": torch.ones_like(reward[..., 0]),
            "one_step": part["next"].copy(),
            STEP_REWARDS: reward,
            STEP_GAMMA: torch.ones_like(reward[..., 0]),
        }
        if "steps_to_next_obs" in part:
            del usual["one_step"]  # Its `next` is further away.
        elif STEP_INFO in present and INFO in part:
            usual[STEP_INFO] = part[INFO].apply(lambda x, at=part.ndim: x.float().unsqueeze(at))
        part.update({key: x for key, x in usual.items() if key in present and key not in part})
        for path, steps in leaves(part).items() if span else ():
            if path[:2] in (STEP_REWARDS, STEP_INFO):
                inner = (0, 0) * (steps.ndim - part.ndim - 1)
                part[path] = pad(steps, (*inner, 0, span - steps.shape[part.ndim]))
    keys = sorted(set.intersection(*(set(part.keys(True, True)) for part in parts)), key=str)
    return [part.select(*keys) for part in parts]
