"""Running normalisation of observations."""

import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

import numpy as np
import torch
from tensordict import TensorDictBase, TensorDictParams
from torch import Tensor, nn

from trl_components.process import distributed
from trl_components.spaces import Key, Space, observation_entries
from trl_components.tensordicts import has_float64, moved

_GOALS = ("achieved_goal", "desired_goal")
_MIN_STD = 0.01


class ObservationNormalizer(nn.Module):
    """Running means and deviations of an observation's vector entries. The two goals share theirs.

    Call `update` with new data. A run from settings does so for every normaliser in its loss,
    unless `frozen` is set, as it is in a loaded policy. Replay keeps raw values. Deviations are at
    least 0.01, and outputs lie within `clip`.
    """

    def __init__(
        self, observation_space: Space, *, clip: float = 5.0, text_key: str | None = None
    ) -> None:
        super().__init__()
        self.clip, self.frozen = clip, False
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

    @property
    def in_keys(self) -> list[Key]:
        return list(self._position)

    @property
    def is_fitted(self) -> bool:
        return any(moments.count > 0 for moments in self.moments)

    def forward(self, key: Key, value: Tensor) -> Tensor:
        moments = self.moments[self._position[key]]
        return ((value - moments.mean) / moments.std).clamp(-self.clip, self.clip)

    @torch.no_grad()
    def update(self, transitions: TensorDictBase) -> None:
        """Count these observations, and those of the other processes in a data-parallel job."""
        for key, position in () if self.frozen else self._position.items():
            self.moments[position].add(transitions[key])


def normalizers_in(
    *networks: nn.Module, copies: Iterable[tuple[nn.Module, TensorDictParams]] = ()
) -> list[ObservationNormalizer]:
    """Each one once, also if several networks share it.

    `copies` are networks that compute with other buffers than their own, as in TorchRL's losses.
    """
    layers = [layer for network in networks for layer in network.modules()]
    layers += [twin for pair in copies for twin in _in_params(*pair)]
    found: dict[int, ObservationNormalizer] = {}
    for layer in (x for x in layers if isinstance(x, ObservationNormalizer) and x.moments):
        found.setdefault(layer.moments[0].mean.data_ptr(), layer)
    return list(found.values())


def _in_params(network: nn.Module, params: TensorDictParams) -> Iterator[ObservationNormalizer]:
    """Normalisers that write to `params`, which may hold a row for each critic."""
    for path, layer in network.named_modules(remove_duplicate=False):
        for row in np.ndindex(*params.shape) if isinstance(layer, ObservationNormalizer) else ():
            twin = copy.deepcopy(layer)
            for number, moments in enumerate(twin.moments):
                for kind, _ in list(moments.named_buffers()):
                    stored = params[*path.split("."), "moments", str(number), kind]
                    setattr(moments, kind, stored.data[row])
            yield twin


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
