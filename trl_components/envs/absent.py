"""What stands where an environment would, in a run that only learns from logged data."""

from typing import Any, NoReturn

import gymnasium as gym
import numpy as np
from gymnasium import Space, spaces

from trl_components.actions.space import ActionSpace
from trl_components.errors import InputError
from trl_components.spaces import ACTION_MASK


class AbsentEnv(gym.Env):
    """It has spaces, so that collectors and networks are built as usual. It refuses to step."""

    def __init__(self, observation_space: Space, action_space: Space, has_info_mask: bool) -> None:
        self.observation_space, self.action_space = observation_space, action_space
        self._has_info_mask = has_info_mask

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[object, dict[str, Any]]:
        """No policy is ever shown this observation, as no step follows it."""
        info = {}
        if self._has_info_mask:
            info[ACTION_MASK] = np.ones(sum(ActionSpace(self.action_space).sizes), np.int8)
        return _filler(self.observation_space), info

    def step(self, action: object) -> NoReturn:
        raise InputError("This run has logged data and no environment to play. Give env.id.")


def _filler(space: Space) -> object:
    if isinstance(space, spaces.Dict):
        return {name: _filler(inner) for name, inner in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(_filler, space))
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return space.start
    if isinstance(space, spaces.Text):
        return ""
    ones = np.ones(space.shape or (), space.dtype)  # Zeros would be a mask that allows nothing.
    return np.clip(ones, space.low, space.high) if isinstance(space, spaces.Box) else ones
