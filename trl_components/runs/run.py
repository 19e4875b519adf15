"""The `Run`: a counter of steps and updates, and the hooks that it calls."""

import contextlib
import dataclasses
import math
import signal
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import TracebackType
from typing import Any, Literal, Self

from torch import nn
from torchrl.checkpoint import StopOnSignal

from trl_components import distributed, protocols
from trl_components.collectors import Evaluation, GymCollector
from trl_components.errors import InputError, Interrupted, NonFiniteError
from trl_components.modules.packnet import TaskWeights
from trl_components.runs import resuming, rows
from trl_components.runs.checkpoints import Checkpoints
from trl_components.runs.clock import Clock
from trl_components.runs.counter import Counter, Position
from trl_components.runs.folder import RunFolder
from trl_components.runs.metrics import Row
from trl_components.runs.parts import Parts, Score
from trl_components.runs.recorder import Recorder
from trl_components.training import ControlRollouts, Learner, Schedule
from trl_components.training.gradients import NonFiniteUpdate

Hook = Callable[["Run"], Mapping[str, float] | None]


class Run(Counter):
    """Schedules, evaluates, logs and checkpoints a loop. `assembly.open_run` also makes one.

        with Run("runs/mine", Schedule(total_steps=10_000), checkpoint_every=1_000) as run:
            run.track(policy=actor, collector=collector, learner=learner, replay=replay)
            while run.active:
                replay.extend(collector.collect(run.frames_due))
                for batch in replay.batches(run.updates_due):
                    learner.update(batch)
                run.report()
            run.finish()

    Args:
        resume: continue the run in `run_dir`, if there is one.
        config: plain values for config.yaml. A resumed run must have the same, but for those named
            in `free_settings`.
        eval_every, log_every, checkpoint_every, snapshot_every: periods, as for `every`.
        logger, project: where else to send the metrics.
        stages: how many times the schedule will be played, for the progress bar.
    """

    _parts: Parts

    def __init__(
        self,
        run_dir: str | Path,
        schedule: Schedule,
        *,
        resume: bool = False,
        config: Mapping[str, Any] | None = None,
        free_settings: Sequence[str] = (),
        eval_every: int = 0,
        log_every: int = 1_000,
        checkpoint_every: int = 0,
        keep_checkpoints: int = 2,
        snapshot_every: int = 0,
        logger: Literal["tensorboard", "wandb", "mlflow"] | None = None,
        project: str = "trl-components",
        stages: int = 1,
    ) -> None:
        super().__init__(schedule)
        self._folder, self._resume = RunFolder(run_dir), resume
        self._config, self._free = dict(config or {}), free_settings
        self._checkpoints = Checkpoints(self._folder.checkpoints, keep_checkpoints)
        self._clock, self._signals = Clock(), StopOnSignal()
        length = stages * (schedule.total_steps or schedule.offline_updates)
        self._recorder = Recorder(self._folder, length, logger=logger, project=project)
        self._exits = contextlib.ExitStack()
        self._stored: dict[str, Any] | None = None
        self._is_tracking = False
        self._hooks: list[tuple[int, Hook]] = [(eval_every, Run._evaluate)]
        # These come after any that are added, so that they store what those did.
        self._last_hooks: list[tuple[int, Hook]] = [
            (snapshot_every, Run._take_snapshot),
            (checkpoint_every, Run._save),
        ]
        self._log_every = log_every
        self._conditions: list[tuple[Callable[[Run], bool], str]] = []
        self._stopped_by: str | None = None

    def __enter__(self) -> Self:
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
                self._check_config(self._stored["config"])
                self._position = Position(**self._stored["position"])
                self._clock.load_state_dict(self._stored["clock"])
        except BaseException:
            self._exits.close()
            raise
        self._exits.enter_context(self._signals)
        self._exits.callback(self._recorder.close)
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._is_tracking:
            self._parts.shutdown()
        self._exits.close()
        if isinstance(error, NonFiniteError) and self._is_tracking:
            try:
                self._parts.learner.check_finite()  # A bad loss causes bad actions.
            except NonFiniteUpdate as cause:
                frames = self._schedule.frames_at(cause.update)
                step = self._position.earlier_steps + frames * self._processes
                error = NonFiniteError(f"{str(cause).rstrip('.')}, after step {step:,}.")
            raise NonFiniteError(f"{error} {self._checkpoints.describe()}") from None

    @property
    def path(self) -> Path:
        return self._folder.path

    @property
    def policy(self) -> nn.Module:
        """The one that is tracked, for hooks."""
        return self._parts.policy

    @property
    def active(self) -> bool:
        """Whether the loop should play another round."""
        return self._has_budget and self._stopped_by is None

    @property
    def latest(self) -> Mapping[str, float]:
        """The newest value of each metric that this stage has logged."""
        return self._position.latest

    @property
    def seconds(self) -> float:
        """The wall time of this stage, over all resumes."""
        return self._clock.wall_s - self._position.stage_start_s

    def every(self, steps: int, hook: Hook) -> None:
        """Call `hook(run)` at the end of each round that reaches a multiple of `steps`. 0 is never.

        Hooks run in the order they were added, after evaluation and before the checkpoint. Metrics
        that one returns get a row at once. Give `track` any state that a hook keeps.
        """
        if steps < 0:
            raise InputError(f"A hook's period cannot be negative, and this one's is {steps}.")
        self._hooks.append((steps, hook))

    def stop_when(self, condition: Callable[["Run"], bool], reason: str = "a condition") -> None:
        """End the stage once `condition(run)` holds, after a round or on resuming."""
        self._conditions.append((condition, reason))
        if self._is_tracking:
            self._check_conditions()

    def track(
        self,
        *,
        policy: nn.Module,
        collector: protocols.Collector | None = None,
        learner: Learner,
        control: ControlRollouts | None = None,
        score: Score | None = None,
        probe: Callable[[], Row] | None = None,
        stage: int = 0,
        task_weights: Callable[[], tuple[nn.Module, TaskWeights]] | None = None,
        **others: protocols.Stateful | None,
    ) -> None:
        """Name the parts of the loop. When the run resumes, this loads their state.

        Args:
            collector: without one, count steps with `add_steps`, or train offline.
            score: evaluates the policy. A run from settings plays their environment by default.
            probe: gives further metrics at each evaluation.
            stage: a later stage has new parts, and a new budget of steps and seconds.
            task_weights: gives a plain actor and every task's weights, to save as the policy.
            others: anything else that has `state_dict` and `load_state_dict`, such as replay.
        """
        if stage > self.stage:
            self._parts.shutdown()
            steps, updates = self._moment
            self._position = Position(stage, steps, updates, self._clock.wall_s, steps, updates)
        parts = Parts(policy, collector, learner, control, score, probe, task_weights, others)
        self._parts, is_first, self._is_tracking = parts, not self._is_tracking, True
        self._takes_turns = isinstance(collector, GymCollector) and collector.take_turns(self._turn)
        self._follow(parts.frames, lambda: learner.updates, parts.charged_steps)
        stored, self._stored = self._stored, None
        if stored is not None:
            self._load(stored["parts"])
        self._prepare(is_new=is_first and stored is None)
        if is_first and distributed.rank() == 0:
            self._write_description()
            self._folder.summary.unlink(missing_ok=True)
            state = stored and stored["recorder"]
            self._recorder.open(self._config, state, self.steps or self.updates)
        if stored is not None:
            resuming.restore_process_state(stored["process"])
        self._saved_at = self._moment if stored is not None else None
        self._scored: tuple[tuple[int, int] | None, Row] = (None, {})
        self._timed = (self.steps, learner.compile_seconds)
        self._check_conditions()
        self._save_before_a_short_round()
        self._clock.skip()

    def _check_config(self, stored: dict[str, Any]) -> None:
        resuming.check_settings(stored, self._config, self._free)

    def _prepare(self, is_new: bool) -> None:
        """The parts are known, and nothing has been written for them yet."""

    def _write_description(self) -> None:
        self._folder.write_config(self._config)

    def _load(self, states: dict[str, Any]) -> None:
        self._parts.load_state_dict(states)
        if self._frames >= self._schedule.total_frames + self._schedule.num_envs:
            done = self._frames * self._processes
            raise InputError(f"The run has made {done:,} steps already. Set total_steps to more.")

    def record(self, **metrics: float) -> None:
        """Add numbers of the recipe's own to the next row of metrics."""
        self._position.recorded.update({name: float(value) for name, value in metrics.items()})

    def report(self) -> None:
        """End a round: call the hooks that are due, and stop if a signal came."""
        self._count_time()
        self._recorder.advance(self.steps or self.updates)
        if self.round_is_whole:
            self._call_hooks()
        if self._check_conditions():
            self._save()
            name = self._signals.signal_name or "SIGTERM"
            stop = Interrupted(
                f"{name}: saved at step {self.steps:,}. Resume {self.path} to go on."
            )
            stop.exit_code = 128 + signal.Signals[name]
            raise stop

    def _call_hooks(self) -> None:
        control = self._parts.control
        hooks = [(control.every, Run._play_control), *self._hooks] if control else self._hooks
        due, last = ([x for n, x in each if self.passed(n)] for each in (hooks, self._last_hooks))
        for hook in due:
            if self._takes_turns and hook in _PLAYING.values():
                self._position.waiting.append(hook.__name__)
            else:
                self._call(hook)
                self._clock.skip()
        row, self._position.measured = self._position.measured, {}
        if row or self.passed(self._log_every):
            self._log(row)
        self._close_round()
        for hook in last:
            hook(self)
        self._save_before_a_short_round()

    def _call(self, hook: Hook) -> None:
        self._parts.learner.check_finite()
        measured = rows.from_hook(hook(self))
        self._position.measured.update(measured)
        self._position.latest.update(measured)

    def _turn(self) -> None:
        """The single instance is between two episodes, so the hooks that play it can have it."""
        waiting, self._position.waiting = self._position.waiting, []
        with self._clock.paused():
            for name in dict.fromkeys(waiting):
                self._call(_PLAYING[name])

    def _check_conditions(self) -> bool:
        """Note why the run is to stop, if it is. Returns whether a signal came to any process."""
        mine = [bool(condition(self)) for condition, _ in self._conditions]
        signalled, *met = distributed.anywhere(self._signals.requested, *mine)
        self._stopped_by = self._conditions[met.index(True)][1] if any(met) else None
        return signalled

    def _count_time(self) -> None:
        (steps, compiling), learner = self._timed, self._parts.learner
        self._timed = (self.steps, learner.compile_seconds)
        first_frame = (steps - self._position.earlier_steps) // self._processes
        if self.steps > steps and first_frame >= self._schedule.warmup_frames:
            self._clock.count(self.steps - steps, learner.compile_seconds - compiling)
        else:
            self._clock.skip()

    def _play_control(self) -> None:
        if self._parts.control is not None:
            self.record(control_return=self._parts.control.rollout(self.steps or self.updates))

    def _evaluate(self) -> Row:
        probe = self._parts.probe
        return {**self._score(), **(probe() if probe is not None else {})}

    def _score(self) -> Row:
        score, policy = self._parts.score, self._parts.policy
        if score is not None and self._scored[0] != self._moment:
            result: Evaluation = distributed.on_first(lambda: score(policy))
            self._scored = self._moment, rows.evaluation_row(result)
        return self._scored[1]

    def _log(self, measured: Row) -> None:
        row: Row = {"env_steps": self.steps, "updates": self.updates, **measured}
        row.update(rows.training_row(self._parts.pop_episodes()))
        row.update({**self._parts.learner.metrics(), **self._position.recorded})
        self._position.recorded = {}
        self._position.latest.update(row)
        self._recorder.add({**row, "wall_s": round(self._clock.wall_s, 2)})

    def _take_snapshot(self) -> None:
        if self._recorder.is_open:
            self._folder.snapshots.mkdir(exist_ok=True)
            self._parts.save_policy(self._folder.snapshot(self.steps or self.updates))

    def _save(self, with_policy: bool = True) -> None:
        # A round that the budget cut short is not kept: an extended run plays it again, whole.
        cut_short = not self.round_is_whole and self._saved_at and self._saved_at[1] == self.updates
        if self._saved_at != self._moment and not cut_short:
            self.save() if with_policy else self._write_checkpoint()

    def _save_before_a_short_round(self) -> None:
        if 0 < self.frames_due < self._schedule.round_frames:
            self._save()

    def save(self) -> None:
        """Write a checkpoint, the policy and the curve now."""
        self._write_checkpoint()
        self._write_results()

    def _write_checkpoint(self) -> None:
        state = {
            "config": self._config,
            "processes": self._processes,
            "position": dataclasses.asdict(self._position),
            "clock": self._clock.state_dict(),
            "recorder": self._recorder.state_dict(),
            "process": resuming.process_state(),
            "parts": self._parts.state_dict(),
        }
        self._checkpoints.save(self._moment, state)
        self._saved_at = self._moment

    def _write_results(self) -> None:
        if self._recorder.is_open:
            self._parts.save_policy(self._folder.policy)
            self._recorder.draw()

    def finish(self, **results: Any) -> dict[str, Any]:
        """Save, evaluate once more and write the summary, with any further `results`."""
        # The checkpoint comes first, so that an extended run knows nothing of this ending.
        self._save(with_policy=False)
        try:
            self._log(self._evaluate())
            if (control := self._parts.control) is not None:
                control.finish(self.steps or self.updates)
                self._scored = (None, {})
                results.update(control_steps=control.steps, best_step=control.best_step)
        finally:
            self._write_results()
        cpu_s = sum(distributed.gather(self._clock.cpu_s))
        summary = {
            "eval_return": None,
            "eval_success": None,
            **self._score(),
            "env_steps": self.steps,
            "updates": self.updates,
            "stopped_by": self._stopped_by if self._has_budget else None,
            "steps_per_s": self._clock.steps_per_s,
            "wall_s": self._clock.wall_s,
            "cpu_s": None if math.isnan(cpu_s) else cpu_s,
            "compiled": self._parts.learner.compiled,
            "processes": self._processes,
            **results,
            "versions": rows.library_versions(),
        }
        self._recorder.finish(summary)
        return summary


_PLAYING: dict[str, Hook] = {hook.__name__: hook for hook in (Run._play_control, Run._evaluate)}
