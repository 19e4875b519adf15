"""How far a run has come, and what is due next."""

import dataclasses

from trl_components import distributed
from trl_components.collectors import GymCollector
from trl_components.runs.metrics import Row
from trl_components.training import ControlRollouts, Learner
from trl_components.training.schedule import Schedule


@dataclasses.dataclass
class Position:
    """Where the run stands, beyond the counters of its parts."""

    stage: int = 0
    earlier_steps: int = 0
    earlier_updates: int = 0
    stage_start_s: float = 0.0
    reported_steps: int = 0
    """The step at which the last whole round ended."""
    recorded: Row = dataclasses.field(default_factory=dict)


class Progress:
    """The counting half of `Run`. It reads the counters of the parts that are tracked."""

    _collector: GymCollector
    _learner: Learner
    _control: ControlRollouts | None

    def __init__(self, schedule: Schedule) -> None:
        self._schedule, self._processes = schedule, distributed.world_size()
        self._position, self._out_of_time = Position(), False

    @property
    def stage(self) -> int:
        """The stage that was last tracked. When a run resumes, the one to start with."""
        return self._position.stage

    @property
    def steps(self) -> int:
        """Environment steps so far, over all processes and stages."""
        return self._position.earlier_steps + self._collector.frames * self._processes

    @property
    def active(self) -> bool:
        return self.frames_due > 0 and not self._out_of_time

    @property
    def frames_due(self) -> int:
        """How many steps to collect in this round."""
        charged = self._control.steps if self._control and self._control.charge else 0
        return self._schedule.frames_due(self._collector.frames, charged // self._processes)

    @property
    def updates_due(self) -> int:
        """How many updates the steps collected so far have earned."""
        return max(0, self._schedule.updates_by(self._collector.frames) - self._learner.updates)

    @property
    def round_is_whole(self) -> bool:
        """False only where the budget cut a round short. Such a round earns no updates."""
        return self._collector.frames % self._schedule.round_frames == 0

    def passed(self, every: int) -> bool:
        """Whether this round is whole, and reached a multiple of `every` steps. 0 is never."""
        before = self._position.reported_steps
        return self.round_is_whole and every > 0 and self.steps // every > before // every

    @property
    def _updates(self) -> int:
        return self._position.earlier_updates + self._learner.updates

    @property
    def _moment(self) -> tuple[int, int]:
        return self.steps, self._updates
