"""Checking settings with pydantic, and saying what is wrong with them."""

import dataclasses
import functools
import re
import typing
from collections.abc import Iterator
from typing import Any, TypeVar

import pydantic

from trl_components.errors import InputError, brief, suggest
from trl_components.settings.base import Layer
from trl_components.settings.section import is_checked
from trl_components.settings.spelling import as_declared

T = TypeVar("T")
MAX_CHAINED_REFERENCES = 18


def setting_types(kind: type) -> dict[str, Any]:
    """The type of each setting, under its dotted name."""
    return _setting_types(kind, "")


@functools.cache
def _setting_types(kind: type, prefix: str) -> dict[str, Any]:
    hints, types = typing.get_type_hints(kind), dict[str, Any]()
    for field in dataclasses.fields(kind):
        name, hint = prefix + field.name, hints[field.name]
        is_group = isinstance(hint, type) and dataclasses.is_dataclass(hint)
        types |= _setting_types(hint, f"{name}.") if is_group else {name: hint}
    return types


def validated(kind: type[T], values: Layer) -> T:
    token = is_checked.set(True)
    try:
        return _adapter(kind).validate_python(as_declared(values, kind, ""))  # type: ignore[arg-type]
    except pydantic.ValidationError as error:
        raise InputError(_explained(kind, error)) from None
    finally:
        is_checked.reset(token)


def check_references(values: Any) -> None:
    """Refuse `${...}` that lead to each other so often that resolving them might never end."""

    def texts(value: Any) -> Iterator[str]:
        if isinstance(value, dict | list):
            for inner in value.values() if isinstance(value, dict) else value:
                yield from texts(inner)
        elif isinstance(value, str):
            yield value

    def leads_on(name: str) -> bool:
        target = values
        for part in name.split("."):
            if not isinstance(target, dict) or part not in target:
                return True
            target = target[part]
        return isinstance(target, dict | list) or "${" in str(target)

    names = [x for text in texts(values) for x in re.findall(r"(?<!\\)\$\{([^}$]*)", text)]
    if sum(map(leads_on, names)) > MAX_CHAINED_REFERENCES:
        raise InputError(
            f"More than {MAX_CHAINED_REFERENCES} of the ${{...}} in these settings lead to a group "
            "or to another one. Refer to plain values."
        )


_adapter = functools.cache(pydantic.TypeAdapter)


def check_names(layer: Layer, known: list[str], prefix: str = "") -> None:
    for name, value in layer.items():
        dotted = f"{prefix}{name}"
        inner = [other for other in known if other.startswith(f"{dotted}.")]
        if inner and isinstance(value, dict):
            check_names(value, known, f"{dotted}.")
        elif inner:
            raise InputError(f"{dotted} is a group of settings. Set one of: {', '.join(inner)}.")
        elif dotted not in known:
            while isinstance(value, dict) and value:
                dotted, value = f"{dotted}.{next(iter(value))}", next(iter(value.values()))
            same_end = [other for other in known if other.endswith(f".{dotted.split('.')[-1]}")]
            hint = suggest(dotted, known) or "".join(suggest(x, [x]) for x in same_end[:1])
            raise InputError(f"There is no setting {dotted!r}.{hint} --help lists them all.")


def _explained(kind: type, error: pydantic.ValidationError) -> str:
    known = setting_types(kind)
    reasons: dict[str, list[str]] = {}
    for problem in error.errors():
        # The location goes on past the setting, into a list or the members of a union.
        place = ".".join(map(str, problem["loc"]))
        name = next((name for name in known if f"{place}.".startswith(f"{name}.")), place)
        reason = problem["msg"].replace("Input should", "it should").removeprefix("Value error, ")
        if problem["type"] == "list_type":
            is_item = (
                isinstance(problem["input"], int | float)
                and len(problem["loc"]) <= name.count(".") + 1
            )
            reason = "it should be a list" + (
                f", as in {name}=[{problem['input']}]" if is_item else " in brackets"
            )
        if name == "tasks" and len(problem["loc"]) > 2:
            name = "tasks[{}].{}".format(*problem["loc"][1:3])
        shown = name if problem["type"] == "missing" else f"{name}={brief(problem['input'])}"
        reasons.setdefault(shown, []).append(reason)
    return "\n".join(f"Cannot use {shown}: {', or '.join(why)}." for shown, why in reasons.items())
