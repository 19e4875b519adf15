"""Batches that mix real and imagined transitions."""

from collections.abc import Iterator

import torch
from tensordict import TensorDictBase

from trl_components.data.buffer import ReplayBuffer

_BATCHES_PER_GATHER = 20


def mixed_batches(
    real: ReplayBuffer,
    imagined: ReplayBuffer,
    count: int,
    *,
    real_share: float,
    newest: int | None = None,
) -> Iterator[TensorDictBase]:
    """`count` uniform batches of `real`'s batch size, with the keys that both buffers have.

    Imagined rows come from the `newest` that were stored. While there are none, all are real.
    """
    size, stored = real.batch_size, imagined.storage
    real_rows = round(size * real_share) if len(stored) else size
    for first in range(0, count, _BATCHES_PER_GATHER):
        together = min(_BATCHES_PER_GATHER, count - first)
        real.storage.check_filled()
        gathered = real.storage[torch.randint(len(real), (together, real_rows))]
        if real_rows < size:
            ages = torch.randint(
                min(newest or len(stored), len(stored)), (together, size - real_rows)
            )
            parts = gathered, stored[(stored.head - 1 - ages) % stored.max_size]
            keys = sorted(set.intersection(*(set(p.keys(True, True)) for p in parts)), key=str)
            gathered = torch.cat([part.select(*keys) for part in parts], 1)
        yield from gathered.unbind(0)
