"""The part of a report that is about runs over several tasks."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from trl_components.methods.continual.measures import forward_transfer
from trl_components.reports.grouping import Group
from trl_components.reports.records import StoredRun
from trl_components.reports.statistics import interquartile_mean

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


@dataclass(frozen=True)
class Matrix:
    """The returns of one group of `continual` runs."""

    label: str
    env: str
    tasks: list[str]
    returns: np.ndarray
    """[stages, tasks]: the interquartile mean of the return on each task, after each stage."""


def add_transfer(runs: list[StoredRun]) -> None:
    """Put forward transfer in each summary, against the `scratch` run of its seed, if any."""

    def experiment(of: StoredRun) -> dict[str, Any]:
        return {k: x for k, x in of.settings.items() if k.partition(".")[0] not in _OF_THE_METHOD}

    finished = [(run, run.summary) for run in runs if run.summary and run.has_matrix]
    from_scratch = [run for run, _ in finished if run.config.get("method") == "scratch"]
    for run, summary in finished:
        references = [other for other in from_scratch if experiment(other) == experiment(run)]
        references = [x for x in references if x.seed == run.seed] or references
        summary["forward_transfer"] = None
        if references:
            scratch = np.mean([other.result("returns") for other in references], axis=0)
            random = summary["random_returns"]
            if np.isnan(transfer := forward_transfer(summary["returns"], scratch, random)):
                warnings.warn(
                    f"{run.path} has no forward transfer: on some task, scratch is no better than "
                    "random play.",
                    stacklevel=2,
                )
            else:
                summary["forward_transfer"] = transfer
        elif from_scratch:
            warnings.warn(f"No scratch run has the settings of {run.path}.", stacklevel=2)


def matrices(groups: list[Group]) -> list[Matrix]:
    found = []
    for group in (group for group in groups if group.runs[0].has_matrix):
        by_seed = np.stack([run.result("returns") for run in group.runs], -1)
        returns = interquartile_mean(by_seed[..., None, :])
        found.append(Matrix(group.name, group.env, group.runs[0].result("tasks"), returns))
    return found
