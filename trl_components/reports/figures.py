"""A report's figures."""

import textwrap
from typing import TYPE_CHECKING

import numpy as np

from trl_components.reports.curves import ALL_TASKS, Curve
from trl_components.reports.sequences import Matrix
from trl_components.runs.files import plots

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Okabe and Ito's colours, which stay apart for the colour-blind. Markers do the same in grey.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_MARKERS = "os^Dv"
_POINTS = 8
_QUANTITIES = {"eval_return": "return", "eval_success": "success rate"}
_QUANTITIES |= {f"normalized {name}": f"normalized {x}" for name, x in _QUANTITIES.items()}


def _grid(
    count: int, width: float, height: float, below: float = 0
) -> tuple["Figure", list["Axes"]]:
    columns = min(count, 3)
    rows = -(-count // columns)
    figure = plots.new_figure(max(width * columns, 4.8), height * rows + below)
    return figure, [figure.add_subplot(rows, columns, place + 1) for place in range(count)]


def draw_curves(curves: list[Curve]) -> "Figure":
    """One panel for each environment, and one legend. Three panels are as wide as a page's text."""
    titles = list(dict.fromkeys(curve.panel for curve in curves)) or [""]
    names = list(dict.fromkeys(curve.label for curve in curves))
    letters = 80 if len(titles) < 3 else 110
    legends = [textwrap.fill(_legend(curve, curves), letters) for curve in curves]
    fits_a_row = sum(len(text) + 8 for text in set(legends)) <= letters
    lines = 1 if fits_a_row else sum(text.count("\n") + 1 for text in set(legends))
    size = (2.25, 1.9) if len(titles) > 1 else (4.8, 3.0)
    (figure, panels), handles = _grid(len(titles), *size, below=0.2 * lines), {}
    for curve, legend in zip(curves, legends, strict=True):
        axes, number = panels[titles.index(curve.panel)], names.index(curve.label)
        colour, marker = _COLOURS[number % len(_COLOURS)], _MARKERS[number % len(_MARKERS)]
        style = marker + ("-" if curve.is_finished else ":")
        spacing = max(1, len(curve.x) // 10)
        (handles[plots.literal(legend)],) = axes.plot(
            curve.x, curve.y, style, color=colour, markersize=2.5, markevery=spacing, linewidth=1.1
        )
        if curve.low is not None and curve.high is not None:
            axes.fill_between(curve.x, curve.low, curve.high, color=colour, alpha=0.2, linewidth=0)
        quantity = _QUANTITIES.get(curve.metric, curve.metric)
        title = "all tasks, interquartile mean" if curve.panel == ALL_TASKS else curve.panel
        plots.label_axes(axes, title, quantity, curve.axis)
        axes.tick_params(labelsize=_POINTS - 1)
        for text in (axes.title, axes.xaxis.label, axes.yaxis.label):
            text.set_fontsize(_POINTS)
    if handles:
        figure.legend(
            handles.values(),
            handles,
            loc="outside lower center",
            ncols=len(handles) if fits_a_row else 1,
            frameon=False,
            fontsize=_POINTS,
        )
    figure.set_dpi(220)
    return figure


def _legend(curve: Curve, curves: list[Curve]) -> str:
    """One entry serves a line on every panel."""
    counts = [
        x.seeds for x in curves if (x.label, x.is_finished) == (curve.label, curve.is_finished)
    ]
    seeds = " to ".join(map(str, sorted({min(counts), max(counts)})))
    status = "" if curve.is_finished else ", unfinished"
    return f"{curve.label} ({seeds} seed{'s' * (max(counts) > 1)}{status})"


def draw_matrices(matrices: list[Matrix]) -> "Figure":
    side = 2.2 + 0.55 * max(len(matrix.tasks) for matrix in matrices)
    figure, panels = _grid(len(matrices), 1.1 * side, side)
    for axes, matrix in zip(panels, matrices, strict=True):
        env, tasks, returns = matrix.env, matrix.tasks, matrix.returns
        alike = np.concatenate([x.returns.ravel() for x in matrices if x.env == env])
        axes.imshow(returns, cmap="viridis", vmin=alike.min(), vmax=alike.max())
        for (stage, task), value in np.ndenumerate(returns):
            colour = "black" if value > alike.min() + 0.6 * np.ptp(alike) else "white"
            text = f"{value:.0f}" if abs(value) >= 100 else f"{value:.2f}"
            axes.text(task, stage, text, ha="center", va="center", color=colour, fontsize="small")
        names = [plots.literal(name) for name in tasks]
        axes.set_xticks(range(len(tasks)), names, rotation=30, ha="right", fontsize="small")
        axes.set_yticks(range(len(tasks)), names, fontsize="small")
        axes.set(xlabel="return on", ylabel="after training on")
        axes.set_title(plots.literal(textwrap.fill(matrix.label, 40)), fontsize="medium")
    return figure
