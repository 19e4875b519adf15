"""Our losses beside TorchRL's, on the same weights and the same noise."""

import copy

import pytest
import torch
import torchrl.objectives as stock
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torch.testing import assert_close
from torchrl.data import Bounded
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator

from tests.helpers import box, transitions
from trl_components import modules
from trl_components.objectives import SACLoss, TD3Loss


def gaussian_actor(*layers, bound=1.0):
    return ProbabilisticActor(
        TensorDictModule(nn.Sequential(*layers), ["observation"], ["loc", "scale"]),
        in_keys=["loc", "scale"],
        spec=Bounded(-bound, bound, (2,)),
        distribution_class=TanhNormal,
        distribution_kwargs={"low": -bound, "high": bound},
    )


def critic():
    return ValueOperator(
        MLP(5, 1, num_cells=[8], activation_class=nn.ReLU), ["observation", "action"]
    )


@pytest.mark.parametrize("algorithm", ["sac", "td3"])
@pytest.mark.parametrize("networks", ["ours", "theirs"])
def test_losses_and_gradients_agree(algorithm, networks):
    critics, spec = [critic(), critic()], Bounded(-1, 1, (2,))
    sac = algorithm == "sac"
    own = (modules.SquashedGaussianActor if sac else modules.DeterministicActor)(
        box(3), spec, hidden=[8]
    )
    if sac:
        actor = gaussian_actor(own.net, NormalParamExtractor("exp", scale_lb=0))
    else:
        actor = TensorDictModule(nn.Sequential(own.net, nn.Tanh()), ["observation"], ["action"])
    options = {"action_spec": spec, "loss_function": "l2"} | ({"alpha_init": 0.3} if sac else {})
    theirs = (stock.SACLoss if sac else stock.TD3Loss)(*copy.deepcopy((actor, critics)), **options)
    theirs.make_value_estimator(gamma=0.9)
    if networks == "ours":
        actor, stacked = own, modules.CriticEnsemble(box(3), spec, hidden=[8])
        for layer in (0, 2):
            stacked.net[layer].weight.data = torch.stack(
                [c.module[layer].weight.data.T for c in critics]
            )
            stacked.net[layer].bias.data = torch.stack(
                [c.module[layer].bias.data[None] for c in critics]
            )
    ours = (SACLoss if sac else TD3Loss)(
        actor, stacked if networks == "ours" else critics, **options
    )
    ours.make_value_estimator(gamma=0.9)

    batch, results = transitions(32), []
    for loss in (ours, theirs):
        for target in loss.target_qvalue_network_params.values(True, True):
            target.data.mul_(0.5)  # So that using the online critics would show.
        torch.manual_seed(1)
        terms = {key: value for key, value in loss(batch.clone()).items() if key.startswith("loss")}
        sum(terms.values()).backward()
        results.append(terms)
    assert_close(*results)

    assert_close(
        own.net[0].weight.grad,
        theirs.actor_network_params["module"]
        .flatten_keys()["0.module.0.0.weight" if sac else "0.0.weight"]
        .grad,
    )
    expected = theirs.qvalue_network_params["module", "0", "weight"].grad
    if networks == "ours":
        assert_close(stacked.net[0].weight.grad.mT, expected)
    else:
        assert_close(torch.stack([c.module[0].weight.grad for c in critics]), expected)
    assert not sac or torch.allclose(ours.log_alpha.grad, theirs.log_alpha.grad)


def test_a_single_critic_is_trained_as_member_zero_beside_fresh_copies():
    given = critic()
    before = given.module[0].weight.clone()
    loss = SACLoss(
        gaussian_actor(nn.Linear(3, 4), NormalParamExtractor()), given, num_qvalue_nets=3
    )
    loss(transitions(4))["loss_qvalue"].backward()
    weights = torch.stack([member.module[0].weight for member in loss.qvalue_network.critics])
    assert len(weights.unique(dim=0)) == 3 and torch.equal(weights[0], before)
    assert given.module[0].weight.grad.any()


def test_a_foreign_actors_entropy_is_that_of_the_scaled_action():
    outputs = []
    for bound in (1.0, 2.0):
        torch.manual_seed(0)
        actor = gaussian_actor(nn.Linear(3, 4), NormalParamExtractor(), bound=bound)
        outputs.append(SACLoss(actor, critic(), alpha_init=2)(transitions(64)))
    assert_close(*(output.select("entropy", "loss_alpha").to_dict() for output in outputs))
