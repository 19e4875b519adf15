"""Telling apart versions of code that is in no file, as a notebook's is."""

import inspect
import types
from collections.abc import Callable, Iterator, Mapping

_PLAIN = (bool, int, float, str, bytes, type(None))


def outline_of_code(function: Callable[..., object]) -> bytes:
    """The function, and the functions, classes and constants of its module that it reaches."""
    return repr(list(_reached(function, function.__globals__, {}))).encode()


def _reached(
    value: object, names: Mapping[str, object], seen: dict[int, object]
) -> Iterator[object]:
    inner: list[object] = []
    if isinstance(value, _PLAIN):
        yield value
        return
    if id(value) in seen:
        return
    seen[id(value)] = value
    if isinstance(value, types.CodeType):
        yield value.co_code, value.co_names
        inner = [*value.co_consts, *(names.get(name) for name in value.co_names)]
    elif isinstance(value, types.FunctionType) and value.__globals__ is names:
        inner = [value.__code__, value.__defaults__, value.__kwdefaults__]
    elif inspect.isclass(value) and value.__module__ == names.get("__name__"):
        members = [x for name, x in vars(value).items() if callable(x) or name[:2] != "__"]
        inner = [*value.__bases__, *members]
    elif inspect.isclass(value) or inspect.isroutine(value):
        yield getattr(value, "__qualname__", None)
    elif isinstance(value, dict | list | tuple):
        inner = [*value.items()] if isinstance(value, dict) else [*value]
    for each in inner:
        yield from _reached(each, names, seen)
