"""When to collect and when to update."""

import functools
import math
from dataclasses import dataclass
from fractions import Fraction

from trl_components.errors import InputError
from trl_components.process import distributed


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """Training goes in rounds: collect `round_steps` steps, then make `updates_per_step` for each.

    Rounds lie on a fixed grid. A budget that ends inside a round leaves that round's updates for
    when the run is extended, so that extending a run never changes its past.

    Args:
        total_steps, warmup_steps: environment steps, over all processes. Warm-up has no updates.
        round_steps, num_envs: each process's. A round is rounded up to whole vector steps.
        offline_updates: updates that are made before the first step, one in each round.
    """

    total_steps: int = 0
    warmup_steps: int = 0
    updates_per_step: float = 1.0
    round_steps: int = 10
    num_envs: int = 1
    offline_updates: int = 0

    def __post_init__(self) -> None:
        counts = self.total_steps, self.warmup_steps, self.offline_updates
        if min(counts) < 0 or min(self.round_steps, self.num_envs, self.updates_per_step) <= 0:
            raise InputError(f"A schedule's counts cannot be negative, or its rates zero: {self}.")

    # Frames are the steps of one process.

    @functools.cached_property
    def total_frames(self) -> int:
        return math.ceil(self.total_steps / distributed.world_size())

    @functools.cached_property
    def warmup_frames(self) -> int:
        return math.ceil(self.warmup_steps / distributed.world_size())

    @functools.cached_property
    def round_frames(self) -> int:
        return self.round_steps + -self.round_steps % self.num_envs

    @property
    def total_updates(self) -> int:
        return self.updates_by(self.total_frames)

    def frames_due(self, frames: int, updates: int, charged: int = 0) -> int:
        if updates < self.offline_updates:
            return 0
        left = max(0, self.total_frames - charged - frames)
        return min(self.round_frames - frames % self.round_frames, left + -left % self.num_envs)

    def updates_due(self, frames: int, updates: int) -> int:
        if updates < self.offline_updates:
            return 1
        return max(0, self.updates_by(frames) - updates)

    def updates_by(self, frames: int) -> int:
        whole_rounds = frames - frames % self.round_frames
        return self.offline_updates + int(max(0, whole_rounds - self.warmup_frames) * self._ratio)

    def frames_at(self, update: int) -> int:
        """The end of the round in which update number `update` is made."""
        if update <= self.offline_updates:
            return 0
        earned = self.warmup_frames + math.ceil((update - self.offline_updates) / self._ratio)
        return earned + -earned % self.round_frames

    @functools.cached_property
    def _ratio(self) -> Fraction:
        # A fraction, because 0.29 x 100 falls short of 29 in floating point.
        return Fraction(self.updates_per_step).limit_denominator(10_000)
