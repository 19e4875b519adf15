"""Drawing a loss's weights anew."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from tests.helpers import box, transitions
from trl_components import modules, objectives

SIDES = box(3), box(2)


def sac(encoder=SIDES[0]):
    actor = modules.SquashedGaussianActor(encoder, box(2), hidden=[4])
    return objectives.SACLoss(actor, modules.CriticEnsemble(encoder, box(2), hidden=[4]))


def td3():
    backbone = modules.BatchNormBackbone([4], unit_norm=True)
    actor = modules.DeterministicActor(*SIDES, backbone=backbone)
    return objectives.TD3Loss(actor, modules.CriticEnsemble(*SIDES, backbone=backbone))


def td7():
    actor = modules.DeterministicActor(*SIDES, backbone=modules.EmbeddingBackbone([4]))
    backbone = modules.EmbeddingBackbone([4], actions=2)
    return objectives.TD7Loss(actor, modules.CriticEnsemble(*SIDES, backbone=backbone))


def with_byol():
    encoder = modules.ImageEncoder(spaces.Box(0, 255, (10, 10, 3), np.uint8))
    return objectives.CombinedLoss(sac(encoder), {objectives.BYOLLoss(encoder): 1.0})


LOSSES = {
    "sac": sac,
    "td3": td3,
    "td7": td7,
    "rainbow": lambda: objectives.RainbowLoss(
        modules.RainbowNetwork(box(3), spaces.Discrete(2), hidden=[4, 4])
    ),
    "memory": lambda: sac(modules.MemoryEncoder(*SIDES, size=4)),
    "model": lambda: objectives.LikelihoodLoss(modules.DynamicsModel(*SIDES, hidden=[4])),
    "wrapped": lambda: objectives.ImitationLoss(objectives.FinetuneLoss(td3())),
    "byol": with_byol,
}


def pairs_of_target_and_source(loss):
    for owner in loss.modules():
        for name, target in owner.named_children():
            if name.startswith("target_"):
                source = getattr(owner, name.removeprefix("target_"))
                yield from ((x, source[key]) for key, x in target.items(True, True))


@pytest.mark.parametrize("name", LOSSES)
def test_every_weight_is_drawn_anew_in_place_and_targets_are_copies(name):
    loss = LOSSES[name]()
    weights = {n: p for n, p in torch.nn.Module.named_parameters(loss) if "log_alpha" not in n}
    for tensor in (*weights.values(), *(x for x, _ in pairs_of_target_and_source(loss))):
        tensor.data.fill_(77)
    loss.reset_parameters_recursive()
    assert [n for n, p in weights.items() if (p == 77).any()] == []
    assert all(torch.equal(*pair) for pair in pairs_of_target_and_source(loss))


def test_frozen_layers_observation_statistics_and_the_temperature_stay():
    normalizer = modules.ObservationNormalizer(box(3))
    loss, batch = sac(modules.ObservationEncoder(box(3), normalizer=normalizer)), transitions(9)
    normalizer.update(batch)
    pretrained = loss.actor_network.net[0].requires_grad_(False)
    before = pretrained.weight.clone()
    loss.log_alpha.data.fill_(-3)
    loss.reset_parameters_recursive()
    assert torch.equal(pretrained.weight, before) and loss.log_alpha == -3
    centred = normalizer("observation", batch["observation"]).mean(0)
    torch.testing.assert_close(centred, torch.zeros(3))
