"""Pendulum with only its velocity visible, which no policy without memory can swing up.

trl-components sac env.wrappers=[examples.velocity_only:VelocityOnly] memory.cell=gru
"""

import gymnasium as gym
import numpy as np


class VelocityOnly(gym.ObservationWrapper):
    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        space = env.observation_space
        self.observation_space = gym.spaces.Box(space.low[2:], space.high[2:])

    def observation(self, observation: np.ndarray) -> np.ndarray:
        return observation[2:]
