"""The numbers that a stage reports: its speed, its rows of metrics, and the summary."""

import contextlib
import math
from typing import Any

from trl_components.process import distributed
from trl_components.process.signals import WATCH, Abandoned
from trl_components.runs.files import rows
from trl_components.runs.files.metrics import Row, failures
from trl_components.runs.live.clock import Clock
from trl_components.runs.live.counter import Counter
from trl_components.runs.live.parts import Parts
from trl_components.runs.live.recorder import Recorder
from trl_components.runs.live.scoring import Scoring
from trl_components.runs.live.store import Store


class Reporter:
    def __init__(
        self, parts: Parts, counter: Counter, clock: Clock, recorder: Recorder, store: Store
    ) -> None:
        self._parts, self._counter, self._clock = parts, counter, clock
        self._recorder, self._store = recorder, store
        self.scoring = Scoring(parts, counter)
        self._timed = counter.steps, parts.learner.compile_seconds
        self._has_last_row = False

    def count_round(self) -> None:
        counter, learner, (steps, compiling) = self._counter, self._parts.learner, self._timed
        self._timed = counter.steps, learner.compile_seconds
        if counter.steps > steps and counter.is_past_warmup(steps):
            self._clock.count(counter.steps - steps, learner.compile_seconds - compiling)
        else:
            self._clock.skip()
        self._recorder.advance(counter.progress)

    def log(self, measured: Row) -> None:
        self._store.check_folder()
        counter, position = self._counter, self._counter.position
        row: Row = {"env_steps": counter.steps, "updates": counter.updates, **measured}
        row.update(rows.training_row(self._parts.pop_episodes()))
        row.update({**self._parts.learner.metrics(), **position.recorded})
        row.update(failures(row, position.latest))
        position.recorded = {}
        position.latest.update(row)
        self._recorder.add({**row, "wall_s": round(self._clock.wall_s, 2)}, counter.progress)
        self._clock.skip()

    def last_scores(self) -> dict[str, float | None] | None:
        """Log the last policy's score, then write the policy that is kept, and return its score.

        Returns None if a signal cut this short. Another call then goes on.
        """
        reward_factor = None
        with contextlib.suppress(Abandoned), WATCH.abandonable():
            try:
                if not self._has_last_row:
                    self.log(self.scoring.evaluate())
                    self._has_last_row = True
                reward_factor = self.scoring.restore_best()
            finally:
                self._store.write_results(self._parts, reward_factor)
            scores, self._has_last_row = self.scoring.results(), False
            return {**scores, **failures(scores, self._counter.position.latest)}
        return None

    def finish(
        self, scores: dict[str, float | None], stopped_by: str | None, results: dict[str, Any]
    ) -> dict[str, Any]:
        """Write the summary, and return it."""
        counter, cpu_s = self._counter, sum(distributed.gather(self._clock.cpu_s))
        summary = {
            **scores,
            "env_steps": counter.steps,
            "updates": counter.updates,
            "stopped_by": stopped_by if counter.has_budget else None,
            "steps_per_s": self._clock.steps_per_s,
            "wall_s": self._clock.wall_s,
            "cpu_s": None if math.isnan(cpu_s) else cpu_s,
            "compiled": self._parts.learner.compiled,
            "processes": counter.processes,
            "data_digest": self._parts.data_digest,
            **results,
            "versions": rows.library_versions(),
        }
        self._recorder.finish(summary)
        return summary
