"""Pure tensor maths, with no state and no TensorDicts."""

from trl_components.functional.augment import random_intensity, random_shift
from trl_components.functional.categorical import project_categorical
from trl_components.functional.expectiles import advantage_weights, expectile_loss
from trl_components.functional.quantiles import quantile_huber_loss
from trl_components.functional.saturation import saturation
from trl_components.functional.squashed_gaussian import squashed_gaussian
from trl_components.functional.targets import discount, n_step_return, smoothed_action, td_target
from trl_components.functional.value_aware import clip_by_quantile, mixture_nll, value_aware_error

__all__ = [
    "advantage_weights",
    "clip_by_quantile",
    "discount",
    "expectile_loss",
    "mixture_nll",
    "n_step_return",
    "project_categorical",
    "quantile_huber_loss",
    "random_intensity",
    "random_shift",
    "saturation",
    "smoothed_action",
    "squashed_gaussian",
    "td_target",
    "value_aware_error",
]
