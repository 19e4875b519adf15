"""The part of a report that is about runs over several tasks."""

import textwrap
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from trl_components.reports.comparison import FinishedRun
from trl_components.reports.statistics import interquartile_mean
from trl_components.runs import plots
from trl_components.runs.transfer import forward_transfer

# Only in these may a run differ from the `scratch` run that is its reference.
_OF_THE_METHOD = (
    "method",
    "reset_critics",
    "finetune_updates",
    "fisher_states",
    "l2_coefficient",
    "ewc_coefficient",
    "init_from",
    "preset",
    "scenario",
)


def transfer_of(run: FinishedRun, others: list[FinishedRun]) -> float | None:
    """Forward transfer against the `scratch` runs among `others`: that of its seed, if any."""

    def experiment(of: FinishedRun) -> dict[str, Any]:
        return {name: x for name, x in of.settings.items() if name not in _OF_THE_METHOD}

    from_scratch = [other for other in others if other.config.get("method") == "scratch"]
    references = [other for other in from_scratch if experiment(other) == experiment(run)]
    references = [x for x in references if x.config["seed"] == run.config["seed"]] or references
    if not references:
        if from_scratch:
            warnings.warn(f"No scratch run has the settings of {run.path}.", stacklevel=2)
        return None
    scratch = np.mean([other.summary["returns"] for other in references], axis=0)
    return forward_transfer(run.summary["returns"], scratch, run.summary["random_returns"])


def draw_matrices(groups: list[tuple[str, list[FinishedRun]]], path: Path) -> None:
    """Each group's returns on every task after every stage, as the interquartile mean."""
    matrices = [
        interquartile_mean(np.stack([run.summary["returns"] for run in runs], -1))
        for _, runs in groups
    ]
    columns, side = min(len(groups), 3), 2.2 + 0.55 * max(map(len, matrices))
    rows = -(-len(groups) // columns)
    figure = plots.new_figure(1.1 * side * columns, side * rows)
    for position, ((name, runs), matrix) in enumerate(zip(groups, matrices, strict=True), start=1):
        env_id = runs[0].config["env.id"]
        alike = [
            m for m, (_, g) in zip(matrices, groups, strict=True) if g[0].config["env.id"] == env_id
        ]
        scale = min(m.min() for m in alike), max(m.max() for m in alike)
        _draw(
            figure.add_subplot(rows, columns, position),
            matrix,
            runs[0].summary["tasks"],
            name,
            scale,
        )
    plots.save_figure(figure, path)


def _draw(axes: Any, matrix: np.ndarray, tasks: list[str], title: str, scale: tuple) -> None:
    image = axes.imshow(matrix, cmap="viridis", vmin=scale[0], vmax=scale[1])
    for (stage, task), value in np.ndenumerate(matrix):
        colour = "black" if image.norm(value) > 0.6 else "white"
        text = f"{value:.0f}" if abs(value) >= 100 else f"{value:.2f}"
        axes.text(task, stage, text, ha="center", va="center", color=colour, fontsize="small")
    names = [plots.literal(name) for name in tasks]
    axes.set_xticks(range(len(tasks)), names, rotation=30, ha="right", fontsize="small")
    axes.set_yticks(range(len(tasks)), names, fontsize="small")
    axes.set(xlabel="return on", ylabel="after training on")
    axes.set_title(plots.literal(textwrap.fill(title, 40)), fontsize="medium")
