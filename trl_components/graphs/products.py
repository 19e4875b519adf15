"""Rewriting the matrix products of a trace into forms that are faster on a CPU."""

import torch
from torch import Tensor

from trl_components.graphs import onednn

_aten = torch.ops.aten
_FEWEST_ROWS = 64
_FEWEST_MULTIPLICATIONS = 500_000
_MOST_FOR_ONE_ROW, _MOST_TINY = 20_000, 4_096
_FEWEST_FOR_ONEDNN, _THINNEST_FOR_ONEDNN, _MOST_MEMBERS = 2_000_000, 32, 20


def fuse_small_products(traced: torch.fx.GraphModule) -> None:
    """Write a product of one row, or a tiny one, as a sum, which compiles into its neighbours.

    Calling BLAS takes longer than such a product does.
    """
    graph, call = traced.graph, traced.graph.call_function
    for node in list(graph.nodes):
        if node.target not in (_aten.mm.default, _aten.addmm.default, _aten.bmm.default):
            continue
        *bias, left, right = node.args
        rows, columns = left.meta["val"], right.meta["val"].shape[-1]
        work = rows.numel() * columns
        is_small = work <= (_MOST_FOR_ONE_ROW if rows.shape[:-1].numel() == 1 else _MOST_TINY)
        if node.kwargs or not is_small:
            continue
        with graph.inserting_before(node):
            sides = (
                call(_aten.unsqueeze.default, (left, -1)),
                call(_aten.unsqueeze.default, (right, -3)),
            )
            product = call(_aten.sum.dim_IntList, (call(_aten.mul.Tensor, sides), [-2]))
            if bias:
                product = call(_aten.add.Tensor, (product, *bias))
            product = call(_aten.contiguous.default, (product,))
        product.meta = node.meta
        node.replace_all_uses_with(product)
        graph.erase_node(node)


def use_onednn(traced: torch.fx.GraphModule) -> None:
    """Give the large products to oneDNN, each member of a batched one on its own."""
    onednn.teach_compiler()
    graph, call = traced.graph, traced.graph.call_function

    def multiply(left: torch.fx.Node, right: torch.fx.Node) -> torch.fx.Node:
        return call(
            torch.ops.trl_components.linear.default, (left, call(_aten.t.default, (right,)))
        )

    for node in list(graph.nodes):
        if node.target not in (_aten.mm.default, _aten.addmm.default, _aten.bmm.default):
            continue
        *bias, left, right = node.args
        if node.kwargs or not _suits_onednn(left.meta["val"], right.meta["val"]):
            continue
        with graph.inserting_before(node):
            if node.target is _aten.bmm.default:
                each = [
                    multiply(*(call(_aten.select.int, (side, 0, member)) for side in (left, right)))
                    for member in range(len(left.meta["val"]))
                ]
                product = call(_aten.stack.default, (each,))
            else:
                product = multiply(left, right)
            if bias:
                product = call(_aten.add.Tensor, (product, *bias))
        product.meta = node.meta
        node.replace_all_uses_with(product)
        graph.erase_node(node)


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    rows, inner = left.shape[-2:]
    return (
        left.dtype == torch.float32
        and left.shape[:-2].numel() <= _MOST_MEMBERS
        and min(rows, inner, right.shape[-1]) >= _THINNEST_FOR_ONEDNN
        and rows * inner * right.shape[-1] >= _FEWEST_FOR_ONEDNN
    )


def split_products(traced: torch.fx.GraphModule, threads: int) -> None:
    """Give each thread its own block of the rows of a product, by making it a batched one.

    On two threads, MKL is up to a quarter faster at that than at sharing one 256 x 256 product.
    The same thread then has the same rows in the elementwise work that follows.
    """
    graph = traced.graph
    for node in list(graph.nodes):
        if node.target not in (_aten.mm.default, _aten.addmm.default) or node.kwargs:
            continue
        *bias, left, right = node.args
        if not _repays(left.meta["val"], right.meta["val"], threads):
            continue
        rows, inner = left.meta["val"].shape
        columns = right.meta["val"].shape[1]
        with graph.inserting_before(node):
            call = graph.call_function
            blocks = call(_aten.view.default, (left, [threads, rows // threads, inner]))
            shared = call(_aten.expand.default, (right, [threads, inner, columns]))
            product = call(_aten.bmm.default, (blocks, shared))
            product = call(_aten.view.default, (product, [rows, columns]))
            if bias:
                product = call(_aten.add.Tensor, (product, *bias))
        product.meta = node.meta
        node.replace_all_uses_with(product)
        graph.erase_node(node)


def _repays(left: Tensor, right: Tensor, threads: int) -> bool:
    rows = left.shape[0]
    return (
        threads > 1
        and rows % threads == 0
        and rows // threads >= _FEWEST_ROWS
        and rows * right.numel() >= _FEWEST_MULTIPLICATIONS
    )
