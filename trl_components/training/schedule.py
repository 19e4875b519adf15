"""When to collect and when to update."""

import math
from dataclasses import dataclass
from fractions import Fraction


@dataclass(frozen=True)
class Schedule:
    """Training goes in rounds: collect `round_frames` steps, then make the updates they earn.

    Rounds lie on a fixed grid. A budget that ends inside a round leaves that round's updates for
    when the run is extended, so that extending a run never changes its past. All counts are
    those of one process.
    """

    total_frames: int
    warmup_frames: int
    updates_per_frame: float
    round_frames: int
    num_envs: int

    def frames_due(self, frames: int, charged: int = 0) -> int:
        left = max(0, self.total_frames - charged - frames)
        return min(self.round_frames - frames % self.round_frames, left + -left % self.num_envs)

    def updates_by(self, frames: int) -> int:
        whole_rounds = frames - frames % self.round_frames
        return int(max(0, whole_rounds - self.warmup_frames) * self._ratio)

    def frames_at(self, update: int) -> int:
        """The end of the round in which update number `update` is made."""
        earned = self.warmup_frames + math.ceil(update / self._ratio)
        return earned + -earned % self.round_frames

    @property
    def _ratio(self) -> Fraction:
        # A fraction, because 0.29 x 100 falls short of 29 in floating point.
        return Fraction(self.updates_per_frame).limit_denominator(10_000)
