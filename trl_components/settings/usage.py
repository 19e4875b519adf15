"""Which settings a recipe applies."""

import dataclasses
import inspect
import re
from collections.abc import Iterator

from trl_components.settings.base import Section, Settings

# Loading applies these, by choosing other settings.
_LOADED = ("preset", "scenario", "run_dir", "resume")


def start_noting(section: Section) -> None:
    vars(section)["_read"] = set()
    for value in vars(section).values():
        if isinstance(value, Section):
            start_noting(value)


def values_of(section: Section) -> dict[str, object]:
    """All the settings as plain data, without counting them as read."""
    names = [field.name for field in dataclasses.fields(type(section))]  # type: ignore[arg-type]
    values = {name: vars(section)[name] for name in names}
    return {name: _plain(list(x) if isinstance(x, tuple) else x) for name, x in values.items()}


def _plain(value: object) -> object:
    if isinstance(value, Section):
        return values_of(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return {k: _plain(x) for k, x in value.items()} if isinstance(value, dict) else value


def unapplied(cfg: Settings, source: str, variable: str) -> list[str]:
    """The settings that nothing has read since `start_noting`, and that `source` does not name.

    The check comes before training, and a recipe may read a setting only in its loop. So one that
    its source spells out, as in `cfg.tau`, counts as applied. So do those that a method of the
    settings names, if the source calls that method.
    """
    named = _named(source, variable)
    waiting = list(named)
    while waiting:
        member = inspect.getattr_static(type(cfg), waiting.pop(), None)
        function = member.fget if isinstance(member, property) else member
        if inspect.isfunction(function):
            found = _named(source_of(function), "self") - named
            named |= found
            waiting += found
    return [
        name
        for name in _unread(cfg)
        if name not in _LOADED and not any(f"{x}.".startswith(f"{name}.") for x in named)
        if name.rpartition(".")[0] not in named
    ]


def source_of(value: object) -> str:
    try:
        return inspect.getsource(value)  # type: ignore[arg-type]
    except (OSError, TypeError):
        return ""


def _named(source: str, variable: str) -> set[str]:
    return set(re.findall(rf"\b{variable}\.(\w+(?:\.\w+)*)", re.sub(r"#.*", "", source)))


def _unread(section: Section, prefix: str = "") -> Iterator[str]:
    read = vars(section).get("_read")
    for field in dataclasses.fields(type(section)):  # type: ignore[arg-type]
        value = vars(section)[field.name]
        if isinstance(value, Section):
            yield from _unread(value, f"{prefix}{field.name}.")
        elif read is not None and field.name not in read:
            yield prefix + field.name
