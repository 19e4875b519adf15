"""The `Run`: what a training loop sees, and the order in which things happen around it."""

import contextlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import TracebackType
from typing import Any, Literal, Self

from torch import nn

from trl_components import protocols
from trl_components.errors import Interrupted, NonFiniteError
from trl_components.modules.packnet import TaskWeights
from trl_components.process import distributed
from trl_components.process.console import forgiving_output
from trl_components.process.signals import WATCH
from trl_components.runs.files import rows
from trl_components.runs.files.folder import RunFolder
from trl_components.runs.files.metrics import Row
from trl_components.runs.files.trees import check_storable
from trl_components.runs.live import resuming
from trl_components.runs.live.clock import Clock
from trl_components.runs.live.control import ControlRollouts
from trl_components.runs.live.counter import Counter, Moment
from trl_components.runs.live.hook_changes import HookChanges
from trl_components.runs.live.hooks import Hooks
from trl_components.runs.live.parts import Parts, Score
from trl_components.runs.live.recorder import Recorder
from trl_components.runs.live.reporting import Reporter
from trl_components.runs.live.store import Store
from trl_components.training import Learner, Schedule
from trl_components.training.gradients import NonFiniteUpdate

Hook = Callable[["Run"], Mapping[str, float] | None]


class Run:
    """Schedules, evaluates, logs and checkpoints a loop. `assembly.open_run` also makes one.

        with Run("runs/mine", Schedule(total_steps=10_000), checkpoint_every=1_000) as run:
            run.track(policy=actor, collector=collector, learner=learner, replay=replay)
            while run.active:
                replay.extend(collector.collect(run.frames_due))
                learner.train(replay, run.updates_due)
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
        self._folder, self._resume = RunFolder(run_dir), resume
        self._config, self._free = dict(config or {}), free_settings
        self._log_every, self._checkpoint_every = log_every, checkpoint_every
        self._snapshot_every = snapshot_every
        counter, clock = self._counter, self._clock = Counter(schedule), Clock()
        length = stages * (schedule.total_steps + schedule.offline_updates)
        self._recorder = Recorder(self._folder, length, logger=logger, project=project)
        changes = self._changes = HookChanges(counter)
        self._store = Store(self._folder, counter, clock, self._recorder, changes, keep_checkpoints)
        self._hooks = Hooks(counter, clock, changes, eval_every)
        self._stored: dict[str, Any] | None = None
        self._is_tracking = False
        self._conditions: list[tuple[Callable[[Run], bool], str]] = []
        self._stopped_by: str | None = None
        self._sound_at: Moment | None = None
        """The latest moment that can be saved."""

    def __enter__(self) -> Self:
        distributed.on_first(lambda: self._folder.claim(self._resume))
        with contextlib.ExitStack() as exits:
            exits.callback(self._folder.release)
            self._stored = self._store.open(self._resume)
            if self._stored is not None:
                self._check_config(self._stored["config"])
            exits.enter_context(forgiving_output())
            exits.enter_context(WATCH.watching())
            exits.callback(self._recorder.close)
            self._exits = exits.pop_all()
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        with self._exits:
            if self._is_tracking:
                self._exits.callback(self._parts.shutdown)
            if error is None and WATCH.requested:  # A sweep must not go on to its next run.
                WATCH.stop(f"{self.path} had already ended.")
            elif error is not None and self._is_sound_after(error):
                # Among other things, this fails if a loss was not finite.
                with contextlib.suppress(Exception):
                    self._catch_up()
                    if not isinstance(error, NonFiniteError):
                        error.add_note(f"Saved {self._store.describe()}. {self._advice}")
        if isinstance(error, NonFiniteError) and self._is_tracking:
            try:
                self._parts.learner.check_finite()  # A bad loss causes bad actions.
            except NonFiniteUpdate as cause:
                step = self._counter.step_of(cause.update)
                error = NonFiniteError(f"{str(cause).rstrip('.')}, after step {step:,}.")
            raise NonFiniteError(f"{error} {self._store.checkpoints.describe()}") from None

    def _is_sound_after(self, error: BaseException) -> bool:
        """It is if no step or update was counted since it was last known to be.

        Processes save together, and only a hook's failure is known to have reached them all.
        """
        if isinstance(error, Interrupted) or not self._sound_at == self._counter.moment != (0, 0):
            return False
        is_in_hook = self._hooks.has_failed and self._counter.position.hooks_called is not None
        return is_in_hook or (isinstance(error, Exception) and self._counter.processes == 1)

    @property
    def _advice(self) -> str:
        return f"Resume {self.path} to go on."

    @property
    def path(self) -> Path:
        return self._folder.path

    @property
    def policy(self) -> nn.Module:
        """The one that is tracked, for hooks."""
        return self._parts.policy

    @property
    def stage(self) -> int:
        """The stage that was last tracked. When a run resumes, the one to start with."""
        return self._counter.position.stage

    @property
    def steps(self) -> int:
        """Environment steps so far, over all processes and stages."""
        return self._counter.steps

    @property
    def updates(self) -> int:
        """Updates so far, over all stages."""
        return self._counter.updates

    @property
    def frames_due(self) -> int:
        """How many steps to collect in this round."""
        return self._counter.frames_due

    @property
    def updates_due(self) -> int:
        """How many updates to make, for the steps collected so far."""
        return self._counter.updates_due

    @property
    def round_is_whole(self) -> bool:
        """False only where the budget cut a round short. Such a round has no updates."""
        return self._counter.round_is_whole

    @property
    def active(self) -> bool:
        """Whether the loop should play another round. If not, the networks are as trained."""
        if self._counter.position.hooks_called is not None:  # It resumes among a round's hooks.
            self.report()
        if self._counter.has_budget and self._stopped_by is None:
            self._changes.redo()
            return True
        self._changes.undo()
        return False

    @property
    def latest(self) -> Mapping[str, float]:
        """The newest value of each metric that this stage has logged."""
        return self._counter.position.latest

    @property
    def seconds(self) -> float:
        """The wall time of this stage, over all resumes."""
        return self._clock.wall_s - self._counter.position.stage_start_s

    def add_steps(self, count: int) -> None:
        """Count environment steps that no tracked collector counts."""
        self._counter.position.own_frames += count

    def passed(self, every: int) -> bool:
        """Whether this round is whole, and reached a multiple of `every` steps. 0 is never.

        Before the first environment step, `every` counts updates.
        """
        return self._counter.passed(every)

    def every(self, steps: int, hook: Hook) -> None:
        """Call `hook(run)` at the end of each round that reaches a multiple of `steps`. 0 is never.

        Hooks run in the order they were added, after evaluation and before the checkpoint. Metrics
        that one returns get a row at once. Give `track` any state that a hook keeps.

        What a hook does to the weights is for the training that follows. It is in no result or
        saved policy until another round has been played.
        """
        self._hooks.add(steps, lambda: hook(self))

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
        counter = self._counter
        if is_next := stage > self.stage:
            self._parts.shutdown()
            counter.start_stage(stage, self._clock.wall_s)
        self._sound_at = None
        parts = Parts(policy, collector, learner, control, score, probe, task_weights, others)
        self._parts, is_first, self._is_tracking = parts, not self._is_tracking, True
        counter.follow(parts.frames, lambda: learner.updates, parts.charged_steps)
        stored, self._stored = self._stored, None
        if stored is not None:
            parts.load_state_dict(stored["parts"])
            counter.check_budget()
        self._changes.follow(policy, learner.loss)
        self._changes.redo()
        if is_next:
            self._changes.clear()
        self._prepare(is_new=is_first and stored is None)
        if stored is None:
            check_storable("the settings", self._config)
            parts.check_storable()
        if is_first and distributed.rank() == 0:
            self._write_description()
            self._folder.summary.unlink(missing_ok=True)
            self._recorder.open(self._config, stored and stored["recorder"], counter)
        if stored is not None:
            resuming.restore_process_state(stored["process"])
        self._store.mark(is_saved=stored is not None)
        self._reporter = Reporter(parts, counter, self._clock, self._recorder, self._store)
        self._hooks.follow(parts, self._reporter.scoring)
        self._check_conditions()
        if stored is not None and self._stopped_by and counter.has_budget:
            message = f"{self._stopped_by} is reached already, so this stage trains no further."
            warnings.warn(f"{message} Change it to go on.", stacklevel=2)
        if counter.position.hooks_called is None and counter.next_round_is_short:
            self._catch_up()
        self._sound_at = counter.moment
        self._clock.skip()

    def _check_config(self, stored: dict[str, Any]) -> None:
        resuming.check_settings(stored, self._config, self._free)

    def _prepare(self, is_new: bool) -> None:
        """The parts are known, and nothing has been written for them yet."""

    def _write_description(self) -> None:
        self._folder.write_config(self._config)

    def record(self, **metrics: float) -> None:
        """Add numbers of the recipe's own to the next row of metrics."""
        self._counter.position.recorded.update(rows.from_hook(metrics))

    def report(self) -> None:
        """End a round: call the hooks that are due, and stop if a signal came."""
        self._reporter.count_round()
        self._sound_at = self._counter.moment
        if self.round_is_whole:
            self._end_round()
        if self._check_conditions():
            self._stop()

    def _end_round(self) -> None:
        counter = self._counter
        while not self._hooks.call_due():
            self._stop()
        self._store.mark(is_saved=False)  # A checkpoint from among the hooks is out of date.
        row, counter.position.measured = counter.position.measured, {}
        if row or self.passed(self._log_every):
            self._reporter.log(row)
        is_snapshot, is_checkpoint = map(
            self.passed, (self._snapshot_every, self._checkpoint_every)
        )
        counter.close_round()
        if is_snapshot:
            self._store.write_snapshot(self._parts)
        if is_checkpoint or counter.next_round_is_short:
            self.save()

    def _stop(self) -> None:
        self._catch_up()
        WATCH.stop(f"saved {self._store.describe()}. {self._advice}")

    def _check_conditions(self) -> bool:
        """Note why the run is to stop, if it is. Returns whether a signal came to any process."""
        mine = [bool(condition(self)) for condition, _ in self._conditions]
        signalled, *met = distributed.anywhere(WATCH.requested, *mine)
        self._stopped_by = self._conditions[met.index(True)][1] if any(met) else None
        return signalled

    def save(self) -> None:
        """Write a checkpoint, the policy and the curve now."""
        self._store.write_checkpoint(self._parts, self._config)
        self._store.write_results(self._parts)

    def _catch_up(self) -> None:
        self._store.check_folder()
        if self._store.is_behind:
            self.save()

    def finish(self, **results: Any) -> dict[str, Any]:
        """Save, evaluate once more and write the summary, with any further `results`."""
        self._changes.undo()
        # The checkpoint comes first, so that an extended run knows nothing of this ending.
        if self._store.is_behind:
            self._store.write_checkpoint(self._parts, self._config)
        self._sound_at = None
        while (scores := self._reporter.last_scores()) is None:
            WATCH.stop(f"saved {self._store.describe()}. Resume {self.path} to finish it.")
        return self._reporter.finish(scores, self._stopped_by, results)
