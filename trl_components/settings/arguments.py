"""A recipe's command line: Hydra's override grammar, and plain text where text is expected."""

import argparse
import ast
import contextlib
import dataclasses
import itertools
import math
import re
import typing
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, QuotedString, RangeSweep
from hydra.errors import HydraException

from trl_components import numerals
from trl_components.errors import InputError, brief
from trl_components.settings.base import updated
from trl_components.settings.checking import setting_types
from trl_components.yaml_files import MAX_DEPTH, NOT_A_LITERAL, Typed, parse_yaml, with_text

MAX_SWEEP_RUNS, MAX_CHARACTERS = 10_000, 50_000
_WORDS = {"yes": True, "on": True, "no": False, "off": False}


@dataclasses.dataclass
class Arguments:
    overrides: dict[str, Any] = dataclasses.field(default_factory=dict)
    swept: dict[str, list[Any]] = dataclasses.field(default_factory=dict)
    searched: list[str] = dataclasses.field(default_factory=list)
    """Ranges, such as `lr=interval(1e-4, 1e-2)`, for a sweeper that picks the values itself."""
    hydra: list[str] = dataclasses.field(default_factory=list)
    """Overrides of Hydra's own configuration, such as the launcher."""
    file: Path | None = None
    multirun: bool = False
    help: bool = False


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. Settings are written name=value, and --help says more.")


def parse_arguments(kind: type, argv: Sequence[str]) -> Arguments:
    parser = Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("-h", "--help", action="store_true")
    parser.add_argument("-m", "--multirun", action="store_true")
    parser.add_argument("--config", "--config-name", "-cn", action="append")
    parser.add_argument("--config-path", "--config-dir", "-cp", "-cd")
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_intermixed_args(argv)
    arguments = Arguments(multirun=options.multirun, help=options.help)
    if len(options.config or ()) > 1 or (options.config_path and not options.config):
        raise InputError("Name one file of settings, with --config FILE.")
    if options.config is not None:
        file = Path(options.config_path or ".").expanduser() / Path(options.config[0]).expanduser()
        arguments.file = file if file.suffix or file.exists() else file.with_suffix(".yaml")
    types = setting_types(kind)
    text_settings = {name for name, type_ in types.items() if type_ in (str, str | None)}
    searches = any(re.match(r"hydra/sweeper=(?!basic$)", x) for x in options.overrides)
    for override in options.overrides:
        name, equals, text = override.lstrip("+").partition("=")
        if not equals:
            fix = f"--config {override}" if name.endswith((".yaml", ".yml")) else "name=value"
            raise InputError(f"Cannot read the argument {override!r}. Write {fix}.")
        _check_size(name, text)
        if name.startswith(("hydra.", "hydra/")):
            arguments.hydra.append(override)
            continue
        if searches and _is_search(text):
            arguments.searched.append(f"{name}={text}")
            continue
        may_sweep = arguments.multirun and name != "run_dir"
        if name in text_settings and not (may_sweep and text.startswith("choice(")):
            values = [_text(part) for part in (text.split(",") if may_sweep else [text])]
        else:
            numerals.check_commas(text, name)
            values = [_with_spelling(value, text) for value in _values(name, text)]
        if None in values:
            _check_not_a_group(name, text, types)
        # The last argument wins, also over one that sets the same thing under another name.
        arguments.swept.pop(name, None)
        if len(values) == 1:
            earlier = {name: arguments.overrides.pop(name, None)}
            arguments.overrides |= updated(earlier, {name: values[0]})
        elif arguments.multirun:
            arguments.swept[name] = values
        else:
            raise InputError(
                f"{name}={text} gives several values. Add -m to sweep them, write a list in "
                "brackets, and write a number as 100000, 100_000 or 1e5, with a point for decimals."
            )
    if (runs := math.prod(map(len, arguments.swept.values()))) > MAX_SWEEP_RUNS:
        raise InputError(
            f"{', '.join(arguments.swept)} make {runs:,} runs. The limit is {MAX_SWEEP_RUNS:,}."
        )
    if arguments.hydra and not arguments.multirun:
        raise InputError(f"{arguments.hydra[0]} applies to sweeps: add -m. The folder is run_dir.")
    return arguments


def _check_not_a_group(name: str, null: str, types: dict[str, object]) -> None:
    """Groups and dicts are merged with what files give, so a null would leave that in place."""
    parts = [x for x in types if x.startswith(f"{name}.")]
    if parts or typing.get_origin(types.get(name)) is dict:
        raise InputError(
            f"{name} is a group, so {name}={null} would change nothing. Set its parts, such as "
            f"{parts[0] if parts else f'{name}.NAME'}."
        )


def _is_search(text: str) -> bool:
    try:
        return OverridesParser.create().parse_override(f"value={text}").is_sweep_override()
    except (HydraException, ValueError):
        return False


def _text(text: str) -> str | None:
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        return text[1:-1]
    return None if text in ("null", "None", "~", "") else text


def _values(name: str, text: str) -> list[Any]:
    """One value, or those of a sweep."""
    try:
        parsed = OverridesParser.create().parse_override(f"value={text}")
    except (HydraException, ValueError):
        return _beyond_hydra(name, text)
    if not parsed.is_sweep_override():
        return [_as_meant(parsed._value)]
    try:
        return [_as_meant(value) for value in _swept(parsed)]
    except (HydraException, ValueError) as error:
        raise InputError(f"Cannot sweep {name}={brief(text)}: {error}.") from error


def _swept(parsed: Override) -> list[Any]:
    if not parsed.is_discrete_sweep():
        raise ValueError("list the values, use range(), or add hydra/sweeper=optuna")
    sweep = parsed._value  # To shuffle a range, Hydra would first write all of it out.
    values = sweep.range() if isinstance(sweep, RangeSweep) else parsed.sweep_iterator()
    count = sum(1 for _ in itertools.islice(values, MAX_SWEEP_RUNS + 1))
    if count > MAX_SWEEP_RUNS:
        raise ValueError(f"it has more than {MAX_SWEEP_RUNS:,} values, the limit")
    if not count:
        raise ValueError("it has no values")
    return list(parsed.sweep_iterator())


def _as_meant(value: Any) -> Any:
    """Hydra's value, in which words without quotes, such as no and None, mean what they say."""
    if isinstance(value, QuotedString):
        return value.text
    if isinstance(value, list):
        return [_as_meant(item) for item in value]
    if isinstance(value, dict):
        return {name: _as_meant(inner) for name, inner in value.items()}
    if not isinstance(value, str):
        return value
    if value.lower() in _WORDS:
        return Typed(_WORDS[value.lower()], value)
    if numerals.GROUPED.match(value):
        return Typed(value, value)
    return None if value == "None" else int(value) if re.fullmatch(r"[-+]?0\d+", value) else value


def _beyond_hydra(name: str, text: str) -> list[Any]:
    """Python's literals, YAML's flow style, or else text that the grammar has no letters for."""
    with contextlib.suppress(*NOT_A_LITERAL):
        node = ast.parse(text.strip(), mode="eval").body
        # Without brackets around them, values are a sweep.
        is_sweep = isinstance(node, ast.Tuple) and not _is_bracketed(node, text.strip())
        value = ast.literal_eval(node)
        return list(value) if is_sweep else [value]
    if text.startswith(("[", "{")):
        return [parse_yaml(text, f"The value of {name}")]
    if text.startswith("(") and text.endswith(")") and "," in text:
        raise InputError(f"Cannot read {name}={text}. Put quotes around any text in a tuple.")
    return [_as_meant(text)]


def _with_spelling(value: Any, text: str) -> Any:
    """Parsing forgets how a number was typed, and its setting may have to know."""
    if isinstance(value, dict):
        return {name: _with_spelling(inner, text) for name, inner in value.items()}
    if isinstance(value, list):
        items = [_with_spelling(item, text) for item in value]
        tight = ",".join(map(str, value))
        return with_text(items, tight if tight in text else "")
    if isinstance(value, tuple):
        return Typed(value, text)
    if isinstance(value, float):
        spellings = (x for x in numerals.DOTTED.findall(text) if float(x) == value)
        return next((Typed(value, typed) for typed in spellings), value)
    return value


def _is_bracketed(node: ast.Tuple, text: str) -> bool:
    inside = not node.elts or node.elts[0].col_offset > 0
    return (
        text.startswith("(")
        and inside
        and (not node.elts or node.elts[-1].end_col_offset != len(text.encode()))
    )


def _check_size(name: str, text: str) -> None:
    depths = itertools.accumulate((x in "([{") - (x in ")]}") for x in text)
    if len(text) > MAX_CHARACTERS or max(depths, default=0) + name.count(".") > MAX_DEPTH:
        raise InputError(
            f"The value of {brief(name)} is too large. The limits are {MAX_CHARACTERS:,} "
            f"characters and {MAX_DEPTH} levels of nesting."
        )
