import copy
import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict.nn import TensorDictModule
from torch import nn
from torch.testing import assert_close
from torchrl.modules import ValueOperator
from torchrl.objectives import HardUpdate, SoftUpdate

from tests.helpers import box, names_under, reached, transitions
from trl_components import modules
from trl_components.errors import InputError
from trl_components.objectives import DrQV2Loss, SACLoss, TD3Loss

BOTH = pytest.mark.parametrize("kind", [SACLoss, TD3Loss])


def make(kind, action_space=None, members=2, **options):
    actor = modules.SquashedGaussianActor if kind is SACLoss else modules.DeterministicActor
    spaces = box(3), action_space or box(2)
    critics = modules.CriticEnsemble(*spaces, hidden=[8], members=members)
    return kind(actor(*spaces, hidden=[8]), critics, **options)


@torch.no_grad()
def set_values(loss, online, target):
    """Make each critic a constant."""
    for params, values in (
        (loss.qvalue_network_params, online),
        (loss.target_qvalue_network_params, target),
    ):
        params["net", "2", "weight"].zero_()
        params["net", "2", "bias"].copy_(torch.tensor(values).view(-1, 1, 1))


def endings():
    """Reward 1: truncated, terminated, and both."""
    batch = transitions(3)
    batch["next", "reward"] = torch.ones(3, 1)
    batch["next", "terminated"] = torch.tensor([[False], [True], [True]])
    batch["next", "truncated"] = torch.tensor([[True], [False], [True]])
    batch["next", "done"] = torch.ones(3, 1, dtype=torch.bool)
    return batch


def without_entropy(kind):
    return {"alpha_init": 1e-20} if kind is SACLoss else {}


@BOTH
def test_a_time_limit_bootstraps_and_termination_does_not(kind):
    loss, batch = make(kind, gamma=0.9, **without_entropy(kind)), endings()
    set_values(loss, [0, 0], [77, 10])
    assert loss(batch)["loss_qvalue"].item() == pytest.approx(2 * (100 + 1 + 1) / 3)
    assert_close(batch["td_error"], torch.tensor([10.0, 1, 1]))


@BOTH
@pytest.mark.parametrize(
    ("function", "errors"), [("l2", [18, 8, 8]), ("l1", [6, 4, 4]), ("smooth_l1", [5, 3, 3])]
)
def test_n_step_reward_scale_and_weights(kind, function, errors):
    options = {"gamma": 0.5, "reward_scale": 2, "loss_function": function, "reduction": "none"}
    loss, batch = make(kind, **options, **without_entropy(kind)), endings()
    batch["steps_to_next_obs"], batch["priority_weight"] = (
        torch.tensor([3, 2, 1]),
        torch.tensor([1, 0.5, 0]),
    )
    set_values(loss, [0, 0], [8, 9])  # Targets: 2 + 8 / 8, 2 and 2.
    assert_close(loss(batch)["loss_qvalue"], torch.tensor(errors) * batch["priority_weight"])


@pytest.mark.parametrize(("choice", "expected"), [("first", -4), ("min", -2), ("mean", -3)])
def test_the_value_that_td3s_actor_climbs(choice, expected):
    loss = make(TD3Loss, actor_value=choice)
    set_values(loss, [4, 2], [99, 99])
    assert loss(transitions(5))["loss_actor"].item() == expected


@pytest.mark.parametrize("kind", [TD3Loss, DrQV2Loss])
def test_the_saturation_penalty_is_on_the_outputs_before_tanh_in_any_units(kind):
    bounds = spaces.Box(np.float32([0, -5]), np.float32([4, 5]))
    loss = make(kind, bounds, saturation_penalty=0.1)
    set_values(loss, [4, 4], [99, 99])
    last = loss.actor_network.net[-1]
    with torch.no_grad():
        last.weight.zero_()
        last.bias.copy_(torch.tensor([3.0, -1.0]))
    value = loss(transitions(5))["loss_actor"]
    assert value.item() == pytest.approx(-4 + 0.1 * (9 + 1) / 2, abs=1e-4)
    slopes = torch.autograd.grad(value, last.bias)[0]
    assert slopes.flatten().tolist() == pytest.approx([0.3, -0.1], abs=1e-4)


def test_redq_takes_the_minimum_of_a_random_subset_and_the_mean_for_the_actor():
    loss = make(SACLoss, members=3, subset_size=2, gamma=1, alpha_init=1e-20)
    set_values(loss, [-3, 0, 0], [10, 20, 30])
    errors = [loss.qvalue_loss(endings())[1]["td_error"][0].item() for _ in range(150)]
    assert set(errors) == {14, 24}
    assert errors.count(14) == pytest.approx(100, abs=20)
    assert loss(endings())["loss_actor"].item() == pytest.approx(1)


def test_the_temperature_options():
    log_prob = torch.tensor([5.0])
    assert make(SACLoss, alpha_init=2).alpha_loss(log_prob).item() == pytest.approx(
        -3 * math.log(2)
    )
    assert make(SACLoss, alpha_init=2, alpha_loss="linear").alpha_loss(
        log_prob
    ).item() == pytest.approx(-6)
    assert not make(SACLoss, fixed_alpha=True)(transitions(2))["loss_alpha"].requires_grad


def test_target_entropy():
    assert make(SACLoss, box(6)).target_entropy == -6
    assert make(SACLoss, box(6), entropy_multiplier=0.5).target_entropy == -3
    assert make(SACLoss, box(6), target_entropy=0.0).target_entropy == 0


def test_sac_does_not_depend_on_the_units_of_actions():
    outputs = []
    for bound in (1, 2):
        torch.manual_seed(0)
        outputs.append(make(SACLoss, box(2, bound))(transitions(9, bound=bound)))
    assert_close(outputs[0].to_dict(), outputs[1].to_dict())


def test_td3s_target_actions_differ_by_row_and_stay_inside():
    space = spaces.Box(np.float32([-1, 0, 10]), np.float32([1, 1, 20]))
    loss, seen = make(TD3Loss, space, policy_noise=2, noise_clip=5), []
    values = loss.qvalue_network.values
    loss.qvalue_network.values = lambda batch, action, k: (
        seen.append(action) or values(batch, action, k)
    )
    loss(transitions(1, actions=3).expand(200).clone())
    assert_close(seen[0].amin(0), torch.tensor(space.low))
    assert_close(seen[0].amax(0), torch.tensor(space.high))


@BOTH
def test_each_term_reaches_only_what_it_trains(kind):
    loss = make(kind)
    out = loss(transitions(16))
    assert reached(out["loss_actor"], loss) == names_under(loss, "actor_network")
    assert reached(out["loss_qvalue"], loss) == names_under(loss, "qvalue_network")
    assert kind is TD3Loss or reached(out["loss_alpha"], loss) == {"log_alpha"}
    assert not any(value.requires_grad for key, value in out.items() if not key.startswith("loss"))


def test_a_shared_trunk_is_trained_by_the_critics_alone():
    encoder = modules.ObservationEncoder(spaces.Box(0, 255, (1, 5, 5), np.uint8))
    actor = modules.SquashedGaussianActor(encoder, box(2), hidden=[8])
    loss, batch = SACLoss(actor, modules.CriticEnsemble(encoder.sibling(), box(2))), transitions(4)
    batch["pixels"], batch["next", "pixels"] = torch.randint(255, (2, 4, 1, 5, 5)).byte()
    out = loss(batch)
    assert not reached(out["loss_actor"], encoder)
    assert len(reached(out["loss_qvalue"], encoder)) == 2


@BOTH
def test_any_batch_shape_gives_the_same_loss(kind):
    loss, batch, outputs = make(kind), transitions(2, 3), []
    for data in (batch, batch.reshape(-1)):
        torch.manual_seed(0)
        outputs.append(loss(data).to_dict())
    assert_close(*outputs)
    assert batch["td_error"].shape == (2, 3) and loss(batch[0, 0])["loss_qvalue"].ndim == 0


@BOTH
def test_keys_can_be_renamed_and_nested(kind):
    loss, batch = make(kind), transitions(4)
    torch.manual_seed(0)
    expected = loss(batch.clone())
    loss.set_keys(action=("agent", "u"), reward=("agent", "r"), priority="error")
    batch.rename_key_("action", ("agent", "u")).rename_key_(
        ("next", "reward"), ("next", "agent", "r")
    )
    batch = batch.select(*loss.in_keys)
    torch.manual_seed(0)
    assert_close(loss(batch).to_dict(), expected.to_dict())
    assert "error" in batch
    loss.set_keys(reward=None)
    assert ("next", "reward") in loss.in_keys


@BOTH
def test_torchrls_updaters_move_the_targets_also_of_a_copy(kind):
    original = make(kind)
    loss = copy.deepcopy(original)
    soft, hard = SoftUpdate(loss, tau=0.25), HardUpdate(loss, value_network_update_interval=1)
    set_values(loss, [4, 8], [0, 0])
    soft.step()
    assert loss(transitions(2))["target_q1"] == 2
    hard.step()
    assert loss(transitions(2))["target_q1"] == 8
    assert original(transitions(2))["target_q1"] != 8


class NormalizingCritic(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(1, eps=1e-12, momentum=0.5)

    def forward(self, observation, action):
        return self.norm(observation[..., :1]) + 0 * action[..., :1]


def test_batch_norm_statistics_reach_the_target_which_leaves_them_alone():
    critic, batch = NormalizingCritic(), transitions(4)
    actor = TensorDictModule(nn.Linear(3, 2), ["observation"], ["action"])
    loss = TD3Loss(actor, [ValueOperator(critic, ["observation", "action"])], action_spec=box(2))
    critic.norm.running_mean.fill_(3)
    batch["observation"][:], batch["next", "observation"][:] = 3, 10
    assert loss(batch)["target_q0"].item() == pytest.approx(7)
    assert (critic.norm.running_mean, critic.norm.num_batches_tracked) == (3, 1)
    assert critic.training and not loss.eval().training and not critic.training


def test_bad_arguments_are_named():
    with pytest.raises(InputError, match="subset_size"):
        make(SACLoss, subset_size=3)
    with pytest.raises(InputError, match="num_qvalue_nets is 5"):
        make(TD3Loss, num_qvalue_nets=5)
    with pytest.raises(InputError, match="action_spec_unbatched"):
        make(SACLoss, action_spec=spaces.Box(-1, 1, (4, 2)))(transitions(4))


@pytest.mark.parametrize(
    ("backbone", "rows"),
    [
        (modules.PlainBackbone([8], layer_norm=True), 2),
        (modules.ResidualBackbone([8]), 2),
        (modules.PlainBackbone([8]).__call__, 5),
    ],
)
def test_the_drawn_critics_give_what_they_do_among_all(backbone, rows):
    critics = modules.CriticEnsemble(box(3), box(2), members=5, backbone=backbone)
    batch, drawn, seen = transitions(6), torch.tensor([4, 1]), []
    critics(batch)  # Each member's running statistics become its own.
    expected = critics.eval().outputs(batch, batch["action"], 5)[drawn]
    critics.net.register_forward_hook(lambda layer, x, y: seen.append(len(y)))
    torch.testing.assert_close(critics.drawn_outputs(batch, batch["action"], drawn), expected)
    assert seen == [rows]
