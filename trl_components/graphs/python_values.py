"""The Python values that a network's code can reach. A graph goes on with those of its trace."""

import argparse
import collections
import contextlib
import dis
import functools
import io
import itertools
import operator
import pickle
import random
import sys
import sysconfig
import types
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

DECLARATION = "__reads_only_attributes__"
"""True in a Python module or a package whose code reads only constants and objects' attributes."""

_FRAMEWORKS = ("torch", "tensordict", "torchrl", "numpy", "gymnasium")
# Their other private attributes are caches, which they rewrite as they run.
_PRIVATE_IN_FRAMEWORKS = (
    *("_modules", "_parameters", "_buffers", "_tensordict", "_np_random", "_tensor_keys"),
    *("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"),
    "_value_estimator",
)
_READS_PRIVATE = "torchrl.objectives"
"""Its classes keep settings under private names."""
_PLAIN = (int, float, complex, str, bytes, type(None), np.generic, torch.dtype, torch.device)
_WRAPPERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__self__",),
    types.MethodWrapperType: ("__self__",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
    functools.partial: ("func", "args", "keywords"),
}
_NAMESPACES = types.SimpleNamespace, argparse.Namespace
_MOST_ENTRIES, _MOST_VALUES, _MORE_FOR_EACH_LAYER = 1_000, 5_000, 50
_MOST_BYTES = 2**20
_MISSING = object()

Generator = random.Random | np.random.RandomState | np.random.Generator | torch.Generator


class _Store(NamedTuple):
    """Something that holds values, and can be changed in place."""

    label: Callable[[object], str]
    read: Callable[[], dict]
    write: Callable[[dict], object]
    before: dict


class _Live:
    """An iterable that starts `values` anew each time."""

    def __init__(self, values: Callable[[], Iterator[object]]) -> None:
        self._values = values

    def __iter__(self) -> Iterator[object]:
        return self._values()


class PythonValues:
    """Tells which of the values that a network's code can reach has changed, and puts them back.

    It follows attributes of instances and classes, containers, hooks, and the globals, closures
    and defaults of functions, nearest first. It does not enter the code of the frameworks or of
    the standard library, nor code that has the `DECLARATION`.

    Attributes:
        sees_all: false if other code was reached, which could also read a file or a clock, or if
            there were too many values.
        iterator: the name of one, whose position can be neither watched nor put back.
    """

    def __init__(self, network: nn.Module) -> None:
        self.sees_all = True
        self.iterator: str | None = None
        self._stores: list[_Store] = []
        self._views: list[Iterable[object]] = []
        self._sized: list[Collection[object]] = []
        self._arrays: list[tuple[str, np.ndarray, np.ndarray]] = []
        self._generators: list[Generator] = []
        self._tensors: list[Tensor] = []
        self._data: list[tuple[str, Tensor, Tensor]] = []
        self._walk(network)
        hooks = operator.attrgetter("_backward_hooks")
        self._views.append(_Live(functools.partial(map, hooks, self._tensors)))
        self._values, self._sizes = self._listed(), list(map(len, self._sized))
        self._addresses = [x.data_ptr() for _, x, _ in self._data]

    def changed(self) -> str | None:
        """The name of a value that has changed."""
        for label, array, before in self._arrays:
            if array.tobytes() != before.tobytes():
                return label
        for (label, tensor, _), address in zip(self._data, self._addresses, strict=True):
            if tensor.data_ptr() != address:
                return f"{label}.data"
        values, sizes = self._listed(), list(map(len, self._sized))
        if sizes == self._sizes and all(map(operator.is_, values, self._values)):
            return None
        for store in self._stores:
            now = store.read()
            for key in store.before | now:
                if not _is_equal(now.get(key, _MISSING), store.before.get(key, _MISSING)):
                    return store.label(key)
        if sizes != self._sizes or not all(map(_is_equal, values, self._values)):
            return "a hook, or a container's size or order"
        self._values = values
        return None

    def restore(self) -> None:
        for _, tensor, data in self._data:
            if tensor.data_ptr() != data.data_ptr():
                tensor.data = data
        for _, array, before in self._arrays:
            if array.flags.writeable:
                array[...] = before
        for store in self._stores:
            now = store.read()
            if now.keys() != store.before.keys() or any(now[k] is not store.before[k] for k in now):
                store.write(store.before)

    @contextlib.contextmanager
    def undoing_draws(self) -> Iterator[list[Generator]]:
        """Put back every generator but torch's own. The list then has those that had moved."""
        everyones = [random.random.__self__, np.random.random.__self__]  # type: ignore[attr-defined]
        states = [(x, *_state_of(x)) for x in (*everyones, *self._generators)]
        drawn: list[Generator] = []
        try:
            yield drawn
        finally:
            for generator, state, put in states:
                if _bytes_of(_state_of(generator)[0]) != _bytes_of(state):
                    drawn.append(generator)
                    put(state)

    def _listed(self) -> list[object]:
        return list(itertools.chain.from_iterable(self._views))

    def _walk(self, network: nn.Module) -> None:
        self._queue: collections.deque[tuple[str, object]] = collections.deque(
            (type(layer).__name__, layer) for layer in network.modules()
        )
        self._room = _MOST_VALUES + _MORE_FOR_EACH_LAYER * len(self._queue)
        seen: dict[int, object] = {}
        while self._queue and self._room > 0:
            label, value = self._queue.popleft()
            if id(value) not in seen:
                seen[id(value)] = value
                self._visit(label, value)
        self.sees_all &= not self._queue
        self._queue.clear()

    def _follow(self, label: str, value: object) -> None:
        if not issubclass(type(value), _PLAIN):
            self._queue.append((label, value))

    def _visit(self, label: str, value: object) -> None:
        match value:
            case Tensor():
                self._tensors.append(value)
                if type(value) is Tensor and value.layout is torch.strided:
                    self._data.append((label, value, value.data))
                self._follow(f"{label}'s hooks", value._backward_hooks)
            case np.ndarray() if value.nbytes <= _MOST_BYTES:
                self._arrays.append((label, value, value.copy()))
            case np.ndarray():
                self.sees_all = False
            case random.SystemRandom():
                self.iterator = label
            case _ if isinstance(value, Generator):
                self._generators.append(value)
            case type():
                self._visit_class(value)
            case types.FunctionType():
                self._visit_function(value)
            case types.ModuleType():
                self._visit_module(value, [x for x in vars(value) if not x.startswith("__")])
            case _:
                self._visit_entries(label, value)
                self._visit_attributes(label, value)

    def _visit_entries(self, label: str, value: object) -> None:
        def entry(key: object) -> str:
            return f"{label}[{key!r}]"

        if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            self.iterator = self.iterator or label
        if not isinstance(value, dict | list | set | collections.deque | tuple | frozenset):
            return
        if not isinstance(value, tuple | frozenset):
            self._sized.append(value)
        if len(value) > _MOST_ENTRIES:
            self.sees_all = False
        elif isinstance(value, dict):
            self._watch(entry, value.copy, functools.partial(_refill, value), value.values())
        elif isinstance(value, tuple | frozenset):
            for place, item in enumerate(value):
                self._follow(entry(place), item)
        else:
            write = functools.partial(_refill, value)
            self._watch(entry, lambda: dict(enumerate(value)), write, value)

    def _visit_attributes(self, label: str, value: object) -> None:
        kind, attribute = type(value), _dotted(label)
        for name in next((x for cls, x in _WRAPPERS.items() if issubclass(kind, cls)), ()):
            self._follow(label, getattr(value, name))
        is_framework = _is_framework(kind.__module__) and not isinstance(value, _NAMESPACES)
        if not is_framework:
            self._follow(label, kind)
            slots = [x for cls in kind.__mro__ for x in vars(cls).values() if _is_slot(x)]
            for slot in slots:
                self._watch_attribute(attribute(slot.__name__), value, slot.__name__)
        if not kind.__dictoffset__:
            return
        held = object.__getattribute__(value, "__dict__")
        self._sized.append(held)
        if not is_framework:
            self._watch(attribute, held.copy, functools.partial(_refill, held), held.values())
            return
        if kind.__module__.startswith(_READS_PRIVATE):
            self.sees_all = False
        self._follow(label, held.get("__wrapped__"))
        # A hook may work out a layer's plain tensors at each call, as a weight norm does.
        skipped = Tensor if isinstance(value, nn.Module) and value._forward_pre_hooks else ()

        def read() -> dict:
            public = {k: x for k, x in held.items() if not k.startswith("_")}
            found = public | {k: held[k] for k in _PRIVATE_IN_FRAMEWORKS if k in held}
            return {k: x for k, x in found.items() if not isinstance(x, skipped)}

        def write(before: dict) -> None:
            for name in read().keys() - before.keys():
                del held[name]
            held.update(before)

        self._watch(attribute, read, write, _Live(functools.partial(map, held.get, list(read()))))

    def _visit_class(self, kind: type) -> None:
        if _is_framework(kind.__module__):
            return

        def write(before: dict) -> None:
            for name in vars(kind).keys() - before.keys():
                delattr(kind, name)
            for name, value in before.items():
                if vars(kind).get(name, _MISSING) is not value:
                    setattr(kind, name, value)

        held = vars(kind)
        self._sized.append(held)
        self._watch(_dotted(kind.__name__), held.copy, write, held.values(), skip=_is_bookkeeping)
        for base in kind.__bases__:
            self._follow(base.__name__, base)

    def _visit_function(self, function: types.FunctionType) -> None:
        code, scope = function.__code__, function.__globals__
        home, name = scope.get("__name__", ""), function.__qualname__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        cells = {k: x for k, x in cells.items() if k != "__class__" and x != types.CellType()}
        if _is_framework(home):  # It may be a decorator's wrapper.
            for cell in cells.values():
                if isinstance(cell.cell_contents, types.FunctionType | types.MethodType):
                    self._follow(name, cell.cell_contents)
            return
        for variable, cell in cells.items():
            self._watch_attribute(f"{variable} in {name}", cell, "cell_contents")
        if _is_declared(home):
            return
        self.sees_all = False
        for part in ("__defaults__", "__kwdefaults__", "__dict__"):
            if getattr(function, part):
                self._watch_attribute(f"{name}.{part}", function, part)
        names = _names_in(code)
        imported = [sys.modules.get(x) for x in names.imports]
        self._watch_globals(str, scope, names.globals, names.mentioned)
        for module in filter(None, imported):
            self._visit_module(module, names.mentioned)

    def _visit_module(self, module: types.ModuleType, names: Collection[str]) -> None:
        if not (_is_framework(module.__name__) or _is_declared(module.__name__)):
            inner = [k for k in names if not _is_outside(vars(module).get(k), module)]
            self._watch_globals(_dotted(module.__name__), vars(module), inner, names)

    def _watch_globals(
        self,
        label: Callable[[object], str],
        scope: dict,
        names: Iterable[str],
        mentioned: Collection[str],
    ) -> None:
        """Of a Python module among them, only the attributes that the code has `mentioned`."""
        found = [name for name in names if name in scope]
        modules = [name for name in found if isinstance(scope[name], types.ModuleType)]
        keys = [name for name in found if name not in modules]
        view = _Live(functools.partial(map, scope.get, keys))
        self._watch(label, lambda: dict(zip(keys, view, strict=True)), scope.update, view)
        for name in modules:
            self._visit_module(scope[name], mentioned)

    def _watch_attribute(self, label: str, owner: object, name: str) -> None:
        def write(before: dict) -> None:
            if before[name] is not _MISSING:
                object.__setattr__(owner, name, before[name])

        view = _Live(functools.partial(map, getattr, [owner], [name], [_MISSING]))
        self._watch(lambda _: label, lambda: dict(zip([name], view, strict=True)), write, view)

    def _watch(
        self,
        label: Callable[[object], str],
        read: Callable[[], dict],
        write: Callable[[dict], object],
        view: Iterable[object],
        skip: Callable[[str], bool] = lambda key: False,
    ) -> None:
        before = read()
        self._stores.append(_Store(label, read, write, before))
        self._room -= len(before)
        if before:
            self._views.append(view)
        for key, value in before.items():
            if not (issubclass(type(value), _PLAIN) or skip(key)):
                self._queue.append((label(key), value))


class _Names(NamedTuple):
    globals: tuple[str, ...]
    imports: tuple[str, ...]
    mentioned: tuple[str, ...]


@functools.lru_cache(4_096)
def _names_in(code: types.CodeType) -> _Names:
    """With those of the functions and comprehensions inside."""
    steps = list(dis.get_instructions(code))
    own = _Names(
        tuple(x.argval for x in steps if x.opname.endswith("_GLOBAL")),
        tuple(x.argval for x in steps if x.opname == "IMPORT_NAME"),
        (*code.co_names, *(x for x in code.co_consts if isinstance(x, str))),
    )
    inner = [_names_in(x) for x in code.co_consts if isinstance(x, types.CodeType)]
    kinds = zip(own, *inner, strict=True)
    return _Names(*(tuple(dict.fromkeys(itertools.chain(*each))) for each in kinds))


@functools.cache
def _is_framework(module: str) -> bool:
    package = module.partition(".")[0]
    file = getattr(sys.modules.get(package), "__file__", None)
    is_standard = file is None or file.startswith(sysconfig.get_path("stdlib"))
    return package in _FRAMEWORKS or (package in sys.stdlib_module_names and is_standard)


def _is_declared(module: str) -> bool:
    homes = itertools.accumulate(module.split("."), "{}.{}".format)
    return any(vars(sys.modules[x]).get(DECLARATION) for x in homes if x in sys.modules)


def _is_outside(value: object, package: types.ModuleType) -> bool:
    """Whether it is a Python module that `package` only imports. Those can form a cycle."""
    inside = f"{package.__name__}."
    return isinstance(value, types.ModuleType) and not value.__name__.startswith(inside)


def _is_slot(value: object) -> bool:
    return isinstance(value, types.MemberDescriptorType)


def _is_bookkeeping(name: str) -> bool:
    return name in ("__annotations__", "__dataclass_fields__", "__dataclass_params__")


def _dotted(owner: str) -> Callable[[object], str]:
    return lambda name: f"{owner}.{name}"


def _refill(container: dict | list | set | collections.deque, entries: dict) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in entries.items():
            container[key] = value
    elif isinstance(container, set):
        container.update(entries.values())
    else:
        container.extend(entries.values())


def _is_equal(this: object, that: object) -> bool:
    if isinstance(this, tuple) and isinstance(that, tuple):
        return len(this) == len(that) and all(map(_is_equal, this, that))
    are_plain = issubclass(type(this), _PLAIN) and type(this) is type(that)
    return this is that or (are_plain and this == that)


def _state_of(generator: Generator) -> tuple[object, Callable[..., object]]:
    """Its state, and the function that sets that."""
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        return bits.state, functools.partial(setattr, bits, "state")
    if isinstance(generator, random.Random):
        return generator.getstate(), generator.setstate
    return generator.get_state(), generator.set_state


def _bytes_of(state: object) -> bytes:
    return pickle.dumps(state.numpy() if isinstance(state, Tensor) else state)
