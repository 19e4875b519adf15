"""Independent seeds from one seed."""

import contextlib
import random
import secrets
import zlib
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torchrl.checkpoint import GlobalRNGState

_SEEDERS: list[Callable[[int], object]] = [random.seed, np.random.seed, torch.manual_seed]


def derive_seed(seed: int, *purpose: int | str) -> int:
    """A 31-bit seed, which every simulator takes. Unlike seed + i, runs do not share them."""
    path = [zlib.crc32(part.encode()) if isinstance(part, str) else part for part in purpose]
    return int(np.random.SeedSequence(seed, spawn_key=path).generate_state(1)[0]) >> 1


def fresh_seed() -> int:
    """For a caller who gave none. It comes from the system, and no generator moves."""
    return secrets.randbits(31)


def seed_globals(seed: int) -> None:
    """Python's, NumPy's and torch's generators."""
    for start in _SEEDERS:
        start(seed)


@contextlib.contextmanager
def preserved_random_state() -> Iterator[None]:
    """Whatever draws from Python's, NumPy's or torch's generator inside leaves no trace."""
    generators = GlobalRNGState()
    state = generators.state_dict()
    try:
        yield
    finally:
        generators.load_state_dict(state)


@contextlib.contextmanager
def outliving_seeds() -> Iterator[None]:
    """Code inside may seed the global generators, and what follows still depends on the old seed.

    A generator that it touched goes on from a seed that its earlier state gives. Putting that state
    back would give each copy of an environment the same draws.
    """
    before = _global_states()
    yield
    for seed, old, new in zip(_SEEDERS, before, _global_states(), strict=True):
        if old != new:
            seed(derive_seed(old))


def _global_states() -> list[int]:
    """A checksum for each of `_SEEDERS`."""
    _, words, position, *_ = np.random.get_state()
    states = random.getstate()[1], np.append(words, position), torch.get_rng_state().numpy()
    return [zlib.crc32(np.asarray(state).data) for state in states]
