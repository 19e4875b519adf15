import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from trl_components.graphs import onednn
from trl_components.graphs.compilation import compile_step
from trl_components.graphs.products import fuse_small_products, split_products, use_onednn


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


def products_of_each_kind(tensors):
    x, weight, bias, stack = tensors
    large = [torch.addmm(bias, x, weight.T), x.T @ x, stack.bmm(weight.expand(2, -1, -1).mT)]
    return [*large, x[:8] @ weight.T, x.double() @ weight.double().T]


def operands():
    return [torch.randn(*shape) for shape in ((192, 128), (96, 128), (96,), (2, 170, 128))]


needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="no oneDNN")


@needs_onednn
def test_onednn_takes_only_the_large_products_of_float32():
    traced = make_fx(products_of_each_kind)(operands())
    use_onednn(traced)
    traced.recompile()
    assert traced.code.count("trl_components.linear") == 4
    assert traced.code.count("mm.default") == 2


@needs_onednn
def test_compiled_onednn_products_follow_weights_that_change(monkeypatch):
    monkeypatch.setattr(onednn, "is_faster", lambda: True)
    x, weight, bias, stack = operands()
    compiled = compile_step(
        lambda each: products_of_each_kind([*each, weight, bias, stack]), [x], ()
    )
    for _ in range(3):
        expected = products_of_each_kind([x, weight, bias, stack])
        assert_close(compiled([x]), expected, rtol=1e-4, atol=1e-3)
        weight.normal_()


def pretend_processor(monkeypatch, name, has_avx_vnni):
    has = {"cpu_name": name, "avx_vnni": has_avx_vnni}
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: has)


@pytest.mark.parametrize(("name", "has_avx_vnni"), [("AMD EPYC 9654", False), ("Intel Xeon", True)])
def test_zen_4_and_intel_keep_mkl(monkeypatch, name, has_avx_vnni):
    pretend_processor(monkeypatch, name, has_avx_vnni)
    assert not onednn.is_faster()


def test_turning_onednn_off_in_torch_turns_it_off_here(monkeypatch):
    pretend_processor(monkeypatch, "AMD EPYC 9755", True)
    assert onednn.is_faster() == torch.backends.mkldnn.is_available()
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    assert not onednn.is_faster()
