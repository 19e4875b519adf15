"""What a `ReplayStorage` asks of a method that relabels its samples."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from trl_components.data.storage.columns import Columns, Draw


class Relabeled(NamedTuple):
    """New values for R of the sampled rows, each with a window of n steps."""

    rows: np.ndarray
    key: str
    value: Tensor
    """[R, ...]: the new goal or instruction, now and under `next`."""
    reward: Tensor
    terminated: Tensor
    """[R, n], as is `reward`."""
    last: Any = False
    """[R, n]: steps past which the new value does not hold, though they do not terminate."""


class Hindsight:
    """Relabelling happens at sampling, on a copy. What is stored stays as it was collected."""

    redraws = False
    """Whether `redraw` changes anything. Only uniform sampling calls it."""

    def observe(self, stored: Columns, slots: np.ndarray) -> None:
        """Note the steps that were just written."""

    def redraw(self, stored: Columns, slots: np.ndarray, draw: Draw) -> np.ndarray:
        """The steps to sample, given those that were drawn uniformly."""
        return slots

    def relabel(self, stored: Columns, windows: np.ndarray, draw: Draw) -> Relabeled | None:
        """`windows` [B, n] holds the slots of each sample's steps, the last repeated to fill."""
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        pass
