"""What every encoder is."""

from collections.abc import Mapping, Sequence
from typing import Any

from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from trl_components.spaces import Key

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
