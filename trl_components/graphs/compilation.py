"""Compiling a function that computes losses and their gradients, as one graph."""

import contextlib
import itertools
import operator
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils import _pytree as pytree

from trl_components.graphs import onednn, pooling
from trl_components.graphs.products import fuse_small_products, split_products, use_onednn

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
    is_pooled = device.type == "cpu" and pooling.is_small(graph)
    if device.type == "cpu":
        fuse_small_products(graph)
        if onednn.is_faster():
            use_onednn(graph)
        split_products(graph, threads)
    graph, captured = _lift_captured_tensors(graph)
    allocation = pooling.pooled() if is_pooled else contextlib.nullcontext(dict[str, bool]())
    with torch.no_grad(), allocation as allocating:
        on_cpu = _CPU_OPTIONS | {"cpp.threads": threads} | allocating
        # Unlike `torch._inductor.compile`, this finds a cached graph without tracing it again.
        compiled = torch._inductor.standalone_compile(
            graph,
            [*inputs, *captured],
            dynamic_shapes="from_example_inputs",
            options={"config_patches": _OPTIONS | (on_cpu if device.type == "cpu" else {})},
        )

    call, nest = _Shortcut(compiled, captured), _nester(nesting)
    return lambda tensors: nest(iter(call(tensors)))


def _nester(nesting: pytree.TreeSpec) -> Callable[[Iterator[Tensor]], Any]:
    """What `nesting.unflatten` does, in a fraction of the time for a dict of tensors."""
    if nesting.is_leaf():
        return next
    example = nesting.unflatten([None] * nesting.num_leaves)
    if type(example) is dict and all(value is None for value in example.values()):
        return lambda leaves: dict(zip(example, leaves, strict=False))
    if isinstance(example, tuple) and hasattr(example, "_make"):
        parts = [_nester(pytree.tree_structure(part)) for part in example]
        return lambda leaves: example._make([part(leaves) for part in parts])
    return lambda leaves: nesting.unflatten(list(itertools.islice(leaves, nesting.num_leaves)))


class _Shortcut:
    """Calls a compiled graph, and from the second time without the wrappers around its code.

    For a small graph they take as long as it does. They are left out only if the first call shows
    that they passed the inputs and the outputs on unchanged.
    """

    def __init__(self, compiled: Callable[..., list[Tensor]], captured: list[Tensor]) -> None:
        self._compiled, self._captured = compiled, captured
        self._code: Callable[[list[Tensor]], list[Tensor]] | None = None
        self._has_looked = not all(tensor.is_cpu for tensor in captured)

    def __call__(self, tensors: list[Tensor]) -> Sequence[Tensor]:
        if self._code is not None:
            outputs = self._code([*tensors, *self._captured])
            torch.autograd.graph.increment_version(self._changed)
            return outputs
        with torch.no_grad():
            return (
                self._compiled(*tensors, *self._captured)
                if self._has_looked
                else self._look(tensors)
            )

    def _look(self, tensors: list[Tensor]) -> Sequence[Tensor]:
        from torch._inductor.output_code import CompiledFxGraph

        inputs, usual, calls = [*tensors, *self._captured], CompiledFxGraph.__call__, list[tuple]()
        versions, self._has_looked = [tensor._version for tensor in self._captured], True

        def noting(graph: CompiledFxGraph, given: Sequence[Tensor]) -> object:
            calls.append((graph.current_callable, list(given), results := list[Tensor]()))
            results += (outputs := usual(graph, given))
            return outputs

        CompiledFxGraph.__call__ = noting  # type: ignore[method-assign,assignment]
        try:
            outputs = self._compiled(*inputs)
        finally:
            CompiledFxGraph.__call__ = usual  # type: ignore[method-assign]
        pairs = zip(self._captured, versions, strict=True)
        self._changed = [tensor for tensor, old in pairs if tensor._version != old]
        if len(calls) == 1 and _are_same(calls[0][1], inputs) and _are_same(calls[0][2], outputs):
            self._code = calls[0][0]
        return outputs


def _are_same(these: Sequence[object], those: Sequence[object]) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))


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
    return torch.fx.GraphModule(torch.nn.Module(), graph), captured


class TensorCensus:
    """Tells when a module or its optimisers hold other tensors than a graph was made with."""

    def __init__(self, module: nn.Module, optimizers: Iterable[Optimizer], buffers: bool) -> None:
        kinds = ["_modules", "_parameters", *(["_buffers"] if buffers else [])]
        stores = [vars(layer).get(kind) for layer in module.modules() for kind in kinds]
        self._views = [store.values() for store in stores if store]
        self._optimizers = list(optimizers)
        self._members = self._listed()
        self._tensors = list({id(x): x for x in self._members if isinstance(x, Tensor)}.values())
        self._addresses = list(map(Tensor.data_ptr, self._tensors))

    def _listed(self) -> list[object]:
        groups = [group["params"] for each in self._optimizers for group in each.param_groups]
        return list(itertools.chain(*self._views, *groups))

    @property
    def has_changed(self) -> bool:
        is_same = _are_same(self._listed(), self._members)
        return not is_same or list(map(Tensor.data_ptr, self._tensors)) != self._addresses
