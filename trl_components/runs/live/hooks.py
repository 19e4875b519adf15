"""Calling a run's periodic hooks, so that it can stop between any two and go on later."""

import contextlib
from collections.abc import Callable

from trl_components.collectors import GymCollector
from trl_components.errors import InputError, RunError
from trl_components.process import distributed
from trl_components.process.signals import WATCH, Abandoned
from trl_components.runs.files import rows
from trl_components.runs.live.clock import Clock
from trl_components.runs.live.counter import Counter
from trl_components.runs.live.hook_changes import HookChanges
from trl_components.runs.live.parts import Parts
from trl_components.runs.live.scoring import Scoring

Call = Callable[[], object]


class Hooks:
    """Those that play the policy come first: control rollouts, then evaluation.

    They leave no trace until they end, so a signal may cut them short. If the environment is a
    single instance, they wait for its episode to end.
    """

    def __init__(
        self, counter: Counter, clock: Clock, changes: HookChanges, eval_every: int
    ) -> None:
        self._changes = changes
        self._counter, self._clock, self._eval_every = counter, clock, eval_every
        self._added: list[tuple[int, Call]] = []
        self.has_failed = False
        """Whether the latest hook raised in any process. If so, it raised in all."""

    def add(self, period: int, hook: Call) -> None:
        if period < 0:
            raise InputError(f"A hook's period cannot be negative, and this one's is {period}.")
        self._added.append((period, hook))

    def follow(self, parts: Parts, scoring: Scoring) -> None:
        """Take a stage's parts."""
        self._learner, self._scoring, collector = parts.learner, scoring, parts.collector
        self._playing: list[tuple[int, Call]] = [
            (parts.control.every if parts.control else 0, scoring.play_control),
            (self._eval_every, scoring.evaluate),
        ]
        self._takes_turns = isinstance(collector, GymCollector) and collector.take_turns(self._turn)

    def call_due(self) -> bool:
        """Call those that this round still owes. Returns False if a signal cut one short."""
        position, hooks = self._counter.position, [*self._playing, *self._added]
        if position.hooks_called is None and self._counter.has_moved:
            self._changes.clear()
        # Hooks that are not due count too, since a resumed run may have other periods.
        for number in range(position.hooks_called or 0, len(hooks)):
            (period, hook), plays = hooks[number], number < len(self._playing)
            if not self._counter.passed(period):
                continue
            position.hooks_called = number
            if plays and self._takes_turns:
                position.waiting += [] if number in position.waiting else [number]
            elif not self._call(hook, plays):
                return False
        position.hooks_called = None
        return True

    def _turn(self) -> None:
        """The single instance is between two episodes, so the hooks that play it can have it."""
        waiting = self._counter.position.waiting
        with self._changes.undone() if waiting else contextlib.nullcontext():
            while waiting and self._call(self._playing[waiting[0]][1], plays=True):
                del waiting[0]

    def _call(self, hook: Call, plays: bool) -> bool:
        self._learner.check_finite()
        failure = None
        try:
            with self._clock.paused(), WATCH.abandonable() if plays else self._changes.watching():
                measured = rows.from_hook(hook())
        except Abandoned:
            return False
        except (Exception, SystemExit) as error:
            failure = error
        (self.has_failed,) = distributed.anywhere(failure is not None)
        if self.has_failed:
            raise failure or RunError("A hook failed in another process.")
        if not self._changes.is_complete:
            self._scoring.forget()
        self._counter.position.measured.update(measured)
        self._counter.position.latest.update(measured)
        return True
