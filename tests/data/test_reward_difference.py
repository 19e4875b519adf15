"""Steps that pay something other than compute_reward gives."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.data.test_hindsight import outcomes, relabelled, walk
from trl_components.errors import InputError

STRICT = {"ends_on_success": False, "strategy": "final"}


def test_a_cost_that_relabelling_would_lose_is_refused():
    steps = walk(3)
    assert outcomes(relabelled(steps, 1, **STRICT)) == {(3, -1, 0)}
    steps["next", "reward"][1] = -11
    with pytest.raises(InputError, match=r"paid -11, and compute_reward gives -1.*keep_reward"):
        relabelled(steps, 1, **STRICT)


def test_a_success_that_only_rounding_hides_is_no_difference():
    def near(achieved, desired, info):
        return -(np.abs(achieved - desired)[..., 0] >= 1).astype(np.float32)

    steps = walk(1, goal=2 - 1e-9)  # In float32, the goal is a whole unit from the 1 achieved.
    steps["next", "reward"] = torch.zeros(1, 1)
    env = SimpleNamespace(compute_reward=near)
    assert outcomes(relabelled(steps, 0, env, **STRICT)) == {(1, 0, 0)}


def test_a_step_that_was_judged_by_a_new_goal_is_no_difference():
    steps = walk(2, goal=2.0)
    steps["next", "desired_goal"] = torch.tensor([[2.0], [9.0]])
    assert outcomes(relabelled(steps, 0, **STRICT)) == {(2, -1, 0)}
