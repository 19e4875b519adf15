"""A report as files."""

import csv
import io
import re
from collections.abc import Collection
from pathlib import Path

from trl_components.reports.comparison import Report
from trl_components.reports.figures import draw_curves, draw_matrices
from trl_components.reports.tables import Row
from trl_components.runs.files import plots
from trl_components.runs.files.formats import write_text
from trl_components.runs.files.metrics import as_cell

_NOTES = {
    "report": "Each score is the interquartile mean over seeds, with its 95% bootstrap interval. "
    "With fewer than about ten seeds, such an interval is too narrow.",
    "aggregates": "Over the runs of all tasks. The intervals resample seeds within each task.",
    "improvements": "The chance that a run of the method beats one of the other, on a random task.",
}


def write_report(report: Report, out: str | Path) -> str:
    """Write report.md, a CSV file for each of its tables, and the figures. Returns the tables."""
    out = Path(out).expanduser()
    out.mkdir(parents=True, exist_ok=True)
    tables = zip(_NOTES, (report.table, report.aggregates, report.improvements), strict=True)
    shown, page = [], []
    for name, rows in tables:
        (out / f"{name}.csv").unlink(missing_ok=True)
        if rows:
            write_text(out / f"{name}.csv", _csv(rows))
            shown.append(_markdown(rows, report.implied if name == "report" else ()))
            page += [shown[-1], _NOTES[name]]
    png, pdf, matrices = (out / name for name in ("curves.png", "curves.pdf", "matrices.png"))
    for path in (png, pdf, matrices):
        path.unlink(missing_ok=True)
    if plots.save_figure(lambda: draw_curves(report.curves), png, pdf):
        page.append("![Learning curves](curves.png)")
    if report.matrices and plots.save_figure(lambda: draw_matrices(report.matrices), matrices):
        page.append("![Returns on each task after each stage](matrices.png)")
    write_text(out / "report.md", "\n\n".join(page) + "\n")
    return "\n\n".join(shown)


def _columns(rows: list[Row]) -> list[str]:
    """Settings come before `seeds`, and scores after it."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    first = {
        name for row in rows if "seeds" in row for name in list(row)[: list(row).index("seeds")]
    }
    return sorted(names, key=lambda name: name not in first)


def _markdown(rows: list[Row], hidden: Collection[str]) -> str:
    names = _columns(rows)
    names = [name for name in names if name not in hidden]
    first_score = names.index("seeds" if "seeds" in names else "beats") + 1
    bounds = {f"{name}_{side}" for name in names[first_score:] for side in ("low", "high")}
    names[first_score:] = [name for name in names[first_score:] if name not in bounds]
    lines = [[_as_text(name) for name in names]]
    for row in rows:
        settings = [_as_text(row.get(name, "")) for name in names[:first_score]]
        lines.append(settings + [_score(row, name) for name in names[first_score:]])
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _as_text(value: object) -> str:
    """Escaped wherever Markdown could find markup. An underscore inside a word is none."""
    text = str(value).replace("\r", r"\r").replace("\n", r"\n")
    if re.fullmatch(r"\[[\d, .]*\]", text):
        return text
    return re.sub(r"[\\|`*<\[\]~&$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)


def _score(row: Row, name: str) -> str:
    if isinstance(value := row.get(name, ""), str):
        return value
    values = [value, *(row[x] for x in (f"{name}_low", f"{name}_high") if x in row)]
    texts = [f"{x:.0f}" if abs(x) >= 1000 else f"{x:.4g}" for x in values]
    return f"{texts[0]} [{texts[1]}, {texts[2]}]" if len(texts) == 3 else texts[0]


def _csv(rows: list[Row]) -> str:
    buffer = io.StringIO()
    names = _columns(rows)
    lines: list[list] = [names, *([row.get(name) for name in names] for row in rows)]
    csv.writer(buffer).writerows(map(as_cell, line) for line in lines)
    return buffer.getvalue()
