"""Rewriting the matrix products of a trace into forms that a CPU's threads share better."""

import torch
from torch import Tensor

_aten = torch.ops.aten
_FEWEST_ROWS = 64
_FEWEST_MULTIPLICATIONS = 500_000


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
