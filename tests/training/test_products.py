import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from trl_components.training.products import split_products


def layer_and_its_gradient(x, weight, bias):
    output = torch.addmm(bias, x, weight.T)
    return output, output.T @ x, x[:3] @ weight.T


@pytest.mark.parametrize(("threads", "split"), [(1, 0), (2, 2), (3, 0), (4, 1), (8, 0)])
def test_only_large_products_are_split_and_their_results_stay(threads, split):
    inputs = torch.randn(256, 40), torch.randn(128, 40), torch.randn(128)
    traced = make_fx(layer_and_its_gradient)(*inputs)
    split_products(traced, threads)
    traced.recompile()
    assert sum(node.target is torch.ops.aten.bmm.default for node in traced.graph.nodes) == split
    assert_close(traced(*inputs), layer_and_its_gradient(*inputs), rtol=1e-4, atol=1e-3)
