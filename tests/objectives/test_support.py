"""Categorical supports: those that grow to fit the returns, and warnings from those that cannot."""

import copy
import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.testing import assert_close
from torchrl.objectives import SoftUpdate

from tests.helpers import episode, train
from trl_components import load_policy
from trl_components.errors import InputError
from trl_components.modules import CategoricalHead, RainbowNetwork
from trl_components.objectives import RainbowLoss
from trl_components.training import Group, Learner
from trl_components.training import learner as learner_module


class Savings(gym.Env):
    """The first action spends, for 1 a step, or saves, for 3 a step from the fifth on.

    Episodes are cut after 12 steps, long before values at a discount of 0.95 are complete.
    """

    observation_space, action_space = spaces.Box(0, 1, (7,)), spaces.Discrete(2)

    def __init__(self, scale=1.0, shift=0.0):
        self.scale, self.shift = scale, shift

    def reset(self, *, seed=None, options=None):
        self.time = self.place = 0
        return np.eye(7, dtype="f")[0], {}

    def step(self, action):
        paid = {5: 3, 6: 1}.get(self.place, 0)
        if self.place == 0:
            self.place = 1 if action else 6
        elif self.place < 5:
            self.place += 1
        self.time += 1
        seen = np.eye(7, dtype="f")[self.place]
        return seen, self.scale * (paid + self.shift), False, self.time == 12, {}


class Wage(gym.Env):
    """It pays the same at every step, and is cut after five."""

    observation_space = action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, pay):
        self.pay = pay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.np_random.uniform(-1, 1, 1), {}

    def step(self, action):
        self.time += 1
        return self.np_random.uniform(-1, 1, 1), self.pay, False, self.time == 5, {}


@pytest.mark.parametrize(("scale", "shift"), [(0.001, 0), (100, 0), (10, -4)])
def test_rainbow_learns_the_true_values_whatever_the_scale_or_sign(scale, shift, tmp_path):
    settings = f"env.id={__name__}:Savings env.kwargs.scale={scale} env.kwargs.shift={shift}"
    settings += " gamma=0.95 warmup_steps=400 total_steps=600 replay.capacity=600 round_steps=50"
    train("rainbow", tmp_path, f"{settings} updates_per_step=3 target_period=30 lr=0.01")
    truth = scale * (np.array([0.95, 3 * 0.95**5]) + shift) / 0.05
    assert load_policy(tmp_path).q_values(np.eye(7)[0]) == pytest.approx(truth, rel=0.15)


def test_the_fast_preset_values_what_lies_past_a_time_limit(tmp_path):
    settings = f"env.id={__name__}:Wage env.kwargs.pay=-300 preset=fast gamma=0.95 tau=0.2 lr=0.02"
    settings += " actor.hidden=[8] critic.hidden=[64] total_steps=250"
    with pytest.warns(match="hidden=.16. has no effect"):
        train("sac", tmp_path, settings)
    assert load_policy(tmp_path).q_values([0.0]) == pytest.approx([-6000] * 2, rel=0.15)


def test_a_growing_support_starts_from_another_runs_fixed_one(tmp_path):
    settings = "critic.head=categorical critic.atoms=11"
    train("td3", tmp_path / "old", f"{settings} critic.v_min=-900 critic.v_max=900")
    with pytest.warns(match="untrained"):
        train("td3", tmp_path / "new", f"{settings} init_from={tmp_path / 'old'} total_steps=10")
    old, new = (load_policy(tmp_path / name).q_values([1, 0, 0]) for name in ("old", "new"))
    assert new == pytest.approx(old, abs=1e-3) and abs(old[0]) > 1


def iterated(head, rewards, discounts, chances, backups=1500):
    """The logits that exact backups lead to, in one state with these outcomes."""
    rewards, discounts = (torch.tensor(x)[:, None] for x in (rewards, discounts))
    rows = torch.arange(len(chances)).repeat_interleave(torch.tensor(chances))
    logits = torch.zeros(head.size)
    for _ in range(backups):
        following = logits.expand(len(rows), -1)
        logits = head.target(following, lambda z: rewards[rows] + discounts[rows] * z).mean(0).log()
    return logits


@pytest.mark.parametrize("scale", [1e-6, -1e6])
@pytest.mark.parametrize(
    ("rewards", "discounts", "chances", "value"),
    [
        ([1.0], [0.99], [1], 100),
        ([1.0, 1.0], [0.99, 0.0], [49, 1], 1 / (1 - 0.98 * 0.99)),  # A long tail of lucky lives.
        ([1.0, -1.0], [0.99, 0.99], [6, 4], 20),  # Returns spread far wider than any reward.
        ([0.0, 50.0], [0.99, 0.0], [49, 1], 1 / (1 - 0.98 * 0.99)),  # A rare prize ends it.
    ],
)
def test_a_growing_support_holds_the_returns(rewards, discounts, chances, value, scale):
    head = CategoricalHead(101, "auto", "auto")
    logits = iterated(head, [scale * x for x in rewards], discounts, chances)
    assert head.value(logits).item() == pytest.approx(scale * value, rel=0.05)
    assert head.reach <= 5 * abs(scale) * value


def test_one_end_may_be_fixed_while_the_other_grows():
    head = CategoricalHead(5, -1, "auto")
    rewards = torch.tensor([[7.0], [-20.0]])
    target = head.target(torch.zeros(2, 5), lambda z: rewards + 0 * z)
    assert_close(head.support, torch.tensor([-1.0, 1, 3, 5, 7]))
    assert_close(target, torch.eye(5)[[4, 0]])
    with pytest.warns(match="v_min=-1 cuts off 50%"):
        head.advise()
    assert CategoricalHead(3, 10, "auto").support.tolist() == [10, 15, 20]


def test_a_support_that_need_not_grow_is_the_fixed_one_bit_for_bit():
    heads = CategoricalHead(51, "auto", "auto", reach=5), CategoricalHead(51, -5, 5)
    assert torch.equal(*(iterated(x, [0.03, 1.0], [0.99, 0.0], [9, 1], backups=20) for x in heads))


def test_a_grown_support_is_part_of_the_weights():
    head = CategoricalHead(5, "auto", "auto")
    fresh = copy.deepcopy(head)
    iterated(head, [-8.0], [0.0], [1], backups=1)
    fresh.load_state_dict(head.state_dict())
    assert fresh.support.tolist() == [-8, -4, 0, 4, 8]


def test_growing_leaves_earlier_values_differentiable():
    head, logits = CategoricalHead(3, "auto", "auto"), torch.zeros(3, requires_grad=True)
    iterated(head, [3.0], [0.0], [1], backups=1)
    value = head.value(logits)
    iterated(head, [9.0], [0.0], [1], backups=1)
    assert_close(torch.autograd.grad(value, logits)[0], torch.tensor([-1.0, 0, 1]))


@pytest.mark.parametrize(
    ("rewards", "chances", "gamma", "said"),
    [
        ([1.05], [1], 0.99, "v_max=100 cuts off"),
        ([-1.05], [1], 0.99, "v_min=-100 cuts off"),
        ([0.0, 500.0], [99, 1], 0.0, "v_max=100 cuts off 1%"),
        ([1.0], [1], 0.99, None),
    ],
)
def test_a_fixed_support_warns_by_what_it_cuts(rewards, chances, gamma, said):
    head = CategoricalHead(101, -100, 100)
    iterated(head, rewards, [gamma] * len(rewards), chances, backups=500)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        head.advise()
        head.advise()
    assert [said in str(x.message) for x in caught] == [True] * bool(said)


class Cliff(gym.Env):
    """For five steps, the actions pay 0, pay 1, or end the episode with a penalty of a million."""

    observation_space, action_space = spaces.Box(0, 1, (6,)), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.eye(6, dtype="f")[0], {}

    def step(self, action):
        self.time += 1
        ends = action == 2 or self.time == 5
        return np.eye(6, dtype="f")[self.time], [0.0, 1.0, -1e6][action], ends, False, {}


def test_rainbow_tells_small_rewards_apart_beside_a_huge_penalty(tmp_path):
    settings = f"env.id={__name__}:Cliff replay.n_step=1 warmup_steps=500 total_steps=600 lr=0.003"
    settings += " hidden=[64] batch_size=64 replay.capacity=600 updates_per_step=8 target_period=50"
    assert train("rainbow", tmp_path, settings)["eval_return"] == 5
    best = sum(0.99**step for step in range(5))
    truth = [best - 1, best, -1e6]
    assert load_policy(tmp_path).q_values(np.eye(6)[0]) == pytest.approx(truth, rel=0.15)


def test_fine_atoms_halve_the_spacing_towards_zero_and_keep_a_targets_mean():
    head = CategoricalHead(9, "auto", "auto", reach=8, fine=2)
    assert head.support.tolist() == [-8, -4, -2, -1, 0, 1, 2, 4, 8]
    rewards = torch.tensor([[1.5], [-7.0]])
    expected = [[0, 0, 0, 0, 0, 0.5, 0.5, 0, 0], [0.75, 0.25, 0, 0, 0, 0, 0, 0, 0]]
    assert_close(head.target(torch.zeros(2, 9), lambda z: rewards + 0 * z), torch.tensor(expected))


def test_far_atoms_weigh_more_and_the_right_distribution_still_has_no_gradient():
    head = CategoricalHead(23, "auto", "auto", reach=1024, fine=10)
    target = torch.eye(23)[12]  # All of it at 1.
    masses = 0.999 * target + 0.001 * torch.eye(23)[22]  # A stray mass at 1,024.
    logits = (masses + 1e-30).log().requires_grad_()
    loss = head.loss(logits, target)
    weight = 1024 / (20 * (0.999 + 1.024))
    assert loss.item() == pytest.approx(-np.log(0.999), rel=1e-3)
    pull = torch.autograd.grad(loss, logits)[0][22]
    assert pull == pytest.approx(0.001 + (weight - 1) * 0.001 * 0.999, rel=1e-3)
    assert torch.autograd.grad(head.loss(logits, masses), logits)[0].abs().max() < 1e-6


def test_a_loss_that_never_lets_the_support_grow_is_refused():
    head = CategoricalHead(5, "auto", "auto")
    with pytest.raises(InputError, match="head.target, which this loss never calls"):
        head.advise()
    iterated(head, [0.0], [0.0], [1], backups=1)
    head.advise()


def learner_of(network):
    loss = RainbowLoss(network)
    group = Group("*", torch.optim.Adam(loss.parameters()))
    return Learner(loss, {"all": group}, [SoftUpdate(loss, tau=0.1)])


def test_the_default_heads_grow_and_take_weights_that_were_stored_with_fixed_ends():
    sides = spaces.Box(-1, 1, (1,)), spaces.Discrete(2)
    network, fixed = RainbowNetwork(*sides), RainbowNetwork(*sides, v_min=-10, v_max=10)
    for head in (network.head, CategoricalHead()):
        assert head.value(iterated(head, [50.0], [0.0], [1], 2)) == pytest.approx(50, rel=1e-3)
    network.load_state_dict(fixed.state_dict())
    assert torch.equal(network.support, fixed.support)
    network.head.reach.fill_(99)
    learner_of(network).load_state_dict(learner_of(fixed).state_dict())
    assert torch.equal(network.support, fixed.support)


def test_a_loop_that_never_reads_metrics_hears_of_a_cut_support(monkeypatch):
    monkeypatch.setattr(learner_module, "_LONGEST_SILENCE", 2)
    sides = spaces.Box(-9, 9, (1,)), spaces.Discrete(2)
    learner = learner_of(RainbowNetwork(*sides, v_min=-1, v_max=1, hidden=[4]))
    batch = episode([50, 50]).set("action", torch.tensor([0, 1]))
    learner.update(batch)
    with pytest.warns(match="v_max=1 cuts off 100%"):
        learner.update(batch)
