"""Giving an environment's actions bounds, and repeating them."""

import copy
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space
from torchrl.data import Bounded, Composite
from torchrl.envs import EnvBase, Transform

from trl_components.envs.games import LOST_LIFE
from trl_components.envs.statistics.layers import chains
from trl_components.errors import InputError, brief
from trl_components.protocols import Scaling
from trl_components.spaces import Key, as_action_space, leaf_spaces

Bounds = float | Sequence[float | Sequence[float]]
"""b for -b to b, or the low and the high end. An end is one number, or one for each action."""


def with_actions(env: Any, bounds: Bounds | None, repeat: int) -> Any:
    """A single environment repeats actions itself. For a batch, whoever plays it does."""
    if isinstance(env, EnvBase):
        if bounds is not None and len(env.action_keys) > 1:
            raise InputError("env.action_bounds needs a TorchRL environment with one action.")
        space = _bounded(as_action_space(env.full_action_spec), bounds)
        return env.append_transform(_OfTorchRL(None if bounds is None else space, repeat))
    if isinstance(env, VectorEnv):
        return _OfVector(env, _bounded(env.single_action_space, bounds), repeat)
    return _OfSingle(env, _bounded(env.action_space, bounds), repeat)


def repeat_of(batch: VectorEnv | EnvBase) -> int:
    """How many steps of `batch` each action is for."""
    layers = (place.layer for place in chains(batch)[0])
    return max((x.repeat for x in layers if isinstance(x, _OfVector | _OfTorchRL)), default=1)


def repeat_under_normalizer() -> InputError:
    return InputError(
        "In a batch, env.action_repeat does not combine with a normaliser among the wrappers, "
        "which would add up the rewards of two episodes. Use normalize and normalize_rewards."
    )


def _bounded(space: Any, bounds: Bounds | None) -> Any:
    if bounds is None:
        return space
    if isinstance(space, spaces.Dict | spaces.Tuple) and _has_unbounded(space):
        parts = dict(space.items() if isinstance(space, spaces.Dict) else enumerate(space))
        parts = {k: _bounded(x, bounds) if _has_unbounded(x) else x for k, x in parts.items()}
        return type(space)([*(parts.items() if isinstance(space, spaces.Dict) else parts.values())])
    if not isinstance(space, spaces.Box) or space.dtype.kind != "f":
        raise InputError(f"env.action_bounds is for continuous actions, not {brief(space)}.")
    ends = bounds if isinstance(bounds, Sequence) else (-bounds, bounds)
    if any(np.ndim(end) and np.size(end) != space.low.size for end in ends):
        raise InputError(
            f"Each end of env.action_bounds needs one number, or one for each of the "
            f"{space.low.size} actions, and they are {list(ends)}."
        )
    low, high = (np.resize(np.array(end, space.dtype), space.shape) for end in ends)
    if (low > high).any() or (low < space.low).any() or (high > space.high).any():
        raise InputError(
            f"env.action_bounds={bounds} must be a low and then a high end, within the "
            f"environment's own {brief(space)}."
        )
    return spaces.Box(low, high, dtype=space.dtype.type)


def _has_unbounded(space: spaces.Space) -> bool:
    return any(isinstance(x, spaces.Box) and not x.is_bounded() for _, x in leaf_spaces(space))


class _ShowsAll:
    def observation_scaling(self) -> dict[Key, Scaling]:
        return {}


class _OfSingle(_ShowsAll, gym.Wrapper):
    def __init__(self, env: gym.Env, space: gym.Space, repeat: int) -> None:
        super().__init__(env)
        self.action_space, self._repeat = space, repeat

    def step(self, action: Any) -> Any:
        total = 0.0
        for _ in range(self._repeat):
            # A copy, since some environments clip or scale their argument in place.
            observation, reward, *ends, info = self.env.step(copy.deepcopy(action))
            total = total + reward  # type: ignore[operator]
            if any(ends) or info.get(LOST_LIFE):  # In training, that may end an episode too.
                break
        return observation, total, *ends, info


class _OfVector(_ShowsAll, VectorWrapper):
    def __init__(self, env: VectorEnv, space: gym.Space, repeat: int) -> None:
        super().__init__(env)
        self.single_action_space, self.action_space = space, batch_space(space, env.num_envs)
        self.repeat = repeat


class _OfTorchRL(_ShowsAll, Transform):
    def __init__(self, space: spaces.Box | None, repeat: int) -> None:
        super().__init__()
        self._space, self.repeat = space, repeat

    def transform_input_spec(self, input_spec: Composite) -> Composite:
        actions, space = input_spec["full_action_spec"], self._space
        for key, old in list(actions.items(True, True)) if space is not None else ():
            low, high = (np.broadcast_to(x, old.shape).copy() for x in (space.low, space.high))  # type: ignore[union-attr]
            actions[key] = Bounded(low, high, old.shape, device=old.device, dtype=old.dtype)
        return input_spec
