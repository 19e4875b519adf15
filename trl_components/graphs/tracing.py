"""Whether code is being traced."""

import contextlib
import contextvars
from collections.abc import Iterator

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode

_AS_IF_TRACING = contextvars.ContextVar("as_if_tracing", default=False)


def is_tracing() -> bool:
    """Whether operations are being recorded, so that no value may be read."""
    is_recorded = torch.compiler.is_compiling() or torch.jit.is_tracing()
    return is_recorded or get_proxy_mode() is not None or _AS_IF_TRACING.get()


@contextlib.contextmanager
def as_if_tracing() -> Iterator[None]:
    """Inside, networks take the path that they take in a trace."""
    token = _AS_IF_TRACING.set(True)
    try:
        yield
    finally:
        _AS_IF_TRACING.reset(token)
