"""From what was typed to what a setting's type makes of it."""

import dataclasses
import functools
import types
import typing
from collections.abc import Iterator

import pydantic

from trl_components import numerals
from trl_components.errors import InputError
from trl_components.settings.base import Widths
from trl_components.yaml_files import Typed, plain


def as_declared(value: object, hint: object, name: str) -> typing.Any:
    """A setting that is text gets what was typed. Any other gets the value, if that is certain."""
    kinds = list(_kinds(hint))
    if isinstance(value, dict):
        return {
            plain(key): as_declared(inner, _entry(kinds, key), f"{name}.{key}".removeprefix("."))
            for key, inner in value.items()
        }
    if isinstance(value, list):
        return [
            as_declared(item, _item(kinds, place), f"{name}[{place}]")
            for place, item in enumerate(value)
        ]
    if isinstance(value, Typed):
        if kinds == [str] or (kinds == [str, types.NoneType] and value.value is not None):
            return value.text
        _check_spelling(value.text, hint, name, is_one=not isinstance(value.value, list | tuple))
    elif isinstance(value, str) and str not in kinds and (int in kinds or float in kinds):
        _check_spelling(value.strip(), hint, name, is_one=True)  # In quotes, or from ${...}.
    return plain(value)


def _check_spelling(text: str, hint: object, name: str, is_one: bool) -> None:
    if is_one and numerals.GROUPED.match(text):
        advice = (
            "" if any(x in (int, float) for x in _kinds(hint)) else ", or put quotes around text"
        )
        raise InputError(
            f"{name} has {text}, with a decimal comma or a separator of thousands. "
            f"{numerals.HOW}{advice}."
        )
    if hint in (Widths, Widths | None) and (found := numerals.NARROW.search(text)):
        raise numerals.two_readings(found[0], name)
    for typed in numerals.DOTTED.findall(numerals.unquoted(text)):
        small, large = float(typed), int(typed.replace(".", ""))
        # A decimal has no need of a last zero. So 1.500 is in doubt, and 9.807 only as a count.
        is_doubtful = typed.endswith("0") or (is_one and not _allows(hint, small))
        if is_doubtful and (not is_one or _allows(hint, large)):
            raise InputError(
                f"{name} has {typed}, where the point may separate thousands. "
                f"Write {large} or {small:g}, whichever you mean."
            )


def _allows(hint: typing.Any, number: float) -> bool:
    try:
        pydantic.TypeAdapter(hint).validate_python(number)
    except pydantic.ValidationError:
        return False
    return True


def _kinds(hint: object) -> Iterator[object]:
    """The types that a hint allows, without their ranges."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is typing.Annotated:
        yield from _kinds(arguments[0])
    elif origin in (typing.Union, types.UnionType):
        for argument in arguments:
            yield from _kinds(argument)
    else:
        yield hint


def _entry(kinds: list[object], key: str) -> object:
    for kind in kinds:
        if isinstance(kind, type) and dataclasses.is_dataclass(kind):
            return _hints(kind).get(key, typing.Any)
        if typing.get_origin(kind) is dict and typing.get_args(kind):
            return typing.get_args(kind)[1]
    return typing.Any


@functools.cache
def _hints(kind: type) -> dict[str, object]:
    return typing.get_type_hints(kind, include_extras=True)


def _item(kinds: list[object], place: int) -> object:
    for kind in kinds:
        items = [x for x in typing.get_args(kind) if x is not ...]
        if typing.get_origin(kind) in (list, tuple) and items:
            return items[min(place, len(items) - 1)]
    return typing.Any
