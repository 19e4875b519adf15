"""A recipe's command line: Hydra's override grammar, and plain text where text is expected."""

import argparse
import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from trl_components.errors import InputError
from trl_components.settings.checking import setting_types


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
    parser.add_argument("--config", "--config-name", "-cn")
    parser.add_argument("--config-path", "--config-dir", "-cp", "-cd", default=".")
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_intermixed_args(argv)
    arguments = Arguments(multirun=options.multirun, help=options.help)
    if options.config is not None:
        file = Path(options.config_path).expanduser() / Path(options.config).expanduser()
        arguments.file = file if file.suffix or file.exists() else file.with_suffix(".yaml")
    text_settings = {
        name for name, type_ in setting_types(kind).items() if type_ in (str, str | None)
    }
    searches = any(re.match(r"hydra/sweeper=(?!basic$)", x) for x in options.overrides)
    for override in options.overrides:
        name, equals, text = override.lstrip("+").partition("=")
        if not equals:
            fix = f"--config {override}" if name.endswith((".yaml", ".yml")) else "name=value"
            raise InputError(f"Cannot read the argument {override!r}. Write {fix}.")
        if name.startswith(("hydra.", "hydra/")):
            arguments.hydra.append(override)
            continue
        if searches and _is_search(text):
            arguments.searched.append(f"{name}={text}")
            continue
        if name in text_settings:
            is_sweep = arguments.multirun and name != "run_dir" and "," in text
            values = [_text(part) for part in (text.split(",") if is_sweep else [text])]
        else:
            values = _values(text)
        if len(values) == 1:
            arguments.overrides[name] = values[0]
        elif arguments.multirun:
            arguments.swept[name] = values
        else:
            raise InputError(
                f"{name}={text} gives several values. Add -m to sweep them, write a list in "
                "brackets, and write a number as 100000, 100_000 or 1e5."
            )
    if arguments.hydra and not arguments.multirun:
        raise InputError(f"{arguments.hydra[0]} applies to sweeps: add -m. The folder is run_dir.")
    return arguments


def _is_search(text: str) -> bool:
    try:
        return OverridesParser.create().parse_override(f"value={text}").is_sweep_override()
    except HydraException:
        return False


def _text(text: str) -> str | None:
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        return text[1:-1]
    return None if text in ("null", "") else text


def _values(text: str) -> list[Any]:
    try:
        parsed = OverridesParser.create().parse_override(f"value={text}")
    except HydraException:
        return [text]  # Text that the grammar has no letters for. Validation has the last word.
    if not parsed.is_sweep_override():
        return [None if text == "None" else parsed.value()]
    if not parsed.is_discrete_sweep():
        raise InputError(
            f"Cannot sweep {text}. List the values, use range(), or add hydra/sweeper=optuna."
        )
    return [value for part in parsed.sweep_string_iterator() for value in _values(part)]
