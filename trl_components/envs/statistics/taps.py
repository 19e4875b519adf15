"""Layers that go just inside a normaliser, and note what it is given."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import VectorEnv, VectorWrapper
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import Compose, Transform

from trl_components.envs.statistics.layers import Place, leaves_of
from trl_components.envs.statistics.records import Path
from trl_components.protocols import Scaling
from trl_components.spaces import Key
from trl_components.tensordicts import path_of

Values = np.ndarray | Tensor


class Notes:
    """What has passed during one step of the outermost layer, which may be several steps here."""

    def __init__(self) -> None:
        self.keeps_observations = False
        self._shown: dict[Path, Values] = {}
        self.begin()

    def begin(self) -> None:
        self.reward: Any = 0.0
        self.before = self.after = self._shown
        self._is_open = True

    def stepped(self, observation: Mapping[Path, Any], reward: Any) -> None:
        self._shown = self._copied(observation)
        if self._is_open:
            self.after, self.reward = self._shown, self.reward + reward

    def restarted(self, observation: Mapping[Path, Any], mask: Any = None) -> None:
        """Steps that a wrapper makes as part of a reset belong to no episode."""
        fresh, self._is_open = self._copied(observation), False
        if mask is not None and self._shown:
            fresh = {path: _where(mask, x, self._shown[path]) for path, x in fresh.items()}
        self._shown = fresh

    def _copied(self, observation: Mapping[Path, Any]) -> dict[Path, Values]:
        return {
            path: x.detach().clone() if isinstance(x, Tensor) else np.array(x)
            for path, x in (observation.items() if self.keeps_observations else ())
        }


def _where(mask: Any, fresh: Any, old: Any) -> Values:
    shape = (*mask.shape, *[1] * fresh.ndim)[: fresh.ndim]
    if isinstance(fresh, Tensor):
        return torch.where(torch.as_tensor(mask, device=fresh.device).reshape(shape), fresh, old)
    return np.where(np.asarray(mask).reshape(shape), fresh, old)


class _Transparent:
    notes: Notes

    def observation_scaling(self) -> dict[Key, Scaling]:
        return {}


class _Tap(_Transparent, gym.Wrapper):
    def reset(self, **options: Any) -> Any:
        result = self.env.reset(**options)
        self.notes.restarted(leaves_of(result[0]))
        return result

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        self.notes.stepped(leaves_of(result[0]), float(np.asarray(result[1]).sum()))
        return result


class _VectorTap(_Transparent, VectorWrapper):
    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        mask = (options or {}).get("reset_mask")
        result = self.env.reset(seed=seed, options=options)
        self.notes.restarted(leaves_of(result[0]), mask)
        return result

    def step(self, actions: Any) -> Any:
        result = self.env.step(actions)
        reward = result[1] if isinstance(result[1], Tensor) else np.asarray(result[1])
        self.notes.stepped(leaves_of(result[0]), reward)
        return result


class _TransformTap(_Transparent, Transform):
    def __init__(self, keys: Sequence[Key], reward_key: Key) -> None:
        super().__init__()
        self._keys, self._reward_key = [key for key in keys if key != reward_key], reward_key

    def _observed(self, shown: TensorDictBase) -> dict[Path, Tensor]:
        return {path_of(key): shown[key] for key in self._keys if key in shown}

    def _reset(self, given: TensorDictBase | None, shown: TensorDictBase) -> TensorDictBase:
        self.notes.restarted(self._observed(shown), None if given is None else given.get("_reset"))
        return shown

    def _step(self, given: TensorDictBase, shown: TensorDictBase) -> TensorDictBase:
        self.notes.stepped(self._observed(shown), shown.get(self._reward_key, 0.0))
        return shown


def tap_inside(place: Place, keys: Sequence[Key]) -> Notes | None:
    """None if nothing lies inside. Among transforms, only the entries `keys` are noted."""
    layer, env = place
    tap: _Transparent
    if env is None:
        if not isinstance(layer, gym.Wrapper | VectorWrapper):
            return None
        if isinstance(layer.env, _Transparent):
            return layer.env.notes
        tap = layer.env = (_VectorTap if isinstance(layer, VectorEnv) else _Tap)(layer.env)  # type: ignore[arg-type]
    else:
        if env.transform is layer:
            # TorchRL's own insert_transform would put a clone in the place of a lone transform.
            was_training, env.transform = layer.training, Compose()
            with warnings.catch_warnings(action="ignore"):  # It repeats what it said when made.
                env.append_transform(layer)
            layer.train(was_training)
        group = next(
            x for x in env.transform.modules() if isinstance(x, Compose) and layer in x.transforms
        )
        position = list(group.transforms).index(layer)
        if position and isinstance(inside := group[position - 1], _Transparent):
            return inside.notes
        group.insert(position, tap := _TransformTap(keys, env.reward_key))
    tap.notes = Notes()
    return tap.notes
