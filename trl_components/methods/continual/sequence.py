"""What carries over from task to task, and what each method does between them."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from gymnasium import Space
from tensordict import TensorDictParams
from torch import Tensor, nn
from torchrl.objectives import LossModule

from trl_components.assembly.devices import learner_device
from trl_components.assembly.envs import briefly, env_maker, spaces_of
from trl_components.assembly.learners import build_learner
from trl_components.assembly.playing import build_collector, build_control, scorer
from trl_components.assembly.replay import build_replay
from trl_components.data import ReplayBuffer
from trl_components.envs.statistics.records import (
    Carried,
    Statistics,
    as_arrays,
    as_tensors,
    carried_by,
    carry,
)
from trl_components.errors import InputError
from trl_components.methods.continual.measures import measures, tensor_bytes
from trl_components.methods.continual.settings import ContinualSettings
from trl_components.modules import PackNet
from trl_components.modules.encoders.base import share_text, text_use
from trl_components.modules.packnet import TaskWeights, weights_of
from trl_components.modules.redrawing import redraw_layer
from trl_components.objectives import FinetuneLoss
from trl_components.process import distributed
from trl_components.process.seeding import derive_seed
from trl_components.runs.live.control import ControlRollouts
from trl_components.spaces import same_spaces
from trl_components.training import roles_of

MakeLoss = Callable[[ContinualSettings, Any], LossModule]


class TaskSequence:
    """The networks, the method's memory and the results of a `continual` run.

    For each task: `start(task)`, train, `consolidate(...)`, make the updates that
    `take_finetune_updates` gives, and `finish_task()`.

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
        # Read now, so that one sweep over the methods can give them all.
        self._resets_critics, self._fisher_states = cfg.reset_critics, cfg.fisher_states
        self._finetune_updates = cfg.finetune_updates
        cfg.target_interval()  # `algorithm` sets it, also for a loss that has no targets.
        weights = {"l2": cfg.l2_coefficient, "ewc": cfg.ewc_coefficient}
        self.actor = actor = make_policy(cfg, *spaces).to(learner_device(cfg))
        # A plain twin, for scoring stored weights and describing the architecture.
        vocabulary = text_use(actor).vocabulary
        self._plain = copy.deepcopy(actor, {id(vocabulary): vocabulary})
        self._packnet = PackNet(actor, tasks=len(cfg.tasks)) if cfg.method == "packnet" else None
        self.loss = make_loss(cfg, actor).to(learner_device(cfg))
        if cfg.method in ("l2", "ewc"):
            self.loss = FinetuneLoss(self.loss, method=cfg.method, coefficient=weights[cfg.method])
        self._initial = {p: p.detach().clone() for p in self._beyond_layers()}
        self._first_buffers = self._critic_buffers()
        self._finished: list[dict[str, Any]] = []  # The policies of `scratch`.
        self._statistics: list[Statistics | None] = []  # The environment's, after each task.
        self._task = 0
        self.returns: list[list[float]] = []
        """The return on each task, after each finished one."""
        self.finetune_left: int | None = None
        """Updates still to make after pruning. None until `consolidate`."""

    def start(self, task: int) -> dict[str, Any]:
        """New optimisers, replay and environments for `task`, as arguments of `Run.track`."""
        cfg, env = self._cfg, env_maker(self._cfg, task)
        self._task, self.finetune_left = task, None
        if task > 0:
            self._reset_networks()
        if self._packnet is not None:
            self._packnet.start_task()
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

    @property
    def _keeps_critics(self) -> bool:
        return not self._resets_critics and self._cfg.method != "scratch"

    def _critic_layers(self) -> list[nn.Module]:
        """Those of every network that the loss trains beside the actor."""
        in_actor, layers = set(self.actor.modules()), _unfrozen_layers(self.loss)
        return [x for x in layers if x not in in_actor and self.actor not in x.modules()]

    def _beyond_layers(self) -> set[nn.Parameter]:
        """The parameters that a task may have to learn anew, and that no layer can draw again."""
        drawing = [x for x in self._critic_layers() if hasattr(x, "reset_parameters")]
        covered = {p for x in (self.actor, *drawing) for p in x.parameters()}
        return {p for p in self.loss.parameters() if p.requires_grad} - covered

    def _critic_buffers(self) -> list[tuple[nn.Module, str, Tensor]]:
        """Copies of what critics learn without gradients and no layer resets, as a support is."""
        return [
            (layer, name, buffer.clone())
            for layer in self._critic_layers()
            # Those hold the tensors of other networks, the actor's among them.
            if not hasattr(layer, "reset_parameters") and not isinstance(layer, TensorDictParams)
            for name, buffer in layer.named_buffers(recurse=False)
        ]

    def _reset_networks(self) -> None:
        from_scratch = self._cfg.method == "scratch"
        layers = _unfrozen_layers(self.actor) if from_scratch else []
        for layer in layers + ([] if self._keeps_critics else self._critic_layers()):
            redraw_layer(layer)
        for parameter, initial in self._initial.items():
            if not self._keeps_critics or parameter is roles_of(self.loss).temperature:
                parameter.detach().copy_(initial)
        for layer, name, first in () if self._keeps_critics else self._first_buffers:
            layer.get_buffer(name).copy_(first)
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
        is_pruned = self._packnet is not None and self._task < len(self._cfg.tasks) - 1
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
        if self._cfg.method == "scratch":
            self._finished[self._task :] = [copy.deepcopy(self.actor.state_dict())]
        self._statistics[self._task :] = [self._latest_statistics()]
        (plain, weights), row = self.task_weights(), []
        for task in range(len(self._cfg.tasks)):
            # A task that is still to come gets the latest policy.
            plain.load_state_dict(weights_of(weights, min(task, self._task)))
            statistics = weights["statistics"][min(task, len(weights["own"]) - 1)]
            if statistics is not None:
                carry(plain, Carried(statistics))
            row.append(self._return_on(task, plain))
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


def _unfrozen_layers(network: nn.Module) -> list[nn.Module]:
    """A part whose weights are all frozen, such as a pretrained encoder, is left out whole."""
    trains = [parameter.requires_grad for parameter in network.parameters()]
    if trains and not any(trains):
        return []
    inner = (layer for child in network.children() for layer in _unfrozen_layers(child))
    return list(dict.fromkeys([network, *inner]))


def _common_spaces(cfg: ContinualSettings) -> tuple[Space, Space]:
    """This makes every task's environment, so a mistake in the last shows before training."""
    found = []
    for task in range(len(cfg.tasks)):
        with briefly(env_maker(cfg, task)) as env:
            found.append(spaces_of(env))
        if not same_spaces(found[0], found[-1]):
            raise InputError(f"Task {task} has the spaces {found[-1]}, and task 0 has {found[0]}.")
    return found[0]
