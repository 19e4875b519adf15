"""Control rollouts: keeping the best networks seen during training."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from trl_components.collectors import Evaluation
from trl_components.envs.statistics.records import Statistics, as_arrays, as_tensors, carried_by


class ControlRollouts:
    """Scores the policy now and then, and keeps the weights that scored best.

    The statistics of the environment's normalisers are kept with them.

    The best score is a maximum over noisy ones, so it is biased. Report a fresh evaluation.

    Args:
        networks: what to keep. A loss holds the actor, the critics and their targets.
        play: scores the current policy, on seeds that evaluation does not use.
        every: environment steps between rollouts.
        keep_best: whether `finish` restores the best weights or leaves the last.
        charge: whether the rollouts' steps count against the run's budget.
    """

    def __init__(
        self,
        networks: nn.Module,
        play: Callable[[], Evaluation],
        *,
        every: int,
        keep_best: bool = True,
        charge: bool = False,
    ) -> None:
        self._networks, self._play = networks, play
        self.every, self.keep_best, self.charge = every, keep_best, charge
        self.steps = 0
        self.best_return, self.best_step = -math.inf, 0
        self._last_step, self._finished = -1, False
        self._best: dict[str, Tensor] = {}
        self._best_statistics: Statistics | None = None
        self.policy = networks
        """The module that is scored, or one that holds it. A `Run` puts its policy here."""

    def rollout(self, step: int) -> float:
        result = self._play()
        self.steps, self._last_step = self.steps + result.steps, step
        if result.mean_return > self.best_return:
            self.best_return, self.best_step = result.mean_return, step
            self._best = {name: x.to("cpu", copy=True) for name, x in self._tensors().items()}
            carried = carried_by(self.policy)
            self._best_statistics = None if carried is None else carried.now
        return result.mean_return

    def finish(self, step: int) -> None:
        """Give the last policy its chance, then restore the best if that is wanted. Only once."""
        if self._finished:
            return
        if step != self._last_step:
            self.rollout(step)
        self._finished = True
        if self.keep_best:
            for name, tensor in self._tensors().items():
                tensor.copy_(self._best[name])
            if self._best_statistics and (carried := carried_by(self.policy)):
                carried.now = self._best_statistics

    def _tensors(self) -> dict[str, Tensor]:
        return {k: v for k, v in self._networks.state_dict().items() if isinstance(v, Tensor)}

    def state_dict(self) -> dict[str, Any]:
        counters = [self.steps, self.best_return, self.best_step, self._last_step]
        best = {"best": self._best, "statistics": as_tensors(self._best_statistics)}
        return {"counters": counters, **best, "finished": self._finished}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.steps, self.best_return, self.best_step, self._last_step = state["counters"]
        self._finished = state["finished"]
        self._best_statistics = as_arrays(state.get("statistics"))
        self._best = {name: tensor.clone() for name, tensor in state["best"].items()}
