"""How far a run has come, and what is due next."""

import dataclasses
from collections.abc import Callable

from trl_components import distributed
from trl_components.runs.metrics import Row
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
    """If the run stopped among a round's hooks, how many of those had been called."""
    waiting: list[str] = dataclasses.field(default_factory=list)
    """Hooks that are due, and wait for a single instance's episode to end."""


class Counter:
    """Steps and updates against a `Schedule`."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule, self._processes = schedule, distributed.world_size()
        self._position = Position()
        self._follow(lambda: 0, lambda: 0, lambda: 0)

    def _follow(
        self, frames: Callable[[], int], updates: Callable[[], int], charged: Callable[[], int]
    ) -> None:
        """Say what counts this stage's steps and updates, and steps spent on other things."""
        self._collected, self._stage_updates, self._charged = frames, updates, charged

    @property
    def _frames(self) -> int:
        return self._collected() + self._position.own_frames

    def add_steps(self, count: int) -> None:
        """Count environment steps that no tracked collector counts."""
        self._position.own_frames += count

    @property
    def stage(self) -> int:
        """The stage that was last tracked. When a run resumes, the one to start with."""
        return self._position.stage

    @property
    def steps(self) -> int:
        """Environment steps so far, over all processes and stages."""
        return self._position.earlier_steps + self._frames * self._processes

    @property
    def updates(self) -> int:
        """Updates so far, over all stages."""
        return self._position.earlier_updates + self._stage_updates()

    @property
    def frames_due(self) -> int:
        """How many steps to collect in this round."""
        charged = self._charged() // self._processes
        return self._schedule.frames_due(self._frames, self._stage_updates(), charged)

    @property
    def updates_due(self) -> int:
        """How many updates to make, for the steps collected so far."""
        return self._schedule.updates_due(self._frames, self._stage_updates())

    @property
    def round_is_whole(self) -> bool:
        """False only where the budget cut a round short. Such a round has no updates."""
        return self._frames % self._schedule.round_frames == 0

    def passed(self, every: int) -> bool:
        """Whether this round is whole, and reached a multiple of `every` steps. 0 is never.

        Before the first environment step, `every` counts updates.
        """
        now, before = self.steps, self._position.reported_steps
        if not now:
            now, before = self.updates, self._position.reported_updates
        return self.round_is_whole and every > 0 and now // every > before // every

    def _close_round(self) -> None:
        self._position.reported_steps, self._position.reported_updates = self._moment

    @property
    def _has_budget(self) -> bool:
        return self.frames_due > 0 or self._stage_updates() < self._schedule.offline_updates

    @property
    def _moment(self) -> tuple[int, int]:
        return self.steps, self.updates

    @property
    def _progress(self) -> int:
        """Steps, and the updates before the first."""
        return self.steps + min(self.updates, self._schedule.offline_updates)
