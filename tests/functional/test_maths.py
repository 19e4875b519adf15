import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import tensor
from torch.distributions import Normal, TanhTransform, TransformedDistribution
from torch.testing import assert_close

from trl_components import functional as F
from trl_components.functional.augment import rotate_images, shift_images


def test_only_termination_stops_bootstrapping():
    discount = F.discount(0.9, tensor([False, True]))
    assert_close(
        F.td_target(torch.ones(2), discount, tensor([10.0, math.nan])), tensor([10.0, 1.0])
    )


def test_discount_carries_the_number_of_steps():
    assert F.discount(0.5, tensor([False, False, True]), tensor([1, 3, 2])).tolist() == [
        0.5,
        0.125,
        0,
    ]


def test_a_target_never_broadcasts():
    with pytest.raises(ValueError, match="one shape"):
        F.td_target(torch.ones(4, 1), torch.ones(4), torch.ones(4))


def test_n_step_return_stops_at_the_first_last_step():
    rewards = tensor([[1.0, 2.0, 4.0], [1.0, 2.0, 99.0], [1.0, 99.0, 99.0]])
    last = tensor([[0, 0, 0], [0, 1, 0], [1, 0, 1]]).bool()
    returns, steps = F.n_step_return(rewards, last, 0.5)
    assert (returns.tolist(), steps.tolist()) == ([3.0, 2.0, 1.0], [3, 2, 1])


def test_log_probability_where_tanh_saturates():
    mean, log_std = tensor([20.0], requires_grad=True), tensor([math.log(0.1)], requires_grad=True)
    action, log_prob = F.squashed_gaussian(mean, log_std, torch.zeros(1))
    assert action.item() == 1.0
    # -log(0.1) - log(2 pi) / 2 + 2 (20 - log 2)
    assert log_prob.item() == pytest.approx(39.99735, abs=1e-4)
    assert [grad.item() for grad in torch.autograd.grad(log_prob, [mean, log_std])] == [2.0, -1.0]


def test_log_probability_agrees_with_torch_distributions():
    mean, log_std, noise = 0.5 * torch.randn(3, 50, 4, dtype=torch.float64)
    action, log_prob = F.squashed_gaussian(mean, log_std, noise)
    reference = TransformedDistribution(Normal(mean, log_std.exp()), TanhTransform())
    assert_close(log_prob, reference.log_prob(action).sum(-1))


def test_target_noise_scales_with_the_range_and_stays_inside():
    low, high = tensor([-10.0]), tensor([10.0])
    actions = F.smoothed_action(torch.zeros(9999, 1), torch.randn(9999, 1), low, high, 0.2, 0.5)
    assert actions.std().item() == pytest.approx(2.0, abs=0.08)
    assert actions.abs().max() == 5
    assert F.smoothed_action(tensor([9.0]), tensor([1.0]), low, high, 0.2, 0.5) == 10


@pytest.mark.parametrize(
    ("reward", "expected"), [(0, [0, 1, 0]), (0.5, [0, 0.5, 0.5]), (5, [0, 0, 1]), (-1, [1, 0, 0])]
)
def test_projection_of_a_terminal_reward(reward, expected):
    atoms, masses = torch.full((3,), float(reward)), tensor([0.2, 0.3, 0.5])
    assert F.project_categorical(atoms, masses, tensor([-1.0, 0, 1])).tolist() == expected


@given(st.integers(2, 51), st.floats(-30, 30), st.floats(0, 1), st.integers(0, 999))
def test_projection_agrees_with_the_papers_loop(count, reward, discount, seed):
    support = torch.linspace(-10, 20, count, dtype=torch.float64)
    masses = torch.rand(count, generator=torch.Generator().manual_seed(seed)).double().softmax(0)
    expected = torch.zeros_like(masses)
    for atom, mass in zip(support.tolist(), masses, strict=True):
        position = (min(max(reward + discount * atom, -10), 20) + 10) / 30 * (count - 1)
        below = min(math.floor(position), count - 2)
        expected[below] += mass * (below + 1 - position)
        expected[below + 1] += mass * (position - below)
    assert_close(F.project_categorical(reward + discount * support, masses, support), expected)


def test_each_image_gets_its_own_shift_with_edges_repeated():
    image = torch.arange(9, dtype=torch.uint8).view(1, 1, 3, 3)
    shifted = shift_images(image.repeat(2, 1, 1, 1), tensor([[1, 0], [0, -1]]))
    assert shifted[0, 0].tolist() == [[0, 1, 2], [0, 1, 2], [3, 4, 5]]
    assert shifted[1, 0].tolist() == [[1, 2, 2], [4, 5, 5], [7, 8, 8]]
    assert len(F.random_shift(image.repeat(200, 1, 1, 1), 1).unique(dim=0)) == 9


def test_rotations_are_quarter_turns():
    images = torch.randn(4, 2, 3, 3)
    expected = torch.stack([image.rot90(turns, (1, 2)) for turns, image in enumerate(images)])
    assert torch.equal(rotate_images(images, torch.arange(4)), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_saturation_is_finite_at_the_bounds(dtype):
    actions = torch.tensor([[0.0, 0.5], [1.0, -1.0]], dtype=dtype)
    assert F.saturation(actions).tolist() == pytest.approx([0.1509, 52.5], rel=1e-3)
