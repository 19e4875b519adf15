"""Pictures of runs. Figures are made without pyplot, so that no display or backend is touched."""

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from trl_components.runs.files.formats import atomic
from trl_components.runs.files.metrics import Row

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_CLOCKS = {
    "steps": "environment steps",
    "env_steps": "environment steps",
    "cpu_minutes": "CPU minutes",
}
# These override a matplotlibrc. TeX may be missing, and would read % & # in users' text as markup.
# `literal` relies on parse_math. Publishers refuse the Type 3 fonts that are the default.
_FIXED = {"text.usetex": False, "text.parse_math": True, "pdf.fonttype": 42}


def new_figure(width: float, height: float) -> "Figure":
    from matplotlib.figure import Figure  # Slow to import, and most commands draw nothing.

    return Figure(figsize=(width, height), dpi=130, layout="constrained")


def save_figure(draw: Callable[[], "Figure"], *paths: Path) -> bool:
    """Returns whether it worked. A figure is not worth a run or a table, so a failure warns."""
    try:
        import matplotlib

        with matplotlib.rc_context(_FIXED):  # type: ignore[arg-type]
            figure = draw()
            for path in paths:
                with atomic(path) as partial:
                    figure.savefig(partial, format=path.suffix[1:], dpi=figure.dpi)
    except Exception as error:
        warnings.warn(f"Cannot draw {paths[0]}: {error!r}. No number is affected.", stacklevel=1)
        return False
    return True


def literal(text: str) -> str:
    """`text`, escaped so that matplotlib does not read it as mathematics."""
    return text.replace("$", r"\$")


def label_axes(axes: "Axes", title: str, quantity: str, clock: str = "env_steps") -> None:
    axes.set(title=literal(title), xlabel=_CLOCKS.get(clock, clock), ylabel=literal(quantity))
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


def draw_curve(rows: Sequence[Row], title: str) -> "Figure":
    """One run's returns, and its success rates if the environment reports them.

    A run that has played no episode shows its losses.
    """
    names = dict.fromkeys(name for row in rows for name in row)
    losses = [name for name in names if name.startswith("loss")]
    if losses and not names.keys() & {"train_return", "eval_return"}:
        figure = new_figure(3.8 * len(losses), 3.2)
        panels = figure.subplots(1, len(losses), squeeze=False)[0]
        for axes, name in zip(panels, losses, strict=True):
            axes.plot(*series(rows, name), "o-", markersize=2, linewidth=1)
            label_axes(axes, title, name, clock_of(rows))
        return figure
    quantities = ["return", *(["success"] if any("eval_success" in row for row in rows) else [])]
    figure = new_figure(5.6 * len(quantities), 3.6)
    panels = figure.subplots(1, len(quantities), squeeze=False)[0]
    for axes, quantity in zip(panels, quantities, strict=True):
        axes.plot(*series(rows, f"train_{quantity}"), color="0.65", linewidth=1, label="training")
        axes.plot(*series(rows, f"eval_{quantity}"), "o-", markersize=3, label="evaluation")
        label_axes(axes, title, quantity, clock_of(rows))
        axes.legend(frameon=False)
    return figure
