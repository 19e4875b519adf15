"""Keeping a graph equal to the function that it was made from.

A graph repeats the tensor operations of one call, and none of its Python. It is right for as long
as a new call would make the same operations. That is tested by rehearsing one, which compares no
results, so rounding cannot raise an alarm and no change is too small.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from trl_components.graphs.python_values import PythonValues
from trl_components.graphs.rehearsal import Rehearsal, rehearse

_LONGEST_NAME = 80
CHECK_PERIOD = 100
_MOST_CHECKS, _WINDOW = 200, 1_000
"""So many checks in so many updates. More would take longer than the graph saves."""


class Unrepeatable(Exception):
    """No graph can stand for the function. The message says why."""


class FirstCallDiffers(Exception):
    """A graph can stand for the function only after its first call."""


class Changed(Exception):
    """The function now needs another graph. The message names what has changed."""


class Guard:
    """Rehearses `function`, which computes with `network`, before a graph is made of it.

    What the function sets up at its first call stays. If this raises, nothing has changed.
    """

    def __init__(
        self, network: nn.Module, function: Callable[[list[Tensor]], object], inputs: list[Tensor]
    ) -> None:
        self._network, self._function = network, function
        self._values = untouched = PythonValues(network)
        if untouched.iterator:
            raise Unrepeatable(f"it can draw from {untouched.iterator}, which is an iterator")
        try:
            first = second = self._rehearse(inputs, as_traced=False)
            if untouched.changed():
                self._values = PythonValues(network)
                second = self._rehearse(inputs, as_traced=False)
            self._traced = self._rehearse_as_traced(inputs)
            if first is not second and not _have_same_effect(first, second):
                raise FirstCallDiffers
        except BaseException:
            untouched.restore()
            raise
        self.written = [*second.written, *self._traced.written]
        """The tensors that a call changes in place."""
        self._checked_at: int | None = None
        self._window = self._checks = 0

    @property
    def sees_all(self) -> bool:
        """Whether the function can change only through values that are watched."""
        return self._values.sees_all

    def check(self, inputs: list[Tensor], update: int) -> None:
        """Call it before each use of the graph but the first, with the number of the update.

        Raises:
            Changed, Unrepeatable: the graph must not be used again.
        """
        name = self._values.changed()
        is_due = self._checked_at is None or update - self._checked_at >= CHECK_PERIOD
        if name is None and (self.sees_all or not is_due):
            return
        if update // _WINDOW != self._window:
            self._window, self._checks = update // _WINDOW, 0
        self._checks += 1
        if self._checks > _MOST_CHECKS:
            raise Unrepeatable(f"{name} keeps changing")
        if name is not None:
            self._values = PythonValues(self._network)
        if self._rehearse_as_traced(inputs).operations != self._traced.operations:
            raise Changed(name) if name else Unrepeatable(self._unseen_change(update))
        self._checked_at = update

    def _unseen_change(self, update: int) -> str:
        reason = "it reads something that changes and cannot be watched, such as a file or a clock"
        if self._checked_at is None:
            return reason
        return f"{reason}. Updates {self._checked_at + 1:,} to {update - 1:,} may have missed that"

    def _rehearse(self, inputs: list[Tensor], as_traced: bool) -> Rehearsal:
        with self._values.undoing_draws() as drawn:
            rehearsal = rehearse(self._function, inputs, as_traced=as_traced)
        if drawn:
            raise Unrepeatable(
                "it draws random numbers from Python or NumPy, or from a generator of its own"
            )
        return rehearsal

    def _rehearse_as_traced(self, inputs: list[Tensor]) -> Rehearsal:
        try:
            rehearsal = self._rehearse(inputs, as_traced=True)
            if name := self._values.changed():
                raise Unrepeatable(f"it {_change_of(name)} at each call")
            if rehearsal.copies_to_python:
                raise Unrepeatable("it copies a tensor's values to Python or NumPy")
            if rehearsal.has_varying_shape:
                raise Unrepeatable(
                    "a tensor's shape in it depends on the data, as with x[mask]. Multiply by the "
                    "mask, or use torch.where"
                )
        except BaseException:
            self._values.restore()
            raise
        return rehearsal


def _change_of(name: str) -> str:
    owner, is_buffer, key = name.partition("._buffers[")
    if is_buffer:
        return f"replaces its buffer {key.partition(']')[0]} in {owner}"
    return f"changes {name}" if len(name) <= _LONGEST_NAME else f"changes {name.partition('[')[0]}"


def _have_same_effect(this: Rehearsal, that: Rehearsal) -> bool:
    sizes = [(len(x.written), len(x.results)) for x in (this, that)]
    results = [map(torch.nan_to_num, x.results) for x in (this, that)]
    return sizes[0] == sizes[1] and all(map(torch.equal, *results))
