import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from trl_components.graphs import products
from trl_components.graphs.compilation import compile_step


def trace(width):
    weight = torch.ones(width, width)
    return make_fx(lambda x: torch.addmm(x[0], x, weight) @ weight)(weight.clone()).graph


@pytest.mark.parametrize(
    ("name", "is_new", "width", "keeps_digits", "gains"),
    [
        ("AMD EPYC", True, 128, True, True),
        ("AMD EPYC", True, 64, True, False),
        ("AMD EPYC", True, 128, False, False),
        ("AMD EPYC", False, 128, True, False),
        ("Intel Xeon", True, 128, True, False),
    ],
)
def test_onednn_is_for_large_products_on_a_zen_5(
    name, is_new, width, keeps_digits, gains, monkeypatch
):
    has = {"cpu_name": name, "avx512_vp2intersect": is_new}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: has)
    monkeypatch.setattr(products, "_keeps_digits", lambda: keeps_digits)
    assert products.gains_by_onednn(trace(width)) == gains


@pytest.mark.slow
def test_large_compiled_products_keep_every_digit_and_leave_torchs_setting_alone():
    rows, unit = torch.randn(2, 256, 256), torch.eye(256)
    before = torch.backends.mkldnn.matmul.fp32_precision
    step = compile_step(lambda x: unit @ x[0].bmm(unit.expand(2, -1, -1))[1], [rows], [])
    assert torch.equal(step([rows]), rows[1])
    assert torch.backends.mkldnn.matmul.fp32_precision == before
