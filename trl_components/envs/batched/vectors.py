"""Gymnasium's vector environments that step in tensors, as GPU simulators do."""

import copy

import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from torch import Tensor

from trl_components.actions.masks import is_mask, mask_entry
from trl_components.actions.space import ActionSpace
from trl_components.envs.batched.autoreset import Autoreset, final_key, unknown_mode
from trl_components.envs.batched.masks import response_of
from trl_components.envs.batched.tensors import Action, TensorEnv, Tensors, TensorStep, where
from trl_components.envs.edge import Wanted
from trl_components.graphs.internals import tree_map_only
from trl_components.spaces import ACTION_MASK


class TensorVectorEnv(TensorEnv):
    """A Gymnasium vector environment that takes and gives tensors, in any autoreset mode."""

    def __init__(self, env: VectorEnv, wanted: Wanted) -> None:
        super().__init__(env, (env.single_observation_space, env.single_action_space), wanted)
        self._env, self._autoreset = env, Autoreset(env)
        self._may_idle = self._autoreset.mode == AutoresetMode.NEXT_STEP
        self._is_of_copies = isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv)
        self._response = "unknown"
        if self._autoreset.mode == AutoresetMode.DISABLED and self.count > 1:
            with self.normalizers.held([]):
                self._response = "unknown" if self._is_of_copies else response_of(env, _Trial(self))

    def _reset(self, seed: int) -> None:
        observation, info = self._env.reset(seed=seed)
        is_free = not any(is_mask(entry.key) for entry in self.entries)
        if ACTION_MASK in info and is_free and (actions := ActionSpace(self.action_space)).sizes:
            self.entries.append(mask_entry(actions))
        self.observations = self._read(observation, info)
        device = next(iter(self.observations.values())).device
        self._ended = torch.zeros(self.count, dtype=torch.bool, device=device)
        self._is_doubted: Tensor | bool = False

    def _step(self, action: Action) -> TensorStep:
        observation, *outcome, info = self._env.step(tree_map_only(Tensor, Tensor.clone, action))
        before, self.observations = self.observations, self._read(observation, info)
        mode = self._autoreset.note(info)
        if mode == AutoresetMode.SAME_STEP:
            step = self._before_reset(before, outcome, info)
            return step._replace(is_real=~self._ended) if self._may_idle else step
        step = self._outcome(self.observations, outcome, info)
        if mode == AutoresetMode.DISABLED:
            return self._with_reset(step)
        if not self._autoreset.is_declared:
            is_odd = self._ended & (step.done | (step.reward != 0))
            self._is_doubted = self._is_doubted | is_odd.any()
        is_real, self._ended = ~self._ended, step.done & ~self._ended
        return step._replace(is_real=is_real)

    def _before_reset(self, before: Tensors, outcome: list[object], info: dict) -> TensorStep:
        """The step of an environment that has already reset the copies that ended."""
        step = self._outcome(self.observations, outcome, info)
        if (key := final_key(info)) is None:
            return self._without_last(step, before, step.done)
        final, done = {**info, **info.get("final_info", {})}, step.done
        step = step._replace(following=where(done, self._read(info[key], final), step.following))
        if "final_info" not in info:
            return step
        last = self._outcome(step.following, outcome, final)
        absent = {name: torch.zeros_like(value) for name, value in last.info.items()}
        return last._replace(info=where(done, last.info, absent | step.info))

    def _with_reset(self, step: TensorStep) -> TensorStep:
        done = step.done
        # Asking whether any episode has ended would wait for a device.
        if (done.is_cpu or self._response != "obeys") and not done.any():
            return step
        if self._response != "restarts all":
            self.observations = where(done, self._reset_some(done), step.following)
        elif self.is_for_training:
            self.observations = self._read(*self._env.reset())
            return self._with_others_cut(step)
        return step

    def _reset_some(self, chosen: Tensor) -> Tensors:
        mask = chosen.cpu().numpy() if self._is_of_copies else chosen.clone()
        return self._read(*self._env.reset(options={"reset_mask": mask}))

    def check(self) -> None:
        super().check()
        if self._is_doubted:
            raise unknown_mode()


class _Trial:
    def __init__(self, env: TensorVectorEnv) -> None:
        self._env = env

    def start(self) -> Tensor:
        self._env._reset(0)
        return _as_rows(self._env.observations)

    def step(self) -> Tensor:
        env = self._env
        (space := copy.deepcopy(env.action_space)).seed(0)
        actions = ActionSpace(space)
        action = actions.from_env(space.sample()).to(env._ended.device)
        each = action.expand(env.count, *action.shape).clone()
        observation, *_, info = env._env.step(actions.to_env(each))
        return _as_rows(env._read(observation, info))

    def reset(self, only_first: bool) -> Tensor:
        numbers = torch.arange(self._env.count, device=self._env._ended.device)
        return _as_rows(self._env._reset_some((numbers == 0) | (not only_first)))


def _as_rows(observations: Tensors) -> Tensor:
    return torch.cat([x.reshape(len(x), -1).float() for x in observations.values()], 1)
