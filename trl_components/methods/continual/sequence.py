"""A sequence of tasks, from settings."""

import copy
import functools
from collections.abc import Callable
from typing import Any

from gymnasium import Space
from torch import nn
from torchrl.objectives import LossModule

from trl_components.assembly.devices import learner_device
from trl_components.assembly.envs import briefly, env_maker, spaces_of
from trl_components.assembly.learners import build_learner
from trl_components.assembly.playing import build_collector, build_control, scorer
from trl_components.assembly.replay import build_replay
from trl_components.data import ReplayBuffer
from trl_components.errors import InputError
from trl_components.methods.continual.learner import ContinualLearner
from trl_components.methods.continual.measures import measures, tensor_bytes
from trl_components.methods.continual.settings import ContinualSettings
from trl_components.modules.encoders.base import share_text
from trl_components.process import distributed
from trl_components.process.seeding import derive_seed
from trl_components.spaces import same_spaces

MakeLoss = Callable[[ContinualSettings, Any], LossModule]


class TaskSequence(ContinualLearner):
    """The networks, the method's memory and the results of a `continual` run.

    Args:
        make_policy: builds the actor from `(cfg, observation_space, action_space)`.
        make_loss: builds critics and the loss from `(cfg, actor)`.
    """

    def __init__(
        self,
        cfg: ContinualSettings,
        make_policy: Callable[[ContinualSettings, Space, Space], nn.Module],
        make_loss: MakeLoss,
    ) -> None:
        self._cfg, spaces = cfg, _common_spaces(cfg)
        self._replay: ReplayBuffer | None = None
        coefficients = {"l2": cfg.l2_coefficient, "ewc": cfg.ewc_coefficient}
        super().__init__(
            make_policy(cfg, *spaces).to(learner_device(cfg)),
            functools.partial(make_loss, cfg),
            self._return_on,
            tasks=len(cfg.tasks),
            method=cfg.method,
            reset_critics=cfg.reset_critics,
            coefficient=coefficients.get(cfg.method, 0.0),
            fisher_states=cfg.fisher_states,
            finetune_updates=cfg.finetune_updates,
        )

    def start(self, task: int) -> dict[str, Any]:
        """New optimisers, replay and environments for `task`, as arguments of `Run.track`."""
        cfg, env = self._cfg, env_maker(self._cfg, task)
        self.begin(task)
        scale = None
        if self._replay is not None:
            if self._keeps_critics and self._replay.reward_scaler is not None:
                scale = copy.deepcopy(self._replay.reward_scaler.state_dict())
            self._replay.empty()  # The recipe still holds it, and the next one needs the room.
        learner = build_learner(cfg, self.loss, further_updates=self.finetune_planned)
        collector = build_collector(
            cfg,
            self.actor,
            env=env,
            seed=derive_seed(cfg.seed, "collector", distributed.rank(), task),
            **cfg.collector_options(),
        )
        share_text(self._plain, collector.text_key, collector.vocabulary)
        self._replay = build_replay(cfg, collector)
        if scale is not None and self._replay.reward_scaler is not None:
            self._replay.reward_scaler.go_on_from(scale)
        return {
            "policy": self.actor,
            "collector": collector,
            "learner": learner,
            "replay": self._replay,
            "control": build_control(cfg, self.actor, learner, task=task),
            "score": scorer(cfg, task=task),
            "task_weights": self.task_weights,
            "sequence": self,
        }

    def _return_on(self, task: int, policy: nn.Module | None) -> float:
        score = scorer(self._cfg, task=task)
        return distributed.on_first(lambda: score(policy).mean_return)

    def results(self) -> dict[str, Any]:
        """For the summary."""
        tasks, measured = self._cfg.tasks, measures(self.returns)
        plain, weights = self.task_weights()
        return {
            "eval_return": measured["final_performance"],
            "eval_return_std": None,
            "eval_success": None,
            "tasks": [task.name or f"task {number}" for number, task in enumerate(tasks)],
            "returns": self.returns,
            "random_returns": [self._return_on(task, None) for task in range(len(tasks))],
            **measured,
            "stored_size": tensor_bytes({**weights, "statistics": []})
            / tensor_bytes(plain.state_dict()),
        }


def _common_spaces(cfg: ContinualSettings) -> tuple[Space, Space]:
    """This makes every task's environment, so a mistake in the last shows before training."""
    found = []
    for task in range(len(cfg.tasks)):
        with briefly(env_maker(cfg, task)) as env:
            found.append(spaces_of(env))
        if not same_spaces(found[0], found[-1]):
            raise InputError(f"Task {task} has the spaces {found[-1]}, and task 0 has {found[0]}.")
    return found[0]
