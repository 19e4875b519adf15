"""The signals that ask a run to stop."""

import signal

# Each of these would end the process, and can be caught. Windows has only some.
_NAMES = "INT TERM HUP QUIT USR1 USR2 ALRM XCPU VTALRM PROF PWR IO BREAK"
STOP_SIGNALS = tuple(
    signal.Signals[f"SIG{x}"] for x in _NAMES.split() if hasattr(signal, f"SIG{x}")
)
