"""Keeping relative paths meaningful when an environment changes the working folder."""

import contextlib
import contextvars
import os
from collections.abc import Iterator
from pathlib import Path

_start: contextvars.ContextVar[Path | None] = contextvars.ContextVar("start", default=None)


def start() -> Path:
    """Where the current run began. Outside a run, the working folder."""
    return _start.get() or Path.cwd()


def start_here() -> None:
    """Inside `remembered`, move `start` to the present working folder."""
    if _start.get() is not None:
        _start.set(Path.cwd())


@contextlib.contextmanager
def remembered() -> Iterator[None]:
    """Inside, `start` is the present working folder. The process goes back to it at the end."""
    token = _start.set(folder := Path.cwd())
    try:
        yield
    finally:
        _start.reset(token)
        with contextlib.suppress(FileNotFoundError):
            os.chdir(folder)


@contextlib.contextmanager
def visiting(folder: Path) -> Iterator[None]:
    """Work in `folder`, and then go back, unless the block has itself moved on to another."""
    before = None
    with contextlib.suppress(FileNotFoundError):  # An environment may delete its own folder.
        before = Path.cwd()
    os.chdir(folder)
    try:
        yield
    finally:
        with contextlib.suppress(FileNotFoundError):
            if before is not None and Path.cwd() == folder:
                os.chdir(before)
