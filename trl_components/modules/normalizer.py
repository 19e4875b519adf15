"""Running normalisation of observations."""

from collections.abc import Callable
from typing import Any, Self

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from trl_components import distributed
from trl_components.spaces import Key, Space, observation_entries
from trl_components.tensordicts import has_float64, moved

_GOALS = ("achieved_goal", "desired_goal")
_MIN_STD = 0.01


class ObservationNormalizer(nn.Module):
    """Running means and deviations of an observation's vector entries. The two goals share theirs.

    Give one normaliser to the encoders of both actor and critics, and call `update` with new
    data. Replay keeps raw values. Deviations are at least 0.01, and outputs lie within `clip`.
    """

    def __init__(
        self, observation_space: Space, *, clip: float = 5.0, text_key: str | None = None
    ) -> None:
        super().__init__()
        self.clip = clip
        self.moments: Any = nn.ModuleList()
        self._position: dict[Key, int] = {}
        goals: dict[tuple[int, ...], int] = {}  # Only goals of one shape can share.
        for entry in observation_entries(observation_space, text_key):
            if entry.kind != "vector":
                continue
            position = len(self.moments)
            if entry.key in _GOALS:
                position = goals.setdefault(entry.space.shape, position)
            self._position[entry.key] = position
            if position == len(self.moments):
                self.moments.append(_Moments(entry.space.shape))

    def forward(self, key: Key, value: Tensor) -> Tensor:
        moments = self.moments[self._position[key]]
        return ((value - moments.mean) / moments.std).clamp(-self.clip, self.clip)

    @torch.no_grad()
    def update(self, transitions: TensorDictBase) -> None:
        """Count these observations, and those of the other processes in a data-parallel job."""
        for key, position in self._position.items():
            self.moments[position].add(transitions[key])


class _Moments(nn.Module):
    mean: Tensor
    std: Tensor
    count: Tensor
    exact: Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("std", torch.ones(shape))
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        # The mean, and the sum of squared deviations from it.
        self.register_buffer("exact", torch.zeros((2, *shape), dtype=torch.float64))

    def reset_parameters(self) -> None:
        for buffer in self.buffers():
            buffer.fill_(buffer is self.std)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """On a device without float64, the exact sums stay where they are."""
        if has_float64(fn(self.mean).device):
            return super()._apply(fn, recurse)
        self.mean, self.std = fn(self.mean), fn(self.std)
        return self

    def add(self, values: Tensor) -> None:
        mean, squares = self.exact
        deviations = moved(values, mean.device).double().reshape(-1, *mean.shape) - mean
        sums = torch.stack([torch.ones_like(deviations), deviations, deviations.square()]).sum(1)
        count, total, total_squares = distributed.total(sums)
        self.count += count.flatten()[0]
        mean += total / self.count
        squares += total_squares - total.square() / self.count
        self.mean.copy_(mean.float())
        self.std.copy_((squares / self.count).clamp(min=_MIN_STD**2).sqrt().float())
