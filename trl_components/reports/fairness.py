"""Saying where another library's runs cannot be set beside the rest as they are."""

import warnings

import numpy as np

from trl_components.errors import InputError
from trl_components.reports.curves import Axis
from trl_components.reports.grouping import Group

_ON_TRAINING = "To compare all runs on their training returns, pass --metric train_return."


def check_comparable(groups: list[Group], metric: str, axis: Axis) -> None:
    for group in (group for group in groups if group.runs[0].is_foreign):
        lacking = [run for run in group.runs if run.last(metric) is None]
        if metric == "eval_return" and any(x.last("train_return") is not None for x in lacking):
            message = f"{lacking[0].path} has only training returns, which are not evaluations."
            if all(run.result(metric) is None for each in groups for run in each.runs):
                raise InputError(f"{message} {_ON_TRAINING}")
            _warn(f"{message} So {group.name} has no score. {_ON_TRAINING}")
        untimed = [x for x in group.runs if np.isnan(x.series[metric].seconds).any()]
        if axis == "seconds" and untimed:
            _warn(
                f"{untimed[0].path} lacks times for its {metric}. For evaluations.npz they come "
                "from a Monitor file of the whole training, and in a CSV file from a column "
                "named seconds."
            )
        peers = [(x, _end(x, metric)) for x in groups if x.env == group.env and x.is_finished]
        end = _end(group, metric) if group.is_finished else 0
        if uneven := [(x, at) for x, at in peers if 0 < min(at, end) < 0.9 * max(at, end)]:
            other, at = uneven[0]
            _warn(
                f"{group.name} is scored at step {end:,.0f} of {group.env or 'its environment'}, "
                f"and {other.name} at step {at:,.0f}. Compare their curves, not their scores."
            )


def _end(group: Group, metric: str) -> float:
    return max(run.series[metric].steps.max(initial=0) for run in group.runs)


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)
