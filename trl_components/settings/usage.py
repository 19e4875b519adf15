"""Which settings a recipe applies."""

import copy
import dataclasses
import enum
import os
from collections.abc import Iterator
from typing import TypeVar

from trl_components.settings.section import PinnedPath, Reads, Section, own_values

S = TypeVar("S", bound=Section)

# Loading applies these, by choosing other settings.
_LOADED = ("preset", "scenario", "run_dir", "resume")


def start_noting(section: Section) -> None:
    section._read.clear()
    for value in own_values(section).values():
        if isinstance(value, Section):
            start_noting(value)


def unnoted(cfg: S) -> S:
    """A copy whose reads do not count."""
    twin = copy.copy(cfg)
    twin._read = Reads()
    for name, value in own_values(cfg).items():
        setattr(twin, name, unnoted(value) if isinstance(value, Section) else value)
    return twin


def values_of(section: Section) -> dict[str, object]:
    """All the settings as plain data, without counting them as read."""
    values = own_values(section).items()
    return {name: _plain(list(x) if isinstance(x, tuple) else x) for name, x in values}


def _plain(value: object) -> object:
    if isinstance(value, Section):
        return values_of(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _plain(dataclasses.asdict(value))
    if isinstance(value, PinnedPath):
        return value.typed
    if isinstance(value, os.PathLike | enum.Enum):
        return value.value if isinstance(value, enum.Enum) else os.fspath(value)
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return {k: _plain(x) for k, x in value.items()} if isinstance(value, dict) else value


def unread(section: Section, prefix: str = "") -> Iterator[str]:
    """The dotted names of the settings that nothing has read since `start_noting`."""
    for name, value in own_values(section).items():
        if isinstance(value, Section):
            yield from unread(value, f"{prefix}{name}.")
        elif name not in section._read and prefix + name not in _LOADED:
            yield prefix + name
