"""What carries over from task to task, and what each method does between them."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, Literal

from torch import nn
from torchrl.objectives import LossModule

from trl_components.data import ReplayBuffer
from trl_components.envs.statistics.records import (
    Carried,
    Statistics,
    as_arrays,
    as_tensors,
    carried_by,
    carry,
)
from trl_components.errors import check_choice
from trl_components.modules import PackNet
from trl_components.modules.encoders.base import text_use
from trl_components.modules.packnet import TaskWeights, weights_of
from trl_components.objectives import FinetuneLoss
from trl_components.runs.live.control import ControlRollouts
from trl_components.training import roles_of

Method = Literal["finetune", "l2", "ewc", "packnet", "scratch"]


class ContinualLearner:
    """An actor and its loss over a sequence of tasks.

    For each task: `begin(task)`, train `loss` with new optimisers, `consolidate(...)`, make the
    updates that `take_finetune_updates` gives, and `finish_task()`.

    Args:
        make_loss: gives an actor-critic loss for `actor`, once the method has prepared it.
        score: the return on a task of a policy, or of random play for None.
        coefficient: the weight of the anchor, for "l2" and "ewc".
        finetune_updates: how long "packnet" trains what it kept after pruning.
    """

    def __init__(
        self,
        actor: nn.Module,
        make_loss: Callable[[nn.Module], LossModule],
        score: Callable[[int, nn.Module | None], float],
        *,
        tasks: int,
        method: Method = "finetune",
        reset_critics: bool = True,
        coefficient: float = 1.0,
        fisher_states: int = 500,
        finetune_updates: int = 20_000,
    ) -> None:
        check_choice("method", method, ("finetune", "l2", "ewc", "packnet", "scratch"))
        self.actor, self._score, self._tasks, self._method = actor, score, tasks, method
        self._reset_critics, self._fisher_states = reset_critics, fisher_states
        self._finetune_updates = finetune_updates
        # A plain twin, for scoring stored weights and describing the architecture.
        vocabulary = text_use(actor).vocabulary
        self._plain = copy.deepcopy(actor, {id(vocabulary): vocabulary})
        self._packnet = PackNet(actor, tasks=tasks) if method == "packnet" else None
        self.loss = make_loss(actor).to(next(actor.parameters()).device)
        if method in ("l2", "ewc"):
            self.loss = FinetuneLoss(self.loss, method=method, coefficient=coefficient)
        self._initial = {p: p.detach().clone() for p in self._beyond_layers()}
        self._finished: list[dict[str, Any]] = []  # The policies of `scratch`.
        self._statistics: list[Statistics | None] = []  # The environment's, after each task.
        self._task = 0
        self.returns: list[list[float]] = []
        """The return on each task, after each finished one."""
        self.finetune_left: int | None = None
        """Updates still to make after pruning. None until `consolidate`."""

    def begin(self, task: int) -> None:
        """Reset what each task learns anew."""
        self._task, self.finetune_left = task, None
        if task > 0:
            self._reset_networks()
        if self._packnet is not None:
            self._packnet.start_task()

    @property
    def _keeps_critics(self) -> bool:
        return not self._reset_critics and self._method != "scratch"

    def _critic_layers(self) -> list[nn.Module]:
        """Those of every network that the loss trains beside the actor."""
        in_actor, children = set(self.actor.modules()), roles_of(self.loss).loss.children()
        trained = [x for x in children if any(p.requires_grad for p in x.parameters())]
        return [x for x in nn.ModuleList(trained).modules() if x not in in_actor]

    def _beyond_layers(self) -> set[nn.Parameter]:
        """The parameters that a task may have to learn anew, and that no layer can draw again."""
        drawing = [x for x in self._critic_layers() if hasattr(x, "reset_parameters")]
        covered = {p for x in (self.actor, *drawing) for p in x.parameters()}
        return {p for p in roles_of(self.loss).loss.parameters() if p.requires_grad} - covered

    def _reset_networks(self) -> None:
        from_scratch = self._method == "scratch"
        layers = list(self.actor.modules()) if from_scratch else []
        for layer in layers + ([] if self._keeps_critics else self._critic_layers()):
            getattr(layer, "reset_parameters", lambda: None)()
        for parameter, initial in self._initial.items():
            if not self._keeps_critics or parameter is roles_of(self.loss).temperature:
                parameter.detach().copy_(initial)
        if (carried := carried_by(self.actor)) is not None:
            # Statistics go on for as long as the networks that were trained with them.
            kept = [
                x for x in carried.now if self._keeps_critics or x["learns_from"] != ["rewards"]
            ]
            carried.now = [] if from_scratch else kept

    def consolidate(self, replay: ReplayBuffer, control: ControlRollouts | None, step: int) -> None:
        """Go back to the best control rollout, then anchor or prune. A second call does nothing."""
        if self.finetune_left is not None:
            return
        if control is not None:
            control.finish(step)
        if isinstance(self.loss, FinetuneLoss):
            self.loss.consolidate(replay.sample(self._fisher_states))
        if self._packnet is not None:
            self._packnet.prune()
        self.finetune_left = self.finetune_planned

    @property
    def finetune_planned(self) -> int:
        """The last task takes every free weight, so it has lost nothing to recover from."""
        is_pruned = self._packnet is not None and self._task < self._tasks - 1
        return self._finetune_updates if is_pruned else 0

    def take_finetune_updates(self, most: int) -> int:
        count = min(most, self.finetune_left or 0)
        self.finetune_left = (self.finetune_left or 0) - count
        return count

    def finish_task(self) -> None:
        """Store the task's policy, and score every task. A second call does nothing."""
        if len(self.returns) > self._task:
            return
        # A run that failed while scoring was saved with the policy already stored.
        if self._packnet is not None and self._packnet.finished_tasks == self._task:
            self._packnet.finish_task()
        if self._method == "scratch":
            self._finished[self._task :] = [copy.deepcopy(self.actor.state_dict())]
        self._statistics[self._task :] = [self._latest_statistics()]
        (plain, weights), row = self.task_weights(), []
        for task in range(self._tasks):
            # A task that is still to come gets the latest policy.
            plain.load_state_dict(weights_of(weights, min(task, self._task)))
            statistics = weights["statistics"][min(task, len(weights["own"]) - 1)]
            if statistics is not None:
                carry(plain, Carried(statistics))
            row.append(self._score(task, plain))
        self.returns.append(row)

    def task_weights(self) -> tuple[nn.Module, TaskWeights]:
        """A plain actor, and the weights of every task so far, for `Run.track`."""
        own = [*self._finished[: self._task], self.actor.state_dict()]
        packed = (
            self._packnet.packed() if self._packnet else {"shared": {}, "owners": {}, "own": own}
        )
        # Tasks that share one policy share its statistics too.
        statistics = [*self._statistics[: len(packed["own"]) - 1], self._latest_statistics()]
        return self._plain, {**packed, "count": self._task + 1, "statistics": statistics}

    def _latest_statistics(self) -> Statistics | None:
        carried = carried_by(self.actor)
        return None if carried is None else carried.now

    def state_dict(self) -> dict[str, Any]:
        return {
            "packnet": self._packnet and self._packnet.state_dict(),
            "finished": self._finished,
            "statistics": as_tensors(self._statistics),
            "returns": self.returns,
            "finetune_left": self.finetune_left,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._packnet is not None:
            self._packnet.load_state_dict(state["packnet"])
        self._finished, self.returns = copy.deepcopy(state["finished"]), state["returns"]
        self.finetune_left = state["finetune_left"]
        self._statistics = as_arrays(state["statistics"])
