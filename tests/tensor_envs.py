"""A small simulator in torch, behind each interface that such simulators have.

Each copy counts its steps and is paid for an action near its target. Copy i ends after 3 + i % 3
steps: by termination if i is even, and otherwise by truncation. It writes into the same tensors.
"""

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AutoresetMode
from tensordict import TensorDict
from torchrl import data as specs
from torchrl.envs import EnvBase, GymEnv, RewardScaling, TransformedEnv


class Simulator:
    def __init__(self, count, device):
        self.number = torch.arange(count, device=device)
        self.state = torch.zeros(count, 2, device=device)

    def reset(self, chosen=None):
        fresh = torch.stack([0 * self.number, self.number % 2 - 0.5], 1)
        return self.state.copy_(
            fresh if chosen is None else fresh.where(chosen[:, None], self.state)
        )

    def step(self, action):
        self.state[:, 0] += 1
        is_over, is_even = self.state[:, 0] >= 3 + self.number % 3, self.number % 2 == 0
        reward = -(action[:, 0] - self.state[:, 1]).abs()
        return self.state, reward, is_over & is_even, is_over & ~is_even


class Vector(gym.vector.VectorEnv):
    single_observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))
    single_action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, num_envs, device="cpu", mode="SAME_STEP"):
        self.num_envs, self.simulator = num_envs, Simulator(num_envs, device)
        self.metadata = {"autoreset_mode": AutoresetMode[mode]}
        self.mode, self.ended = mode, self.simulator.number < 0

    def reset(self, *, seed=None, options=None):
        self.ended = self.simulator.number < 0
        return self.simulator.reset((options or {}).get("reset_mask")), {}

    def step(self, action):
        state, reward, terminated, truncated = self.simulator.step(action)
        info = {"is_success": reward > -0.2}
        if self.mode == "NEXT_STEP":
            state = self.simulator.reset(self.ended)
            terminated, truncated = terminated & ~self.ended, truncated & ~self.ended
            self.ended = terminated | truncated
        elif self.mode == "SAME_STEP":
            info["final_obs"] = state.clone()
            state = self.simulator.reset(terminated | truncated)
        return state, reward, terminated, truncated, info


class Native(EnvBase):
    def __init__(self, count=6, device="cpu"):
        super().__init__(batch_size=[count], device=torch.empty(0, device=device).device)
        self.simulator = Simulator(count, device)
        self.observation_spec = specs.Composite(
            observation=specs.Unbounded((count, 2)), shape=[count]
        )
        self.action_spec = specs.Bounded(-1, 1, (count, 1))
        flags = {
            x: specs.Binary(1, (count, 1), dtype=torch.bool) for x in ("terminated", "truncated")
        }
        self.done_spec = specs.Composite(flags, shape=[count])

    def _set_seed(self, seed):
        pass

    def _reset(self, tensordict):
        chosen = None if tensordict is None else tensordict.get("_reset", None)
        state = self.simulator.reset(None if chosen is None else chosen[:, 0])
        return TensorDict(observation=state, batch_size=self.batch_size)

    def _step(self, tensordict):
        state, *rest = self.simulator.step(tensordict["action"])
        named = zip(("reward", "terminated", "truncated"), rest, strict=True)
        return TensorDict(
            {"observation": state, **{k: x[:, None] for k, x in named}}, self.batch_size
        )


def doubled_rewards():
    return TransformedEnv(
        GymEnv("CartPole-v1", categorical_action_encoding=True), RewardScaling(0, 2)
    )
