"""Replaying a function of tensors as a CUDA graph, once that has agreed with the function."""

import contextlib
import functools
import gc
import warnings
from collections.abc import Callable, Iterator, Sequence, Sized
from typing import Generic, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

T = TypeVar("T")

_WARM_UPS, _CHECKS = 2, 2
_TOLERANCE = 0.1
"""Of a tensor's change in one call. Some CUDA kernels add in another order each time."""


def can_record(device: torch.device) -> bool:
    return device.type == "cuda"


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Only one, since torch keeps memory for each."""
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def warming_up(device: torch.device) -> Iterator[None]:
    """torch wants the calls before a capture on another stream than the default."""
    usual, side = torch.cuda.current_stream(device), _side_stream(device)
    side.wait_stream(usual)
    with torch.cuda.stream(side):
        yield
    usual.wait_stream(side)


@contextlib.contextmanager
def noting_waits() -> Iterator[Sized]:
    """Gives the host's waits for the device. Any would spoil a capture, and torch's generator."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="ignore") as waits:
        warnings.filterwarnings("always", "called a synchronizing CUDA operation")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode(before)


def capture(function: Callable[[], T]) -> tuple[Callable[[], None], T]:
    """What replays the function, and the tensors that each replay writes its results to."""
    graph, collects = torch.cuda.CUDAGraph(), gc.isenabled()
    gc.disable()  # Freeing an old graph in the middle of a capture would spoil it.
    try:
        # Other threads, such as a simulator's, may go on using the device.
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            results = function()
    finally:
        if collects:
            gc.enable()
    return graph.replay, results


class Recorded(Generic[T]):
    """Does what `function` does, for inputs of one layout.

    Its first replays are compared with calls of the function, from the same state and random
    numbers. If they differ, or if the function waits for the device, it warns and goes on calling
    the function.

    Args:
        state: the tensors that a call changes in place.
        copies: without it, the next call overwrites the results.
    """

    def __init__(
        self, function: Callable[[list[Tensor]], T], state: Sequence[Tensor], *, copies: bool = True
    ) -> None:
        self.function, self.state = function, [tensor.detach() for tensor in state]
        self._calls, self._is_faithful, self._copies = 0, True, copies

    def __call__(self, tensors: list[Tensor]) -> T:
        self._calls += 1
        if not self._is_faithful:
            return self.function(tensors)
        if self._calls <= _WARM_UPS:
            return self._warmed_up(tensors)
        if self._calls == _WARM_UPS + 1:
            self._inputs = [tensor.clone() for tensor in tensors]
            self._replay, self._results = capture(lambda: self.function(self._inputs))
        is_checked = self._calls <= _WARM_UPS + _CHECKS
        return self._checked(tensors) if is_checked else self._replayed(tensors)

    def _warmed_up(self, tensors: list[Tensor]) -> T:
        """Only the first call may wait, as it sets things up."""
        watching = noting_waits() if self._calls > 1 else contextlib.nullcontext(())
        with warming_up(tensors[0].device), watching as waits:
            results = self.function(tensors)
        if waits:
            self._give_up("the host waits for the device in it, as for .item() or x[mask]")
        return results

    def _give_up(self, reason: str) -> None:
        self._is_faithful = False
        warnings.warn(f"Going on without a CUDA graph, which is slower: {reason}.", stacklevel=1)

    def _replayed(self, tensors: list[Tensor]) -> T:
        torch._foreach_copy_(self._inputs, tensors)
        self._replay()
        return tree_map_only(Tensor, Tensor.clone, self._results) if self._copies else self._results

    def _checked(self, tensors: list[Tensor]) -> T:
        """The replay is undone, so only the function's work counts."""
        device, before = tensors[0].device, [tensor.clone() for tensor in self.state]
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            replayed = [*tree_leaves(self._replayed(tensors)), *map(Tensor.clone, self.state)]
        for tensor, value in zip(self.state, before, strict=True):
            tensor.copy_(value)
        outputs = tree_leaves(results := self.function(tensors))
        starts = [*map(torch.zeros_like, outputs), *before]
        if not all(map(_agree, replayed, [*outputs, *self.state], starts)):
            self._give_up("its replay gave other results")
        return results


def _agree(found: Tensor, expected: Tensor, start: Tensor) -> bool:
    error, change = ((expected.double() - x.double()).nan_to_num(0, 0, 0) for x in (found, start))
    return bool(error.norm() <= _TOLERANCE * change.norm() + 1e-6)
