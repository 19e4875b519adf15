"""CSV files, as programs write them and as spreadsheets save them."""

import codecs
import csv
import io
import itertools
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trl_components.errors import InputError, brief

_MOST_TITLE_ROWS = 20
_SPACES = " '\u00a0\u2019\u202f"


def column_name(text: str) -> str:
    """`Eval return` and `eval/return` are both `eval_return`."""
    return re.sub(r"[\W_]+", "_", text.casefold()).strip("_")


@dataclass(frozen=True)
class Sheet:
    path: Path
    separator: str
    title: str
    """Whatever stands above the header."""
    header: list[str]
    rows: dict[int, list[str]]
    """By the number of their line, and each as long as the header."""
    may_be_cut: bool
    """Whether the last of `rows` has no line end."""

    def texts(self, column: str) -> list[str]:
        if self.header.count(column) > 1:
            raise InputError(f"{self.path} has several columns named {column}. Keep one.")
        place = self.header.index(column)
        return [row[place] for row in self.rows.values()]

    def numbers(self, counts: str, others: Collection[str]) -> dict[str, np.ma.MaskedArray]:
        """A column of whole numbers, and others. An empty cell is masked.

        A file has one decimal mark, so a cell such as 12,5 says what 1,250 is in the others.
        """
        texts = {name: self.texts(name) for name in (counts, *others)}
        readings = {
            mark: {name: [_number(x, mark, name == counts) for x in texts[name]] for name in texts}
            for mark in ".,"
        }
        refused: dict[str, str] = {}
        doubtful = None
        for (row, line), name in itertools.product(enumerate(self.rows), texts):
            point, comma = readings["."][name][row], readings[","][name][row]
            if not (text := texts[name][row]) or repr(point) == repr(comma) != "None":
                continue
            cell = f"{brief(text)} for {name} in line {line}"
            if point is None and comma is None:
                kind = "a whole number from 0 up" if name == counts else "a number"
                raise InputError(f"{self.path} has {cell}, which is not {kind}.")
            if point is None or comma is None:
                refused.setdefault("." if point is None else ",", cell)
            # Between commas, a point is what any program writes.
            elif self.separator != "," or "," in text:
                doubtful = doubtful or f"{cell}, which may be {point:g} or {comma:g}"
        fix = "Save it with decimal points, commas between cells and no thousands separators."
        if len(refused) == 2:
            both = " and ".join(refused.values())
            raise InputError(f"{self.path} has {both}, which differ in their decimal mark. {fix}")
        if doubtful and not refused:
            raise InputError(f"{self.path} has {doubtful}. {fix}")
        return {
            name: np.ma.array(np.array(values, float), mask=[x is None for x in values])
            for name, values in readings["," if "." in refused else "."].items()
        }


def _number(text: str, mark: str, is_count: bool) -> float | None:
    """The value of `text` if `mark` is the decimal mark, or None if it then has none."""
    text, other = text.replace("\N{MINUS SIGN}", "-"), "," if mark == "." else "."
    if re.fullmatch(rf"[-+]?[1-9]\d{{0,2}}([{other}{_SPACES}]\d{{3}})+([{mark}]\d+)?", text):
        # This is what becomes of 1234.567891 in a spreadsheet that expects decimal commas.
        if not is_count and text.count(".") > 1 and "," not in text:
            return None
        text = re.sub(f"[{other}{_SPACES}]", "", text)
    elif other in text or (is_count and re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", text)):
        return None  # Nobody writes one step as 1.000.
    try:
        value = float(text.replace(mark, "."))
    except ValueError:
        return None
    return None if is_count and not (value >= 0 and value.is_integer()) else value


def read_sheet(path: Path, is_header: Callable[[set[str]], bool]) -> Sheet | None:
    """The table under the first row whose names satisfy `is_header`, or None if there is none."""
    content = path.read_bytes()
    is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = content.decode("utf-16" if is_wide else "utf-8-sig", errors="replace")
    for separator in ",;\t":
        lines = io.StringIO(text, newline=None).readlines()
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        try:
            for cells in itertools.islice(reader, _MOST_TITLE_ROWS + 1):
                if is_header(set(header := [column_name(cell) for cell in cells])):
                    title = "".join(lines[: reader.line_num - 1])
                    below = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
                    open_line = None if lines[-1].endswith("\n") else len(lines)
                    rows = _whole_rows(path, below, len(header), open_line)
                    return Sheet(path, separator, title, header, rows, open_line in rows)
        except csv.Error as error:
            raise InputError(f"Cannot read line {reader.line_num} of {path}: {error}.") from error
    return None


def _whole_rows(
    path: Path, rows: list[tuple[int, list[str]]], width: int, open_line: int | None
) -> dict[int, list[str]]:
    """Without empty rows, and without a last line that is still being written."""
    whole = {}
    for line, row in rows:
        if not any(row) or (line == open_line and len(row) < width):
            continue
        if len(row) < width or any(row[width:]):
            raise InputError(
                f"Line {line} of {path} has {len(row)} cells, and the header has {width}. "
                "Is it cut short, or is there a separator inside a number?"
            )
        whole[line] = row[:width]
    return whole
