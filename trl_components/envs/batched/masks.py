"""Finding out what a batch does when it is asked to reset some of its copies."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Literal, Protocol

import torch
from torch import Tensor

from trl_components.process.seeding import preserved_random_state

Response = Literal["obeys", "restarts all", "unknown"]

_MUCH_NEARER = 0.1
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
    """It is found once for each `env`, by a few steps.

    The other copies either go on as if nothing had been reset, or as if all had been. What a reset
    returns for them does not tell which, since it may be anything.
    """
    if env not in _KNOWN:
        try:
            _KNOWN[env] = _response(trial)
        except RuntimeError:  # mjlab's, for one, refuses to step a copy that has ended.
            _KNOWN[env] = "unknown"
    return _KNOWN[env]


def _response(trial: Trial) -> Response:
    def played(only_first: bool | None) -> tuple[Tensor, Tensor, Tensor]:
        with seeded(0):
            trial.start()
            before = trial.step()
            shown = before if only_first is None else trial.reset(only_first)
            return before[1:], shown[1:], trial.step()[1:]

    (before, _, untouched), (*_, restarted), (again, shown, found) = map(
        played, (None, False, True)
    )
    if _distance(before, again) <= _MUCH_NEARER * _distance(untouched, restarted):
        stays, starts, share = (
            _distance(found, untouched),
            _distance(found, restarted),
            _MUCH_NEARER,
        )
    else:  # Its seed does not repeat it. A step is usually short, though, beside a reset.
        stays, starts, share = _distance(found, again), _distance(found, shown), 0.5
    if starts < share * stays:
        return "restarts all"
    return "obeys" if stays < share * starts else "unknown"


def _distance(first: Tensor, second: Tensor) -> float:
    return float((first - second).abs().nan_to_num(0).mean())


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Many environments draw from torch's global generator, or seed it, and it is not theirs."""
    with preserved_random_state():
        torch.manual_seed(seed)
        yield
