"""From layers of YAML and overrides to checked settings."""

import codecs
import dataclasses
import importlib.resources
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import pydantic
import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trl_components.assembly.settings import Settings
from trl_components.errors import InputError, suggest
from trl_components.runs.files import check_version
from trl_components.runs.folder import RunFolder

S = TypeVar("S", bound=Settings)
Layer = dict[str, Any]

CONFIGS = Path(str(importlib.resources.files("trl_components.configs")))


def load_settings(kind: type[S], overrides: Layer, file: Path | None = None) -> S:
    """Later layers win: defaults, a resumed run's settings, `file`, and `overrides`.

    A preset goes just under the layer that names it. `overrides` has dotted names.
    """
    from_file = {} if file is None else _without_header(kind, read_yaml(file), file)
    layers = []
    for layer in (from_file, _nested(overrides)):
        if layer.get("preset") is not None:
            layers.append(_preset(kind.recipe, str(layer["preset"])))
        layers.append(layer)
    defaults = _merged([_field_defaults(kind), packaged(kind.recipe)])
    settings = _validated(kind, [defaults, *layers])
    if settings.resume and settings.run_dir and RunFolder(settings.run_dir).config.exists():
        folder = RunFolder(settings.run_dir)
        stored = _escaped(_without_header(kind, folder.read_config(), folder.config))
        settings = _validated(kind, [defaults, stored, *layers])
    settings.check()
    return settings


def stored_settings(kind: type[S], config: Layer, changes: Layer) -> S:
    """A run's settings, with those `changes` that are not None. A user's own are left out."""
    known = {field.name for field in dataclasses.fields(kind)}
    stored = _escaped({name: value for name, value in config.items() if name in known})
    given = _nested({name: value for name, value in changes.items() if value is not None})
    return _validated(kind, [packaged(kind.recipe), stored, given])


def packaged(name: str) -> Layer:
    """One of the library's YAML files, over those in its Hydra defaults list."""
    layer = read_yaml(CONFIGS / f"{name}.yaml")
    parents = [packaged(parent) for parent in layer.pop("defaults", []) if parent != "_self_"]
    return _merged([*parents, layer])


def presets(recipe: str) -> list[str]:
    files = sorted((CONFIGS / "preset").glob(f"{recipe}-*.yaml"))
    return [file.stem.removeprefix(f"{recipe}-") for file in files]


def _preset(recipe: str, name: str) -> Layer:
    known = presets(recipe)
    if name not in known:
        raise InputError(
            f"{recipe} has no preset {name!r}.{suggest(name, known)} "
            f"Its presets: {', '.join(known) or 'none'}."
        )
    return packaged(f"preset/{recipe}-{name}")


def read_yaml(path: Path) -> Layer:
    try:
        data = path.read_bytes()
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if wide else "utf-8-sig")
        is_mapping = isinstance(yaml.compose(text), yaml.MappingNode | None)
        content: Any = OmegaConf.to_container(OmegaConf.create(text)) if is_mapping else None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except (yaml.YAMLError, OmegaConfBaseException) as error:
        raise InputError(f"{path} is not valid YAML: {error}") from error
    if content is None:
        raise InputError(f"{path} must hold settings, as lines of the form `name: value`.")
    return _nested(content)


def _without_header(kind: type[Settings], layer: Layer, path: Path) -> Layer:
    """A stored or copied file's settings, over those of the files in its defaults list."""
    layer = dict(layer)
    if "format_version" in layer:
        check_version(layer.pop("format_version"), path)
    layer.pop("script", None)
    named = layer.pop("recipe", kind.recipe)
    if named != kind.recipe:
        raise InputError(f"{path} holds settings of the recipe {named!r}, not {kind.recipe!r}.")
    parents = [name for name in layer.pop("defaults", None) or () if name != "_self_"]
    if unknown := [name for name in parents if not (CONFIGS / f"{name}.yaml").exists()]:
        raise InputError(
            f"The defaults list in {path} can name only the library's files, not {unknown}. "
            "To start from a preset, write `preset: NAME`."
        )
    return _merged([*map(packaged, parents), layer])


def _nested(dotted: Layer) -> Layer:
    layers = []
    for name, value in dotted.items():
        for part in reversed(str(name).split(".")):
            value = {part: value}
        layers.append(value)
    return _merged(layers)


def _merged(layers: list[Layer]) -> Layer:
    result: Layer = {}
    for layer in layers:
        for name, value in layer.items():
            if isinstance(result.get(name), dict) and isinstance(value, dict | None):
                value = _merged([result[name], value or {}])
            result[name] = value
    return result


def _escaped(value: Any) -> Any:
    """Stored text is already resolved, so `${` in it is just text."""
    if isinstance(value, dict):
        return {name: _escaped(inner) for name, inner in value.items()}
    return value.replace("${", r"\${") if isinstance(value, str) else value


def _field_defaults(kind: type) -> Layer:
    """Defaults that a user's subclass gives its own fields."""
    fields = [
        field for field in dataclasses.fields(kind) if field.default is not dataclasses.MISSING
    ]
    return {field.name: field.default for field in fields}


def setting_types(kind: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for field in dataclasses.fields(kind):
        if dataclasses.is_dataclass(field.type):
            yield from setting_types(field.type, f"{prefix}{field.name}.")
        else:
            yield f"{prefix}{field.name}", field.type


def _check_names(layer: Layer, known: list[str], prefix: str = "") -> None:
    for name, value in layer.items():
        dotted = f"{prefix}{name}"
        inner = [other for other in known if other.startswith(f"{dotted}.")]
        if inner and isinstance(value, dict):
            _check_names(value, known, f"{dotted}.")
        elif inner:
            raise InputError(f"{dotted} is a group of settings. Set one of: {', '.join(inner)}.")
        elif dotted not in known:
            while isinstance(value, dict) and value:
                dotted, value = f"{dotted}.{next(iter(value))}", next(iter(value.values()))
            same_end = [other for other in known if other.endswith(f".{dotted.split('.')[-1]}")]
            hint = suggest(dotted, known) or "".join(suggest(x, [x]) for x in same_end[:1])
            raise InputError(f"There is no setting {dotted!r}.{hint} --help lists them all.")


def _validated(kind: type[S], layers: list[Layer]) -> S:
    merged = _merged(kind.completed(layers))
    _check_names(merged, [name for name, _ in setting_types(kind)])
    try:
        resolved = OmegaConf.to_container(OmegaConf.create(merged), resolve=True)
    except OmegaConfBaseException as error:
        raise InputError(
            f"Cannot resolve {error.full_key}: {str(error).splitlines()[0]}"
        ) from error
    try:
        return pydantic.TypeAdapter(kind).validate_python(resolved)
    except pydantic.ValidationError as error:
        raise InputError(_explained(kind, error)) from None


def _explained(kind: type, error: pydantic.ValidationError) -> str:
    known = [name for name, _ in setting_types(kind)]
    reasons: dict[str, list[str]] = {}
    for problem in error.errors():
        # The location goes on past the setting, into a list or the members of a union.
        place = ".".join(map(str, problem["loc"]))
        name = next((name for name in known if f"{place}.".startswith(f"{name}.")), place)
        reason = problem["msg"].replace("Input should", "it should").removeprefix("Value error, ")
        if problem["type"] == "list_type":
            reason = f"it should be a list, as in {name}=[{problem['input']}]"
        if name == "tasks" and len(problem["loc"]) > 2:
            name = "tasks[{}].{}".format(*problem["loc"][1:3])
        shown = name if problem["type"] == "missing" else f"{name}={problem['input']!r}"
        reasons.setdefault(shown, []).append(reason)
    return "\n".join(f"Cannot use {shown}: {', or '.join(why)}." for shown, why in reasons.items())
