"""Compiling a function that computes losses and their gradients, as one graph."""

import contextlib
import itertools
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils import _pytree as pytree

from trl_components.training.products import split_products
from trl_components.training.threads import THREADS

T = TypeVar("T")

_OPTIONS: dict[str, Any] = {
    # Draw from torch's own generator, so that compiled and eager updates see the same noise.
    "fallback_random": True,
    # The Learner keys its graphs by the shapes of their inputs, so these checks would repeat it.
    "size_asserts": False,
}
_CPU_OPTIONS: dict[str, Any] = {
    # Moving images to channels-last costs more than the convolutions gain.
    "layout_optimization": False,
    # Call the kernels from C++ and not from Python. We have tested that on Linux only.
    "cpp_wrapper": sys.platform == "linux",
}


@torch.library.custom_op("trl_components::embedding_backward", mutates_args=())
def _embedding_backward(grad: Tensor, ids: Tensor, rows: int, padding: int, scale: bool) -> Tensor:
    """Hidden from the compiler, whose version adds from several threads in no fixed order."""
    return torch.ops.aten.embedding_dense_backward(grad, ids, rows, padding, scale)


@_embedding_backward.register_fake
def _(grad: Tensor, ids: Tensor, rows: int, padding: int, scale: bool) -> Tensor:
    return grad.new_empty(rows, grad.shape[-1])


def missing_compiler(device: torch.device) -> str | None:
    """Why torch cannot compile for `device` on this machine, or None if it can."""
    default = {"win32": "cl", "darwin": "clang++"}.get(sys.platform, "g++")
    compiler = os.environ.get("CXX", default)
    if shutil.which(compiler) is None:
        return f"no C++ compiler was found (looked for {compiler!r}; CXX names another)"
    if device.type not in ("cpu", "cuda"):
        return f"compilation does not support the {device.type} device"
    return None


def compile_step(
    step: Callable[[list[Tensor]], T], inputs: list[Tensor], state: Sequence[Tensor]
) -> Callable[[list[Tensor]], T]:
    """Trace `step` and compile the trace. Neither `state` nor the random state is changed.

    Tracing with `make_fx` records tensor operations alone, so any Python in a loss will do, but
    its Python values are frozen. Tensors that `step` closes over become inputs of the graph, so
    changes made to them in place are seen. `step` may return any nesting of tensors.
    """
    from torch.fx.experimental.proxy_tensor import make_fx

    device = inputs[0].device
    saved = [tensor.detach().clone() for tensor in state]
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            # Losses build some parts on first use, which must not be traced.
            nesting = pytree.tree_structure(step(inputs))
            graph = make_fx(lambda tensors: pytree.tree_leaves(step(tensors)))(inputs)
    finally:
        with torch.no_grad():
            for tensor, value in zip(state, saved, strict=True):
                tensor.copy_(value)
    if device.type == "cpu":
        split_products(graph, THREADS.most)
    graph, captured = _lift_captured_tensors(graph)
    # Kernels are made for a number of threads, so that has to be in the key of torch's cache.
    on_cpu = _CPU_OPTIONS | {"cpp.threads": THREADS.most}
    on_cpu["cpp.dynamic_threads"] = THREADS.adapts and THREADS.most > 1
    with torch.no_grad():
        # Unlike `torch._inductor.compile`, this finds a cached graph without tracing it again.
        compiled = torch._inductor.standalone_compile(
            graph,
            [*inputs, *captured],
            dynamic_shapes="from_example_inputs",
            options={"config_patches": _OPTIONS | (on_cpu if device.type == "cpu" else {})},
        )

    def run(tensors: list[Tensor]) -> T:
        with torch.no_grad():
            return nesting.unflatten(compiled(*tensors, *captured))

    return run


def _lift_captured_tensors(traced: Any) -> tuple[torch.fx.GraphModule, list[Tensor]]:
    """Rewrite a trace to take the tensors that it holds as further arguments."""
    traced.graph.eliminate_dead_code()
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
            if node.target is torch.ops.aten.embedding_dense_backward.default:
                renamed[node].target = torch.ops.trl_components.embedding_backward.default
    return torch.fx.GraphModule(torch.nn.Module(), graph), captured


@contextlib.contextmanager
def buffers_kept_in_place(module: nn.Module) -> Iterator[None]:
    """Undo, and refuse, any assignment to a buffer inside. A graph would go on with the old one."""
    before = [(x._buffers, name, b) for x in module.modules() for name, b in x._buffers.items()]
    try:
        yield
    finally:
        replaced = [(store, name, old) for store, name, old in before if store[name] is not old]
        for store, name, old in replaced:
            store[name] = old
    if replaced:
        raise ValueError(f"the loss replaces its buffer {replaced[0][1]!r}; use copy_() on it")


class TensorCensus:
    """Tells when a module or its optimisers hold other tensors than a graph was made with."""

    def __init__(self, module: nn.Module, optimizers: Iterable[Optimizer], buffers: bool) -> None:
        kinds = ["_modules", "_parameters", *(["_buffers"] if buffers else [])]
        stores = [vars(layer).get(kind) for layer in module.modules() for kind in kinds]
        self._views = [store.values() for store in stores if store]
        self._optimizers = list(optimizers)
        self._members = self._listed()  # Holding them keeps their ids from being used again.
        self._tensors = [x for x in self._members if isinstance(x, Tensor)]
        self._taken = self._take()

    def _listed(self) -> list[object]:
        groups = [group["params"] for each in self._optimizers for group in each.param_groups]
        return list(itertools.chain(*self._views, *groups))

    def _take(self) -> list[int]:
        return [*map(id, self._listed()), *map(Tensor.data_ptr, self._tensors)]

    @property
    def has_changed(self) -> bool:
        return self._take() != self._taken
