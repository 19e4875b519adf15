"""The `Run`: everything around a training loop."""

import contextlib
import dataclasses
import signal
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch import nn
from torchrl.checkpoint import StopOnSignal

from trl_components import distributed
from trl_components.collectors import Evaluation, GymCollector
from trl_components.errors import InputError, NonFiniteError, RunError
from trl_components.runs import resuming, rows
from trl_components.runs.checkpoints import Checkpoints
from trl_components.runs.clock import Clock
from trl_components.runs.folder import RunFolder
from trl_components.runs.metrics import Row
from trl_components.runs.policy import save_policy
from trl_components.runs.progress import Position, Progress
from trl_components.runs.recorder import Recorder
from trl_components.training import ControlRollouts, Learner
from trl_components.training.learner import NonFiniteUpdate
from trl_components.training.schedule import Schedule


class Interrupted(RunError):
    """A signal stopped the run, after a checkpoint."""

    exit_code = 128 + signal.SIGTERM


class Run(Progress):
    """Schedules, evaluates, logs and checkpoints a loop. `assembly.open_run` makes one.

    with open_run(cfg) as run:
        run.track(policy=actor, collector=collector, learner=learner, replay=replay)
        while run.active:
            replay.extend(collector.collect(run.frames_due))
            for batch in replay.batches(run.updates_due):
                learner.update(batch)
            run.report()
        run.finish()
    """

    def __init__(
        self,
        run_dir: str | Path,
        *,
        config: dict[str, Any],
        free_settings: Sequence[str],
        resume: bool,
        schedule: Schedule,
        score: Callable[[nn.Module], Evaluation],
        every: dict[str, int],
        keep_checkpoints: int,
        max_seconds: float | None,
        make_recorder: Callable[..., Recorder],
    ) -> None:
        super().__init__(schedule)
        self._folder, self._config, self._free = RunFolder(run_dir), config, free_settings
        self._resume, self._default_score = resume, score
        self._every, self._max_seconds, self._make_recorder = every, max_seconds, make_recorder
        self._checkpoints = Checkpoints(self._folder.checkpoints, keep_checkpoints)
        self._is_first = distributed.rank() == 0
        self._clock, self._stop = Clock(), StopOnSignal()
        self._exits = contextlib.ExitStack()
        self._parts: dict[str, Any] = {}
        self._recorder: Recorder | None = None
        self._stored: dict[str, Any] | None = None

    def __enter__(self) -> "Run":
        distributed.on_first(lambda: self._folder.claim(self._resume))
        self._exits.callback(self._folder.release)
        try:
            if self._resume:
                distributed.on_first(self._checkpoints.remove_leftovers)
                self._stored = self._checkpoints.load_newest()
            if self._stored is None and self._folder.policy.exists():
                raise InputError(
                    f"{self.path} has no checkpoint, and starting again would overwrite its "
                    "results. Choose another run_dir."
                )
            if self._stored is not None:
                resuming.check_settings(self._stored["config"], self._config, self._free)
                self._position = Position(**self._stored["position"])
                self._clock.load_state_dict(self._stored["clock"])
        except BaseException:
            self._exits.close()
            raise
        self._exits.enter_context(self._stop)
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if self._parts:
            self._collector.shutdown()
        self._exits.close()
        if isinstance(error, NonFiniteError) and self._parts:
            try:
                self._learner.check_finite()  # A bad loss comes before the bad actions it causes.
            except NonFiniteUpdate as cause:
                frames = self._schedule.frames_at(cause.update)
                step = self._position.earlier_steps + frames * self._processes
                error = NonFiniteError(f"{str(cause).rstrip('.')}, after step {step:,}.")
            raise NonFiniteError(f"{error} {self._checkpoints.describe()}") from None

    @property
    def path(self) -> Path:
        return self._folder.path

    def track(
        self,
        *,
        policy: nn.Module,
        collector: GymCollector,
        learner: Learner,
        control: ControlRollouts | None = None,
        score: Callable[[nn.Module], Evaluation] | None = None,
        probe: Callable[[], Row] | None = None,
        stage: int = 0,
        task_weights: Callable[[], tuple[nn.Module, Any]] | None = None,
        **others: Any,
    ) -> None:
        """Name the parts of the loop. When the run resumes, this loads their state.

        Args:
            score: evaluates the policy, in place of playing the configured environment.
            probe: gives further metrics at each evaluation.
            stage: a later stage has new parts, and a new budget of steps and seconds.
            task_weights: gives a plain actor and every task's weights, to save as the policy.
            others: anything else that has `state_dict` and `load_state_dict`, such as replay.
        """
        if stage > self.stage:
            self._collector.shutdown()
            start = self._clock.wall_s
            self._position = Position(stage, self.steps, self._updates, start, self.steps)
        self._to_store: Callable[[], tuple] = task_weights or (lambda: (policy, None))
        self._policy, self._collector, self._learner = policy, collector, learner
        self._control, self._score, self._probe = control, score or self._default_score, probe
        named = dict(others, policy=policy, learner=learner, collector=collector, control=control)
        self._parts = {name: part for name, part in named.items() if part is not None}
        stored, self._stored = self._stored, None
        if stored is not None:
            self._load_parts(stored["parts"])
        if self._is_first and self._recorder is None:
            self._folder.write_config(self._config)
            self._folder.summary.unlink(missing_ok=True)
            state = stored and stored["recorder"]
            self._recorder = self._make_recorder(self._folder, self._config, state, self.steps)
            self._exits.callback(self._recorder.close)
        if stored is not None:
            resuming.restore_process_state(stored["process"])
        self._saved_at = self._moment if stored is not None else None
        self._scored: tuple[Any, Row] = (None, {})
        self._timed = (self.steps, learner.compile_seconds)
        (self._out_of_time,) = distributed.anywhere(self._is_late())
        self._save_before_a_short_round()
        self._clock.skip()

    def _load_parts(self, states: dict[str, Any]) -> None:
        if states.keys() != self._parts.keys():
            raise InputError(f"The checkpoint holds {list(states)}, not {list(self._parts)}.")
        for name, part in self._parts.items():
            part.load_state_dict(states[name])
        if self._collector.frames >= self._schedule.total_frames + self._schedule.num_envs:
            done = self._collector.frames * self._processes
            raise InputError(f"The run has made {done:,} steps already. Set total_steps to more.")

    def record(self, **metrics: float) -> None:
        """Add numbers of the recipe's own to the next row of metrics."""
        self._position.recorded.update({name: float(value) for name, value in metrics.items()})

    def report(self) -> None:
        """End a round: evaluate, log and checkpoint when due, and stop if a signal came."""
        self._count_time()
        if self._recorder is not None:
            self._recorder.advance(self.steps)
        if self.round_is_whole:
            self._end_whole_round()
        signalled, self._out_of_time = distributed.anywhere(self._stop.requested, self._is_late())
        if signalled:
            self._save()
            name = self._stop.signal_name or "SIGTERM"
            stop = Interrupted(
                f"{name}: saved at step {self.steps:,}. Resume {self.path} to go on."
            )
            stop.exit_code = 128 + signal.Signals[name]
            raise stop

    def _end_whole_round(self) -> None:
        due = {name: self.passed(every) for name, every in self._every.items()}
        if self._control is not None and self.passed(self._control.every):
            self._learner.check_finite()
            self.record(control_return=self._control.rollout(self.steps))
            self._clock.skip()
        self._position.reported_steps = self.steps
        if due["eval"] or due["log"]:
            self._log(evaluate=due["eval"])
        if due["checkpoint"]:
            self._save()
        self._save_before_a_short_round()

    def _count_time(self) -> None:
        (steps, compiling), learner = self._timed, self._learner
        self._timed = (self.steps, learner.compile_seconds)
        first_frame = (steps - self._position.earlier_steps) // self._processes
        if self.steps > steps and first_frame >= self._schedule.warmup_frames:
            self._clock.count(self.steps - steps, learner.compile_seconds - compiling)
        else:
            self._clock.skip()

    def _is_late(self) -> bool:
        elapsed = self._clock.wall_s - self._position.stage_start_s
        return self._max_seconds is not None and elapsed >= self._max_seconds

    def _log(self, evaluate: bool) -> None:
        row: Row = {"env_steps": self.steps, "updates": self._updates}
        learnt = self._learner.metrics()
        if evaluate:
            row.update(self._evaluation())
            row.update(self._probe() if self._probe is not None else {})
            self._clock.skip()
        episodes = [e for part in distributed.gather(self._collector.pop_episodes()) for e in part]
        row.update(rows.training_row(episodes))
        row.update({**learnt, **self._position.recorded, "wall_s": round(self._clock.wall_s, 2)})
        self._position.recorded = {}
        if self._recorder is not None:
            self._recorder.add(row)

    def _evaluation(self) -> Row:
        if self._scored[0] != self._moment:
            result = distributed.on_first(lambda: self._score(self._policy))
            self._scored = self._moment, rows.evaluation_row(result)
        return self._scored[1]

    def _save(self) -> None:
        # A round that the budget cut short is not kept: an extended run plays it again, whole.
        cut_short = (
            not self.round_is_whole and self._saved_at and self._saved_at[1] == self._updates
        )
        if self._saved_at != self._moment and not cut_short:
            self.save()

    def _save_before_a_short_round(self) -> None:
        if 0 < self.frames_due < self._schedule.round_frames:
            self._save()

    def save(self) -> None:
        """Write a checkpoint, the policy and the curve now."""
        state = {
            "config": self._config,
            "processes": self._processes,
            "position": dataclasses.asdict(self._position),
            "clock": self._clock.state_dict(),
            "recorder": self._recorder and self._recorder.state_dict(),
            "process": resuming.process_state(),
            "parts": {name: part.state_dict() for name, part in self._parts.items()},
        }
        self._checkpoints.save(self._moment, state)
        self._saved_at = self._moment
        if self._recorder is not None:
            save_policy(self._folder.policy, *self._to_store())
            self._recorder.draw()

    def finish(self, **results: Any) -> dict[str, Any]:
        """Save, evaluate once more and write the summary, with any further `results`."""
        # The checkpoint comes first, so that an extended run knows nothing of this ending.
        self._save()
        self._log(evaluate=True)
        if (control := self._control) is not None:
            control.finish(self.steps)
            self._scored = (None, {})
            results.update(control_steps=control.steps, best_step=control.best_step)
        summary = {
            "eval_success": None,
            **self._evaluation(),
            "env_steps": self.steps,
            "updates": self._updates,
            "steps_per_s": self._clock.steps_per_s,
            "wall_s": self._clock.wall_s,
            "compiled": self._learner.compiled,
            "processes": self._processes,
            **results,
            "versions": rows.library_versions(),
        }
        if self._recorder is not None:
            save_policy(self._folder.policy, *self._to_store())
            self._recorder.draw()
            self._folder.write_summary(summary)
            self._recorder.close()
            success = summary["eval_success"]
            rate = "" if success is None else f", success {success:.0%}"
            print(f"Return {summary['eval_return']:.1f}{rate} after {self.steps:,} steps.")
            print(f"Run folder: {self.path}")
        return summary
