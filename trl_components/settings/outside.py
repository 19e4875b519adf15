"""Settings that point outside themselves: to files, folders and modules."""

import os
from pathlib import Path

from trl_components.process import importing
from trl_components.settings.base import Settings
from trl_components.settings.section import PinnedPath


def pin_paths(cfg: Settings) -> None:
    """Fix what relative paths mean, before an environment can change the working folder."""
    if cfg.run_dir:
        cfg.run_dir = _pinned(cfg.run_dir)
    for name in cfg.input_paths:
        *groups, last = name.split(".")
        section: object = cfg
        for group in groups:
            section = getattr(section, group)
        # What is no file may be a dataset's id. `Path.exists` would raise for some such text.
        value = getattr(section, last, None)
        if value and isinstance(value, str) and os.path.exists(value):  # noqa: PTH110
            setattr(section, last, _pinned(value))


def _pinned(typed: str) -> PinnedPath:
    path = PinnedPath(Path(typed).expanduser().absolute())
    path.typed = typed
    return path


def announce_imports(cfg: Settings) -> None:
    for setting, name in cfg.imports():
        importing.announce(name, f"for {name} in {setting}")
