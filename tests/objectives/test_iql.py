"""Implicit Q-learning's loss and networks."""

import copy
import math

import pytest
import torch
import torchrl.objectives as stock
from tensordict.nn import TensorDictModule
from torch import nn
from torch.testing import assert_close
from torchrl.modules import IndependentNormal, ProbabilisticActor, ValueOperator

from tests.helpers import box, names_under, reached, transitions
from tests.objectives.test_against_torchrl import critic
from trl_components import modules
from trl_components.errors import InputError
from trl_components.objectives import IQLLoss

LOG_ROOT = math.log(2 * math.pi) / 2


def networks(hidden=(8,), bound=1.0):
    sides = box(3), box(2, bound)
    return (
        modules.GaussianActor(*sides, hidden=hidden),
        modules.CriticEnsemble(*sides, hidden=hidden),
        modules.ValueNetwork(sides[0], hidden=hidden),
    )


@torch.no_grad()
def by_hand(**options):
    """Of an observation (x, y, z): Q' is x and x + 1, Q is 2 more, and V is y. pi is N(0, 1)."""
    actor, critics, value = networks([], bound=2.0)
    for parameter in nn.ModuleList([actor, critics, value]).parameters():
        parameter.zero_()
    critics.net[0].weight[:, 0], critics.net[0].bias[1], value.net[0].weight[0, 1] = 1, 1, 1
    loss = IQLLoss(actor, critics, value, gamma=0.5, expectile=0.75, **options)
    critics.net[0].bias += 2
    batch = transitions(3)
    batch["observation"][:, :2] = torch.tensor([[1.0, 0], [0, 2], [5, 1]])  # u is 1, -2 and 4.
    batch["action"] = torch.tensor([[0.0, 0], [2, -2], [2, 0]])
    batch["next", "observation"][:, 1] = 8
    batch["next", "reward"] = torch.ones(3, 1)
    batch["next", "terminated"] = torch.tensor([[False], [True], [False]])
    batch["next", "done"] = torch.tensor([[False], [True], [True]])
    return loss, batch


def test_the_losses_by_hand_with_actions_on_the_bounds_and_a_time_limit():
    loss, batch = by_hand(beta=math.log(2), max_weight=10)
    found = {name: x.item() for name, x in loss(batch).items()}
    # The targets are 5, 1 and 5, the critics give 3 and 4, 2 and 3, 7 and 8.
    assert batch["td_error"].tolist() == [2, 2, 3]
    weights, surprise = torch.tensor([2, 0.25, 10]), torch.tensor([0, 1, 0.5]) + 2 * LOG_ROOT
    assert found == pytest.approx(
        {
            "loss_qvalue": (5 + 5 + 13) / 3,
            "loss_value": (0.75 * 1 + 0.25 * 4 + 0.75 * 16) / 3,
            "loss_actor": (weights * surprise).mean().item(),
            "q": 4.5,
            "v": 1,
            "weight": 12.25 / 3,
            "capped_weights": 1 / 3,
            "log_prob": -surprise.mean().item(),
            "mean_td_error": 7 / 3,
        }
    )


def test_n_steps_a_reward_scale_and_importance_weights_by_hand():
    loss, batch = by_hand(reward_scale=2)
    batch["steps_to_next_obs"] = torch.tensor([3, 2, 2])  # The targets are 3, 2 and 4.
    batch["priority_weight"] = torch.tensor([1, 0.5, 0])
    found = loss(batch)
    assert batch["td_error"].tolist() == [1, 1, 4]
    assert found["loss_qvalue"].item() == pytest.approx(1.5 / 3)
    assert found["loss_value"].item() == pytest.approx((0.75 + 0.5) / 3)
    assert found["v"].item() == pytest.approx(1 / 1.5)


def test_beta_0_is_cloning_and_a_huge_advantage_is_capped():
    loss, batch = by_hand(beta=0)
    batch["observation"][2, 0] = 1e6
    assert loss(batch)["loss_actor"].item() == pytest.approx(0.5 + 2 * LOG_ROOT)
    loss.beta = 1000
    found = loss(batch)
    assert found["weight"].item() == pytest.approx(200 / 3)
    assert torch.autograd.grad(found["loss_actor"], loss.actor_network.log_std)[0].isfinite().all()


@pytest.mark.parametrize("name", ["actor", "qvalue", "value"])
def test_each_loss_reaches_its_own_network_and_no_other(name):
    loss = IQLLoss(*networks())
    found = reached(loss(transitions(4, 8))[f"loss_{name}"], loss)
    assert found == names_under(loss, f"{name}_network.")


class MeanAndScale(nn.Module):
    def __init__(self, actor):
        super().__init__()
        self.net, self.log_std = actor.net, actor.log_std

    def forward(self, observation):
        mean = self.net(observation).tanh()
        return mean, self.log_std.exp().expand_as(mean)


def test_losses_and_gradients_agree_with_torchrls():
    (actor, stacked, value), critics = networks(), [critic(), critic()]
    actor.log_std.data = torch.tensor([-0.5, 0.3])
    for layer in (0, 2):
        layers = [each.module[layer] for each in critics]
        stacked.net[layer].weight.data = torch.stack([x.weight.data.T for x in layers])
        stacked.net[layer].bias.data = torch.stack([x.bias.data[None] for x in layers])
    gaussian = TensorDictModule(MeanAndScale(actor), ["observation"], ["loc", "scale"])
    policy = ProbabilisticActor(gaussian, ["loc", "scale"], distribution_class=IndependentNormal)
    parts = copy.deepcopy((policy, critics, ValueOperator(value.net, ["observation"])))
    theirs = stock.IQLLoss(*parts, loss_function="l2", temperature=3.0, expectile=0.8)
    theirs.make_value_estimator(gamma=0.9)
    stock.SoftUpdate(theirs, tau=0.1)
    ours, batch = IQLLoss(actor, stacked, value, gamma=0.9, expectile=0.8), transitions(32)
    found, expected = ours(batch.clone()), theirs(batch.clone())
    biases = {
        "loss_actor": (actor.log_std, theirs.actor_network_params, "log_std"),
        "loss_value": (value.net[0].bias, theirs.value_network_params, "bias"),
        "loss_qvalue": (stacked.net[0].bias, theirs.qvalue_network_params, "bias"),
    }
    for name, (own, stored, last) in biases.items():
        assert_close(found[name], expected[name])
        twin = next(
            x for k, x in stored.items(True, True) if k[-1] == last and x.numel() == own.numel()
        )
        gradients = torch.autograd.grad(found[name] + expected[name], [own, twin])
        assert_close(*(x.flatten() for x in gradients))


def test_the_actor_explores_by_its_density_and_stays_in_bounds():
    actor, states = networks(bound=2.0)[0], {"observation": torch.zeros(4_000, 3)}
    assert actor.choose(states, explore=True).abs().max() == 2
    actor.log_std.data = torch.tensor([-3.0, -9.0])
    drawn = actor.choose(states, explore=True) - actor.choose(states)
    assert_close(drawn.std(0), 2 * torch.tensor([-3.0, -5.0]).exp(), rtol=0.05, atol=0)
    IQLLoss(actor, *networks(bound=2.0)[1:]).reset_parameters_recursive()
    assert not actor.log_std.any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"expectile": 1}, "between 0 and 1"),
        ({"beta": -1}, "beta of 0 or more"),
        ({"actor_network": modules.SquashedGaussianActor(box(3), box(2))}, "no log_prob"),
        ({"value_network": nn.Linear(3, 1)}, "writes state_value"),
        (
            {
                "qvalue_network": modules.CriticEnsemble(
                    box(3), box(2), head=modules.QuantileHead(3)
                )
            },
            "with no head",
        ),
    ],
)
def test_what_it_cannot_train_is_refused(change, message):
    usual = dict(zip(("actor_network", "qvalue_network", "value_network"), networks(), strict=True))
    with pytest.raises(InputError, match=message):
        IQLLoss(**usual | change)
