"""Pictures of runs. Figures are made without pyplot, so that no display or backend is touched."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from trl_components.runs.formats import atomic
from trl_components.runs.metrics import Row

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_CLOCKS = {
    "steps": "environment steps",
    "env_steps": "environment steps",
    "cpu_minutes": "CPU minutes",
}


def new_figure(width: float, height: float) -> "Figure":
    from matplotlib.figure import Figure  # Slow to import, and most commands draw nothing.

    return Figure(figsize=(width, height), dpi=130, layout="constrained")


def save_figure(figure: "Figure", path: Path) -> None:
    import matplotlib

    # Publishers refuse the Type 3 fonts that are the default.
    with atomic(path) as partial, matplotlib.rc_context({"pdf.fonttype": 42}):
        figure.savefig(partial, format=path.suffix[1:], dpi=figure.dpi)


def literal(text: str) -> str:
    """`text`, escaped so that matplotlib does not read it as mathematics."""
    return text.replace("$", r"\$")


def label_axes(axes: "Axes", title: str, quantity: str, clock: str = "env_steps") -> None:
    axes.set(title=literal(title), xlabel=_CLOCKS.get(clock, clock), ylabel=quantity)
    axes.xaxis.set_major_formatter(lambda x, _: f"{x / 1000:,g}k" if abs(x) >= 1000 else f"{x:g}")
    axes.locator_params(axis="x", nbins=5)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def clock_of(rows: Sequence[Row]) -> str:
    """The column that measures a run's progress. An offline run makes no steps."""
    return "env_steps" if any(row["env_steps"] for row in rows) else "updates"


def series(rows: Sequence[Row], name: str) -> tuple[list[float], list[float]]:
    clock = clock_of(rows)
    measured = [row for row in rows if name in row]
    return [row[clock] for row in measured], [row[name] for row in measured]


def draw_curve(rows: Sequence[Row], title: str, path: Path) -> None:
    """One run's returns, and its success rates if the environment reports them."""
    quantities = ["return", *(["success"] if any("eval_success" in row for row in rows) else [])]
    figure = new_figure(5.6 * len(quantities), 3.6)
    panels = figure.subplots(1, len(quantities), squeeze=False)[0]
    for axes, quantity in zip(panels, quantities, strict=True):
        axes.plot(*series(rows, f"train_{quantity}"), color="0.65", linewidth=1, label="training")
        axes.plot(*series(rows, f"eval_{quantity}"), "o-", markersize=3, label="evaluation")
        label_axes(axes, title, quantity, clock_of(rows))
        axes.legend(frameon=False)
    save_figure(figure, path)
