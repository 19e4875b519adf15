"""Matrix products by oneDNN in a compiled graph, on the processors where that is faster.

torch multiplies with MKL, which leaves AVX-512 unused on AMD's processors. From Zen 5 on, oneDNN,
which torch also ships, is twice as fast. On Zen 4, whose units are half as wide, it is slower.
The choice follows the processor and not a timing, so that a run repeats bit for bit.
"""

import functools

import torch
from torch import Tensor


@torch.library.custom_op("trl_components::linear", mutates_args=())
def linear(rows: Tensor, weight: Tensor) -> Tensor:
    """`rows @ weight.T`, for matrices of float32."""
    return torch.ops.mkldnn._linear_pointwise(rows, weight, None, "none", [], "")


@linear.register_fake
def _(rows: Tensor, weight: Tensor) -> Tensor:
    return rows.new_empty(len(rows), len(weight))


def is_faster() -> bool:
    """`torch.backends.mkldnn.enabled = False` turns it off."""
    has = torch.cpu.get_capabilities()
    return (
        torch.backends.mkldnn.is_available()
        and bool(torch.backends.mkldnn.enabled)
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and "AMD" in has["cpu_name"]
        and any(map(has.get, ("avx_vnni", "avx512_vp2intersect")))  # Both came with Zen 5.
    )


@functools.cache
def teach_compiler() -> None:
    """Let the compiler call `linear` from C++. Its own rule takes only constant weights."""
    from torch._inductor import ir, lowering, mkldnn_ir

    @lowering.register_lowering(torch.ops.trl_components.linear.default)
    def _(rows: ir.TensorBox, weight: ir.TensorBox) -> object:
        return ir.TensorBox.create(mkldnn_ir.LinearUnary.create(rows, weight, None, "none", [], ""))
