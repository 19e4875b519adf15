"""Batches that mix the transitions of two buffers."""

from collections.abc import Iterator

import torch
from tensordict import TensorDictBase

from trl_components.data.buffer import ReplayBuffer
from trl_components.errors import InputError
from trl_components.spaces import STEP_GAMMA, STEP_REWARDS
from trl_components.tensordicts import moved

_BATCHES_PER_GATHER = 20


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
    # A sampler with priorities must see those of the batch before.
    most = _BATCHES_PER_GATHER if real.is_uniform and imagined.is_uniform else 1
    for first in range(0, count, most):
        together, parts = min(most, count - first), []
        if real_rows:
            parts.append(_indexed(real.sample(together * real_rows), "index"))
        if rows := together * (size - real_rows):
            drawn = imagined.sample(rows) if newest is None else _recent(imagined, rows, newest)
            drawn = real.reward_scaler.scale(drawn) if real.reward_scaler else drawn
            parts.append(_indexed(drawn, "imagined_index"))
        pieces = [part.unflatten(0, (together, len(part) // together)) for part in _alike(parts)]
        yield from torch.cat(pieces, 1).unbind(0)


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
        part.update({key: x for key, x in usual.items() if key in present and key not in part})
        if span:
            rewards = part[STEP_REWARDS]
            part[STEP_REWARDS] = torch.nn.functional.pad(rewards, (0, span - rewards.shape[-1]))
    keys = sorted(set.intersection(*(set(part.keys(True, True)) for part in parts)), key=str)
    return [part.select(*keys) for part in parts]
