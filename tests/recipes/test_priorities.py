"""Priorities change how often a step is drawn, and must not change what is learnt from it."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from tests.helpers import train
from trl_components import load_policy


class Lottery(gym.Env):
    """Take 1.5, or a ticket, of which every twentieth pays 20. So a ticket is worth 1."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)
    tickets = 0

    def reset(self, *, seed=None, options=None):
        return np.ones(1, np.float32), {}

    def step(self, action):
        self.tickets += int(action)
        reward = 20.0 * (self.tickets % 20 == 0) if action else 1.5
        return np.ones(1, np.float32), reward, True, False, {}


def test_rainbow_values_a_rare_reward_by_its_chance(tmp_path):
    settings = f"env.id={__name__}:Lottery warmup_steps=800 total_steps=1400 replay.capacity=2000"
    settings += " batch_size=128 updates_per_step=1 lr=0.01 lr_schedule.kind=linear"
    assert train("rainbow", tmp_path, settings)["eval_return"] == 1.5
    assert load_policy(tmp_path).q_values([1.0]) == pytest.approx([1.5, 1.0], abs=0.15)
