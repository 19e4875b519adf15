"""Compiling a function that computes losses and their gradients, as one graph."""

import contextlib
import os
import shutil
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from trl_components.graphs import products

T = TypeVar("T")

_OPTIONS: dict[str, Any] = {
    # Draw from torch's own generator, so that compiled and eager updates see the same noise.
    "fallback_random": True,
    # These would undo `_draw_first`.
    "reorder_for_locality": False,
    "reorder_for_peak_memory": False,
    # Graphs are kept by the shapes of their inputs, so these checks would repeat it.
    "size_asserts": False,
}
_CPU_OPTIONS: dict[str, Any] = {
    # Moving images to channels-last costs more than the convolutions gain.
    "layout_optimization": False,
    # Call the kernels from C++ and not from Python. We have tested that on Linux only.
    "cpp_wrapper": sys.platform == "linux",
}
_READ_ONLY_A_LAYOUT = (torch.ops.aten.rand_like.default, torch.ops.aten.randn_like.default)


def missing_compiler(device: torch.device) -> str | None:
    """Why torch cannot compile for `device` on this machine, or None if it can."""
    default = {"win32": "cl", "darwin": "clang++"}.get(sys.platform, "g++")
    compiler = os.environ.get("CXX", default)
    if shutil.which(compiler) is None:
        return f"no C++ compiler was found (looked for {compiler!r}; CXX names another)"
    if device.type not in ("cpu", "cuda"):
        return f"compilation does not support the {device.type} device"
    return None


def summary_of(error: Exception) -> str:
    """The compiler's errors run to pages."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


def compile_step(
    step: Callable[[list[Tensor]], T],
    inputs: list[Tensor],
    state: Sequence[Tensor],
    threads: int | None = None,
) -> Callable[[list[Tensor]], T]:
    """Trace `step` and compile the trace. Neither `state` nor the random state is changed.

    Tracing with `make_fx` records tensor operations alone, so any Python in a loss will do, but
    its Python values are frozen. Tensors that `step` closes over become inputs of the graph, so
    changes made to them in place are seen. `step` may return any nesting of tensors.
    """
    from torch.fx.experimental.proxy_tensor import make_fx

    device, threads = inputs[0].device, threads or torch.get_num_threads()
    saved = [tensor.detach().clone() for tensor in state]
    inputs = [tensor.clone() for tensor in inputs]  # `step` may change them in place.
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            # Losses build some parts on first use, which must not be traced.
            nesting = pytree.tree_structure(step(inputs))
            graph = make_fx(lambda tensors: pytree.tree_leaves(step(tensors)))(inputs)
    finally:
        with torch.no_grad():
            for tensor, value in zip(state, saved, strict=True):
                tensor.copy_(value)
    graph.graph.eliminate_dead_code()
    _draw_first(graph.graph)
    gains = device.type == "cpu" and products.gains_by_onednn(graph.graph)
    multiplying = products.by_onednn if gains else contextlib.nullcontext
    graph, captured = _lift_captured_tensors(graph)
    on_cpu = _CPU_OPTIONS | {"cpp.threads": threads}
    with torch.no_grad():
        # Unlike `torch._inductor.compile`, this finds a cached graph without tracing it again.
        compiled = torch._inductor.standalone_compile(
            graph,
            [*inputs, *captured],
            dynamic_shapes="from_example_inputs",
            options={"config_patches": _OPTIONS | (on_cpu if device.type == "cpu" else {})},
        )

    def call(tensors: list[Tensor]) -> T:
        with multiplying():
            return nesting.unflatten(compiled(*tensors, *captured))

    return call


def _draw_first(graph: torch.fx.Graph) -> None:
    """Move random draws to the front, up to the first that reads a tensor's values.

    torch 2.11 makes each draw when its numbers are first needed, and so may swap two.
    """
    place = graph.find_nodes(op="placeholder")[-1]
    for node in list(graph.nodes):
        if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
            continue
        if node.target in _READ_ONLY_A_LAYOUT:
            drawn = node.meta["val"]
            layout = (drawn.shape, drawn.stride()), {"dtype": drawn.dtype, "device": drawn.device}
            with graph.inserting_after(place):
                place = graph.call_function(torch.ops.aten.empty_strided.default, *layout)
            node.update_arg(0, place)
        elif node.all_input_nodes:
            return
        place.append(node)
        place = node


def _lift_captured_tensors(traced: Any) -> tuple[torch.fx.GraphModule, list[Tensor]]:
    """Rewrite a trace to take the tensors that it holds as further arguments."""
    graph = torch.fx.Graph()
    nodes = list(traced.graph.nodes)
    renamed = {node: graph.placeholder(node.name) for node in nodes if node.op == "placeholder"}
    lifted: dict[tuple, torch.fx.Node] = {}
    captured: list[Tensor] = []
    for node in nodes:
        if node.op == "get_attr":
            tensor = getattr(traced, node.target)
            # `.data` and `.detach()` give one parameter several Python objects.
            identity = (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)
            if identity not in lifted:
                lifted[identity] = graph.placeholder(f"captured_{len(captured)}")
                captured.append(tensor.detach())
            renamed[node] = lifted[identity]
    for node in nodes:
        if node.op == "output":
            outputs = torch.fx.map_arg(node.args[0], renamed.__getitem__)
            graph.output(tuple(outputs))
        elif node not in renamed:
            renamed[node] = graph.node_copy(node, renamed.__getitem__)
            renamed[node].meta = {}
    return torch.fx.GraphModule(torch.nn.Module(), graph), captured
