"""What the library's parts ask of each other. Any object that has these members will do."""

import math
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

import numpy as np
from gymnasium import spaces
from tensordict import TensorDictBase
from torch import Tensor

from trl_components.spaces import Key, Observation
from trl_components.text import Vocabulary

__all__ = [
    "ActionValues",
    "Actor",
    "ChoiceSample",
    "ChoosingActor",
    "Collector",
    "Constrained",
    "Critic",
    "DensityActor",
    "JointBatch",
    "Replay",
    "RunningStatistics",
    "ScalesObservations",
    "Scaling",
    "Stateful",
    "StochasticActor",
    "Updater",
]

State = dict[str, Any]
"""Tensors, numbers and text, nested in dicts, lists and tuples."""


@runtime_checkable
class Actor(Protocol):
    """A TensorDictModule that writes `action`. It explores under `ExplorationType.RANDOM`."""

    in_keys: Sequence[Key]
    out_keys: Sequence[Key]

    def __call__(self, tensordict: TensorDictBase) -> TensorDictBase: ...


@runtime_checkable
class StochasticActor(Actor, Protocol):
    """An actor that SAC can train."""

    def sample(self, observation: Observation) -> tuple[Tensor, Tensor]:
        """A reparameterised action, and the log-density of that action scaled to [-1, 1]."""


class ChoiceSample(NamedTuple):
    action: Tensor
    """In its stored form. Its continuous numbers are reparameterised."""
    log_chances: Tensor
    """[..., options], over all choices in a row. An illegal option has -inf."""
    log_density: Tensor
    """[...], of the continuous numbers scaled to [-1, 1]. Without any, it is 0."""


@runtime_checkable
class ChoosingActor(Actor, Protocol):
    """An actor that SAC can train on actions that make choices. It draws each independently."""

    def sample_choices(self, observation: Observation) -> ChoiceSample: ...


@runtime_checkable
class ActionValues(Protocol):
    """An actor that values each of its actions. A saved policy's `q_values` asks it."""

    def q_values(self, observation: Observation) -> Tensor:
        """[..., actions]"""


@runtime_checkable
class DensityActor(Actor, Protocol):
    """An actor that can be fitted to logged actions, as IQL does."""

    def log_prob(self, observation: Observation, action: Tensor) -> Tensor:
        """The log-density [...] of `action`. It must be finite on the bounds too."""


@runtime_checkable
class Critic(Protocol):
    """A module that holds `members` action-value functions.

    If it also has a `ValueHead` as `head`, losses train it through `outputs`, as `CriticEnsemble`
    has it.
    """

    in_keys: Sequence[Key]
    members: int

    def values(self, tensordict: TensorDictBase, action: Tensor, members: int) -> Tensor:
        """The values [members, ...] that the leading `members` critics give to `action`."""


@runtime_checkable
class Stateful(Protocol):
    """A part whose state goes into checkpoints."""

    def state_dict(self) -> Mapping[str, Any]: ...

    def load_state_dict(self, state: State, /) -> object: ...


Learnt = Literal["observations", "rewards"]


@runtime_checkable
class RunningStatistics(Protocol):
    """A wrapper or a transform that scales what passes through it, by statistics that it learns."""

    learns_from: Collection[Learnt]
    frozen: bool
    """The library sets this while the statistics must stand still."""

    def statistics(self) -> Mapping[str, Any]:
        """Arrays, tensors and numbers, which do not depend on the number of environments."""

    def load_statistics(self, statistics: State, /) -> None: ...


class Scaling(NamedTuple):
    """Takes x to (x - mean) / std, clipped to lie from `low` to `high`."""

    mean: np.ndarray | Tensor | float = 0.0
    std: np.ndarray | Tensor | float = 1.0
    low: np.ndarray | Tensor | float = -math.inf
    high: np.ndarray | Tensor | float = math.inf


@runtime_checkable
class ScalesObservations(Protocol):
    """A wrapper or a transform that says all that it does to observations."""

    def observation_scaling(self) -> Mapping[Key, Scaling]:
        """For each entry that it changes. An observation of one array is "observation"."""


@runtime_checkable
class Constrained(Protocol):
    """A module whose weights `Learner` corrects after each step of their optimiser."""

    def project_weights(self) -> None:
        """Change the weights in place. It is compiled with the update."""


@runtime_checkable
class JointBatch(Protocol):
    """A layer of a critic that can ask to see (s, a) and (s', a') as one batch."""

    joint_batch: bool


class Updater(Protocol):
    """Moves target networks, as TorchRL's `SoftUpdate` does."""

    def step(self) -> None: ...


class Replay(Protocol):
    """What `Learner.train` draws from."""

    def batches(self, count: int) -> Iterable[TensorDictBase]:
        """Each has the `index` of its rows. Drawing them changes nothing that the loss reads."""

    def update_priority(self, index: Tensor, priority: Tensor) -> None: ...


class Place(NamedTuple):
    key: Hashable
    """It changes whenever drawing would use other tensors, or other numbers from the host."""
    written: Sequence[Tensor]
    """The tensors that drawing and setting priorities change."""


@runtime_checkable
class InPlaceReplay(Replay, Protocol):
    """A replay that a CUDA graph can draw from."""

    def in_place(self) -> Place | None:
        """None unless its work is only operations on tensors that stay in place on the device."""


class Episode(Protocol):
    @property
    def total_reward(self) -> float: ...

    @property
    def length(self) -> int: ...

    @property
    def success(self) -> bool | None: ...


@runtime_checkable
class Collector(Stateful, Protocol):
    """What a `Run` reads of a collector."""

    frames: int
    observation_space: spaces.Space
    action_space: spaces.Space
    text_key: str | None
    vocabulary: Vocabulary

    def pop_episodes(self) -> Sequence[Episode]:
        """The episodes finished since the last call."""

    def shutdown(self) -> None: ...
