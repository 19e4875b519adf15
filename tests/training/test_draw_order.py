import pytest
import torch
from torch.testing import assert_close

from trl_components.graphs.compilation import compile_step


@pytest.mark.slow
def test_a_compiled_step_draws_in_the_order_of_the_code_whatever_it_needs_first():
    def step(tensors):
        x = tensors[0]
        first, second, third = torch.randn_like(x @ x), torch.rand(5, 5), torch.randn(5, 5)
        return ((x + third) @ x + second) @ x + first + x

    inputs = [torch.eye(5) * 2]
    results = []
    for function in (compile_step(step, inputs, []), step):
        torch.manual_seed(1)
        results.append(function(inputs))
    assert_close(*results)
