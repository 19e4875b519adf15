"""metrics.csv."""

import csv
import io
import re
from collections.abc import Container, Mapping
from pathlib import Path

from trl_components.errors import InputError
from trl_components.runs.files.formats import write_text

Row = dict[str, float]
_FORMULA = re.compile(r"'*(\s*[=+\-@]|[\t\r])")


def as_cell(value: object) -> object:
    """Text that a spreadsheet would take for a formula gets a leading apostrophe."""
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value


class MetricsTable:
    """Rows of numbers, mirrored in a CSV file. An empty cell is a value that was not measured."""

    def __init__(self, path: Path, text: str = "") -> None:
        """Start from `text`, which replaces whatever the file holds."""
        self._path = path
        self.rows = parse_metrics(text, path)
        self._columns = list(dict.fromkeys(["env_steps", *(n for row in self.rows for n in row)]))
        write_text(path, self.text())

    def row_at(self, steps: float, updates: float) -> Row:
        """The last row, if it is of this step. Before the first step, updates tell rows apart."""
        clock, now = ("env_steps", steps) if steps else ("updates", updates)
        return dict(self.rows[-1]) if self.rows and self.rows[-1][clock] == now else {}

    def add(self, row: Row) -> None:
        """Append `row`, or merge it into the last one if that is of the same step."""
        same_step = bool(self.row_at(row["env_steps"], row["updates"]))
        new_columns = [name for name in row if name not in self._columns]
        self._columns += new_columns
        self.rows.append({**self.rows.pop(), **row} if same_step else row)
        if same_step or new_columns:
            write_text(self._path, self.text())
        else:
            with self._path.open("a", newline="", encoding="utf-8") as file:
                csv.DictWriter(file, self._columns).writerow(row)

    def text(self) -> str:
        buffer = io.StringIO()
        writer = csv.DictWriter(buffer, self._columns)
        writer.writerow({name: as_cell(name) for name in self._columns})
        writer.writerows(self.rows)
        return buffer.getvalue()


def parse_metrics(text: str, path: Path) -> list[Row]:
    reader = csv.DictReader(io.StringIO(text, newline=""))
    try:
        if text and "env_steps" not in (reader.fieldnames or ()):
            raise ValueError("the comma-separated header has no env_steps")
        rows = [{_name(x): _number(cell) for x, cell in row.items() if cell} for row in reader]
    except (TypeError, ValueError, AttributeError) as error:
        raise InputError(f"Cannot read line {reader.line_num} of {path}: {error}.") from error
    return [row for row in rows if row]


def _name(cell: str | None) -> str:
    """The inverse of `as_cell`."""
    if cell is None:
        raise ValueError("it has more cells than the header")
    return cell.removeprefix("'") if _FORMULA.match(cell) else cell


def _number(cell: str) -> float:
    return int(cell) if cell.lstrip("-").isdigit() else float(cell)


RETURN_BESIDE = {"train_success": "train_return", "eval_success": "eval_return"}


def failures(row: Mapping[str, float | None], known: Container[str]) -> Row:
    """The success rates of 0 that `row` lacks, given the names that its run has measured.

    Some environments mention success only when it happens.
    """
    return {
        name: 0.0
        for name, beside in RETURN_BESIDE.items()
        if name in known and row.get(name) is None and row.get(beside) is not None
    }
