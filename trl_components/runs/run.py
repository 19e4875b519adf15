"""The `Run`: a counter of steps and updates, and the hooks that it calls."""

import contextlib
import dataclasses
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import TracebackType
from typing import Any, Literal, Self

from torch import nn

from trl_components import distributed, protocols
from trl_components.collectors import Evaluation, GymCollector
from trl_components.console import forgiving_output
from trl_components.errors import InputError, Interrupted, NonFiniteError, RunError
from trl_components.modules.packnet import TaskWeights
from trl_components.runs import resuming, rows
from trl_components.runs.checkpoints import Checkpoints, Moment
from trl_components.runs.clock import Clock
from trl_components.runs.counter import Counter, Position
from trl_components.runs.folder import RunFolder
from trl_components.runs.metrics import Row
from trl_components.runs.parts import Parts, Score
from trl_components.runs.recorder import Recorder
from trl_components.signals import WATCH, Abandoned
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
        self._clock = Clock()
        length = stages * (schedule.total_steps + schedule.offline_updates)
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
        self._sound_at: tuple[Moment | None, bool] = (None, False)
        """The latest moment that can be saved, and whether all processes are known to be at it."""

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
        self._exits.enter_context(forgiving_output())
        self._exits.enter_context(WATCH.watching())
        self._exits.callback(self._recorder.close)
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        with self._exits:
            if self._is_tracking:
                self._exits.callback(self._parts.shutdown)
            if isinstance(error, Exception) and not isinstance(error, Interrupted):
                self._save_after(error)
            elif error is None and WATCH.requested:  # A sweep must not go on to its next run.
                WATCH.stop(f"{self.path} had already ended.")
        if isinstance(error, NonFiniteError) and self._is_tracking:
            try:
                self._parts.learner.check_finite()  # A bad loss causes bad actions.
            except NonFiniteUpdate as cause:
                frames = self._schedule.frames_at(cause.update)
                step = self._position.earlier_steps + frames * self._processes
                error = NonFiniteError(f"{str(cause).rstrip('.')}, after step {step:,}.")
            raise NonFiniteError(f"{error} {self._checkpoints.describe()}") from None

    def _save_after(self, error: Exception) -> None:
        """The state is sound if no step or update was counted since it was last known to be."""
        moment, in_step = self._sound_at
        is_sound = self._is_tracking and moment == self._moment != (0, 0)
        if is_sound and (in_step or self._processes == 1) and not self._folder.is_lost:
            # Among other things, this fails if a loss was not finite.
            with contextlib.suppress(Exception):
                self._save()
                if not isinstance(error, NonFiniteError):
                    error.add_note(f"Saved at step {self.steps:,}. Resume {self.path} to go on.")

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
        if self._position.hooks_called is not None:  # It resumes among a round's hooks.
            self.report()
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
            self._recorder.open(self._config, state, self._progress)
        if stored is not None:
            resuming.restore_process_state(stored["process"])
        self._saved_at = self._moment if stored is not None else None
        self._scored: tuple[tuple[int, int] | None, Row] = (None, {})
        self._timed = (self.steps, learner.compile_seconds)
        self._check_conditions()
        if stored is not None and self._stopped_by and self._has_budget:
            message = f"{self._stopped_by} is reached already, so this stage trains no further."
            warnings.warn(f"{message} Change it to go on.", stacklevel=2)
        if self._position.hooks_called is None:
            self._save_before_a_short_round()
        self._sound_at = self._moment, False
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
        self._recorder.advance(self._progress)
        self._sound_at = self._moment, False
        if self.round_is_whole:
            self._call_hooks()
        if self._check_conditions():
            self._stop()

    def _check_folder(self) -> None:
        if self._folder.is_lost:
            raise RunError(f"{self.path} was deleted or moved, so this run stops.")

    def _stop(self) -> None:
        self._save()
        WATCH.stop(f"saved at step {self.steps:,}. Resume {self.path} to go on.")

    def _call_hooks(self) -> None:
        control, position = self._parts.control, self._position
        hooks = [(control.every, Run._play_control), *self._hooks] if control else self._hooks
        due, last = ([x for n, x in each if self.passed(n)] for each in (hooks, self._last_hooks))
        for number in range(position.hooks_called or 0, len(due)):
            position.hooks_called, hook = number, due[number]
            if self._takes_turns and hook in _PLAYING.values():
                position.waiting.append(hook.__name__)
                continue
            while not self._call(hook):
                self._stop()
            self._clock.skip()
        if position.hooks_called is not None:  # A checkpoint from among the hooks is out of date.
            position.hooks_called = self._saved_at = None
        row, self._position.measured = self._position.measured, {}
        if row or self.passed(self._log_every):
            self._log(row)
            self._clock.skip()
        self._close_round()
        for hook in last:
            hook(self)
        self._save_before_a_short_round()

    def _call(self, hook: Hook) -> bool:
        """Returns False if a signal cut the hook short, which leaves no trace."""
        self._parts.learner.check_finite()
        is_playing, failure = hook in _PLAYING.values(), None
        try:
            with WATCH.abandonable() if is_playing else contextlib.nullcontext():
                measured = rows.from_hook(hook(self))
        except Abandoned:
            return False
        except Exception as error:
            failure = error
        if distributed.anywhere(failure is not None)[0]:
            self._sound_at = self._sound_at[0], True
            raise failure or RunError("A hook failed in another process.")
        if not is_playing:  # It may have changed the policy.
            self._scored = (None, {})
        self._position.measured.update(measured)
        self._position.latest.update(measured)
        return True

    def _turn(self) -> None:
        """The single instance is between two episodes, so the hooks that play it can have it."""
        waiting = self._position.waiting = list(dict.fromkeys(self._position.waiting))
        with self._clock.paused():
            while waiting and self._call(_PLAYING[waiting[0]]):
                del waiting[0]

    def _check_conditions(self) -> bool:
        """Note why the run is to stop, if it is. Returns whether a signal came to any process."""
        mine = [bool(condition(self)) for condition, _ in self._conditions]
        signalled, *met = distributed.anywhere(WATCH.requested, *mine)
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
        if (control := self._parts.control) is not None:
            self.record(control_return=control.rollout(now := self.steps or self.updates))
            if control.best_step == now:
                self._position.best_reward_factor = self._parts.reward_factor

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
        self._check_folder()
        row: Row = {"env_steps": self.steps, "updates": self.updates, **measured}
        row.update(rows.training_row(self._parts.pop_episodes()))
        row.update({**self._parts.learner.metrics(), **self._position.recorded})
        self._position.recorded = {}
        self._position.latest.update(row)
        self._recorder.add({**row, "wall_s": round(self._clock.wall_s, 2)}, self._progress)

    def _take_snapshot(self) -> None:
        if self._recorder.is_open:
            self._check_folder()
            self._folder.snapshots.mkdir(exist_ok=True)
            step = self.steps if self._schedule.total_steps else self.updates
            self._parts.save_policy(self._folder.snapshot(step))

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
        self._check_folder()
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

    def _write_results(self, reward_factor: float | None = None) -> None:
        self._check_folder()
        if self._recorder.is_open:
            self._parts.save_policy(self._folder.policy, reward_factor)
            self._recorder.draw()

    def finish(self, **results: Any) -> dict[str, Any]:
        """Save, evaluate once more and write the summary, with any further `results`."""
        # The checkpoint comes first, so that an extended run knows nothing of this ending.
        self._save(with_policy=False)
        self._sound_at, self._has_last_row = (None, False), False
        while True:
            with contextlib.suppress(Abandoned), WATCH.abandonable():
                results = {**self._last_scores(), **results}
                break
            WATCH.stop(f"saved at step {self.steps:,}. Resume {self.path} to finish it.")
        cpu_s = sum(distributed.gather(self._clock.cpu_s))
        summary = {
            "eval_return": None,
            "eval_success": None,
            **self._scored[1],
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

    def _last_scores(self) -> dict[str, Any]:
        """Score the last policy, and then the best one if that is to be returned."""
        control, now, factor = self._parts.control, self.steps or self.updates, None
        try:
            if not self._has_last_row:
                self._log(self._evaluate())
                self._has_last_row = True
            if control is not None:
                control.finish(now)
                self._scored = (None, {})
                if control.keep_best and control.best_step != now:
                    factor = self._position.best_reward_factor
        finally:
            self._write_results(factor)
        self._score()
        return (
            {}
            if control is None
            else {"control_steps": control.steps, "best_step": control.best_step}
        )


_PLAYING: dict[str, Hook] = {hook.__name__: hook for hook in (Run._play_control, Run._evaluate)}
