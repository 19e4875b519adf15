"""The version of what is stored, and writing a file whole or not at all."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from trl_components.errors import InputError, RunError

FORMAT_VERSION = 3


def check_version(version: object, path: Path) -> None:
    if not isinstance(version, int):
        raise InputError(f"{path} has no format version, so trl-components did not write it.")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and this release reads up to version "
            f"{FORMAT_VERSION}. Upgrade trl-components."
        )


@contextlib.contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a path to write. If the block succeeds, that file takes the place of `path`."""
    partial = path.with_name(f".partial-{path.name}")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise RunError(f"Cannot write {path}: {error}. Earlier files are intact.") from error
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as partial:
        partial.write_bytes(text.encode())
