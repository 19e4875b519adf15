"""The parts of a loop that a `Run` has been told of."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from trl_components import protocols
from trl_components.collectors import Evaluation, GymCollector
from trl_components.data import MixedBuffer, ReplayBuffer, RewardScaler
from trl_components.envs.statistics.records import Statistics, as_tensors, carried_by, carry
from trl_components.errors import InputError
from trl_components.modules.packnet import TaskWeights
from trl_components.process import distributed
from trl_components.runs.files.metrics import Row
from trl_components.runs.files.trees import check_storable
from trl_components.runs.live.control import ControlRollouts
from trl_components.runs.policies.saving import save_policy, stored_critics
from trl_components.training import Learner

Score = Callable[[nn.Module], Evaluation]


@dataclass
class Parts:
    policy: nn.Module
    collector: protocols.Collector | None
    learner: Learner
    control: ControlRollouts | None
    score: Score | None
    probe: Callable[[], Row] | None
    task_weights: Callable[[], tuple[nn.Module, TaskWeights]] | None
    others: Mapping[str, protocols.Stateful | None]

    def __post_init__(self) -> None:
        own = {x: getattr(self, x) for x in ("policy", "learner", "collector", "control")}
        self._stateful = {name: x for name, x in {**self.others, **own}.items() if x is not None}
        for name, part in self._stateful.items():
            if not isinstance(part, protocols.Stateful):
                raise InputError(f"To be tracked, {name} needs state_dict and load_state_dict.")
        if self.collector is not None and not isinstance(self.collector, protocols.Collector):
            raise InputError(
                "This collector does not follow protocols.Collector. Track it under another "
                "name, and count its steps with run.add_steps."
            )
        if isinstance(self.collector, GymCollector):
            self.collector.check_statistics()
            if self.collector.carried.now:  # The collector may play another module than this.
                carry(self.policy, self.collector.carried)
        if self.control is not None:
            self.control.policy = self.policy

    def check_storable(self) -> None:
        """Try the further parts now, as the first checkpoint may be hours away."""
        for name, part in self.others.items():
            state = None
            if part is not None:
                with contextlib.suppress(Exception):  # It may have no state before its first use.
                    state = part.state_dict()
            check_storable(name, state)
        check_storable("the statistics of the environment", as_tensors(self.statistics()))

    def frames(self) -> int:
        return 0 if self.collector is None else self.collector.frames

    def charged_steps(self) -> int:
        return self.control.steps if self.control and self.control.charge else 0

    def pop_episodes(self) -> list[protocols.Episode]:
        """Those of all processes."""
        own = () if self.collector is None else self.collector.pop_episodes()
        return [episode for each in distributed.gather(own) for episode in each]

    @property
    def reward_scaler(self) -> RewardScaler | None:
        buffers = [part for part in self.others.values() if isinstance(part, ReplayBuffer)]
        return next((x.reward_scaler for x in buffers if x.reward_scaler), None)

    @property
    def data_digest(self) -> str | None:
        return next((x.digest for x in self.others.values() if isinstance(x, MixedBuffer)), None)

    @property
    def reward_factor(self) -> float:
        return self.reward_scaler.factor if self.reward_scaler else 1.0

    def save_policy(self, path: Path, reward_factor: float | None = None) -> None:
        actor, weights = self.task_weights() if self.task_weights else (self.policy, None)
        critics = stored_critics(self.learner.loss, reward_factor or self.reward_factor)
        save_policy(path, actor, weights, self.collector, critics, self.statistics())

    def statistics(self) -> Statistics | None:
        """Those of the environment's normalisers, if they are known."""
        if isinstance(self.collector, GymCollector):
            return self.collector.carried.now
        carried = carried_by(self.policy)
        return None if carried is None else carried.now

    def shutdown(self) -> None:
        if self.collector is not None:
            self.collector.shutdown()

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self._stateful.items()}

    def load_state_dict(self, states: dict[str, Any]) -> None:
        if states.keys() != self._stateful.keys():
            raise InputError(f"The checkpoint holds {list(states)}, not {list(self._stateful)}.")
        for name, part in self._stateful.items():
            part.load_state_dict(states[name])
