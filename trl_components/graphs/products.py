"""Products of float32 by oneDNN, where that is faster than by MKL, which torch uses by default.

MKL leaves AVX-512 unused on AMD's processors. From Zen 5 on, oneDNN is twice as fast. On Zen 4,
whose units are half as wide, it is slower. The choice follows the processor and the sizes and not a
timing, so that a command repeats bit for bit.
"""

import contextlib
import functools
import statistics
from collections.abc import Iterator

import torch

_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.bmm.default)
_LEAST_MEAN_WORK = 1.5e6
"""Multiplications in a product. oneDNN takes longer to start each one."""


def gains_by_onednn(trace: torch.fx.Graph) -> bool:
    work = [_multiplications(node) for node in trace.nodes if node.target in _PRODUCTS]
    return statistics.fmean(work or [0]) >= _LEAST_MEAN_WORK and _is_faster() and _keeps_digits()


@contextlib.contextmanager
def by_onednn() -> Iterator[None]:
    """torch gives products to oneDNN only with leave to round them, which it uses only on AMX."""
    matmul = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before, matmul.fp32_precision = matmul.fp32_precision, "bf16"
    try:
        yield
    finally:
        matmul.fp32_precision = before


def _multiplications(product: torch.fx.Node) -> int:
    right = product.args[-1].meta["val"]  # type: ignore[union-attr]
    return product.meta["val"].numel() * right.shape[-2]


def _is_faster() -> bool:
    has = torch.cpu.get_capabilities()
    return "AMD" in has["cpu_name"] and bool(has.get("avx512_vp2intersect"))  # It came with Zen 5.


@functools.cache
def _keeps_digits() -> bool:
    """A later processor, or a later oneDNN, may use that leave."""
    finest = torch.full((256, 256), 1 + 2**-23, dtype=torch.float32, device="cpu")
    with by_onednn():
        return torch.equal(finest @ torch.eye(256, out=torch.empty_like(finest)), finest)
