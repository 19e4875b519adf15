"""What carries over from task to task, and what each method does between them."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import nn

from trl_components import distributed
from trl_components.assembly import actor_critic
from trl_components.assembly.parts import build_collector, scorer
from trl_components.assembly.replay import build_replay
from trl_components.assembly.scenarios import ContinualSettings
from trl_components.assembly.warm_start import same_spaces
from trl_components.data import ReplayBuffer
from trl_components.errors import InputError
from trl_components.modules import DeterministicActor, PackNet, SquashedGaussianActor
from trl_components.objectives import FinetuneLoss
from trl_components.runs import transfer
from trl_components.seeding import derive_seed
from trl_components.training import ControlRollouts


class TaskSequence:
    """The networks, the method's memory and the results of a `continual` run."""

    def __init__(self, cfg: ContinualSettings) -> None:
        self._cfg, is_sac = cfg, cfg.algorithm == "sac"
        actor_class = SquashedGaussianActor if is_sac else DeterministicActor
        self.actor, critics = actor_critic.build_networks(cfg, actor_class, *_common_spaces(cfg))
        # A plain twin, for scoring stored weights and describing the architecture.
        self._plain = copy.deepcopy(self.actor)
        self._plain.encoder.vocabulary = self.actor.encoder.vocabulary
        if cfg.init_from is not None and cfg.method in ("packnet", "scratch"):
            raise InputError(f"init_from does not combine with method={cfg.method}.")
        self._packnet = (
            PackNet(self.actor, tasks=len(cfg.tasks)) if cfg.method == "packnet" else None
        )
        self._loss = (actor_critic.sac_loss if is_sac else actor_critic.td3_loss)(
            cfg, self.actor, critics
        )
        self._anchored = None
        if cfg.method in ("l2", "ewc"):
            coefficient = cfg.l2_coefficient if cfg.method == "l2" else cfg.ewc_coefficient
            method: Any = cfg.method
            self._anchored = FinetuneLoss(self._loss, method=method, coefficient=coefficient)
        self._finished: list[dict[str, Any]] = []  # The policies of `scratch`.
        self._task = 0
        self.returns: list[list[float]] = []
        self.finetune_left: int | None = None
        """Updates still to make after pruning. None until `consolidate`."""

    def start(self, task: int) -> dict[str, Any]:
        """New optimisers, replay and environments for `task`, as arguments of `Run.track`."""
        cfg, env = self._cfg, self._cfg.env_factory(task)
        self._task, self.finetune_left = task, None
        if task > 0:
            self._reset_networks()
        if self._packnet is not None:
            self._packnet.start_task()
        learner = actor_critic.actor_critic_learner(cfg, self._loss, self._anchored)
        collector = build_collector(
            cfg,
            self.actor,
            env=env,
            seed=derive_seed(cfg.seed, "collector", distributed.rank(), task),
            exploration_noise=cfg.exploration_noise if cfg.algorithm == "td3" else 0.0,
        )
        return {
            "policy": self.actor,
            "collector": collector,
            "learner": learner,
            "replay": build_replay(cfg, collector),
            "control": actor_critic.build_control(cfg, self.actor, learner, env=env),
            "score": scorer(cfg, env=env),
            "task_weights": lambda: (self._plain, self.task_weights()),
            "sequence": self,
        }

    def _reset_networks(self) -> None:
        from_scratch, in_actor = self._cfg.method == "scratch", set(self.actor.modules())
        layers = list(self.actor.modules()) if from_scratch else []
        if from_scratch or self._cfg.reset_critics:
            layers += [x for x in self._loss.qvalue_network.modules() if x not in in_actor]
        for layer in layers:
            getattr(layer, "reset_parameters", lambda: None)()
        if self._cfg.algorithm == "sac":
            nn.init.constant_(self._loss.log_alpha, float(np.log(self._cfg.alpha.init)))

    def consolidate(self, replay: ReplayBuffer, control: ControlRollouts | None, step: int) -> None:
        """Go back to the best control rollout, then anchor or prune. A second call does nothing."""
        if self.finetune_left is not None:
            return
        if control is not None:
            control.finish(step)
        if self._anchored is not None:
            self._anchored.consolidate(replay.sample(self._cfg.fisher_states))
        if self._packnet is not None:
            self._packnet.prune()
        # The last task takes every free weight, so it has lost nothing to recover from.
        pruned = self._packnet is not None and self._task < len(self._cfg.tasks) - 1
        self.finetune_left = self._cfg.finetune_updates if pruned else 0

    def take_finetune_updates(self, most: int) -> int:
        count = min(most, self.finetune_left or 0)
        self.finetune_left = (self.finetune_left or 0) - count
        return count

    def finish_task(self) -> None:
        """Store the task's policy, and score every task. A second call does nothing."""
        if len(self.returns) > self._task:
            return
        if self._packnet is not None:
            self._packnet.finish_task()
        if self._cfg.method == "scratch":
            self._finished.append(copy.deepcopy(self.actor.state_dict()))
        weights, row = self.task_weights(), []
        for task in range(len(self._cfg.tasks)):
            # A task that is still to come gets the latest policy.
            self._plain.load_state_dict(transfer.weights_of(weights, min(task, self._task)))
            row.append(self._score(task, self._plain))
        self.returns.append(row)

    def _score(self, task: int, policy: nn.Module | None) -> float:
        score = scorer(self._cfg, env=self._cfg.env_factory(task))
        return distributed.on_first(lambda: score(policy).mean_return)

    def task_weights(self) -> dict[str, Any]:
        if self._packnet is not None:
            return {**self._packnet.packed(), "count": self._task + 1}
        own = [*self._finished[: self._task], self.actor.state_dict()]
        return {"shared": {}, "owners": {}, "own": own, "count": self._task + 1}

    def results(self) -> dict[str, Any]:
        """For the summary."""
        tasks, measures = self._cfg.tasks, transfer.measures(self.returns)
        stored, plain = (
            transfer.tensor_bytes(x) for x in (self.task_weights(), self._plain.state_dict())
        )
        return {
            "eval_return": measures["final_performance"],
            "eval_return_std": None,
            "eval_success": None,
            "tasks": [task.name or f"task {number}" for number, task in enumerate(tasks)],
            "returns": self.returns,
            "random_returns": [self._score(task, None) for task in range(len(tasks))],
            **measures,
            "stored_size": stored / plain,
        }

    def state_dict(self) -> dict[str, Any]:
        return {
            "packnet": self._packnet and self._packnet.state_dict(),
            "finished": self._finished,
            "returns": self.returns,
            "finetune_left": self.finetune_left,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._packnet is not None:
            self._packnet.load_state_dict(state["packnet"])
        self._finished, self.returns = copy.deepcopy(state["finished"]), state["returns"]
        self.finetune_left = state["finetune_left"]


def _common_spaces(cfg: ContinualSettings) -> tuple[Any, Any]:
    """This makes every task's environment, so a mistake in the last shows before training."""
    found = []
    for task in range(len(cfg.tasks)):
        with cfg.env_factory(task)() as env:
            found.append((env.observation_space, env.action_space))
        if not same_spaces(found[0], found[-1]):
            raise InputError(f"Task {task} has the spaces {found[-1]}, and task 0 has {found[0]}.")
    return found[0]
