"""A table and learning curves for any set of runs."""

import csv
import io
import re
import textwrap
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from trl_components.reports.comparison import FinishedRun, group_runs, read_runs
from trl_components.reports.matrices import draw_matrices, transfer_of
from trl_components.reports.statistics import bootstrap_interval, interquartile_mean
from trl_components.runs import plots
from trl_components.runs.formats import write_text

Groups = list[tuple[dict[str, Any], list[FinishedRun]]]

_SCORES = ("eval_return", "eval_success", "forgetting", "forward_transfer", "stored_size")
_NOTE = (
    "Each score is the interquartile mean over seeds, with its 95% bootstrap interval. "
    "With fewer than about ten seeds, such an interval is too narrow."
)


def write_report(paths: Iterable[str | Path], out: Path, ignore: Collection[str] = ()) -> str:
    """Write report.md, report.csv and curves.png into `out`. Returns the table."""
    finished = read_runs(paths, ignore)
    for run in finished:
        if "returns" in run.summary:
            run.summary["forward_transfer"] = transfer_of(run, finished)
    groups = group_runs(finished)
    out.mkdir(parents=True, exist_ok=True)
    scores = [_scores(runs) for _, runs in groups]
    table = _markdown(groups, scores)
    pictures = "![Learning curves](curves.png)\n"
    if sequences := [
        (_name(label, runs), runs) for label, runs in groups if "returns" in runs[0].summary
    ]:
        draw_matrices(sequences, out / "matrices.png")
        pictures += "\n![Returns on each task after each stage](matrices.png)\n"
    write_text(out / "report.md", f"{table}\n\n{_NOTE}\n\n{pictures}")
    write_text(out / "report.csv", _csv(groups, scores))
    _draw_curves(groups, out / "curves.png")
    return table


def _scores(runs: list[FinishedRun]) -> dict[str, list[float]]:
    """[interquartile mean, low, high] of each score. One seed gives no interval."""
    scores = {}
    for name in _SCORES:
        values = np.array([run.summary.get(name) for run in runs], float)
        if np.isfinite(values).all():
            interval = bootstrap_interval(values) if len(values) > 1 else ()
            scores[name] = [float(x) for x in (interquartile_mean(values), *interval)]
    return scores


def _name(label: dict[str, Any], runs: list[FinishedRun]) -> str:
    name = ", ".join(f"{key}={value}" for key, value in label.items() if key != "env.id")
    return name or runs[0].config["recipe"]


def _union(mappings: Iterable[dict[str, Any]]) -> list[str]:
    return list(dict.fromkeys(name for mapping in mappings for name in mapping))


def _markdown(groups: Groups, scores: list[dict[str, list[float]]]) -> str:
    settings, names = _union(label for label, _ in groups), _union(scores)
    lines = [[*settings, "seeds", *names]]
    for (label, runs), score in zip(groups, scores, strict=True):
        cells = [re.sub(r"([\\|`*<\n])", r"\\\1", str(label.get(name, ""))) for name in settings]
        lines.append([*cells, str(len(runs)), *(_cell(score.get(name, [])) for name in names)])
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _cell(score: list[float]) -> str:
    texts = [f"{x:.0f}" if abs(x) >= 1000 else f"{x:.4g}" for x in score]
    return f"{texts[0]} [{texts[1]}, {texts[2]}]" if len(texts) == 3 else "".join(texts)


def _csv(groups: Groups, scores: list[dict[str, list[float]]]) -> str:
    rows = []
    for (label, runs), score in zip(groups, scores, strict=True):
        row = {name: _not_a_formula(value) for name, value in label.items()} | {"seeds": len(runs)}
        for name, values in score.items():
            row.update(zip((name, f"{name}_low", f"{name}_high"), values, strict=False))
        rows.append(row)
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, _union(rows))
    writer.writeheader()
    writer.writerows(rows)
    return buffer.getvalue()


def _not_a_formula(value: Any) -> Any:
    risky = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if risky else value


def _draw_curves(groups: Groups, path: Path) -> None:
    """One panel for each environment, with success in place of return where it is reported."""
    panels: dict[str, Groups] = {}
    for label, runs in groups:
        panels.setdefault(runs[0].config["env.id"], []).append((label, runs))
    columns = min(len(panels), 3)
    rows = -(-len(panels) // columns)
    figure = plots.new_figure(6.4 * columns, (4 + 0.25 * max(map(len, panels.values()))) * rows)
    colours: dict[str, str] = {}
    for position, (env_id, members) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(rows, columns, position)
        success = all(run.summary["eval_success"] is not None for _, g in members for run in g)
        quantity = "success" if success else "return"
        for label, runs in members:
            name = _name(label, runs)
            colour = colours.setdefault(name, f"C{len(colours)}")
            legend = textwrap.fill(f"{name} (seeds: {len(runs)})", 80)
            _draw_group(axes, runs, f"eval_{quantity}", colour, plots.literal(legend))
        plots.label_axes(axes, env_id, f"evaluation {quantity}")
        axes.legend(frameon=False, fontsize="small", loc="upper left", bbox_to_anchor=(0, -0.16))
    plots.save_figure(figure, path)


def _draw_group(axes: Any, runs: list[FinishedRun], name: str, colour: str, label: str) -> None:
    curves = [plots.series(run.rows, name) for run in runs]
    # Only where every seed has been measured, so that no curve is extended past its data.
    start, end = max(x[0] for x, _ in curves), min(x[-1] for x, _ in curves)
    steps = np.unique([step for x, _ in curves for step in x if start <= step <= end])
    values = np.stack([np.interp(steps, x, y) for x, y in curves], axis=-1)
    axes.plot(steps, interquartile_mean(values), "o-", color=colour, markersize=2.5, label=label)
    if len(runs) > 1:
        axes.fill_between(steps, *bootstrap_interval(values), color=colour, alpha=0.2, linewidth=0)
