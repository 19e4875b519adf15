"""Which settings a recipe applies."""

import ast
import copy
import dataclasses
import enum
import inspect
import os
import re
import textwrap
from collections.abc import Iterable, Iterator
from typing import TypeVar

from trl_components.settings.base import Settings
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
    vars(twin).update({k: unnoted(x) for k, x in vars(cfg).items() if isinstance(x, Section)})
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


def unapplied(cfg: Settings, sources: Iterable[str]) -> list[str]:
    """The unread settings that no code in `sources` could still read.

    The check comes before training, and a recipe may read a setting only in its loop. So one that
    a function spells out on one of its arguments, as in `cfg.tau`, is let through. So are those
    that a method of the settings names, if the code calls that method.
    """
    named = {name for source in sources for name in _named(source)}
    waiting = list(named)
    while waiting:
        member = inspect.getattr_static(type(cfg), waiting.pop(), None)
        function = member.fget if isinstance(member, property) else member
        if inspect.isfunction(function):
            found = _named(source_of(function)) - named
            named |= found
            waiting += found
    return [
        name
        for name in unread(cfg)
        if not any(f"{x}.".startswith(f"{name}.") for x in named)
        if name.rpartition(".")[0] not in named
    ]


def source_of(value: object) -> str:
    try:
        return textwrap.dedent(inspect.getsource(value))  # type: ignore[arg-type]
    except (OSError, TypeError):
        return ""


def _named(source: str) -> set[str]:
    """What follows an argument's name in a chain of attributes, or a name such as `self.cfg`."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except SyntaxError:
        return set()
    arguments = {node.arg for node in nodes if isinstance(node, ast.arg)}
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    named = set()
    for node in set(attributes) - {node.value for node in attributes}:
        chain = ast.unparse(node).split(".")
        for place, part in enumerate(chain[:-1]):
            if (not place and part in arguments) or re.search("cfg|conf|setting", part):
                named.add(".".join(chain[place + 1 :]))
    return named
