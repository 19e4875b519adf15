"""A group of settings."""

import contextvars
import dataclasses
import functools
import typing
from typing import TYPE_CHECKING, Self, TypeVar

import pydantic

G = TypeVar("G", bound="Section")

is_checked = contextvars.ContextVar("is_checked", default=False)
"""Whether pydantic is building the sections, and so has checked their values."""


class Reads(set[str]):
    """The names that were read. Copies of a section share it."""

    def __deepcopy__(self, memo: object) -> Self:
        return self


class PinnedPath(str):
    """An absolute path. A run records it as it was typed, so that a project can move."""

    typed: str


class Section:
    """A dataclass of settings. It notes which were read, so that one that nothing applied shows."""

    __slots__ = ("__dict__", "_read")
    __pydantic_config__ = pydantic.ConfigDict(
        allow_inf_nan=False, coerce_numbers_to_str=True, extra="forbid"
    )
    _read: Reads

    def __new__(cls, *arguments: object, **values: object) -> Self:
        section = super().__new__(cls)
        object.__setattr__(section, "_read", Reads())
        return section

    def __init_subclass__(cls) -> None:
        cls.__repr__ = cls.__repr__  # type: ignore[method-assign] # Or dataclass would write one.

    def __repr__(self) -> str:
        """Showing a setting is not applying it."""
        return (
            f"{type(self).__name__}({', '.join(f'{k}={x!r}' for k, x in own_values(self).items())})"
        )

    def __post_init__(self) -> None:
        """`dataclasses.replace` checks and converts values as loading does."""
        for name, value in () if is_checked.get() else own_values(self).items():
            if not (dataclasses.is_dataclass(value) or isinstance(value, PinnedPath)):
                vars(self)[name] = _adapter(type(self), name).validate_python(value)  # type: ignore[arg-type]

    if not TYPE_CHECKING:  # Or a type checker would accept any name.

        def __getattribute__(self, name: str) -> object:
            object.__getattribute__(self, "_read").add(name)
            return object.__getattribute__(self, name)


def own_values(section: Section) -> dict[str, object]:
    """A section's settings and groups, without counting them as read."""
    return {x.name: vars(section)[x.name] for x in dataclasses.fields(type(section))}  # type: ignore[arg-type]


def group_of(section: Section, kind: type[G]) -> G | None:
    """The group of settings of that type, if the recipe has one."""
    return next((x for x in own_values(section).values() if isinstance(x, kind)), None)


@functools.cache
def _adapter(kind: type, name: str) -> pydantic.TypeAdapter:
    hint = typing.get_type_hints(kind, include_extras=True)[name]
    config = None if dataclasses.is_dataclass(hint) else Section.__pydantic_config__
    return pydantic.TypeAdapter(hint, config=config)
