"""Calling a function of tensors to see what it does, and undoing that."""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from trl_components.graphs.internals import tree_leaves
from trl_components.graphs.tracing import as_if_tracing

_COPIES_TO_PYTHON = (Tensor.tolist, Tensor.numpy, Tensor.__array__)


class Rehearsal(NamedTuple):
    operations: list[tuple]
    """Each with its constants and the places of its tensors, and without those tensors' values.
    So two calls have equal ones if, and only if, one graph will do for both."""
    results: list[Tensor]
    written: list[Tensor]
    """The tensors that were there before, and that it changed in place."""
    read: list[Tensor]
    """All that were there before. While they are kept, no other can take their places."""
    copies_to_python: bool
    has_varying_shape: bool
    """Whether the shape of some tensor depends on the values of another."""


def rehearse(
    function: Callable[[list[Tensor]], object], inputs: list[Tensor], *, as_traced: bool
) -> Rehearsal:
    """Neither any tensor nor torch's random state is changed afterwards."""
    device, copies = inputs[0].device, [x.clone() for x in inputs]
    recorder, exits = _Recorder(copies), _Exits()
    with (
        torch.random.fork_rng([device] if device.type == "cuda" else []),
        recorder.undoing(),
        as_if_tracing() if as_traced else contextlib.nullcontext(),
    ):
        with recorder, exits:
            results = tree_leaves(function(copies))
            recorder.operations.append(recorder.described(results))  # type: ignore[arg-type]
        results = [x.detach().clone() for x in results]
    written = [tensor for tensor, _ in recorder.saved.values()]
    obstacles = exits.are_used, recorder.has_varying_shape
    return Rehearsal(recorder.operations, results, written, recorder.read, *obstacles)


class _Exits(TorchFunctionMode):
    """Notes values that leave torch by a way that a trace does not see."""

    are_used = False

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        self.are_used |= func in _COPIES_TO_PYTHON
        return func(*args, **(kwargs or {}))


class _Recorder(TorchDispatchMode):
    def __init__(self, inputs: list[Tensor]) -> None:
        super().__init__()
        self.operations: list[tuple] = []
        self.read: list[Tensor] = []
        self.has_varying_shape = False
        self.saved: dict[object, tuple[Tensor, Tensor]] = {}
        # Memory that was there before is named by its address, and the rest by a negative count.
        self._names = weakref.WeakKeyDictionary[torch.UntypedStorage, int]()
        self._count = itertools.count(-1, -1)
        self._note_made(inputs)

    def __torch_dispatch__(
        self,
        func: OpOverload,
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if func is torch.ops.aten.lift_fresh.default:  # A tensor from Python's or NumPy's numbers.
            self._note_made(args)
            self.operations.append(tuple(_bytes_of(x) for x in args if isinstance(x, Tensor)))
        self.operations.append((func, self.described(args), self.described([*kwargs.items()])))
        self.has_varying_shape |= _shape_varies(func, args, kwargs)
        for place, name in _written_by(func):
            self._save(args[place] if place < len(args) else kwargs.get(name))
        result = func(*args, **kwargs)
        self._note_made(result if isinstance(result, tuple | list) else [result])
        return result

    def described(self, value: object) -> object:
        if isinstance(value, Tensor):
            storage = value.untyped_storage()
            if (name := self._names.get(storage)) is None:
                name = self._names[storage] = storage.data_ptr()
                self.read.append(value)
            return name, value.storage_offset(), value.shape, value.stride(), value.dtype
        if isinstance(value, tuple | list):
            return tuple(map(self.described, value))
        return "nan" if value != value else value

    def _note_made(self, values: Sequence[object]) -> None:
        for storage in (x.untyped_storage() for x in values if isinstance(x, Tensor)):
            self._names.setdefault(storage, next(self._count))

    def _save(self, written: object) -> None:
        for tensor in (x for x in tree_leaves(written) if isinstance(x, Tensor)):
            was_there = self._names[tensor.untyped_storage()] > 0
            if was_there and (place := self.described(tensor)) not in self.saved:
                self.saved[place] = tensor, tensor.detach().clone()

    @contextlib.contextmanager
    def undoing(self) -> Iterator[None]:
        try:
            yield
        finally:
            for tensor, value in reversed(self.saved.values()):
                tensor.detach().copy_(value)


def _shape_varies(func: OpOverload, args: Sequence[object], kwargs: Mapping[str, object]) -> bool:
    if func is torch.ops.aten.index.Tensor:
        indices = [x for x in tree_leaves(args[1]) if isinstance(x, Tensor)]
        return any(x.dtype in (torch.bool, torch.uint8) for x in indices)
    return torch.Tag.dynamic_output_shape in func.tags and kwargs.get("output_size") is None


@functools.cache
def _written_by(operation: OpOverload) -> list[tuple[int, str]]:
    """The places and names of the arguments whose values it changes."""
    if torch.Tag.inplace_view in operation.tags:
        return []
    return [
        (place, argument.name)
        for place, argument in enumerate(operation._schema.arguments)
        # The schemas of batch norm do not admit that it moves its statistics.
        if argument.is_write or argument.name in ("running_mean", "running_var")
    ]


def _bytes_of(tensor: Tensor) -> bytes:
    return tensor.cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes()
