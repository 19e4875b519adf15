"""How far a run has come, and what is due next."""

import dataclasses
from collections.abc import Callable

from trl_components.errors import InputError
from trl_components.process import distributed
from trl_components.runs.files.checkpoints import Moment
from trl_components.runs.files.metrics import Row
from trl_components.training import Schedule


@dataclasses.dataclass
class Position:
    """Where the run stands, beyond the counters of its parts."""

    stage: int = 0
    earlier_steps: int = 0
    earlier_updates: int = 0
    stage_start_s: float = 0.0
    reported_steps: int = 0
    """The step at which the last whole round ended."""
    reported_updates: int = 0
    own_frames: int = 0
    """The steps of a loop without a collector."""
    recorded: Row = dataclasses.field(default_factory=dict)
    measured: Row = dataclasses.field(default_factory=dict)
    """What hooks have returned, and is to be logged at the end of this round."""
    latest: Row = dataclasses.field(default_factory=dict)
    best_reward_factor: float = 1.0
    """How rewards were scaled at the best control rollout."""
    hooks_called: int | None = None
    """If the run stopped among a round's hooks, how many of all its hooks it had passed."""
    waiting: list[int] = dataclasses.field(default_factory=list)
    """The numbers of hooks that are due, and wait for a single instance's episode to end."""


class Counter:
    """Steps and updates against a `Schedule`. `Run` explains those that it shows."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule, self.processes = schedule, distributed.world_size()
        self.position = Position()
        self.follow(lambda: 0, lambda: 0, lambda: 0)

    def follow(
        self, frames: Callable[[], int], updates: Callable[[], int], charged: Callable[[], int]
    ) -> None:
        """Say what counts this stage's steps and updates, and steps spent on other things."""
        self._collected, self._stage_updates, self._charged = frames, updates, charged

    def start_stage(self, stage: int, wall_s: float) -> None:
        steps, updates = self.moment
        self.position = Position(stage, steps, updates, wall_s, steps, updates)

    def close_round(self) -> None:
        self.position.reported_steps, self.position.reported_updates = self.moment

    @property
    def _frames(self) -> int:
        return self._collected() + self.position.own_frames

    @property
    def steps(self) -> int:
        return self.position.earlier_steps + self._frames * self.processes

    @property
    def updates(self) -> int:
        return self.position.earlier_updates + self._stage_updates()

    @property
    def moment(self) -> Moment:
        return self.steps, self.updates

    @property
    def has_moved(self) -> bool:
        """Whether there has been a step or an update since the last whole round ended."""
        return self.moment != (self.position.reported_steps, self.position.reported_updates)

    @property
    def now(self) -> int:
        """What periods count."""
        return self.steps or self.updates

    @property
    def progress(self) -> int:
        """Steps, and the updates before the first."""
        return self.steps + min(self.updates, self.schedule.offline_updates)

    @property
    def frames_due(self) -> int:
        charged = self._charged() // self.processes
        return self.schedule.frames_due(self._frames, self._stage_updates(), charged)

    @property
    def updates_due(self) -> int:
        return self.schedule.updates_due(self._frames, self._stage_updates())

    @property
    def round_is_whole(self) -> bool:
        return self._frames % self.schedule.round_frames == 0

    @property
    def next_round_is_short(self) -> bool:
        return 0 < self.frames_due < self.schedule.round_frames

    @property
    def has_budget(self) -> bool:
        return self.frames_due > 0 or self._stage_updates() < self.schedule.offline_updates

    def check_budget(self) -> None:
        if self._frames >= self.schedule.total_frames + self.schedule.num_envs:
            done = self._frames * self.processes
            raise InputError(f"The run has made {done:,} steps already. Set total_steps to more.")

    def passed(self, every: int) -> bool:
        before = self.position.reported_steps if self.steps else self.position.reported_updates
        return self.round_is_whole and every > 0 and self.now // every > before // every

    def is_past_warmup(self, step: int) -> bool:
        frames = (step - self.position.earlier_steps) // self.processes
        return frames >= self.schedule.warmup_frames

    def step_of(self, update: int) -> int:
        """The end of the round in which this stage makes that update."""
        return self.position.earlier_steps + self.schedule.frames_at(update) * self.processes
