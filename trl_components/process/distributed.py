"""Agreement between the processes of a data-parallel job. With one process, all are no-ops."""

import contextlib
import datetime
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from trl_components.errors import InputError, RunError

T = TypeVar("T")


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


@contextlib.contextmanager
def joined(device: torch.device, timeout_s: float) -> Iterator[None]:
    """Join the job that torchrun started, if there is one."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or dist.is_initialized():
        yield
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, timeout=datetime.timedelta(seconds=timeout_s))
    try:
        yield
    finally:
        dist.destroy_process_group()


@contextlib.contextmanager
def _collective() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RunError(
            "Another process of this job has ended, or did not answer within the timeout. "
            f"Its own output says why. ({str(error).splitlines()[0][:200]})"
        ) from error


def average(tensors: list[Tensor]) -> list[Tensor]:
    """The mean of each tensor over the processes, by one all-reduce."""
    flat = torch.cat([tensor.reshape(-1) for tensor in tensors])
    total(flat).div_(world_size())
    parts = flat.split([tensor.numel() for tensor in tensors])
    return [
        part.view_as(old) if old.is_contiguous() else old.copy_(part.view(old.shape))
        for part, old in zip(parts, tensors, strict=True)
    ]


def total(tensor: Tensor) -> Tensor:
    """Sum over the processes, in place."""
    if world_size() > 1:
        with _collective():
            dist.all_reduce(tensor)
    return tensor


def broadcast(tensors: Iterable[Tensor]) -> None:
    """Overwrite each tensor with the first process's."""
    if world_size() > 1:
        with _collective():
            for tensor in tensors:
                dist.broadcast(tensor.detach(), src=0)


def anywhere(*flags: bool) -> list[bool]:
    """For each flag, whether any process has set it."""
    if world_size() == 1:
        return list(flags)
    return [count > 0 for count in total(torch.tensor(flags, dtype=torch.int32)).tolist()]


def gather(value: T) -> list[T]:
    """Every process's value, on every process."""
    values: list[Any] = [value] * world_size()
    if len(values) > 1:
        with _collective():
            dist.all_gather_object(values, value)
    return values


def on_first(function: Callable[[], T]) -> T:
    """Call `function` on the first process. All get its result, or an error."""
    if world_size() == 1:
        return function()
    outcome: Any = None
    if rank() == 0:
        try:
            outcome = function()
        except (InputError, RunError) as error:
            outcome = error
        except Exception as error:
            gather(RunError(f"The first process failed with {error!r}."))
            raise
    outcome = gather(outcome)[0]
    if isinstance(outcome, InputError | RunError):
        raise outcome
    return outcome
