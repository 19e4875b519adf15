"""An environment for any action space, which knows what each action is worth."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

SPACES = {
    "discrete": spaces.Discrete(4, start=-2),
    "multi_discrete": spaces.MultiDiscrete([3, 4], start=[5, -1]),
    "multi_binary": spaces.MultiBinary(3),
    "boxes": spaces.Tuple([spaces.Box(0, 4, (1,)), spaces.Box(-0.1, 0.1, (2,), np.float64)]),
    "mixed": spaces.Dict(
        gear=spaces.Discrete(3, start=1),
        rest=spaces.Tuple([spaces.Box(0, 2, (1,)), spaces.MultiBinary(2)]),
    ),
}


def draw_mask(space, generator):
    """In the form that `space.sample` takes. It always allows something."""
    if isinstance(space, spaces.Dict):
        return {name: draw_mask(inner, generator) for name, inner in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(draw_mask(inner, generator) for inner in space)
    if isinstance(space, spaces.MultiDiscrete):
        return tuple(draw_mask(space[i], generator) for i in range(len(space.nvec)))
    if isinstance(space, spaces.Box):
        return None
    if isinstance(space, spaces.Discrete):
        mask = generator.integers(2, size=space.n, dtype=np.int8)
    else:
        mask = generator.integers(3, size=space.shape, dtype=np.int8)
    mask.flat[generator.integers(mask.size)] = 1 + isinstance(space, spaces.MultiBinary)
    return mask


def obeys(space, action, mask):
    if mask is None:
        return True
    if isinstance(space, spaces.Discrete):
        return bool(mask[action - space.start])
    if isinstance(space, spaces.MultiBinary):
        return bool(((mask == 2) | (mask == action)).all())
    names = mask if isinstance(space, spaces.Dict) else range(len(mask))
    return all(obeys(space[name], action[name], mask[name]) for name in names)


def distance(space, action, goal):
    """The number of wrong choices, plus the continuous errors as shares of their ranges."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        names = space if isinstance(space, spaces.Dict) else range(len(space))
        return sum(distance(space[name], action[name], goal[name]) for name in names)
    if isinstance(space, spaces.Box):
        return float((abs(action - goal) / (space.high - space.low)).sum())
    return float(np.sum(action != goal))


class Chooser(gym.Env):
    """Each step shows one of two cues, and costs the distance to that cue's action.

    It fails on an action that is outside its space, or that its mask forbids.
    """

    observation_space = spaces.Box(-1, 1, (2,))

    def __init__(self, space="mixed", masked=False, length=3):
        self.action_space = space = SPACES[space] if isinstance(space, str) else space
        self.masked, self.length = masked, length
        space.seed(3)
        self.goals = [space.sample(), space.sample()]

    def _show(self):
        self.cue = self.np_random.integers(2)
        self.mask = draw_mask(self.action_space, self.np_random) if self.masked else None
        info = {"action_mask": self.mask} if self.masked else {}
        return np.array([2 * self.cue - 1, self.time / self.length], np.float32), info

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self._show()

    def step(self, action):
        assert self.action_space.contains(action), action
        assert obeys(self.action_space, action, self.mask), (action, self.mask)
        reward = -distance(self.action_space, action, self.goals[self.cue])
        self.time += 1
        observation, info = self._show()
        return observation, reward, self.time == self.length, False, info
