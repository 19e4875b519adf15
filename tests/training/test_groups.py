"""`build_learner` over losses that are not ours."""

import copy
import warnings

import numpy as np
import pytest
import torch
import torchrl.objectives as stock
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor
from torch import nn

from tests.helpers import box, transitions
from tests.objectives.test_against_torchrl import critic, gaussian_actor
from trl_components import assembly, modules, objectives
from trl_components.errors import InputError
from trl_components.settings import SACSettings, Settings
from trl_components.settings.loading import load_settings


def learner_of(loss, kind=SACSettings, **settings):
    return assembly.build_learner(
        load_settings(kind, {"compile": False, "device": "cpu", **settings}), loss
    )


class DDPG(objectives.BootstrapLoss):
    """Its attributes have names of their own, and it declares no `out_keys`."""

    def __init__(self):
        super().__init__(gamma=0.9)
        self.pi = modules.DeterministicActor(box(3), box(2), hidden=[4])
        self.q = modules.CriticEnsemble(box(3), box(2), hidden=[4], members=1)
        self.add_target("q")

    def forward(self, batch):
        reward, discount = self.reward_and_discount(batch)
        with torch.no_grad(), self.using_target("q"):
            following = self.q.values(batch["next"], self.pi.choose(batch["next"]), 1)[0]
        error = self.q.values(batch, batch["action"], 1)[0] - reward - discount * following
        action = self.pi.choose(batch)
        return TensorDict(
            loss_qvalue=self.reduced(error.square(), batch),
            loss_actor=-self.q.values(batch, action, 1).mean(),
            loss_bc=(action - batch["action"]).square().mean(),
        )


def test_a_loss_written_from_scratch_gets_groups_delays_and_targets():
    loss = DDPG()
    learner, start = learner_of(loss, policy_delay=2, tau=0.5), loss.q.net[0].weight.clone()
    assert set(learner.groups["actor"].parameters) == set(loss.pi.parameters())
    assert set(learner.groups["critic"].parameters) == set(loss.q.parameters())
    assert "grad_norm_actor" not in learner.update(transitions(8))
    torch.testing.assert_close(
        loss.target_q_params["net", "0", "weight"], start.lerp(loss.q.net[0].weight, 0.5)
    )
    batch = transitions(8)
    outputs = loss(batch)
    expected = torch.autograd.grad(
        outputs["loss_actor"] + outputs["loss_bc"], list(loss.pi.parameters())
    )
    norm = nn.utils.parameters_to_vector(expected).norm()
    assert learner.update(batch)["grad_norm_actor"] == pytest.approx(norm.item(), rel=1e-5)


def test_torchrls_own_loss_is_split_like_ours():
    loss = stock.SACLoss(gaussian_actor(nn.Linear(3, 4), NormalParamExtractor()), critic())
    learner = learner_of(loss)
    assert {name: len(group.parameters) for name, group in learner.groups.items()} == {
        "critic": 4,
        "actor": 2,
        "alpha": 1,
    }
    assert learner.update(transitions(8))["grad_norm_actor"] > 0


def test_a_loss_without_critics_is_one_group_under_the_common_settings():
    from examples.own_loss_in_learner import ImitateTheBest

    actor = modules.DeterministicActor(box(3), box(2), hidden=[4])
    learner, start = learner_of(ImitateTheBest(actor), Settings, lr=0.25), actor.net[2].bias.clone()
    learner.update(transitions(8))
    torch.testing.assert_close((actor.net[2].bias - start).abs(), torch.full((2,), 0.25))


def test_a_total_beside_its_parts_is_not_trained_twice():
    class WithTotal(DDPG):
        def forward(self, batch):
            parts = super().forward(batch)
            return parts.set("loss", sum(parts.values()))

    norms = []
    for kind in (DDPG, WithTotal):
        torch.manual_seed(0)
        norms.append(learner_of(kind()).update(transitions(8))["grad_norm_critic"])
    assert norms[0] == norms[1]


def test_the_actors_loss_does_not_train_a_critic_that_is_a_plain_network():
    class Plain(nn.Module):
        def __init__(self):
            super().__init__()
            self.pi = modules.DeterministicActor(box(3), box(2), hidden=[4])
            self.q = nn.Linear(2, 1, bias=False)

        def forward(self, batch):
            climbed = self.q(self.pi.choose(batch)).mean()
            return TensorDict(loss_actor=-climbed, loss_td=3 * self.q.weight[0, 0])

    result = learner_of(Plain()).update(transitions(8))
    assert result["grad_norm_critic"] == 3 and result["grad_norm_actor"] > 0


def test_a_frozen_actor_is_refused_at_the_start_and_can_be_held_later():
    loss = DDPG()
    loss.pi.requires_grad_(False)
    with pytest.raises(InputError, match="actor has no trainable parameter"):
        learner_of(loss)
    learner = learner_of(loss.requires_grad_(True))
    loss.pi.requires_grad_(False)
    with pytest.warns(match="actor is frozen"):
        assert "grad_norm_actor" not in learner.update(transitions(8))
    loss.pi.requires_grad_(True)
    assert learner.update(transitions(8))["grad_norm_actor"] > 0


def test_a_parameter_that_only_another_optimisers_loss_reaches_is_named():
    class Gated(DDPG):
        def __init__(self):
            super().__init__()
            self.gate, self.unused = (nn.Parameter(torch.ones(())) for _ in range(2))

        def forward(self, batch):
            outputs = super().forward(batch)
            return outputs.set("loss_actor", outputs["loss_actor"] * self.gate)

    learner = learner_of(Gated())
    with pytest.warns(match="Nothing trains gate: loss_actor depends on it") as caught:
        for rows in (8, 4):
            learner.update(transitions(rows))
    assert len(caught) == 1


def test_a_target_network_that_nothing_would_move_is_refused():
    loss = DDPG()
    loss.pi_target = copy.deepcopy(loss.pi).requires_grad_(False)
    with pytest.raises(InputError, match="Nothing would move the loss's pi_target"):
        learner_of(loss)


def test_a_loss_that_takes_n_step_samples_for_single_steps_is_told():
    class OneStep(DDPG):
        def reward_and_discount(self, batch):
            following = batch.copy()["next"]
            return following["reward"][:, 0], self.gamma * ~following["terminated"][:, 0]

    batch = transitions(8).set("steps_to_next_obs", torch.full((8,), 3))
    with pytest.warns(match="does not say that it discounts by steps_to_next_obs"):
        learner_of(OneStep()).update(batch)
    with warnings.catch_warnings(action="error"):
        learner_of(OneStep()).update(transitions(8))
        learner_of(DDPG()).update(batch)


def test_a_coefficient_takes_numpys_numbers_and_a_lazy_network_gets_no_target():
    loss = DDPG()
    held, loss.gamma = loss.gamma, np.float32(0.5)
    assert loss.gamma is held and held == 0.5
    loss.v = nn.LazyLinear(1)
    with pytest.raises(InputError, match="lazy layers"):
        loss.add_target("v")
