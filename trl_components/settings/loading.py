"""From layers of YAML and overrides to checked settings."""

import copy
import dataclasses
import functools
import inspect
import os
import re
import typing
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

from omegaconf import MISSING, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trl_components.errors import InputError, suggest
from trl_components.runs.files.folder import RunFolder, flatten, from_second_config
from trl_components.runs.files.formats import check_version
from trl_components.settings.base import Layer, Settings
from trl_components.settings.checking import check_names, check_references, setting_types, validated
from trl_components.settings.sources import is_packaged, packaged, preset, presets
from trl_components.settings.usage import values_of
from trl_components.yaml_files import Typed, plain, read_yaml

S = TypeVar("S", bound=Settings)


def load_settings(kind: type[S], overrides: Layer, file: Path | None = None) -> S:
    """Later layers win: defaults, a resumed run's settings, `file`, and `overrides`.

    A preset goes just before the layer that names it. Names may be dotted.
    """
    layers = [] if file is None else _file_layers(kind, read_yaml(file), file)
    layers += _with_preset(kind, overrides)
    settings = _settings(kind, layers)
    if settings.resume and settings.run_dir and RunFolder(settings.run_dir).config.exists():
        folder = RunFolder(settings.run_dir)
        stored = _escaped(_without_header(kind, folder.read_settings(), folder.config))
        settings = _settings(kind, layers := [stored, *_as_stored(kind, layers, stored)])
    if settings.data.source is not None and not _asks_for_env(settings, layers):
        settings.env.id = None
    settings.check()
    return settings


def _as_stored(kind: type[Settings], layers: list[Layer], stored: Layer) -> list[Layer]:
    """A run's own preset stands for what it held at the time, since a release may change it."""
    if (name := plain(stored.get("preset"))) not in presets(base_recipe(kind)):
        return layers
    today, values = preset(base_recipe(kind), name), flatten(stored)
    then = {key: values[key] for key in flatten(today) if key in values}
    return [then if layer == today else layer for layer in layers]


def _asks_for_env(settings: Settings, layers: list[Layer]) -> bool:
    """The library's default environment is a demonstration, and someone's data is not of it."""
    kind, env = type(settings), settings.env
    own = _with_preset(kind, _own_defaults(kind))
    if kind.env_factory is not Settings.env_factory or env.kwargs or env.wrappers:
        return True
    if "id" in _merged(kind, [*own, *layers]).get("env", {}):
        return True
    # Training may go on in the default environment from a run that played just that.
    source = RunFolder(settings.data.source or "")
    if not (settings.total_steps and os.path.isfile(source.config)):  # noqa: PTH113
        return False
    played = source.read_config().get("env", {})
    return played.get("id") == env.id and not (played.get("kwargs") or played.get("wrappers"))


def stored_settings(kind: type[S], config: Layer, changes: Layer) -> S:
    """Those of a run's settings that `kind` has, with the `changes` that are not None."""
    known = {field.name for field in dataclasses.fields(kind)}
    stored = _escaped({name: value for name, value in config.items() if name in known})
    return _settings(kind, [stored, {name: x for name, x in changes.items() if x is not None}])


def default_values(kind: type[Settings], preset: str | None = None) -> Layer:
    """What each setting is if nobody gives it. Those that have no default are left out."""
    return copy.deepcopy(_default_values(kind, preset))  # type: ignore[arg-type]


@functools.cache
def _default_values(kind: type[Settings], preset: str | None) -> Layer:
    try:
        return values_of(_settings(kind, _with_preset(kind, {"preset": preset}) if preset else []))
    except InputError:
        return _merged(
            kind, kind.completed([_defaults(kind)], functools.partial(_file_layers, kind))
        )


def library_class(kind: type[Settings]) -> type[Settings]:
    """The class of the library's recipe whose defaults `kind` builds on."""
    return [cls for cls in kind.__mro__ if vars(cls).get("recipe") == base_recipe(kind)][-1]


def base_recipe(kind: type[Settings]) -> str:
    return next(cls.recipe for cls in kind.__mro__ if is_packaged(vars(cls).get("recipe")))  # type: ignore[attr-defined]


def _defaults(kind: type[Settings], with_preset: bool = True) -> Layer:
    """The library's, under those that a user's subclasses give."""
    own, library = _own_defaults(kind), packaged(base_recipe(kind))
    if all(value == {} for value in own.values()):
        return own | library
    return _merged(kind, [library, *(_with_preset(kind, own) if with_preset else [own])])


def _own_defaults(kind: type[Settings]) -> Layer:
    own: Layer = {}
    fields = {field.name for field in dataclasses.fields(kind)}
    for cls in reversed(kind.__mro__):
        for name, field in vars(cls).get("__dataclass_fields__", {}).items():
            if name in inspect.get_annotations(cls) and callable(field.default_factory):
                own[name] = field.default_factory()
        own |= {name: value for name, value in vars(cls).items() if name in fields}
    for name, hint in typing.get_type_hints(kind).items():
        if dataclasses.is_dataclass(own.get(name)):
            own[name] = dataclasses.asdict(own[name])
        elif name in fields and dataclasses.is_dataclass(hint):
            own.setdefault(name, {})  # The group's own fields may have defaults.
    return own


def as_dataclass(kind: type[S]) -> type[S]:
    """Without the decorator, the fields that a subclass adds would be ignored."""
    for cls in reversed(kind.__mro__):
        if issubclass(cls, Settings) and "__dataclass_fields__" not in vars(cls):
            for name in inspect.get_annotations(cls):
                if isinstance(default := vars(cls).get(name), list | dict):
                    factory = functools.partial(copy.deepcopy, default)
                    setattr(cls, name, dataclasses.field(default_factory=factory))
            dataclasses.dataclass(cls, kw_only=True)
    _warn_of_typos(kind)
    own = typing.get_type_hints(kind)
    for name, group in typing.get_type_hints(library_class(kind)).items():
        if dataclasses.is_dataclass(group) and group not in getattr(own[name], "__mro__", ()):
            raise InputError(f"{name} is a group of the library's. Rename {kind.__name__}.{name}.")
    return kind


def _warn_of_typos(kind: type[Settings]) -> None:
    known = typing.get_type_hints(kind)
    for name, value in vars(kind).items():
        is_value = isinstance(value, int | float | str | list | dict) and name.islower()
        if is_value and name[0] != "_" and name not in known:
            warnings.warn(
                f"{kind.__name__}.{name} is no setting.{suggest(name, known)} A new one needs a "
                f"type, as in `{name}: {type(value).__name__} = ...`.",
                stacklevel=1,
            )


def _with_preset(kind: type[Settings], layer: Layer) -> list[Layer]:
    name = plain(layer.get("preset"))
    return [layer] if name is None else [preset(base_recipe(kind), str(name)), layer]


def _file_layers(kind: type[Settings], layer: Layer, path: Path) -> list[Layer]:
    is_stored, layer = "format_version" in layer, _without_header(kind, layer, path)
    listed = plain(layer.pop("defaults", None)) or []
    names = listed if isinstance(listed, list) else [listed]
    names = names if "_self_" in names else [*names, "_self_"]
    if unknown := [name for name in names if name != "_self_" and not is_packaged(name)]:
        raise InputError(
            f"The defaults list in {path} can name only the library's files, not {unknown}. "
            "To start from a preset, write `preset: NAME`."
        )
    _check_given_once(layer, setting_types(kind), path)
    layers = [layer if name == "_self_" else packaged(name) for name in names]
    merged = _merged(kind, layers)  # A run's own file already holds what its preset gave it.
    return [merged] if is_stored else _with_preset(kind, merged)


def _check_given_once(layer: Layer, types: dict[str, Any], path: Path) -> None:
    leaves = list(_leaves(layer, types))
    headings = {names[:end] for names, _ in leaves for end in range(1, len(names))}
    seen: set[tuple[str, ...]] = set()
    for names, value in leaves:
        dotted = ".".join(map(str, names))
        if _is_blank(value) and (names in headings or _is_group(dotted, types)):
            continue
        if names in seen or names in headings:
            raise InputError(
                f"{path} gives {dotted} twice, under a dotted name and nested. Keep one of them."
            )
        seen.add(names)


def _leaves(
    layer: Layer, types: dict[str, Any], above: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Each value with the names that lead to it. Inside a setting's own dict, a dot is a letter."""
    splits = not above or _is_group(".".join(map(str, above)), types)
    for name, value in layer.items():
        names = (*above, *(str(name).split(".") if splits else [name]))
        if isinstance(value, dict) and value:
            yield from _leaves(value, types, names)
        else:
            yield names, value


def _undotted(layer: Layer, types: dict[str, Any]) -> Layer:
    nested: Layer = {}
    for (*above, last), value in _leaves(layer, types):
        group = nested
        for name in above:
            if not isinstance(group.get(name), dict):
                group[name] = {}
            group = group[name]
        if not (isinstance(group.get(last), dict) and _is_blank(value)):
            group[last] = {} if isinstance(value, dict) else value
    return nested


def _is_blank(value: object) -> bool:
    return not value if isinstance(value, dict) else plain(value) is None


def _is_group(dotted: str, types: dict[str, Any]) -> bool:
    return any(other.startswith(f"{dotted}.") for other in types)


def _without_header(kind: type[Settings], layer: Layer, path: Path) -> Layer:
    layer = dict(layer)
    if "format_version" in layer:
        check_version(version := layer.pop("format_version"), path)
        layer = from_second_config(layer) if version <= 2 else layer
    layer.pop("script", None)
    named = layer.pop("recipe", kind.recipe)
    if named not in (kind.recipe, base_recipe(kind)):
        raise InputError(f"{path} holds settings of the recipe {named!r}, not {kind.recipe!r}.")
    return layer


def literal(text: str) -> str:
    """`text`, escaped so that OmegaConf gives it back as it is."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def _escaped(value: Any) -> Any:
    """Stored text is already resolved, so `${` in it is just text."""
    if isinstance(value, dict):
        return {name: _escaped(inner) for name, inner in value.items()}
    if isinstance(value, list):
        return [_escaped(inner) for inner in value]
    return literal(value) if isinstance(value, str) else value


def _merged(kind: type[Settings], layers: list[Layer], resolve: bool = False) -> Layer:
    types = setting_types(kind)
    parts = []
    for layer in layers:
        for name, value in layer.items():
            parts.append(_without_empty_groups(_undotted({name: value}, types), types))
            check_names(parts[-1], list(types))
    given = {name: value for part in parts for name, value in flatten(part).items()}
    if resolve and (missing := [name for name in types if given.get(name) == MISSING]):
        raise InputError(f"{missing[0]} is {MISSING}, so it needs a value.")  # Merging skips it.
    try:
        merged = OmegaConf.create({}, flags={"allow_objects": True})
        for part in parts:
            merged.merge_with(OmegaConf.create(_tuples_kept(part), flags={"allow_objects": True}))
        if resolve:
            check_references(OmegaConf.to_container(merged))
        return OmegaConf.to_container(merged, resolve=resolve)  # type: ignore[return-value]
    except (OmegaConfBaseException, TypeError) as error:
        name = getattr(error, "full_key", None) or "these settings"
        raise InputError(f"Cannot resolve {name}: {str(error).splitlines()[0]}") from error


def _tuples_kept(value: Any) -> Any:
    """OmegaConf would make lists of them."""
    if isinstance(value, tuple):
        return Typed(value, repr(value))
    if isinstance(value, dict):
        return {name: _tuples_kept(inner) for name, inner in value.items()}
    return [_tuples_kept(inner) for inner in value] if isinstance(value, list) else value


def _without_empty_groups(layer: Layer, types: dict[str, Any], prefix: str = "") -> Layer:
    """A group with nothing under it, as when its lines are commented out, changes nothing."""
    kept = {}
    for name, value in layer.items():
        dotted = f"{prefix}{name}"
        is_group = _is_group(dotted, types)
        if is_group and isinstance(value, dict):
            kept[name] = _without_empty_groups(value, types, f"{dotted}.")
        elif plain(value) is not None or not (
            is_group or typing.get_origin(types.get(dotted)) is dict
        ):
            kept[name] = value
    return kept


def _settings(kind: type[S], layers: list[Layer]) -> S:
    defaults = _defaults(kind, with_preset=not any("preset" in layer for layer in layers))
    layers = kind.completed([defaults, *layers], functools.partial(_file_layers, kind))
    return validated(kind, _merged(kind, layers, resolve=True))
