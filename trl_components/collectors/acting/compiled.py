"""A policy's exploring step, compiled."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor, nn

from trl_components.collectors.acting.calling import Call
from trl_components.graphs import recording
from trl_components.graphs.census import TensorCensus
from trl_components.graphs.compilation import compile_step, missing_compiler, summary_of
from trl_components.graphs.guard import Changed, FirstCallDiffers, Guard, Unrepeatable
from trl_components.graphs.internals import has_hooks
from trl_components.graphs.python_values import PythonValues
from trl_components.spaces import Key


class CompiledActing:
    """A `GymCollector`'s `wrap_call`. For one observation, torch's overhead is most of the cost.

    It compiles a policy that acts on a CPU from vectors or categories, if all its code is torch's,
    TorchRL's or marked `__reads_only_attributes__`. Other code may explore in a rare branch, which
    no graph would hold. A policy that is later given a hook or other values acts as it is.

    Args:
        compile: on a CPU.
        cuda_graphs: on a CUDA device, record the step as a graph, for any kind of observation.
    """

    def __init__(
        self, policy: nn.Module, *, compile: bool = True, cuda_graphs: bool = False
    ) -> None:
        self._policy, self._layers = policy, list(policy.modules())
        self._applies = PythonValues(policy).sees_all
        self._compiles = compile and not missing_compiler(torch.device("cpu"))
        self._records = cuda_graphs
        self._census = TensorCensus(policy, (), buffers=True)
        self._compiled: Callable[[list[Tensor]], Tensor] | None = None
        self._guard: Guard | None = None
        self._workspaces = 0

    def __call__(self, call: Call) -> Call:
        if not self._applies or any(map(has_hooks, self._layers)) or self._census.has_changed:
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

        records = self._records and recording.can_record(tensors[0].device)
        # Images and instructions take far longer to compile than their overhead costs.
        is_small = all(x.is_cpu and x.ndim <= 1 + x.is_floating_point() for x in tensors)
        if not (records or (self._compiles and is_small)):
            self._applies = False
            return
        try:
            if self._guard is None:
                self._guard = Guard(self._policy, step, tensors)
                state = self._guard.written
                self._compiled = (
                    recording.Recorded(step, state)
                    if records
                    else compile_step(step, tensors, state, threads=1)
                )
            else:
                self._guard.check(tensors, self._workspaces)
        except FirstCallDiffers:
            pass
        except (Changed, Unrepeatable):
            self._applies, self._compiled = False, None
        except Exception as error:
            self._applies, self._compiled = False, None
            warnings.warn(
                f"Acting without compilation, which is slower: {summary_of(error)}.", stacklevel=1
            )
