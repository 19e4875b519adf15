"""What has to be the same when a run continues, beyond the state of its parts."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torchrl.checkpoint import GlobalRNGState

from trl_components.errors import InputError
from trl_components.process.threads import THREADS
from trl_components.runs.files.folder import flatten


def check_settings(stored: dict[str, Any], given: dict[str, Any], free: Sequence[str]) -> None:
    """Refuse a change to any setting but those named, or under a group named, in `free`."""
    before, now = flatten(stored), flatten(given)
    for name in {**before, **now}:
        is_free = any(f"{name}.".startswith(f"{prefix}.") for prefix in free)
        if not is_free and before.get(name) != now.get(name):
            raise InputError(
                f"{name} cannot change when a run resumes: it was {before.get(name)!r}, and is "
                f"now {now.get(name)!r}. These can: {', '.join(free) or 'none'}."
            )


def process_state() -> dict[str, Any]:
    return {"random": GlobalRNGState().state_dict(), "threads": torch.get_num_threads()}


def restore_process_state(state: dict[str, Any]) -> None:
    THREADS.resume(state["threads"])
    if state["threads"] != torch.get_num_threads():
        warnings.warn(
            f"The run used {state['threads']} threads and now has {torch.get_num_threads()}, so "
            f"sums may round differently. Set threads={state['threads']} to resume bit for bit.",
            stacklevel=2,
        )
    # GlobalRNGState refuses the state of an accelerator that this machine lacks.
    stored = state["random"]
    usable = {name: stored[name] for name in ("python", "numpy", "torch_cpu")}
    if "torch_cuda" in stored and torch.cuda.is_available():
        usable["torch_cuda"] = stored["torch_cuda"][: torch.cuda.device_count()]
    GlobalRNGState().load_state_dict(usable)
