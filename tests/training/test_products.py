import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from trl_components.training.products import fuse_small_products, split_products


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


def test_small_products_become_sums_with_the_same_values():
    def work(row, weight, bias, stack, large):
        return torch.addmm(bias, row, weight), stack.bmm(stack.mT), large @ large

    inputs = [torch.randn(*shape) for shape in ((1, 40), (40, 90), (90,), (2, 3, 4), (20, 20))]
    traced = make_fx(work)(*inputs)
    fuse_small_products(traced)
    traced.recompile()
    assert traced.code.count("mm.default") == 1
    torch.testing.assert_close(traced(*inputs), work(*inputs))
