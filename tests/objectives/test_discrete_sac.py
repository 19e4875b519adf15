"""SAC on actions that make choices."""

import copy
import itertools
import math

import pytest
import torch
import torchrl.objectives as stock
from gymnasium import spaces
from tensordict.nn import TensorDictModule
from torch import nn
from torch.testing import assert_close
from torchrl.data import Categorical
from torchrl.modules import MLP, ProbabilisticActor

from tests.chooser import SPACES, Chooser
from tests.helpers import box, names_under, reached, transitions
from trl_components import modules
from trl_components.collectors import GymCollector
from trl_components.errors import InputError
from trl_components.objectives import FinetuneLoss, SACLoss, TD3Loss


def build(space, observations=3, hidden=(8,), head=None, **options):
    actor = modules.stochastic_actor(box(observations), space, hidden=hidden)
    critics = modules.CriticEnsemble(box(observations), space, hidden=hidden, head=head)
    return SACLoss(actor, critics, **options)


def test_the_losses_are_exact_sums_over_the_legal_actions():
    options = {"gamma": 0.5, "alpha_init": 2, "choice_entropy": 0.5, "reduction": "none"}
    loss = build(spaces.Discrete(3, start=1), hidden=[], **options)
    actor, critics = loss.actor_network.net[0], loss.qvalue_network.net[0]
    for layer in (actor, critics):
        nn.init.zeros_(layer.weight)
    actor.bias.data = torch.tensor([1.0, 3, 100]).log()
    critics.bias.data = torch.tensor([[[4.0, 9, 50]], [[6.0, 8, 50]]])
    loss.copy_to_targets()
    batch, mask = transitions(2).set("action", torch.tensor([1, 2])), torch.tensor([[1, 1, 0]] * 2)
    following = {"reward": torch.ones(2, 1), "terminated": torch.tensor([[False], [True]])}
    outputs = loss(batch.update({"action_mask": mask, "next": {"action_mask": mask, **following}}))
    entropy = -0.25 * math.log(0.25) - 0.75 * math.log(0.75)
    value = 0.25 * 4 + 0.75 * 8 + 2 * entropy
    target = 1 + 0.5 * value
    expected = {
        "loss_qvalue": [(4 - target) ** 2 + (6 - target) ** 2, 8**2 + 7**2],
        "loss_actor": [-value] * 2,
        "loss_alpha": [math.log(2) * (entropy - 0.5 * math.log(2))] * 2,
        "entropy": entropy,
    }
    assert {key: outputs[key].tolist() for key in expected} == {
        key: pytest.approx(x, rel=1e-4) for key, x in expected.items()
    }
    outputs["loss_actor"].sum().backward()
    assert actor.bias.grad[:2].all() and actor.bias.grad[2] == 0


def test_losses_and_gradients_agree_with_torchrls_discrete_sac():
    ours = build(spec := Categorical(4), alpha_init=0.3, gamma=0.9, choice_entropy=0.7)
    logits = TensorDictModule(copy.deepcopy(ours.actor_network.net), ["observation"], ["logits"])
    actor = ProbabilisticActor(
        logits, ["logits"], spec=spec, distribution_class=torch.distributions.Categorical
    )
    critic = MLP(3, 4, num_cells=[8], activation_class=nn.ReLU)
    critic = TensorDictModule(critic, ["observation"], ["action_value"])
    options = {"alpha_init": 0.3, "target_entropy_weight": 0.7, "loss_function": "l2"}
    theirs = stock.DiscreteSACLoss(actor, critic, action_space=spec, num_actions=4, **options)
    theirs.make_value_estimator(gamma=0.9)
    stacked = ours.qvalue_network.net
    for layer in (0, 2):
        weights = theirs.qvalue_network_params["module", str(layer)]
        stacked[layer].weight.data = weights["weight"].data.mT.clone()
        stacked[layer].bias.data = weights["bias"].data[:, None].clone()
    ours.copy_to_targets()
    batch, results = transitions(32).set("action", spec.rand([32])), []
    for loss in (ours, theirs):
        for target in loss.target_qvalue_network_params.values(True, True):
            target.data.mul_(0.5)
        terms = {key: x for key, x in loss(batch.clone()).items() if key.startswith("loss")}
        sum(terms.values()).backward()
        results.append(terms)
    assert_close(*results)
    first = next(iter(theirs.actor_network_params.values(True, True)))
    assert_close(ours.actor_network.net[0].weight.grad, first.grad)
    expected = theirs.qvalue_network_params["module", "0", "weight"].grad
    assert_close(stacked[0].weight.grad.mT, expected)
    assert_close(ours.log_alpha.grad, theirs.log_alpha.grad)


class Table(nn.Module):
    """A backbone that knows the value of each pair of choices, which is no sum over the two."""

    values = torch.tensor([[3.0, 0, 1], [-2, 4, 0]])

    def forward(self, x):
        first, second = x[:, -5:].split([2, 3], -1)
        return torch.cat([second @ self.values.T, first @ self.values], -1)


def test_with_several_choices_the_actors_gradient_is_that_of_the_sum_over_all_pairs():
    space = spaces.MultiDiscrete([2, 3])
    actor = modules.ChoiceActor(box(3), space, hidden=[])
    critics = modules.CriticEnsemble(box(3), space, backbone=lambda *_: Table())
    batch = transitions(1).set("action", torch.tensor([[1, 1]]))
    assert critics(batch)["state_action_value"].tolist() == [[4, 4]]
    sampled = SACLoss(actor, critics, alpha_init=0.5).actor_loss(batch.expand(100_000))[0]
    first, second = (x.softmax(0) for x in actor.distribution(batch)[0][0].split([2, 3]))
    pairs = [
        (first[i] * second[j], Table.values[i, j]) for i, j in itertools.product((0, 1), (0, 1, 2))
    ]
    exact = sum(chance * (0.5 * chance.log() - value) for chance, value in pairs)
    gradients = (torch.autograd.grad(x, actor.net[0].bias)[0] for x in (sampled, exact))
    assert_close(*gradients, atol=0.015, rtol=0)
    assert_close(sampled, exact, atol=0.015, rtol=0)


@pytest.mark.parametrize("name", SPACES)
@pytest.mark.parametrize("head", [None, modules.CategoricalHead(5), modules.QuantileHead(3)])
def test_each_loss_reaches_only_its_own_weights(name, head):
    loss = build(SPACES[name], 2, head=head)
    outputs = loss(GymCollector(Chooser(name, masked=True), frames_per_batch=32).collect())
    owners = {"actor": "actor_network", "qvalue": "qvalue_network", "alpha": "log_alpha"}
    for term, owner in owners.items():
        assert reached(outputs[f"loss_{term}"], loss) == names_under(loss, owner)


@pytest.mark.parametrize(
    "head", [modules.ScalarHead(), modules.CategoricalHead(3), modules.QuantileHead(3)]
)
def test_a_mix_of_options_has_their_mean_value(head):
    outputs, chances = torch.randn(3, head.size), torch.tensor([0.25, 0, 0.75])
    mixed = head.mix(outputs.expand(20_000, -1, -1), chances.expand(20_000, -1))
    assert_close(head.value(mixed).mean(), head.value(outputs) @ chances, atol=0.02, rtol=0)


def test_the_target_entropy_adds_the_continuous_numbers_and_the_choices():
    loss = build(SPACES["mixed"], 2, alpha_init=math.e)
    outputs = loss(GymCollector(Chooser(), frames_per_batch=8).collect())
    target = (outputs["entropy"] - outputs["loss_alpha"]).item()
    assert target == pytest.approx(-1 + 0.2 * math.log(12), abs=1e-5)


@pytest.mark.parametrize(("bounds", "alpha"), [({"min_alpha": 2}, 2), ({"max_alpha": 0.1}, 0.1)])
def test_the_temperature_stays_within_its_bounds(bounds, alpha):
    assert build(box(2), **bounds)(transitions(4))["alpha"] == pytest.approx(alpha)


def test_ewc_takes_the_fisher_information_of_a_categorical():
    loss = FinetuneLoss(build(spaces.Discrete(2), hidden=[]), method="ewc")
    layer = loss.main.actor_network.net[0]
    nn.init.zeros_(layer.weight)
    layer.bias.data = torch.tensor([1.0, 3]).log()
    loss.consolidate(transitions(2))
    assert loss.importance[-2:].tolist() == pytest.approx([0.25 * 0.75] * 2)


def test_td3_refuses_choices():
    loss = build(SPACES["mixed"])
    with pytest.raises(InputError, match="needs continuous actions.*Use the sac recipe"):
        TD3Loss(loss.actor_network, loss.qvalue_network)
