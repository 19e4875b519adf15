"""Independent seeds from one seed."""

import contextlib
import zlib
from collections.abc import Iterator

import numpy as np
from torchrl.checkpoint import GlobalRNGState


def derive_seed(seed: int, *purpose: int | str) -> int:
    """A 31-bit seed, which every simulator takes. Unlike seed + i, runs do not share them."""
    path = [zlib.crc32(part.encode()) if isinstance(part, str) else part for part in purpose]
    return int(np.random.SeedSequence(seed, spawn_key=path).generate_state(1)[0]) >> 1


@contextlib.contextmanager
def preserved_random_state() -> Iterator[None]:
    """Whatever draws from Python's, NumPy's or torch's generator inside leaves no trace."""
    generators = GlobalRNGState()
    state = generators.state_dict()
    try:
        yield
    finally:
        generators.load_state_dict(state)
