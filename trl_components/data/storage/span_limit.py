"""A number of steps in n-step returns that falls as steps are stored.

Long spans carry rewards back quickly. They also include the exploring actions in between, which
limits how precise a policy becomes (Schwarzer et al. 2023, arXiv:2305.19452).
"""

from collections.abc import Mapping

import torch


class SpanLimit:
    def __init__(self, first: int, final: int, steps: int, device: torch.device) -> None:
        self._first, self._final, self._steps, self._stored = first, final, steps, 0
        self._lengths = torch.arange(1, first + 1, device=device)
        self.is_last = self._lengths >= first
        """[first]: the steps of a span past which it may not go. It is changed in place."""

    def count(self, stored: int) -> None:
        self._stored += stored
        fallen = self._stored * (self._first - self._final + 1) // self._steps
        self.is_last.copy_(self._lengths >= max(self._final, self._first - fallen))

    def state_dict(self) -> dict[str, int]:
        return {"steps": self._steps, "stored": self._stored}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self._steps, self._stored = state["steps"], 0
        self.count(state["stored"])
