import math

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torch.testing import assert_close

from tests.helpers import box, reached, transitions
from trl_components import functional, modules
from trl_components.objectives import CriticValues, LikelihoodLoss, SACLoss, VAMLLoss

MODES = ["vagram", "first_order", "weighted_nll", "mean_gradient"]
C = 0.5 * math.log(2 * math.pi)


def linear_values(*rows):
    layer = nn.Linear(len(rows[0]), len(rows))
    layer.weight.data = torch.tensor(rows)
    return TensorDictModule(layer, ["observation"], ["state_value"])


def silent_model(size=2, **options):
    """It predicts 0 with deviation 1."""
    model = modules.DynamicsModel(box(size), box(1), head="deterministic", hidden=[2], **options)
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    return model


def one_row(change=(1.0, -2.0), reward=3.0):
    start = torch.full((1, len(change)), 50.0)
    following = {"observation": start + torch.tensor(change), "reward": torch.tensor([[reward]])}
    return TensorDict(observation=start, action=torch.zeros(1, 1), next=following, batch_size=[1])


# e = (-1, 2), NLL = (0.5 + C, 2 + C), and the two gradients are (3, 1) and (0, 2).
@pytest.mark.parametrize(
    ("mode", "state", "reward"),
    [
        ("vagram", (13 + 16) / 2, 9),
        ("first_order", (1 + 16) / 2, 9),
        ("weighted_nll", ((9 + 0.5) * (0.5 + C) + (1 + 4) * (2 + C)) / 2, 4.5 + C),
        ("mean_gradient", (5 + 2) / 2 * (1.25 + C), 4.5 + C),
    ],
)
def test_each_mode_by_hand(mode, state, reward):
    options = {"mode": mode, "reward_weight": 0.1, "weight_floor": 0.5}
    loss = VAMLLoss(silent_model(), linear_values([3.0, 1.0], [0.0, 2.0]), **options)
    assert loss(one_row())["loss_model"].item() == pytest.approx(state + 0.1 * reward)
    assert loss.model.stochastic == (mode in ("weighted_nll", "mean_gradient"))


def test_likelihood_members_termination_and_row_weights_by_hand():
    plain = 0.5 + 2 + 4.5 + 3 * C
    assert LikelihoodLoss(silent_model(members=3))(one_row())["loss_model"].item() == pytest.approx(
        3 * plain
    )
    ended = one_row().set(("next", "terminated"), torch.tensor([[True]]))
    with_head = LikelihoodLoss(silent_model(learn_termination=True))
    assert with_head(ended)["loss_model"].item() == pytest.approx(plain + math.log(2))
    loss = VAMLLoss(
        silent_model(), linear_values([3.0, 1.0]), likelihood_weight=2, reduction="none"
    )
    rows = torch.cat([one_row()] * 3).set("row_weight", torch.tensor([0, 0.5, 99]))
    assert_close(loss(rows)["loss_model"], torch.tensor([0, 0.5, 10]) * (13 + 9 + 2 * plain))


def test_one_row_of_one_dimension():
    loss = VAMLLoss(silent_model(1), linear_values([2.0]), reward_weight=0)
    assert loss(one_row(change=(3.0,)))["loss_model"] == 36


def test_the_gradient_is_taken_at_the_true_next_state():
    square = TensorDictModule(
        lambda x: x.square().sum(-1, keepdim=True), ["observation"], ["value"]
    )
    assert VAMLLoss(silent_model(), square).value_gradients(one_row()).tolist() == [[[102, 96]]]


def test_clipping_is_by_each_value_functions_own_quantile():
    gradients = torch.tensor([0.0, 1, 2, 3, 100])[:, None, None] * torch.tensor(
        [[0.6, 0.8], [0, 10]]
    )
    clipped = functional.clip_by_quantile(gradients, 0.625)
    assert_close(
        clipped.norm(dim=-1), torch.tensor([0, 1, 2, 2.5, 2.5])[:, None] * torch.tensor([1, 10])
    )
    assert_close(clipped[-1, 0], torch.tensor([1.5, 2]))


@pytest.mark.parametrize("mode", MODES)
def test_nothing_depends_on_the_units_of_a_dimension(mode):
    results = []
    for units in (torch.ones(3), torch.tensor([1000, 1, 0.001])):
        torch.manual_seed(0)
        rows, net = transitions(64), nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2))
        for side in (rows, rows["next"]):
            side["observation"] = side["observation"] * units
        value = TensorDictModule(
            lambda x, net=net, units=units: net(x / units), ["observation"], ["v"]
        )
        loss = VAMLLoss(
            modules.DynamicsModel(box(3), box(2), hidden=[8]), value, mode=mode, clip_quantile=0.5
        )
        results.append(loss(loss.prepared(rows))["loss_model"])
    assert_close(*results)


def test_equal_critics_give_equal_gradients_and_get_none():
    networks = modules.SquashedGaussianActor(box(3), box(2)), modules.CriticEnsemble(box(3), box(2))
    for parameter in networks[1].parameters():
        parameter.data[1] = parameter.data[0]
    sac, rows = SACLoss(*networks), transitions(8)
    model = modules.DynamicsModel(box(3), box(2), hidden=[8])
    loss = VAMLLoss(model, CriticValues(sac), clip_quantile=None)
    state = rows["next", "observation"].clone().requires_grad_()
    action = networks[0].choose({"observation": state}).detach()
    (expected,) = torch.autograd.grad(
        networks[1].values({"observation": state}, action, 1).sum(), state
    )
    assert_close(loss.value_gradients(rows), expected[:, None].expand(8, 4, 3))
    out = loss(rows)["loss_model"]
    assert not reached(out, sac)
    out.backward()
    assert all(p.grad is None for p in sac.parameters()) and set(loss.parameters()) == set(
        model.parameters()
    )
    sac.target_qvalue_network_params["net", "4", "weight"].zero_()
    assert not VAMLLoss(model, CriticValues(sac, "target")).value_gradients(rows).any()


def test_a_feature_that_was_constant_stays_small_when_it_moves():
    rows, model = transitions(50), modules.DynamicsModel(box(3), box(2), hidden=[8])
    rows["observation"][:, 0] = rows["next", "observation"][:, 0] = 5
    loss = LikelihoodLoss(model)
    loss.prepared(rows)
    rows["observation"][:, 0] = 5.01
    assert model.inputs(torch.tensor([5.01, 0, 0, 0, 0]))[0].item() == pytest.approx(0.01, abs=1e-5)
    assert loss(rows)["loss_model"] < 100


def test_the_mixtures_likelihood_agrees_with_torch_distributions():
    (logits, means, log_stds), target, d = (
        torch.randn(3, 5, 2, 4),
        torch.randn(5, 2),
        torch.distributions,
    )
    reference = d.MixtureSameFamily(d.Categorical(logits=logits), d.Normal(means, log_stds.exp()))
    assert_close(
        functional.mixture_nll(logits, means, log_stds, target), -reference.log_prob(target)
    )
