"""Finding out what a batch does when it is asked to reset some of its copies."""

import contextlib
import warnings
import weakref
from collections.abc import Iterator
from typing import Literal, Protocol

import torch
from torch import Tensor

from trl_components.process.seeding import preserved_random_state

Response = Literal["obeys", "restarts all", "unknown"]

_STEPS = 7
_KNOWN: weakref.WeakKeyDictionary[object, Response] = weakref.WeakKeyDictionary()


class Trial(Protocol):
    """Each method returns what the copies then show, as a row of numbers for each."""

    def start(self) -> Tensor:
        """Reset all, from one and the same seed."""

    def step(self) -> Tensor:
        """With the same action each time."""

    def reset(self, only_first: bool) -> Tensor:
        """The rows of the copies that were not chosen are as the environment gave them."""


def response_of(env: object, trial: Trial) -> Response:
    """What `env` declares as `resets_by_mask`, or else what a few steps show, once."""
    if (
        declared := getattr(type(env), "resets_by_mask", vars(env).get("resets_by_mask"))
    ) is not None:
        return "obeys" if declared else "restarts all"
    if env not in _KNOWN:
        try:
            _KNOWN[env] = _response(trial, type(env).__name__)
        except RuntimeError:  # mjlab's, for one, refuses to step a copy that has ended.
            _KNOWN[env] = "unknown"
    return _KNOWN[env]


def _response(trial: Trial, name: str) -> Response:
    """The other copies either go on as if nothing had been reset, or as if all had been.

    What a reset returns for them does not tell which, since it may be anything.
    """

    def played(only_first: bool | None) -> tuple[Tensor, Tensor, Tensor]:
        with seeded(0):
            trial.start()
            *_, before = (trial.step() for _ in range(_STEPS))
            shown = before if only_first is None else trial.reset(only_first)
            return before[1:], shown[1:], trial.step()[1:]

    (*_, untouched), (*_, restarted), (before, shown, found) = map(played, (None, False, True))
    # Where the seed does not repeat it, one step is still short beside the way from the start.
    for stayed, started, share in ((untouched, restarted, 0.1), (before, shown, 0.5)):
        if _distance(found, started) < share * _distance(found, stayed):
            return "restarts all"
        if _distance(found, stayed) < share * _distance(found, started):
            return "obeys"
    if _distance(before, shown):
        warnings.warn(
            f"A trial did not show whether {name} restarts every copy when one is reset. It is "
            "taken not to. Say which by its attribute resets_by_mask, True or False.",
            stacklevel=1,
        )
    return "unknown"


def _distance(first: Tensor, second: Tensor) -> float:
    return float((first - second).abs().nan_to_num(0).mean())


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Many environments draw from torch's global generator, or seed it, and it is not theirs."""
    with preserved_random_state():
        torch.manual_seed(seed)
        yield
