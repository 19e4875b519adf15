"""Many pendulums in torch, on any device."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from torch import Tensor

_STEPS, _SECONDS, _GRAVITY, _MOST_TORQUE, _MOST_SPEED = 200, 0.05, 15.0, 2.0, 8.0


class Pendulums(VectorEnv):
    """The task of Gymnasium's Pendulum-v1. The best mean return is about -150.

    Args:
        noise: with it, the observation has two groups. `policy` has Gaussian noise of this
            deviation on the angle's cosine and sine, and eight times as much on the speed.
            `critic` has none.
    """

    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012

    def __init__(self, num_envs: int, device: str = "cpu", noise: float | None = None) -> None:
        self.num_envs, self._device, self._noise = num_envs, torch.device(device), noise
        state = spaces.Box(-np.inf, np.inf, (3,))
        groups = spaces.Dict([("policy", state), ("critic", state)])
        self.single_observation_space = state if noise is None else groups
        self.single_action_space = spaces.Box(-_MOST_TORQUE, _MOST_TORQUE, (1,))
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self._random = torch.Generator(self._device)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        if seed is not None:
            self._random.manual_seed(seed)
        draws = torch.rand(2, self.num_envs, generator=self._random, device=self._device) * 2 - 1
        self._angle, self._speed, self._step = draws[0] * math.pi, draws[1], 0
        return self._observation(), {}

    def step(self, actions: Tensor) -> tuple[Any, Any, Any, Any, dict]:
        torque = actions[:, 0].clamp(-_MOST_TORQUE, _MOST_TORQUE)
        from_top = (self._angle + math.pi).remainder(math.tau) - math.pi
        cost = from_top.square() + 0.1 * self._speed.square() + 0.001 * torque.square()
        self._speed += _SECONDS * (_GRAVITY * self._angle.sin() + 3 * torque)
        self._angle += _SECONDS * self._speed.clamp_(-_MOST_SPEED, _MOST_SPEED)
        self._step += 1
        shown, never = self._observation(), torch.zeros_like(cost, dtype=torch.bool)
        if self._step < _STEPS:
            return shown, -cost, never, never, {}
        return self.reset()[0], -cost, never, ~never, {"final_obs": shown}

    def _observation(self) -> Tensor | dict[str, Tensor]:
        state = torch.stack([self._angle.cos(), self._angle.sin(), self._speed], 1)
        if self._noise is None:
            return state
        errors = self._noise * torch.randn(state.shape, generator=self._random, device=self._device)
        errors[:, 2] *= _MOST_SPEED
        return {"policy": state + errors, "critic": state}
