"""One allocation for all the intermediate values of a small compiled graph.

With tiny tensors, allocating them one by one takes several times as long as the arithmetic.
"""

import contextlib
from collections.abc import Iterator
from unittest import mock

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

_MOST_BYTES = 1 << 20
_MOST_VALUES = 250
"""The planner recurses for each value, and at about 500 it passes Python's limit."""


def is_small(traced: torch.fx.GraphModule) -> bool:
    """Whether all that the trace computes fits in a processor's cache together."""
    computed = [
        node.meta.get("val")
        for node in traced.graph.nodes
        if node.op == "call_function" and not getattr(node.target, "is_view", True)
    ]
    return sum(x.nbytes for x in tree_leaves(computed) if isinstance(x, Tensor)) <= _MOST_BYTES


@contextlib.contextmanager
def pooled() -> Iterator[dict[str, bool]]:
    """The compiler's options. Inside, every value keeps its place in the pool to the end.

    Left alone, the planner gives one place to values that it takes to live at different times.
    It can overlook a view that is still needed (pytorch/pytorch#187678).
    """
    from torch._inductor.codegen.memory_planning import BufferGroup, LiveRange
    from torch._inductor.codegen.wrapper import AllocateLine, PythonWrapperCodegen

    usual = PythonWrapperCodegen.run_wrapper_ir_passes

    def plan_if_few(code: PythonWrapperCodegen, is_inference: bool) -> None:
        values = sum(isinstance(line, AllocateLine) for line in code.lines)
        usual(code, is_inference and values <= _MOST_VALUES)

    def keep(group: BufferGroup, timestep: int) -> None:
        group.live_range = LiveRange(0, 2**31)

    with (
        mock.patch.object(PythonWrapperCodegen, "run_wrapper_ir_passes", plan_if_few),
        mock.patch.object(BufferGroup, "update_usage", keep),
    ):
        yield {"memory_planning": True}
