"""Refusing settings that a run does not apply, and keeping them out of its record."""

import warnings
from collections.abc import Iterable
from typing import Any

from trl_components.errors import InputError
from trl_components.settings import Settings
from trl_components.settings.checking import setting_types
from trl_components.settings.loading import default_values, library_class
from trl_components.settings.usage import unnoted, unread, values_of

Config = dict[str, Any]


class Unapplied:
    """`names` are to be left out of config.yaml."""

    def __init__(self, cfg: Settings) -> None:
        self._cfg, self._usual = cfg, default_values(type(cfg))
        self.names: list[str] = []

    def check_start(self, has_image: bool, is_new: bool) -> None:
        """Before training. A setting that the user's class adds may still be read later."""
        library = setting_types(library_class(type(self._cfg)))
        values, names = values_of(self._cfg), [x for x in unread(self._cfg) if x in library]
        if (given := _differing(names, values, self._usual)) and is_new:
            raise InputError(
                f"Nothing in this run applies {_listed(given, values)}. A setting that would have "
                "no effect must be left out, or read by the recipe before run.track."
            )
        self.names = [name for name in names if name not in given]
        if not is_new:
            return
        ours = {**self._usual, **default_values(library_class(type(self._cfg)))}
        if changed := _differing(self.names, values, ours):
            message = f"Nothing in this run applies the class's {_listed(changed, values)}."
            warnings.warn(message, stacklevel=1)
        seen = unnoted(self._cfg)
        conditions = {**seen.conditions(), "trunk": ("an image to read", has_image)}
        idle = [name for name, (_, is_met) in conditions.items() if not is_met]
        for preset in (None, seen.preset):
            idle = _differing(idle, values_of(seen), default_values(type(seen), preset))
        for name in idle:
            message = f"{_listed([name], values)} has no effect without {conditions[name][0]}."
            warnings.warn(message, stacklevel=1)

    def check_end(self) -> None:
        """After the recipe has returned."""
        values = values_of(self._cfg)
        if given := _differing(unread(self._cfg), values, self._usual):
            warnings.warn(f"Nothing in this run applied {_listed(given, values)}.", stacklevel=1)

    def recorded(self, config: Config, prefix: str = "") -> Config:
        kept = {}
        for name, value in config.items():
            has_inner = any(other.startswith(f"{prefix}{name}.") for other in self.names)
            value = self.recorded(value, f"{prefix}{name}.") if has_inner else value
            if prefix + name not in self.names and not (has_inner and not value):
                kept[name] = value
        return kept


def _differing(names: Iterable[str], values: Config, usual: Config) -> list[str]:
    return [name for name in names if _lookup(values, name) != _lookup(usual, name)]


def _listed(names: list[str], values: Config) -> str:
    return ", ".join(f"{name}={_lookup(values, name)}" for name in names)


def _lookup(config: Any, name: str) -> object:
    for part in name.split("."):
        config = config.get(part) if isinstance(config, dict) else None
    return list(config) if isinstance(config, tuple) else config
