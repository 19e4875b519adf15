"""Errors whose message is the whole story: the command prints them without a traceback."""

import difflib
import importlib
import signal
from collections.abc import Iterable
from types import ModuleType

__all__ = ["InputError", "Interrupted", "NonFiniteError", "RunError"]


class InputError(ValueError):
    """A setting, space or file cannot be used as given."""


class RunError(RuntimeError):
    """Training cannot go on."""


class NonFiniteError(RunError):
    """An observation, action, reward, loss or gradient is NaN or infinite."""


class Interrupted(RunError):
    """A signal stopped the run, after a checkpoint."""

    exit_code = 128 + signal.SIGTERM


def brief(value: object, most: int = 80) -> str:
    """`value` on one line of limited length."""
    text = " ".join(repr(value).split())
    return text if len(text) <= most else f"{text[: most - 3]}..."


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the known name nearest to `name`, or nothing."""
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    nearest = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[nearest[0]]!r}?" if nearest else ""


def missing_extra(purpose: str, extra: str, cause: str = "") -> InputError:
    return InputError(
        f"{purpose} needs the {extra!r} extra{cause}. In a clone of trl-components, run:\n"
        f'  pip install ".[{extra}]"'
    )


def import_extra(module: str, purpose: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:  # Any other ImportError is of something installed.
        raise missing_extra(purpose, extra, f" ({error})") from error


def check_choice(name: str, value: object, choices: Iterable[object]) -> None:
    choices = list(choices)
    if value not in choices:
        raise InputError(f"{name} must be one of {choices}, not {value!r}.")
