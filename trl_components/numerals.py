"""Spellings of numbers that people read in two ways."""

import itertools
import re

from trl_components.errors import InputError

HOW = "Write a number as 0.5, 100000, 100_000 or 1e5"
DOTTED = re.compile(r"(?<![\w.])[-+]?[1-9]\d{0,2}\.\d{3}(?![\w.])")
"""A point that may separate thousands, as in 100.000."""
GROUPED = re.compile(
    r"[-+]?(\d+,\d+([eE][-+]?\d+)?"
    r"|\d{1,3}([,' \u00a0\u2019\u202f]\d{3})+([.,]\d+)?"
    r"|\d{1,3}((\.\d{3}){2}(\.000)*(,\d+)?|\.\d{3},\d+))$"
)
"""A number to many people and text to Python, as 9,81 and 1 000 and 1.000.000 are."""
NARROW = re.compile(r"(?<![\w.])[12],\d{3}(?![\w.])")
"""As layers' widths, [1,500] is more likely one than two."""

_NUMBER = r"[-+]?\d[\d._]*(?:[eE][-+]?\d+)?"
_RUN = re.compile(rf"(?<![\w.]){_NUMBER}(?:,{_NUMBER})+")
_ONE_NUMBER = re.compile(r"[-+]?(\d,\d+([eE][-+]?\d+)?|\d\d?(,\d{3})+(\.\d+)?)")


def unquoted(text: str) -> str:
    """`text`, with a letter in place of whatever is in quotes."""
    return re.sub(r"""'[^']*'|"[^"]*\"""", "x", text)


def check_commas(text: str, what: str) -> None:
    """Refuse a comma in a list, a dict or a sweep that may be a part of a number."""
    for run in _RUN.finditer(text := unquoted(text)):
        before, after = text[max(0, run.start() - 8) : run.start()], text[run.end() : run.end() + 2]
        has_zeros = any(
            re.fullmatch(r"[-+]?(0|[1-9]\d*)", left) and re.match(r"0\d", right)
            for left, right in itertools.pairwise(run[0].split(","))
        )
        # Where other commas have a space after them, one without is probably no separator.
        stands_out = _ONE_NUMBER.fullmatch(run[0]) and (re.search(", +$", before) or after == ", ")
        is_one_value = re.search(": *$", before) and not after.startswith(":")
        if has_zeros or stands_out or is_one_value:
            raise two_readings(run[0], what)


def two_readings(text: str, what: str) -> InputError:
    return InputError(
        f"{what} has {text}, where a comma may be a part of one number or separate two. {HOW}, "
        "and put a space after a comma between values."
    )
