"""Gymnasium's normalisers, TorchRL's and the user's, behind one interface."""

import functools
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import wrappers
from gymnasium.vector import VectorEnv, VectorObservationWrapper, VectorRewardWrapper, VectorWrapper
from gymnasium.wrappers.utils import RunningMeanStd
from tensordict import TensorDict
from torch import Tensor
from torchrl.envs import EnvBase, ObservationNorm, VecNorm, VecNormV2
from torchrl.envs.transforms import RNDTransform

from trl_components.envs.statistics.layers import Place, behaves_as
from trl_components.envs.statistics.records import (
    LONE,
    Path,
    Scalings,
    by_path,
    path_in_observation,
)
from trl_components.errors import InputError
from trl_components.graphs.internals import tree_map, tree_map_only
from trl_components.protocols import Learnt, RunningStatistics, ScalesObservations, Scaling
from trl_components.spaces import leaf_spaces, observation_entries
from trl_components.tensordicts import path_of

Values = dict[str, Any]
_MOMENTS = ("mean", "var", "count")
_MOST_IN_A_GROUP = 256
"""A wrapper's longer lists are logs, which are too slow to search for statistics."""


class Keeper:
    """A layer that follows `RunningStatistics`. Subclasses stand in for those that do not."""

    is_whole = True
    """Whether the layer is known to learn nothing else."""

    def __init__(self, place: Place, kind: type) -> None:
        self.place, self.layer, self._kind, self.name = place, place.layer, kind, kind.__name__
        self.learns_from = self._sources()
        self.is_fixed = self.frozen

    def _sources(self) -> list[Learnt]:
        declared = self.layer.learns_from
        names = [declared] if isinstance(declared, str) else sorted(declared)
        if not {*names} <= {"observations", "rewards"}:
            raise InputError(
                f"{self.name}.learns_from may name 'observations' and 'rewards', not {declared!r}."
            )
        return names  # type: ignore[return-value]

    @property
    def frozen(self) -> bool:
        return self.layer.frozen

    def freeze(self, frozen: bool) -> None:
        self.layer.frozen = frozen

    def state(self) -> Values:
        """A copy of all that a resumed run needs."""
        return _copied(dict(self.layer.statistics()))

    def statistics(self) -> Values:
        """The part of the state that serves any number of environments."""
        return self.state()

    def load(self, values: Mapping[str, Any]) -> None:
        """Take either, with arrays or tensors."""
        to_tensors = isinstance(self.layer, torch.nn.Module)
        self.layer.load_statistics(_like(values, self.layer.statistics(), to_tensors))

    def paths(self) -> set[Path]:
        """The entries that it may scale."""
        if self.place.env is not None:
            return {path_of(key) for key in self.layer.in_keys or ["observation"]}
        if isinstance(self.layer, EnvBase):
            return set(map(path_of, self.layer.observation_keys))
        space = getattr(self.layer, "single_observation_space", self.layer.observation_space)
        return {path_in_observation(entry.path) for entry in observation_entries(space)}

    def scalings(self) -> Scalings | None:
        """What it does to observations now, or None if that is not known."""
        if isinstance(self.layer, ScalesObservations):
            return _copied(by_path(self.layer.observation_scaling()))
        if "observations" not in self.learns_from:
            return {}
        return self._scalings() if behaves_as(self.layer, self._kind) else None

    def _scalings(self) -> Scalings | None:
        return None


class _OfGymnasium(Keeper):
    @property
    def frozen(self) -> bool:
        return not self.layer.update_running_mean

    def freeze(self, frozen: bool) -> None:
        self.layer.update_running_mean = not frozen

    @property
    def _moments(self) -> Any:
        return self.layer.obs_rms

    def state(self) -> Values:
        return {name: _plain(getattr(self._moments, name)) for name in _MOMENTS}

    def load(self, values: Mapping[str, Any]) -> None:
        for name in values.keys() & _MOMENTS:
            setattr(self._moments, name, _plain(values[name]))


class _OfObservations(_OfGymnasium):
    def _sources(self) -> list[Learnt]:
        return ["observations"]

    def _scalings(self) -> Scalings:
        mean, var = self._moments.mean, self._moments.var
        return {LONE: Scaling(np.array(mean), np.array(np.sqrt(var + self.layer.epsilon)))}


class _OfRewards(_OfGymnasium):
    def _sources(self) -> list[Learnt]:
        return ["rewards"]

    @property
    def _moments(self) -> Any:
        return self.layer.return_rms

    @property
    def _sum(self) -> str:
        return "accumulated_reward" if isinstance(self.layer, VectorEnv) else "discounted_reward"

    def state(self) -> Values:
        return {**self.statistics(), "sum": getattr(self.layer, self._sum).copy()}

    def statistics(self) -> Values:
        return super().state()

    def load(self, values: Mapping[str, Any]) -> None:
        super().load(values)
        if "sum" in values:
            setattr(self.layer, self._sum, _plain(values["sum"]))


class _WithMoments(Keeper):
    """A wrapper that declares nothing, and holds Gymnasium's `RunningMeanStd`."""

    is_whole = False

    def _sources(self) -> list[Learnt]:
        return sorted({self._source_of(x) for x in _moments_in(self.layer).values()})

    def _source_of(self, moments: RunningMeanStd) -> Learnt:
        layer, shape = self.layer, np.shape(moments.mean)
        if isinstance(layer, gym.RewardWrapper | VectorRewardWrapper):
            return "rewards"
        if isinstance(layer, gym.ObservationWrapper | VectorObservationWrapper):
            return "observations"
        space = getattr(layer, "single_observation_space", layer.observation_space)
        shapes = {x.shape for _, x in leaf_spaces(space)}
        is_one_number = np.size(moments.mean) == 1 and (not shape or shape not in shapes)
        return "rewards" if is_one_number else "observations"

    @property
    def frozen(self) -> bool:
        return all(x.update is _ignore for x in _moments_in(self.layer).values())

    def freeze(self, frozen: bool) -> None:
        for moments in _moments_in(self.layer).values():
            moments.update = _ignore if frozen else functools.partial(type(moments).update, moments)  # type: ignore[method-assign]

    def state(self) -> Values:
        if self._sources() != self.learns_from:
            raise InputError(
                f"The RunningMeanStd of {self.name} began as one number, as for rewards, and has "
                "changed its shape. Give it its shape when you make it."
            )
        found = _moments_in(self.layer).items()
        return {name: {x: _plain(getattr(each, x)) for x in _MOMENTS} for name, each in found}

    def load(self, values: Mapping[str, Any]) -> None:
        for name, moments in _moments_in(self.layer).items():
            for field, value in values[name].items():
                setattr(moments, field, _plain(value))


def held_by(layer: object) -> dict[str, object]:
    """Its attributes, and the items of its small dicts and lists."""
    own = getattr(layer, "__dict__", {})
    found = dict(own)
    for name, group in own.items():
        if isinstance(group, dict | list | tuple) and len(group) <= _MOST_IN_A_GROUP:
            items = group.items() if isinstance(group, dict) else enumerate(group)
            found |= {f"{name}.{key}": x for key, x in items}
    return found


def _moments_in(layer: object) -> dict[str, RunningMeanStd]:
    held = held_by(layer) if isinstance(layer, gym.Wrapper | VectorWrapper) else {}
    return {name: x for name, x in held.items() if isinstance(x, RunningMeanStd)}


def _ignore(rows: np.ndarray) -> None:
    pass


class _OfTorchRL(Keeper):
    """Tensors are written in place, since other processes may share them."""

    def _sources(self) -> list[Learnt]:
        rewards = {path_of(key) for key in self.place.env.reward_keys}  # type: ignore[union-attr]
        pairs = zip(self.layer.in_keys, self.layer.out_keys, strict=True)
        self._observed = {path_of(x): path_of(y) for x, y in pairs if path_of(x) not in rewards}
        has_rewards = len(self._observed) < len(self.layer.in_keys)
        return ["observations"] * bool(self._observed) + ["rewards"] * has_rewards  # type: ignore[return-value]

    def paths(self) -> set[Path]:
        return set(self._observed.values())

    def _live(self) -> dict[str, Tensor]:
        return {
            name.replace(self.layer.SEP, "/"): x for name, x in self.layer.get_extra_state().items()
        }

    def state(self) -> Values:
        return _copied(self._live())

    def load(self, values: Mapping[str, Any]) -> None:
        for name, live in self._live().items():
            live.copy_(torch.as_tensor(values.get(name, 0)))

    def _scalings(self) -> Scalings | None:
        if any(read != written for read, written in self._observed.items()):
            return None
        return {path: self._scaling(path) for path in self._observed} if self._live() else None

    def _scaling(self, path: Path) -> Scaling:
        raise NotImplementedError


class _VecNormV2(_OfTorchRL):
    def _of_first(self, value: Tensor) -> Tensor:
        """Unless it is told to pool them, it keeps a row for each environment of a batch."""
        axes = 0 if self.layer.reduce_batch_dims else len(self.place.env.batch_size)  # type: ignore[union-attr]
        return value[(0,) * axes] if value.ndim else value

    def statistics(self) -> Values:
        return {name: self._of_first(x).clone() for name, x in self._live().items()}

    def _scaling(self, path: Path) -> Scaling:
        loc, scale = (self._of_first(x[path]) for x in (self.layer.loc, self.layer.scale))
        return Scaling(loc, scale)


class _VecNorm(_OfTorchRL):
    """It makes each key's sums when it first sees the key."""

    def _live(self) -> dict[str, Tensor]:
        return {} if self.layer._td is None else super()._live()

    def load(self, values: Mapping[str, Any]) -> None:
        live, device = self._live(), self.place.env.device  # type: ignore[union-attr]
        read = ["/".join(path_of(key)) for key in self.layer.in_keys]
        for name in (x for x in values if x not in live and x.rpartition("_")[0] in read):
            self.layer._td = TensorDict() if self.layer._td is None else self.layer._td
            new = torch.as_tensor(values[name], device=device).clone()
            self.layer._td.set(tuple(name.split("/")), new)
        super().load(values)

    def _scaling(self, path: Path) -> Scaling:
        # Its own `loc` and `scale` fail until it has seen a reward.
        live, eps = self._live(), self.layer.eps
        total, squares, count = (live[f"{'/'.join(path)}_{x}"] for x in ("sum", "ssq", "count"))
        mean = total / count
        return Scaling(mean, (squares / count - mean**2).clamp_min(eps).sqrt().clamp_min(eps))


class _ObservationNorm(_OfTorchRL):
    """It never learns while playing, but `init_stats` gives each instance other constants."""

    frozen = True

    def freeze(self, frozen: bool) -> None:
        pass

    def _live(self) -> dict[str, Tensor]:
        return {"loc": self.layer.loc, "scale": self.layer.scale}

    def _scaling(self, path: Path) -> Scaling:
        loc, scale = self.layer.loc.clone(), self.layer.scale.clone()
        return (
            Scaling(loc, scale) if self.layer.standard_normal else Scaling(-loc / scale, 1 / scale)
        )


class _RND(Keeper):
    """Its statistics and its random networks make a bonus, and scale nothing that was there."""

    def _sources(self) -> list[Learnt]:
        return []

    @property
    def frozen(self) -> bool:
        return not self.layer.training

    def freeze(self, frozen: bool) -> None:
        self.layer.train(not frozen)

    def state(self) -> Values:
        return _copied(dict(self.layer.state_dict()))

    def load(self, values: Mapping[str, Any]) -> None:
        self.layer.load_state_dict(tree_map(torch.as_tensor, dict(values)), strict=False)


_STAND_INS: dict[type, type[Keeper]] = {
    wrappers.NormalizeObservation: _OfObservations,
    wrappers.vector.NormalizeObservation: _OfObservations,
    wrappers.NormalizeReward: _OfRewards,
    wrappers.vector.NormalizeReward: _OfRewards,
    VecNormV2: _VecNormV2,
    VecNorm: _VecNorm,
    ObservationNorm: _ObservationNorm,
    RNDTransform: _RND,
}


def keeper_at(place: Place) -> Keeper | None:
    layer = place.layer
    if hasattr(type(layer), "load_statistics"):
        if not isinstance(layer, RunningStatistics):
            raise InputError(
                f"{type(layer).__name__} has load_statistics. To follow protocols."
                "RunningStatistics it also needs statistics(), learns_from and frozen."
            )
        return Keeper(place, type(layer))
    if starts_anew(layer):
        return None
    kind = next((kind for kind in _STAND_INS if isinstance(layer, kind)), None)
    if kind is not None:
        return _STAND_INS[kind](place, kind)
    return _WithMoments(place, type(layer)) if _moments_in(layer) else None


def starts_anew(layer: object) -> bool:
    """Whether it normalises by each episode's own statistics, so that no fixed scaling does."""
    return isinstance(layer, VecNormV2) and not layer.stateful


def _copied(tree: Any) -> Any:
    tree = tree_map_only(Tensor, lambda x: x.detach().clone(), tree)
    return tree_map_only((np.ndarray, np.generic), np.array, tree)


def _plain(value: Any) -> Any:
    return value if type(value) is float else np.array(value)


def _like(value: Any, example: Any, to_tensors: bool) -> Any:
    """A copy of `value`, in the types that its owner uses."""
    if isinstance(value, Mapping):
        known = example if isinstance(example, Mapping) else {}
        return {name: _like(x, known.get(name), to_tensors) for name, x in value.items()}
    if isinstance(value, list | tuple):
        first = example[0] if isinstance(example, list | tuple) and example else None
        return type(value)(_like(x, first, to_tensors) for x in value)
    if not isinstance(value, np.ndarray | Tensor):
        return value
    if isinstance(example, Tensor) or (to_tensors and not isinstance(example, np.ndarray)):
        return torch.as_tensor(value, device=getattr(example, "device", None)).clone()
    return value.cpu().numpy().copy() if isinstance(value, Tensor) else value.copy()
