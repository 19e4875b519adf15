import math

import pytest
import torch
from torch.testing import assert_close

from tests.helpers import box, names_under, reached, transitions
from trl_components import modules
from trl_components.objectives import FinetuneLoss, SACLoss, TD3Loss


def anchored(kind, **options):
    """A linear actor of one observation and one action, with all its weights zero."""
    actor_class = modules.SquashedGaussianActor if kind is SACLoss else modules.DeterministicActor
    actor = actor_class(box(1), box(1, 7), hidden=[])
    for parameter in actor.parameters():
        parameter.data.zero_()
    batch = transitions(2, observations=1, actions=1).set(
        "observation", torch.tensor([[3.0], [-3.0]])
    )
    return (
        FinetuneLoss(kind(actor, modules.CriticEnsemble(box(1), box(1, 7))), **options),
        actor.net[0],
        batch,
    )


def test_l2_pulls_only_the_actor_and_only_after_a_task():
    loss, layer, batch = anchored(SACLoss, method="l2", coefficient=0.5)
    layer.bias.data += 1
    assert loss(batch)["loss_anchor"] == 0
    for _ in range(2):
        loss.consolidate()
    for parameter in layer.parameters():
        parameter.data += 2
    out = loss(batch)
    assert out["loss_anchor"] == 0.5 * 4 * 2**2 and "loss_qvalue" in out and "td_error" in batch
    assert reached(out["loss_anchor"], loss) == names_under(loss, "main.actor_network")


def test_the_gaussian_fisher_is_per_state_and_adds_up_over_tasks():
    loss, layer, batch = anchored(SACLoss, method="ewc")
    layer.bias.data[1] = math.log(0.5)
    loss.consolidate(batch)
    # In order: the weights of mean and log deviation, then their biases.
    fisher = torch.tensor([9 / 0.25, 2 * 9, 1 / 0.25, 2])
    assert_close(loss.importance, fisher)
    loss.consolidate(batch)
    layer.weight.data[0] += 0.5
    assert loss(batch)["loss_anchor"].item() == pytest.approx(2 * 36 * 0.25)


def test_the_deterministic_fisher_does_not_depend_on_units():
    loss, _, batch = anchored(TD3Loss, method="ewc")
    loss.consolidate(batch)
    assert_close(loss.importance, torch.tensor([9.0, 1.0]))
