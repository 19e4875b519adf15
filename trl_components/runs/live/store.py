"""What a live run keeps in its folder, and reads back: checkpoints, policies and snapshots."""

import dataclasses
from typing import Any

from trl_components.errors import InputError, RunError
from trl_components.process import distributed
from trl_components.runs.files.checkpoints import Checkpoints
from trl_components.runs.files.folder import RunFolder
from trl_components.runs.files.migrations import rename_offline_snapshots
from trl_components.runs.live import resuming
from trl_components.runs.live.clock import Clock
from trl_components.runs.live.counter import Counter, Moment, Position
from trl_components.runs.live.hook_changes import HookChanges
from trl_components.runs.live.parts import Parts
from trl_components.runs.live.recorder import Recorder

State = dict[str, Any]


class Store:
    """Every process writes its checkpoint. Only the first, whose recorder is open, writes more.

    Every file holds the networks as they were trained. A checkpoint also holds what hooks then did.
    """

    def __init__(
        self,
        folder: RunFolder,
        counter: Counter,
        clock: Clock,
        recorder: Recorder,
        changes: HookChanges,
        keep: int,
    ) -> None:
        self._changes = changes
        self._folder, self._counter, self._clock, self._recorder = folder, counter, clock, recorder
        self.checkpoints = Checkpoints(folder.checkpoints, keep)
        self._saved_at: Moment | None = None

    def open(self, resume: bool) -> State | None:
        """The checkpoint to go on from, if there is one. The counter and the clock take it."""
        stored = None
        if resume:
            distributed.on_first(self.checkpoints.remove_leftovers)
            stored = self.checkpoints.load_newest()
        if stored is not None:
            self._counter.position = Position(**stored["position"])
            self._clock.load_state_dict(stored["clock"])
            if not self._counter.steps:
                distributed.on_first(lambda: rename_offline_snapshots(self._folder))
            if "hook_changes" in stored:
                self._changes.load_state_dict(stored["hook_changes"])
        elif self._folder.policy.exists():
            raise InputError(
                f"{self._folder.path} has no checkpoint, and starting again would overwrite its "
                "results. Choose another run_dir."
            )
        return stored

    def mark(self, is_saved: bool) -> None:
        """Say whether the newest checkpoint holds the run as it is now."""
        self._saved_at = self._counter.moment if is_saved else None

    @property
    def is_behind(self) -> bool:
        """A round that the budget cut short does not count: an extension plays it again, whole."""
        if self._saved_at is None:
            return True
        is_short = not self._counter.round_is_whole and self._saved_at[1] == self._counter.updates
        return self._saved_at != self._counter.moment and not is_short

    def describe(self) -> str:
        """Where the newest checkpoint stands, once there is one."""
        steps, updates = self._saved_at or self._counter.moment
        return f"at step {steps:,}" if steps or not updates else f"at update {updates:,}"

    def check_folder(self) -> None:
        if self._folder.is_lost:
            raise RunError(f"{self._folder.path} was deleted or moved, so this run stops.")

    def write_checkpoint(self, parts: Parts, config: State) -> None:
        self.check_folder()
        with self._changes.undone():
            self.checkpoints.save(self._counter.moment, self._state(parts, config))
        self.mark(is_saved=True)

    def _state(self, parts: Parts, config: State) -> State:
        return {
            "config": config,
            "processes": self._counter.processes,
            "position": dataclasses.asdict(self._counter.position),
            "clock": self._clock.state_dict(),
            "recorder": self._recorder.state_dict(),
            "process": resuming.process_state(),
            "parts": parts.state_dict(),
            "hook_changes": self._changes.state_dict(),
        }

    def write_results(self, parts: Parts, reward_factor: float | None = None) -> None:
        """The policy and the curve."""
        self.check_folder()
        if self._recorder.is_open:
            with self._changes.undone():
                parts.save_policy(self._folder.policy, reward_factor)
            self._recorder.draw()

    def write_snapshot(self, parts: Parts) -> None:
        counter = self._counter
        if self._recorder.is_open:
            self.check_folder()
            self._folder.snapshots.mkdir(exist_ok=True)
            at = (counter.steps, "step") if counter.steps else (counter.updates, "update")
            with self._changes.undone():
                parts.save_policy(self._folder.snapshot(*at))
