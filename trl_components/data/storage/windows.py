"""Windows of steps, for policies with memory."""

from typing import NamedTuple

import numpy as np
import torch

from trl_components.data.storage.columns import Columns, Draw, observed_paths
from trl_components.spaces import HISTORY, IS_INIT, MASK, PREVIOUS_ACTION
from trl_components.tensordicts import Leaves


class Rows(NamedTuple):
    """Each is [windows, time]. Past its episode's end, a window repeats the last step."""

    slots: np.ndarray
    after: np.ndarray
    """How many real steps of the window follow."""
    earlier: np.ndarray
    """The slot of the step before, or its own if there is none."""
    is_real: np.ndarray
    burn_in: int


def window_rows(stored: Columns, drawn: np.ndarray, window: int, burn_in: int, draw: Draw) -> Rows:
    """Windows that hold the drawn steps at a random place after the burn-in.

    One that would cross an end of its episode is moved inside. So a short episode is taken whole,
    and first and last steps are learnt from at least half as often as any other.
    """
    before, after = (x[:, None] for x in stored.episodes.extent(drawn))
    length, places = burn_in + window, (draw(len(drawn)) * window).astype(np.int64)[:, None]
    start = np.maximum(np.minimum(-burn_in - places, after + 1 - length), -before)
    offsets = start + np.arange(length)
    real = np.minimum(offsets, after)
    slots, earlier = (
        stored.episodes.shift(drawn[:, None], x) for x in (real, np.maximum(real - 1, -before))
    )
    return Rows(slots, real[:, -1:] - real, earlier, offsets <= after, burn_in)


def as_windows(stored: Columns, rows: Rows, steps: Leaves) -> Leaves:
    """The samples of `rows`' steps, as [windows, time], with what a recurrent encoder needs.

    `("next", "history")` holds the window's observations `before` and `after` each step, its
    actions, and the `row` whose `after` is this row's next observation.
    """
    shape = rows.slots.shape
    slots, earlier, is_real = (stored.index(x) for x in (rows.slots, rows.earlier, rows.is_real))
    is_first = slots == earlier
    if (IS_INIT,) in steps:  # The oldest episode may have lost its first steps.
        is_first = is_first & steps[IS_INIT,].view(-1)
    time = torch.arange(shape[1], device=slots.device).repeat(shape[0])
    from_start = is_first.view(shape)[:, :1].expand(shape).reshape(-1)
    steps[MASK] = is_real & (from_start | (time >= rows.burn_in))
    steps["index",] = slots.masked_fill(~steps[MASK], -1)
    steps[IS_INIT,] = is_first[:, None]
    history: Leaves = {("row",): time + steps.get(("steps_to_next_obs",), 1) - 1}
    if ("action",) in steps:
        action = stored.read(("action",), earlier)
        has_none = (slots == earlier).view(-1, *[1] * (action.ndim - 1))
        steps[PREVIOUS_ACTION,] = history[PREVIOUS_ACTION,] = action.masked_fill(has_none, 0)
        history["action",] = steps["action",]
    for path in observed_paths(stored.tensors):
        is_one_step = ("steps_to_next_obs",) not in steps
        after = steps["next", *path] if is_one_step else stored.read(("next", *path), slots)
        history |= {("before", *path): steps[path], ("after", *path): after}
    steps |= {("next", HISTORY, *path): value for path, value in history.items()}
    return {path: value.unflatten(0, shape) for path, value in steps.items()}
