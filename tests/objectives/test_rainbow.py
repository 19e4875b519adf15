import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn
from torch.testing import assert_close
from torchrl.objectives import SoftUpdate

from tests.helpers import box, names_under, reached, transitions
from trl_components import objectives
from trl_components.collectors import GymCollector
from trl_components.errors import InputError
from trl_components.modules import ImageEncoder, RainbowNetwork

ACTIONS, BOARD = spaces.Discrete(3), spaces.Box(0, 255, (1, 5, 5), np.uint8)
NAMES = ["future", "reward", "byol", "autoencoder", "rotation"]


def test_the_loss_by_hand():
    network = RainbowNetwork(
        box(3), spaces.Discrete(2, start=-1), hidden=[2], atoms=3, v_min=-1, v_max=1
    )
    for parameter in network.parameters():
        nn.init.zeros_(parameter)
    loss = objectives.RainbowLoss(network, gamma=0.5, reduction="none").eval()

    def set_masses(params, masses):
        logits = torch.tensor(masses).log()
        params["advantage", "output", "bias_mu"].data.copy_(logits.flatten())
        params["value", "output", "bias_mu"].data.copy_(logits.mean(0))

    # The online network prefers the second action, and the target network the first.
    set_masses(loss.value_network_params, [[0.5, 0.25, 0.25], [0.1, 0.1, 0.8]])
    set_masses(loss.target_value_network_params, [[0.01, 0.01, 0.98], [0.8, 0.1, 0.1]])
    batch = transitions(3)
    batch["action"], batch["steps_to_next_obs"] = torch.tensor([-1, -1, 0]), torch.tensor([1, 2, 1])
    batch["next", "reward"] = torch.tensor([[0.0], [0.0], [0.5]])
    batch["next", "terminated"] = torch.tensor([[False], [False], [True]])
    batch["priority_weight"] = torch.tensor([1.0, 0.5, 2.0])
    # Targets: (0.4, 0.55, 0.05), (0.2, 0.775, 0.025) and (0, 0.5, 0.5).
    errors = torch.tensor([1.6 * math.log(2), 1.8 * math.log(2), -0.5 * math.log(0.08)])
    assert_close(loss(batch)["loss_qvalue"], errors * batch["priority_weight"])
    assert_close(batch["td_error"], errors)


def test_noise_is_fresh_in_every_pass_and_absent_in_evaluation():
    network = RainbowNetwork(box(3), ACTIONS, hidden=[8])
    loss, batch, outputs = objectives.RainbowLoss(network), transitions(16), []
    batch["action"] = torch.randint(3, (16,))
    network.value.register_forward_hook(lambda _, __, output: outputs.append(output))
    first, _ = loss(batch), loss(batch)
    assert len(torch.stack(outputs).unique(dim=0)) == 6
    assert reached(first["loss_qvalue"], loss) == names_under(loss, "value_network")
    assert torch.equal(network.q_values(batch), network.q_values(batch))


def auxiliary(name, encoder, **options):
    if name == "future":
        return objectives.FutureLoss(encoder, ACTIONS, **options)
    kinds = [
        objectives.RewardLoss,
        objectives.BYOLLoss,
        objectives.AutoencoderLoss,
        objectives.RotationLoss,
    ]
    return next(kind for kind in kinds if kind.name == name)(encoder, **options)


@pytest.fixture
def batch():
    return GymCollector("trl/Catch-v0", frames_per_batch=64, num_envs=2, seed=0).collect()


@pytest.mark.parametrize("name", NAMES)
def test_each_auxiliary_loss_falls_and_trains_only_the_trunk_and_its_head(name, batch):
    network = RainbowNetwork(BOARD, ACTIONS, hidden=[8])
    losses = {auxiliary(other, network.encoder.images[0], shift=0): 1.0 for other in NAMES}
    loss = objectives.CombinedLoss(objectives.RainbowLoss(network), losses)
    expected = names_under(loss, "main.value_network.encoder", f"auxiliary.{name}.")
    assert reached(loss(batch)[f"loss_{name}"], loss) == expected

    alone, values = loss.auxiliary[name], []
    optimizer = torch.optim.Adam(alone.parameters(), 3e-3 if name != "future" else 3e-4)
    for _ in range(60):
        values.append(alone(batch)[f"loss_{name}"])
        optimizer.zero_grad()
        values[-1].backward()
        optimizer.step()
    assert values[-1] < 0.6 * values[0]


def test_auxiliary_losses_by_hand(batch):
    encoder = ImageEncoder(BOARD)
    losses = {name: auxiliary(name, encoder, shift=0) for name in NAMES}
    for parameter in nn.ModuleDict(losses).parameters():
        nn.init.zeros_(parameter)
    nn.init.constant_(encoder.convs[0].bias, 3.0)  # Every feature is 3.
    nn.init.constant_(losses["autoencoder"].code.bias, 100.0)
    losses["byol"].predictor[-1].bias.data[0] = 1
    for target in losses["byol"].target_online_params.values(True, True):
        target.zero_()
    losses["byol"].target_online_params["projector", "3", "bias"][:2] = 1
    batch["one_step"] = batch["next"].clone().set("reward", torch.full((2, 32, 1), 2.0))
    expected = {
        "future": 9,
        "reward": 4,
        "byol": 2 * (2 - math.sqrt(2)),
        "autoencoder": (batch["pixels"] > 0).float().mean().item() + 1e-6 * 0.5 * 64 * 100**2,
        "rotation": math.log(4),
    }
    assert {n: x(batch)[f"loss_{n}"].item() for n, x in losses.items()} == pytest.approx(expected)


@pytest.mark.parametrize("length", [32, 20])
def test_the_variance_of_futures_target_is_an_output_and_ignores_padding(batch, length):
    network = RainbowNetwork(BOARD, ACTIONS, hidden=[8])
    (trunk,) = network.encoder.images
    future = auxiliary("future", trunk, shift=0)
    if length < 32:
        batch["collector", "mask"] = (torch.arange(32) < length).expand(2, 32)
    out = objectives.CombinedLoss(objectives.RainbowLoss(network), {future: 3.0})(batch)
    features = trunk.encode(batch["next"][:, :length].reshape(-1)).detach().numpy()
    assert out["future_variance"].item() == pytest.approx(features.var(0).mean(), rel=1e-4)
    assert not out["future_variance"].requires_grad


def test_trunk_passes_are_shared_and_a_weight_of_zero_costs_none(batch):
    network, passes = RainbowNetwork(BOARD, ACTIONS, hidden=[8]), []
    (trunk,) = network.encoder.images
    trunk.convs.register_forward_hook(lambda *_: passes.append(1))
    weights = {"future": 2.0, "reward": 1.0, "autoencoder": 1.0, "byol": 0.0, "rotation": 0.0}
    losses = {auxiliary(name, trunk, shift=1): weight for name, weight in weights.items()}
    out = objectives.CombinedLoss(objectives.RainbowLoss(network), losses, shift_main=True)(batch)
    assert len(passes) == 3 + 2
    assert out["loss_future"] == 2 * out["future"] and "loss_byol" not in out
    assert batch["td_error"].shape == (2, 32)


def test_byols_target_is_a_slow_copy():
    loss = auxiliary("byol", ImageEncoder(BOARD))
    updater, target = (
        SoftUpdate(loss, eps=0.999),
        loss.target_online_params["encoder", "convs", "0", "bias"],
    )
    before = target.clone()
    loss.encoder.convs[0].bias.data += 1
    updater.step()
    assert_close(target, before + 0.001)


def test_n_step_pairs_are_refused(batch):
    batch["steps_to_next_obs"] = torch.full((2, 32), 3)
    with pytest.raises(InputError, match="one_step=True"):
        auxiliary("reward", ImageEncoder(BOARD))(batch)


def test_a_cut_episode_that_ends_on_an_empty_mask_bootstraps_from_a_legal_move():
    network = RainbowNetwork(
        spaces.Box(-1, 1, (3,)), spaces.Discrete(2), hidden=[4], atoms=3, v_min=-10, v_max=10
    )
    network.advantage.output.bias_mu.data = torch.tensor([0.0, 0, 50, 50, 0, 0])  # Q is [10, -10].
    batch = transitions(4).set("action", torch.ones(4, dtype=torch.long))
    batch["next", "terminated"].fill_(False)
    batch["action_mask"] = torch.tensor([0.0, 1]).expand(4, 2)
    loss, found = objectives.RainbowLoss(network).eval(), {}
    for last in ((0.0, 0), (0.0, 1), (1.0, 1)):
        batch["next", "action_mask"] = torch.tensor(last).expand(4, 2)
        found[last] = loss(batch)["loss_qvalue"].item()
    assert found[0, 0] == found[0, 1] < found[1, 1] - 10
