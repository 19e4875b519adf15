"""How often a loss runs an encoder, and that it makes no difference."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from tensordict import TensorDict

from tests.helpers import assert_same, box
from trl_components import modules, objectives

PIXELS = gym.spaces.Box(0, 255, (6, 6, 3), np.uint8)


class Own(modules.Encoder):
    def __init__(self):
        super().__init__(["pixels"], 4)
        self.layer = torch.nn.Linear(108, 4)

    def encode(self, observation):
        return self.layer(observation["pixels"].flatten(-3) / 255)


def actor_critic(kind, actor, **critics):
    return lambda x: kind(
        actor(x, box(2), hidden=[8]), modules.CriticEnsemble(x.sibling(), box(2), **critics)
    )


LOSSES = {
    "sac": actor_critic(objectives.SACLoss, modules.SquashedGaussianActor),
    "td3": actor_critic(objectives.TD3Loss, modules.DeterministicActor),
    "joint": actor_critic(
        objectives.SACLoss, modules.SquashedGaussianActor, backbone=modules.BatchNormBackbone([8])
    ),
    "dqn": lambda x: objectives.DQNLoss(modules.QNetwork(x, gym.spaces.Discrete(2))),
    "rainbow": lambda x: objectives.RainbowLoss(modules.RainbowNetwork(x, gym.spaces.Discrete(2))),
}


def batch_for(name):
    now, after = torch.randint(256, (2, 5, 6, 6, 3), dtype=torch.uint8)
    action = torch.randint(2, (5,)) if name in ("dqn", "rainbow") else torch.rand(5, 2)
    following = {"pixels": after, "reward": torch.randn(5, 1), "terminated": torch.zeros(5, 1) > 0}
    return TensorDict({"pixels": now, "action": action, "next": following}, [5])


def images_through(layer, loss, batch):
    seen = []
    with layer.register_forward_hook(lambda _, inputs, __: seen.append(inputs[0].numel() // 108)):
        loss(batch)
    return sum(seen)


def results(call, loss, batch):
    torch.manual_seed(1)
    outputs = call(batch.clone())
    total = sum(x for key, x in outputs.items() if key.startswith("loss"))
    trained = [p for p in loss.parameters() if p.requires_grad]
    return outputs.to_dict(), torch.autograd.grad(total, trained, allow_unused=True)


@pytest.mark.parametrize("name", LOSSES)
def test_a_frozen_encoder_runs_once_for_each_observation(name):
    encoder = Own().requires_grad_(False)
    assert images_through(encoder.layer, LOSSES[name](encoder), batch_for(name)) == 10


def test_a_trained_trunk_runs_again_only_for_its_target():
    encoder = modules.ObservationEncoder(PIXELS)
    assert images_through(encoder.images[0].convs, LOSSES["sac"](encoder), batch_for("sac")) == 15


def test_a_trained_encoder_that_declares_nothing_runs_at_every_call():
    encoder = Own()
    assert images_through(encoder.layer, LOSSES["sac"](encoder), batch_for("sac")) == 25


@pytest.mark.parametrize("name", ["sac", "td3", "dqn", "rainbow"])
def test_reuse_changes_neither_a_loss_nor_a_gradient(name):
    loss, batch = LOSSES[name](modules.ObservationEncoder(PIXELS)), batch_for(name)
    for parameter in (p for p in loss.parameters() if p.requires_grad):
        parameter.data += 0.1 * torch.randn_like(parameter)  # The targets now differ.
    other = copy.deepcopy(loss)
    assert_same(results(loss, loss, batch), results(other.forward, other, batch))


@pytest.mark.parametrize("is_frozen_at_first", [True, False])
def test_an_encoder_that_is_thawed_or_frozen_later_has_a_target(is_frozen_at_first):
    encoder, batch = Own().requires_grad_(not is_frozen_at_first), batch_for("dqn")
    loss, before = LOSSES["dqn"](encoder), encoder.encode(batch)
    encoder.requires_grad_(is_frozen_at_first)
    encoder.layer.weight.data += 1
    with loss.using_target("value_network"):
        assert torch.equal(encoder.encode(batch), before)


def test_features_follow_an_observation_that_a_loss_changes_in_place():
    class Twice(objectives.BootstrapLoss):
        reuses_features = True

        def forward(self, batch):
            first = self.encoder.encode(batch)
            batch["pixels"].zero_()
            return first, self.encoder.encode(batch)

    loss = Twice()
    loss.encoder = Own().requires_grad_(False)
    first, second = loss(batch_for("sac"))
    assert (second == loss.encoder.layer.bias).all() and (first != second).any()


@pytest.mark.parametrize("reuses", [True, False])
def test_a_loss_of_ones_own_says_whether_it_reuses_and_gets_separate_tensors(reuses):
    class Twice(objectives.BootstrapLoss):
        reuses_features = reuses

        def forward(self, batch):
            return self.encoder.encode(batch) - self.encoder.encode(batch).add_(1)

    loss, batch = Twice(), batch_for("sac")
    loss.encoder = Own().requires_grad_(False)
    assert images_through(loss.encoder.layer, loss, batch) == (5 if reuses else 10)
    torch.testing.assert_close(loss(batch), -torch.ones(5, 4))
