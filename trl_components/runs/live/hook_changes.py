"""Keeping what hooks do to the weights out of a run's results."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from trl_components.runs.live.counter import Counter


class HookChanges:
    """What the latest round's hooks did to the networks, which can be undone and done again.

    A hook that resets a network does so for the training that follows. If none follows, the result
    is the network as it was trained. If the run is extended, the reset must be there after all.
    """

    def __init__(self, counter: Counter) -> None:
        self._counter = counter
        self._networks: tuple[nn.Module, ...] = ()
        self.clear()

    def follow(self, *networks: nn.Module) -> None:
        self._networks = networks

    def clear(self) -> None:
        self._before: dict[str, Tensor] = {}
        self._after: dict[str, Tensor] = {}
        """It is filled while the changes are undone."""
        self._updates = 0
        self.is_complete = True
        """False if a hook changed which tensors there are, or their shapes. That stays."""

    def _tensors(self) -> dict[str, Tensor]:
        """Each once, though the policy is usually a part of the loss."""
        found: dict[tuple[int, torch.Size], tuple[str, Tensor]] = {}
        for number, network in enumerate(self._networks):
            for name, x in network.state_dict().items():
                if isinstance(x, Tensor) and x.numel():
                    found.setdefault((x.data_ptr(), x.shape), (f"{number}.{name}", x))
        return dict(found.values())

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        before = {name: x.clone() for name, x in self._tensors().items()}
        try:
            yield
        finally:
            now, self._updates = self._tensors(), self._counter.updates
            if self.is_complete and _shapes(now) == _shapes(before):
                changed = {name: x for name, x in before.items() if not _same(now[name], x)}
                self._before = changed | self._before
            else:
                self._before, self.is_complete = {}, False

    def undo(self) -> None:
        if self._before and self._updates != self._counter.updates:
            self.clear()  # Training has gone on from the changed weights.
        if self._before and not self._after:
            tensors = self._tensors()
            for name, value in self._before.items():
                self._after[name] = tensors[name].clone()
                tensors[name].copy_(value)

    def redo(self) -> None:
        """A tensor that something else has changed meanwhile, as a new stage may, is left alone."""
        tensors = self._tensors() if self._after else {}
        for name, value in self._after.items():
            if name in tensors and _same(tensors[name], self._before[name]):
                tensors[name].copy_(value)
            else:
                del self._before[name]
        self._after = {}

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        was_undone = bool(self._after)
        self.undo()
        try:
            yield
        finally:
            if not was_undone:
                self.redo()

    def state_dict(self) -> dict[str, Any]:
        return {"before": self._before, "after": self._after, "updates": self._updates}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._before, self._after = (
            {name: x.clone() for name, x in state[side].items()} for side in ("before", "after")
        )
        self._updates = state["updates"]


def _shapes(tensors: Mapping[str, Tensor]) -> dict[str, torch.Size]:
    return {name: x.shape for name, x in tensors.items()}


def _same(tensor: Tensor, other: Tensor) -> bool:
    return torch.equal(tensor, other.to(tensor.device))
