"""Putting the scores of several environments on one scale."""

import math
from collections.abc import Collection, Mapping, Sequence
from numbers import Real

import numpy as np

from trl_components.errors import InputError
from trl_components.reports.grouping import Group

References = Mapping[str, Sequence[float] | np.ndarray]
Scale = Mapping[str, tuple[float, float]]
"""What to subtract from each environment's scores, and to divide them by."""


def scale_of(references: References, envs: Collection[str]) -> Scale:
    scale = {}
    for env in envs:
        given = references.get(env)
        pair = list(given) if isinstance(given, Sequence | np.ndarray) else []
        are_numbers = all(isinstance(x, Real) and not isinstance(x, bool) for x in pair)
        if len(pair) != 2 or not are_numbers or not 0 < abs(pair[1] - pair[0]) < math.inf:
            raise InputError(f"The references need two different numbers for {env}, not {given}.")
        scale[env] = pair[0], pair[1] - pair[0]
    return scale


def scaled(values: np.ndarray, groups: list[Group], scale: Scale) -> np.ndarray:
    """Of `values` [..., tasks, seeds], with one of `groups` for each task."""
    shift, size = np.array([scale.get(group.env, (0, 1)) for group in groups]).T[..., None]
    return (values - shift) / size
