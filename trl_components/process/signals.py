"""Noting the signals that ask a run to stop, so that it can save first."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any

from trl_components.errors import Interrupted

# Each of these would end the process, and can be caught. Windows has only some.
_NAMES = "INT TERM HUP QUIT USR1 USR2 ALRM XCPU VTALRM PROF PWR IO BREAK"
STOP_SIGNALS = tuple(
    signal.Signals[f"SIG{x}"] for x in _NAMES.split() if hasattr(signal, f"SIG{x}")
)


class Abandoned(Interrupted):
    """Work that can be done again was left, because a signal came."""


class Watch:
    """Signals are a process's, so there is one of these: `WATCH`. Its contexts nest."""

    def __init__(self) -> None:
        self.received: list[signal.Signals] = []
        self.stop_file: Path | None = None
        """Shared by the processes of a sweep. While it exists, it counts as a signal."""
        self._previous: dict[signal.Signals, Any] = {}
        self._may_abandon = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        is_first = self.install()
        try:
            yield
        finally:
            if is_first:
                for number, handler in self._previous.items():
                    signal.signal(number, handler)
                self._previous, self.received, self.stop_file = {}, [], None

    def install(self) -> bool:
        """Returns whether it was not installed before, and is now."""
        if self._previous or threading.current_thread() is not threading.main_thread():
            return False
        for number in STOP_SIGNALS:
            # One that is ignored, as under nohup, or that is someone's timer, is left alone.
            handler = signal.getsignal(number)
            is_a_stop = number in (signal.SIGINT, signal.SIGTERM) and handler is not None
            if is_a_stop or handler == signal.SIG_DFL or _is_submitits(handler):
                self._previous[number] = signal.signal(number, self._note)
        return True

    def _note(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and signal.SIGINT in self.received:
            raise KeyboardInterrupt
        self.received.append(signal.Signals(number))
        if self.stop_file is not None:
            with contextlib.suppress(OSError):
                self.stop_file.touch()

    @property
    def requested(self) -> bool:
        return bool(self.received) or (self.stop_file is not None and self.stop_file.exists())

    @contextlib.contextmanager
    def abandonable(self) -> Iterator[None]:
        """Inside, `check` raises once a signal has come."""
        self._may_abandon = True
        try:
            yield
        finally:
            self._may_abandon = False

    def check(self) -> None:
        if self._may_abandon and self.requested:
            raise Abandoned

    def stop(self, message: str) -> None:
        """Raise `Interrupted`, now that all is saved. Under submitit, do as it would have.

        submitit requeues the job and exits at its own signal. It has a job ignore SIGTERM, which
        Slurm sends before that one, so this may also return.
        """
        if self.received and all(_is_submitits(self._previous[x]) for x in self.received):
            while self.received:
                number = self.received.pop(0)
                self._previous[number](number, None)
            return
        number = self.received[0] if self.received else signal.SIGTERM
        error = Interrupted(f"{number.name}: {message}")
        error.exit_code = 128 + number
        raise error


def _is_submitits(handler: object) -> bool:
    return getattr(handler, "__module__", "").startswith("submitit.")


WATCH = Watch()
