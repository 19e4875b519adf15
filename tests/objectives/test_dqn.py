"""DQN's loss, and TorchRL's value actors in it and in Rainbow's."""

import copy

import pytest
import torch
import torchrl.objectives as stock
from gymnasium import spaces
from tensordict import TensorDict
from torch import nn
from torch.testing import assert_close
from torchrl.data import Categorical, MultiStep, OneHot
from torchrl.modules import MLP, DistributionalQValueActor, QValueActor

from tests.helpers import box, transitions
from trl_components.collectors import GymCollector
from trl_components.data import ReplayBuffer, ReplayStorage
from trl_components.errors import InputError
from trl_components.modules import QNetwork
from trl_components.objectives import DQNLoss, RainbowLoss


def with_outputs(online, target, **options):
    """Whatever it observes, each network's last layer gives these. Actions start at 5."""
    dueling = options.pop("dueling", False)
    network = QNetwork(box(1), spaces.Discrete(3, start=5), hidden=[], dueling=dueling)
    nn.init.zeros_(network.net[0].weight)
    network.net[0].bias.data = torch.tensor(online)
    loss = DQNLoss(network, gamma=0.5, reduction="none", **options)
    loss.target_value_network_params["net", "0", "bias"].data.copy_(torch.tensor(target))
    return loss


def steps(**more):
    """Action 5 pays 1: within an episode, at a termination, and at a time limit."""
    ends = {"terminated": [[False], [True], [False]], "done": [[False], [True], [True]]}
    following = {"observation": torch.zeros(3, 1), "reward": torch.ones(3, 1), **ends}
    root = {"observation": torch.zeros(3, 1), "action": torch.full((3,), 5)}
    return TensorDict({**root, "next": following}, [3]).update(more)


@pytest.mark.parametrize(
    ("options", "errors"), [({}, [9, 0, 9]), ({"double_dqn": False}, [20, 0, 20])]
)
def test_the_online_network_picks_and_the_target_values(options, errors):
    loss, batch = with_outputs([1.0, 3, 2], [4.0, 18, 40], **options), steps()
    assert loss(batch)["loss_qvalue"].tolist() == [x**2 for x in errors]
    assert batch["td_error"].tolist() == errors


def test_masks_spans_and_weights_count():
    masks = torch.tensor([[1, 0, 1], [1, 1, 1], [0, 0, 0]])  # The last keeps the one before.
    batch = steps(
        next={"action_mask": masks},
        action_mask=torch.tensor([[1, 0, 0]] * 3),
        steps_to_next_obs=torch.tensor([2, 1, 1]),
        priority_weight=torch.tensor([0.5, 1, 1]),
    )
    loss = with_outputs([1.0, 3, 2], [4.0, 18, 40], loss_function="smooth_l1")
    assert loss(batch)["loss_qvalue"].tolist() == [0.5 * (10 - 0.5), 0, 2 - 0.5]


def test_dueling_takes_the_mean_advantage_off():
    network = with_outputs([10.0, 1, 2, 6], [0.0] * 4, dueling=True).value_network
    assert network.q_values(steps())[0].tolist() == [8, 9, 13]


def beside_torchrl(ours, theirs, spec, layer):
    batch, results = transitions(32).set("action", spec.rand([32])), []
    for loss in (ours, theirs):
        for target in loss.target_value_network_params.values(True, True):
            target.data.mul_(-0.5)  # So that using the online network would show.
        (value,) = (x for key, x in loss(batch.clone()).items() if key.startswith("loss"))
        value.backward()
        results.append(value)
    assert_close(*results)
    assert_close(layer.weight.grad, next(theirs.parameters()).grad)


@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize("spec", [Categorical(4), OneHot(4)])
@pytest.mark.parametrize("networks", ["ours", "theirs"])
def test_dqn_agrees_with_torchrl(networks, spec, double):
    own = QNetwork(box(3), spec, hidden=[8])
    actor = QValueActor(own.net, spec=spec)
    theirs = stock.DQNLoss(copy.deepcopy(actor), action_space=spec, double_dqn=double)
    theirs.make_value_estimator(gamma=0.9)
    ours = DQNLoss(own if networks == "ours" else actor, gamma=0.9, double_dqn=double)
    beside_torchrl(ours, theirs, spec, own.net[0])


@pytest.mark.parametrize("spec", [Categorical(4), OneHot(4)])
@pytest.mark.parametrize("states_spec", [False, True])
def test_rainbow_trains_torchrls_distributional_actor_as_torchrl_does(spec, states_spec):
    net, kind = MLP(3, (11, 4), num_cells=[8]), "one_hot" if spec.ndim else "categorical"
    actions = {"spec": spec} if states_spec else {"action_space": kind}
    actor = DistributionalQValueActor(net, torch.linspace(-2, 3, 11), **actions)
    theirs = stock.DistributionalDQNLoss(copy.deepcopy(actor), gamma=0.9)
    beside_torchrl(RainbowLoss(actor, gamma=0.9), theirs, spec, net[0])


@pytest.mark.parametrize("actions", [{"spec": Categorical(3)}, {"action_space": "categorical"}])
def test_torchrls_actor_is_kept_to_the_mask(actions):
    layer = with_outputs([1.0, 2, 100], [0.0] * 3).value_network.net
    batch = steps(action=torch.zeros(3).long(), next={"action_mask": torch.tensor([[1, 1, 0]] * 3)})
    DQNLoss(QValueActor(layer, **actions), gamma=0.5)(batch)
    assert batch["td_error"].tolist() == [1, 0, 1]


@pytest.mark.parametrize("name", ["reward", "terminated"])
def test_an_n_step_sample_is_refused_for_an_outcome_that_replay_did_not_span(name):
    collector = GymCollector("CartPole-v1", frames_per_batch=8)
    steps = collector.collect()
    steps["next", "own"] = steps["next", name]
    replay = ReplayBuffer(ReplayStorage(8, n_step=3, gamma=0.9), batch_size=4)
    replay.extend(steps)
    loss = DQNLoss(QNetwork(collector.observation_space, collector.action_space))
    loss.set_keys(**{name: "own"})
    with pytest.raises(InputError, match=f"reads 'own' as {name}"):
        loss(replay.sample())


def test_samples_of_torchrls_multi_step_are_refused():
    collector = GymCollector("CartPole-v1", frames_per_batch=8)
    loss = DQNLoss(QNetwork(collector.observation_space, collector.action_space))
    with pytest.raises(InputError, match="MultiStep does not move"):
        loss(MultiStep(0.9, 3)(collector.collect()))
