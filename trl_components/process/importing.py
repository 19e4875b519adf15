"""Importing what a setting names, as `module:Name`."""

import importlib
import importlib.machinery
import importlib.util
import os
import pkgutil
import re
import sys
from pathlib import Path
from types import ModuleType

from trl_components.errors import InputError, suggest

_DOTTED = r"(?!\d)\w+(\.(?!\d)\w+)*"
_moved_to: dict[str, Path] = {}


class NotFoundError(InputError):
    """A name leads nowhere. What a module itself raises on being imported is never this."""


def import_module(name: str) -> ModuleType:
    """A module that changes the working folder when it is imported does so at each call."""
    if not name or name.startswith("."):
        raise NotFoundError(f"{name!r} is not a module's name.")
    before = Path.cwd()
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise NotFoundError(f"No module named {error.name!r}.") from error
    if Path.cwd() != before:
        _moved_to[name] = Path.cwd()
    elif name in _moved_to:
        os.chdir(_moved_to[name])
    return module


def resolve(name: str) -> object:
    """What `module:Name` or `module.Name` stands for."""
    if not re.fullmatch(f"{_DOTTED}[:.]{_DOTTED}", name):
        raise NotFoundError("Write module:Name.")
    module, inner = _split(name)
    found: object = import_module(module)
    for part in inner.split("."):
        if not hasattr(found, part):
            raise NotFoundError(f"{module} has no {inner!r}.{suggest(part, dir(found))}")
        found = getattr(found, part)
    return found


def file_of(name: str) -> Path | None:
    """The file that `module:Name` would import, if there is one. Nothing is imported."""
    spec = _spec(_split(name)[0])
    return Path(spec.origin) if spec and spec.origin and Path(spec.origin).is_file() else None


def announce(name: str, reason: str) -> None:
    """Say which file `module:Name` would import, if there is one. Nothing is imported."""
    if (spec := _spec(_split(name)[0])) is not None and spec.origin is not None:
        announce_file(spec.origin if spec.has_location else spec.name, reason)


def announce_file(file: Path | str, reason: str) -> None:
    line = f"Importing {file}, {reason}."
    # Another person's text must not be able to erase the line from a terminal.
    print(line if line.isprintable() else ascii(line), file=sys.stderr, flush=True)


def _split(name: str) -> tuple[str, str]:
    """Without a colon, the module is the longest beginning that is one."""
    module, colon, inner = name.partition(":")
    if not colon:
        module, _, inner = name.rpartition(".")
        while "." in module and _spec(module) is None:
            module, _, last = module.rpartition(".")
            inner = f"{last}.{inner}"
    return module, inner


def _spec(module: str) -> importlib.machinery.ModuleSpec | None:
    """Unlike `importlib.util.find_spec`, it does not import the packages above the module."""
    if module in sys.modules:
        return getattr(sys.modules[module], "__spec__", None)
    package, dot, _ = module.rpartition(".")
    if not dot:
        return importlib.util.find_spec(module) if module else None
    if (above := _spec(package)) is None or above.submodule_search_locations is None:
        return None
    for folder in above.submodule_search_locations:
        finder = pkgutil.get_importer(folder)
        if finder is not None and (spec := finder.find_spec(module)) is not None:
            return spec
    return None
