"""A package's public names, each imported at its first use, so that `--help` needs no torch."""

import ast
import importlib
from collections.abc import Callable
from pathlib import Path


def from_stub(
    package: str, file: str
) -> tuple[Callable[[str], object], Callable[[], list[str]], list[str]]:
    """`__getattr__`, `__dir__` and `__all__`, for the names that `__init__.pyi` imports.

    A name may come from another package. So users find it where they look, and its code lies
    with the method or the command that it serves.
    """
    homes = {
        alias.name: "." * line.level + str(line.module)
        for line in ast.parse(Path(file).with_suffix(".pyi").read_bytes()).body
        if isinstance(line, ast.ImportFrom)
        for alias in line.names
    }

    def find(name: str) -> object:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(importlib.import_module(homes[name], package), name)

    return find, lambda: sorted(homes), sorted(homes)
