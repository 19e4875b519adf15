import functools

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from trl_components.graphs import pooling
from trl_components.graphs.compilation import compile_step


def chain(tensors):
    """Values that are dead before the next is made, and outputs that are views of early ones."""
    (x,) = tensors
    first = torch.cat([x.sum(0), x.amax(0)])
    for _ in range(4):
        x = (x @ x).tanh()
    return [first[:3], first.view(torch.int32)[1:], x.sum(1)]


def test_only_a_graph_of_small_values_is_pooled():
    assert pooling.is_small(make_fx(chain)([torch.ones(32, 32)]))
    assert not pooling.is_small(make_fx(chain)([torch.ones(256, 256)]))


def test_views_of_a_large_weight_do_not_count():
    assert pooling.is_small(make_fx(lambda x, w: x @ w.T)(torch.ones(1, 900), torch.ones(900, 900)))


def test_pooled_values_have_places_of_their_own(monkeypatch):
    from torch._inductor.codegen.memory_planning import AllocationPools

    placed, finalize = [], AllocationPools.finalize
    blocks, allocate = [], AllocationPools.allocate
    monkeypatch.setattr(
        AllocationPools, "allocate", lambda pools, x: (blocks.append(x), allocate(pools, x))
    )
    monkeypatch.setattr(
        AllocationPools,
        "finalize",
        lambda pools: (finalize(pools), placed.extend((id(x.pool), x.offset) for x in blocks)),
    )
    inputs = [torch.randint(3, (32, 32)) / 32 for _ in range(3)]
    with (
        torch._inductor.config.patch(fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        compiled = compile_step(chain, inputs[:1], ())
    assert len(set(placed)) == len(placed) >= 4
    assert len({pool for pool, _ in placed}) == 1
    assert_close([compiled([x]) for x in inputs], [chain([x]) for x in inputs])


def test_a_small_graph_of_very_many_values_compiles():
    def many(tensors):
        return [functools.reduce(torch.matmul, tensors * 520)]

    shift = torch.eye(17).roll(1, 0)
    assert pooling.is_small(make_fx(many)([shift]))
    assert_close(compile_step(many, [shift], ())([shift]), [torch.eye(17).roll(520, 0)])
