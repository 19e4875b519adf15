"""A policy's exploring step, compiled."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor, nn

from trl_components.collectors.acting.calling import Call
from trl_components.graphs.compilation import (
    TensorCensus,
    compile_step,
    missing_compiler,
    summary_of,
)
from trl_components.graphs.guard import Changed, Guard
from trl_components.modules import DeterministicActor, ObservationEncoder, SquashedGaussianActor
from trl_components.modules.description import describe_network
from trl_components.spaces import Key


class CompiledActing:
    """A `GymCollector`'s `wrap_call`. For one observation, torch's overhead is most of the cost.

    It compiles the library's own actors over vectors, on a CPU. Any other policy, and one that has
    been given other layers, a hook or another Python value, acts as it is.
    """

    def __init__(self, policy: nn.Module) -> None:
        self._policy, self._layers = policy, list(policy.modules())
        encoder = policy._modules.get("encoder")
        self._applies = (
            type(policy) in (DeterministicActor, SquashedGaussianActor)
            and type(encoder) is ObservationEncoder
            and all(entry.kind in ("vector", "category") for entry in encoder.entries)
            and not encoder.images
            and all(parameter.is_cpu for parameter in policy.parameters())
            and missing_compiler(torch.device("cpu")) is None
            and describe_network(policy) is not None
        )
        self._census = TensorCensus(policy, (), buffers=True)
        self._compiled: Callable[[list[Tensor]], Tensor] | None = None
        self._guard: Guard | None = None
        self._workspaces = 0

    def __call__(self, call: Call) -> Call:
        has_hooks = any(x._forward_hooks or x._forward_pre_hooks for x in self._layers)
        if not self._applies or has_hooks or self._census.has_changed:
            return call

        self._workspaces += 1
        is_checked = False

        def compiled(inputs: dict[Key, Tensor]) -> Tensor:
            nonlocal is_checked
            tensors = list(inputs.values())
            if not is_checked:  # Only now are the layers in the modes in which they act.
                self._prepare(call, list(inputs), tensors)
                is_checked = True
            return call(inputs) if self._compiled is None else self._compiled(tensors)

        return compiled

    def _prepare(self, call: Call, keys: list[Key], tensors: list[Tensor]) -> None:
        def step(each: list[Tensor]) -> Tensor:
            return call(dict(zip(keys, each, strict=True)))

        try:
            if self._guard is None:
                self._guard = Guard(self._policy, step, tensors)
                self._compiled = compile_step(step, tensors, self._guard.written, threads=1)
            else:
                self._guard.check(tensors, self._workspaces)
        except Changed:
            self._applies, self._compiled = False, None
        except Exception as error:
            self._applies, self._compiled = False, None
            warnings.warn(
                f"Acting without compilation, which is slower: {summary_of(error)}.", stacklevel=1
            )
