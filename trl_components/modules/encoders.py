"""Encoders turn the entries of an observation into one feature vector."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from gymnasium import spaces
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from trl_components.errors import InputError
from trl_components.spaces import Entry, Key, observation_entries

Observation = Mapping[Any, Tensor]
"""A TensorDict, or a plain dict with the same keys."""


class Encoder(TensorDictModuleBase):
    """Base class. Implement `encode`, and any actor or critic can use the encoder.

    Reads `in_keys`. Writes `features` [..., out_features].
    """

    def __init__(self, in_keys: Sequence[Key], out_features: int) -> None:
        super().__init__()
        self.in_keys = list(in_keys)
        self.out_keys = ["features"]
        self.out_features = out_features

    def encode(self, observation: Observation) -> Tensor:
        raise NotImplementedError

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        return tensordict.set("features", self.encode(tensordict))


class ObservationEncoder(Encoder):
    """Encodes each entry of a Gymnasium space by its kind, and concatenates the results.

    Vectors are flattened, and `Discrete` entries become one-hot.
    """

    def __init__(self, observation_space: spaces.Space) -> None:
        entries = observation_entries(observation_space)
        parts = [_part(entry) for entry in entries]
        super().__init__([entry.key for entry in entries], sum(p.out_features for p in parts))
        self.observation_space, self.entries = observation_space, entries
        self.parts = nn.ModuleList(parts)

    def describe(self) -> dict[str, Any]:
        """The options as plain data, for saved policies."""
        return {}

    @classmethod
    def from_description(cls, space: spaces.Space, options: dict[str, Any]) -> "ObservationEncoder":
        return cls(space, **options)

    def encode(self, observation: Observation) -> Tensor:
        features = [p(observation[key]) for key, p in zip(self.in_keys, self.parts, strict=True)]
        return features[0] if len(features) == 1 else torch.cat(features, -1)


def _part(entry: Entry) -> Any:
    if entry.kind == "vector":
        return _Flatten(entry.space.shape)
    if entry.kind == "category":
        return _OneHot(entry.space)
    raise InputError(f"The observation entry {entry.key!r} ({entry.kind}) has no encoder.")


class _Flatten(nn.Module):
    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.ndim, self.out_features = len(shape), math.prod(shape)

    def forward(self, x: Tensor) -> Tensor:
        if self.ndim != 1:
            x = x.reshape(*x.shape[: x.ndim - self.ndim], self.out_features)
        return x.float()


class _OneHot(nn.Module):
    values: Tensor

    def __init__(self, space: spaces.Discrete) -> None:
        super().__init__()
        self.out_features = int(space.n)
        values = int(space.start) + torch.arange(self.out_features)
        self.register_buffer("values", values, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return (x.unsqueeze(-1) == self.values).float()


def as_encoder(source: Encoder | spaces.Space) -> Encoder:
    return source if isinstance(source, Encoder) else ObservationEncoder(source)
