"""Made-up observations, on which a policy can be compared with a copy of it."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box
from torch import nn

from trl_components.collectors.acting.actions import ActionSource
from trl_components.errors import InputError
from trl_components.process.seeding import preserved_random_state
from trl_components.spaces import Entry, Key
from trl_components.text import Vocabulary

_STORED_ROWS = 8


def trial_rows(
    entries: Sequence[Entry], count: int, vocabulary: Vocabulary
) -> dict[Key, np.ndarray]:
    rows = {}
    for entry in entries:
        if entry.kind == "text":
            blank, random = vocabulary.encode(""), np.random.default_rng(0)
            rows[entry.key] = random.integers(3, size=(count, len(blank))).astype(blank.dtype)
        else:
            if isinstance(space := deepcopy(entry.space), Box) and space.dtype == np.int64:
                # Gymnasium cannot draw up to the largest integer, which bounds a count of steps.
                space.high = space.high.clip(max=space.low.clip(min=0) + 1_000_000)
                space.low = space.low.clip(min=space.high.clip(max=0) - 1_000_000)
            space.seed(0)
            rows[entry.key] = np.array([space.sample() for _ in range(count)], entry.dtype)
    return rows


def _actions(actor: nn.Module, space: Space, rows: dict[Key, np.ndarray]) -> np.ndarray:
    # A made-up mask has nothing to do with the made-up observation beside it.
    source = ActionSource(actor, space, explore=False, count=_STORED_ROWS, checks_moves=False)
    with source.acting():
        return source.choose(rows, _STORED_ROWS)[0]


def record_trial(
    actor: nn.Module, entries: Sequence[Entry], space: Space, vocabulary: Vocabulary
) -> dict[str, Any] | None:
    """None for an actor that does not take such observations, or that acts at random."""
    rows = trial_rows(entries, _STORED_ROWS, vocabulary)
    try:
        with preserved_random_state():
            first, second = _actions(actor, space, rows), _actions(actor, space, rows)
    except Exception:
        return None
    stored = {key: torch.from_numpy(x) for key, x in rows.items()}
    return {"rows": stored, "actions": torch.tensor(first)} if (first == second).all() else None


def check_trial(trial: dict[str, Any], actor: nn.Module, space: Space, what: str) -> None:
    with preserved_random_state():
        found = _actions(actor, space, {key: x.numpy().copy() for key, x in trial["rows"].items()})
    stored = trial["actions"].numpy()
    # Another device rounds differently, and that may turn a tie between discrete actions.
    room = 1e-3 + 0.02 * np.abs(stored).max() if stored.dtype.kind == "f" else 0
    if (np.abs(found - stored) > room).reshape(_STORED_ROWS, -1).any(-1).sum() > 1:
        raise InputError(
            f"{what} acted differently from this module, though the weights fit. Does it have a "
            "hook, other code, or a tensor that is neither a parameter nor a buffer?"
        )
