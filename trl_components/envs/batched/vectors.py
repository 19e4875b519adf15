"""Gymnasium's vector environments that step in tensors, as GPU simulators do."""

import warnings

import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from torch import Tensor

from trl_components.envs.batched.tensors import _LOST_LAST, TensorEnv, TensorStep, _where
from trl_components.envs.edge import Wanted
from trl_components.envs.statistics.normalizers import Normalizers
from trl_components.spaces import (
    ACTION_MASK,
    mask_entry,
)


class TensorVectorEnv(TensorEnv):
    """A Gymnasium vector environment that takes and gives tensors, in any autoreset mode."""

    def __init__(self, env: VectorEnv, mode: AutoresetMode, wanted: Wanted) -> None:
        sides = env.single_observation_space, env.single_action_space
        super().__init__(env.num_envs, sides, wanted)
        self._env, self._mode, self.normalizers = env, mode, Normalizers(env)

    def reset(self, seed: int) -> None:
        observation, info = self._env.reset(seed=seed)
        is_free = all(entry.key != ACTION_MASK for entry in self.entries)
        if ACTION_MASK in info and is_free and isinstance(self.action_space, spaces.Discrete):
            self.entries.append(mask_entry(self.action_space))
        self.observations = self._read(observation, info)
        device = next(iter(self.observations.values())).device
        self._ended = torch.zeros(self.count, dtype=torch.bool, device=device)

    def step(self, action: Tensor) -> TensorStep:
        observation, *outcome, info = self._env.step(action.clone())
        before, self.observations = self.observations, self._read(observation, info)
        step = self._step(self.observations, outcome, info)
        done = step.terminated | step.truncated
        if self._mode == AutoresetMode.NEXT_STEP:
            is_real, self._ended = ~self._ended, done & ~self._ended
            return step._replace(is_real=is_real)
        if self._mode == AutoresetMode.DISABLED:
            fresh = self._read(*self._env.reset(options={"reset_mask": done.clone()}))
            self.observations = _where(done, fresh, step.following)
            return step
        key = next((key for key in ("final_obs", "final_observation") if key in info), None)
        if key is None:
            if step.truncated.any():  # Only such an environment makes us wait.
                warnings.warn(_LOST_LAST, stacklevel=1)
            return step._replace(following=_where(done, before, step.following))
        final = {**info, **info.get("final_info", {})}
        last = self._step(self._read(info[key], final), outcome, final)
        absent = {name: torch.zeros_like(value) for name, value in last.info.items()}
        following = _where(done, last.following, step.following)
        return last._replace(following=following, info=_where(done, last.info, absent | step.info))

    def close(self) -> None:
        self._env.close()
