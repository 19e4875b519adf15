"""Pure tensor maths, with no state and no TensorDicts."""

from trl_components.functional.augment import random_shift
from trl_components.functional.categorical import project_categorical
from trl_components.functional.squashed_gaussian import squashed_gaussian
from trl_components.functional.targets import discount, n_step_return, smoothed_action, td_target

__all__ = [
    "discount",
    "n_step_return",
    "project_categorical",
    "random_shift",
    "smoothed_action",
    "squashed_gaussian",
    "td_target",
]
