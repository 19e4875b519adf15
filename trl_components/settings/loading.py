"""From layers of YAML and overrides to checked settings."""

import dataclasses
import functools
import inspect
import re
import typing
from pathlib import Path
from typing import Any, TypeVar

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trl_components.errors import InputError
from trl_components.runs.folder import RunFolder
from trl_components.runs.formats import check_version
from trl_components.settings.base import Layer, Settings
from trl_components.settings.checking import check_names, check_references, setting_types, validated
from trl_components.settings.sources import is_packaged, packaged, preset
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
        stored = _escaped(_without_header(kind, folder.read_config(), folder.config))
        settings = _settings(kind, [stored, *layers])
    settings.check()
    return settings


def stored_settings(kind: type[S], config: Layer, changes: Layer) -> S:
    """Those of a run's settings that `kind` has, with the `changes` that are not None."""
    known = {field.name for field in dataclasses.fields(kind)}
    stored = _escaped({name: value for name, value in config.items() if name in known})
    return _settings(kind, [stored, {name: x for name, x in changes.items() if x is not None}])


def default_values(kind: type[Settings]) -> Layer:
    """What each setting is if nobody gives it. Those that have no default are left out."""
    try:
        return dataclasses.asdict(_settings(kind, []))
    except InputError:
        return _merged(
            kind, kind.completed([_defaults(kind)], functools.partial(_file_layers, kind))
        )


def base_recipe(kind: type[Settings]) -> str:
    """The library's file of defaults that `kind` builds on."""
    return next(cls.recipe for cls in kind.__mro__ if is_packaged(vars(cls).get("recipe")))  # type: ignore[attr-defined]


def _defaults(kind: type[Settings]) -> Layer:
    """The library's, under those that a user's subclasses give."""
    own: Layer = {}
    fields = {field.name: field for field in dataclasses.fields(kind)}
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
    library = packaged(base_recipe(kind))
    return _merged(kind, [library, own]) if any(x != {} for x in own.values()) else own | library


def as_dataclass(kind: type[S]) -> type[S]:
    """Without the decorator, the fields that a subclass adds would be ignored."""
    for cls in reversed(kind.__mro__):
        if issubclass(cls, Settings) and "__dataclass_fields__" not in vars(cls):
            dataclasses.dataclass(cls, kw_only=True)
    return kind


def _with_preset(kind: type[Settings], layer: Layer) -> list[Layer]:
    name = layer.get("preset")
    return [layer] if name is None else [preset(base_recipe(kind), str(name)), layer]


def _file_layers(kind: type[Settings], layer: Layer, path: Path) -> list[Layer]:
    layer = _without_header(kind, layer, path)
    listed = plain(layer.pop("defaults", None)) or []
    parents = [
        name for name in (listed if isinstance(listed, list) else [listed]) if name != "_self_"
    ]
    if unknown := [name for name in parents if not is_packaged(name)]:
        raise InputError(
            f"The defaults list in {path} can name only the library's files, not {unknown}. "
            "To start from a preset, write `preset: NAME`."
        )
    return _with_preset(kind, _merged(kind, [*(packaged(name) for name in parents), layer]))


def _without_header(kind: type[Settings], layer: Layer, path: Path) -> Layer:
    layer = dict(layer)
    if "format_version" in layer:
        check_version(layer.pop("format_version"), path)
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
            for inner in reversed(str(name).split(".")):
                value = {inner: value}
            parts.append(_without_empty_groups(value, types))
            check_names(parts[-1], list(types))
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
        is_group = any(other.startswith(f"{dotted}.") for other in types)
        if is_group and isinstance(value, dict):
            kept[name] = _without_empty_groups(value, types, f"{dotted}.")
        elif value is not None or not (is_group or typing.get_origin(types.get(dotted)) is dict):
            kept[name] = value
    return kept


def _settings(kind: type[S], layers: list[Layer]) -> S:
    layers = kind.completed([_defaults(kind), *layers], functools.partial(_file_layers, kind))
    return validated(kind, _merged(kind, layers, resolve=True))
