"""Which remembered episodes `policy.reset` forgets."""

import numpy as np
import pytest
import torch

from tests.helpers import box
from trl_components import modules
from trl_components.errors import InputError
from trl_components.runs import Policy
from trl_components.runs.policies.saving import interface_of


def forgotten(rows, count):
    encoder = modules.MemoryEncoder(box(3), box(1), size=4)
    actor = modules.DeterministicActor(encoder, box(1), hidden=[8])
    policy = Policy(actor, 0, interface_of(actor), lambda: (None, 1.0))
    batch = np.ones((count, 3), np.float32)
    first, _ = policy.act(batch), policy.act(batch)
    policy.reset(rows)
    return np.flatnonzero(policy.act(batch) == first).tolist()


@pytest.mark.parametrize(
    ("rows", "count", "expected"),
    [
        (torch.tensor([0, 0, 1, 0]), 4, [2]),
        (np.float32([0, 1]), 2, [1]),
        (torch.tensor([[False], [True], [True]]), 3, [1, 2]),
        ([0, 0, 0], 3, []),
        ([1, 1], 2, [0, 1]),
        ([False], 1, []),
        ([0, 1], 4, [0, 1]),
        ([2, 0, 1], 3, [0, 1, 2]),
        ([-1], 3, [2]),
        ([], 3, []),
    ],
)
def test_flags_of_any_type_and_row_numbers(rows, count, expected):
    assert forgotten(rows, count) == expected


@pytest.mark.parametrize(("rows", "count"), [([0, 1], 2), ([1, 0], 2), ([0], 1)])
def test_what_could_be_either_is_refused(rows, count):
    with pytest.raises(InputError, match="could be a flag for each"):
        forgotten(rows, count)


@pytest.mark.parametrize("rows", [[0, 0, 1], [True, False], [4], [0.5, 0, 0, 1]])
def test_what_is_neither_is_refused(rows):
    with pytest.raises(InputError, match="remembers 4 episodes"):
        forgotten(rows, 4)
