"""Resetting some copies of a TorchRL batch, and trying what that does."""

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase

from trl_components.envs.batched.masks import seeded
from trl_components.tensordicts import leaves, moved


def masked_reset(env: EnvBase, now: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase]:
    """What `EnvBase.maybe_reset` does, without its checks, which read from the device five times.

    Also returns what the environment gave, before the other copies' rows were put back.
    """
    now, done = now.clone(), now["done"].reshape(env.batch_size).clone()
    fresh = env._reset(now.empty().set("_reset", done[..., None].clone()))
    for path, value in leaves(fresh.exclude("_reset")).items():
        chosen = done.view(*env.batch_size, *[1] * (value.ndim - done.ndim))
        # Some transforms, such as `InitTracker`, may write on the host.
        sides = (moved(x, done.device) for x in (value, now.get(path, value)))
        now.set(path, torch.where(chosen, *sides))
    return now.update({key: torch.zeros_like(now[key]) for key in env.done_keys}), fresh


class TorchRLTrial:
    """Follows `masks.Trial`."""

    def __init__(self, env: EnvBase) -> None:
        self._env = env

    def start(self) -> Tensor:
        self._env.set_seed(0)
        self._now = self._env.reset()
        return self._rows(self._now)

    def step(self) -> Tensor:
        with seeded(0):
            self._now.update(self._env.full_action_spec.rand())
        self._now = self._env.step_mdp(self._env.step(self._now)).clone()
        return self._rows(self._now)

    def reset(self, only_first: bool) -> Tensor:
        done = self._now["done"]
        numbers = torch.arange(done.numel(), device=done.device).view_as(done)
        self._now["done"] = (numbers == 0) | (not only_first)
        self._now, fresh = masked_reset(self._env, self._now)
        return self._rows(self._now.clone().update(fresh))

    def counts_resets(self) -> bool:
        """Whether a reset of nothing changes one of its numbers, such as a step that all share."""

        def numbers() -> dict[str, float]:
            return {name: x for name, x in vars(self._env).items() if isinstance(x, int | float)}

        with seeded(0):
            self.start()
            self.step()
            before = numbers()
            masked_reset(self._env, self._now.set("done", torch.zeros_like(self._now["done"])))
        return numbers() != before

    def _rows(self, shown: TensorDictBase) -> Tensor:
        values = leaves(shown.select(*self._env.observation_keys)).values()
        return torch.cat([x.reshape(shown.numel(), -1).float() for x in values], 1)
