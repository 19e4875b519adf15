"""Backbones, heads, and actors that users change."""

import pytest
import torch
from gymnasium import spaces
from tensordict.nn import TensorDictModule
from torch import nn
from torch.testing import assert_close
from torchrl.envs import GymEnv, SerialEnv
from torchrl.modules import BatchRenorm1d, NoisyLinear

from tests.helpers import box, reached, transitions
from tests.toys import Counter, Signpost
from trl_components import modules
from trl_components.collectors import GymCollector, evaluate
from trl_components.errors import InputError
from trl_components.modules.actors import act_with_log_prob
from trl_components.modules.description import build_network, describe_network
from trl_components.objectives import RainbowLoss, SACLoss, TD3Loss

OURS = [
    modules.PlainBackbone([5], activation="elu", layer_norm=True),
    modules.BatchNormBackbone([5, 4], unit_norm=True),
    modules.ResidualBackbone([4, 4], activation="silu"),
]


def test_a_users_backbone_is_called_once_for_each_member():
    calls = []

    def backbone(*sizes):
        calls.append(sizes)
        return nn.Linear(*sizes)

    critics = modules.CriticEnsemble(box(3), box(2), members=3, backbone=backbone)
    batch = transitions(2, 4)
    rows = torch.cat([batch["observation"], batch["action"]], -1)
    assert calls == [(5, 1)] * 3
    assert_close(
        critics(batch)["state_action_value"], torch.cat([x(rows) for x in critics.net], -1)
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backbone": nn.Linear(5, 1)}, "must be a function"),
        ({"backbone": lambda *_, one=nn.Linear(5, 1): one}, "new module at each call"),  # noqa: B008
        ({"backbone": lambda n, m: nn.Linear(n, 7)}, "out_features=1"),
        ({"backbone": nn.Linear, "hidden": [8]}, "Leave out hidden"),
    ],
)
def test_a_wrong_backbone_is_named(options, message):
    with pytest.raises(InputError, match=message):
        modules.CriticEnsemble(box(3), box(2), **options)(transitions(4))


@pytest.mark.parametrize("backbone", OURS, ids=lambda x: type(x).__name__)
def test_a_stacked_backbone_is_its_members_side_by_side(backbone):
    stacked, rows = backbone.stacked(2, 3, 6), torch.randn(2, 9, 3)
    for parameter in stacked.parameters():
        nn.init.normal_(parameter)
    singles = [backbone(3, 6) for _ in range(2)]
    for member, single in enumerate(singles):
        single.load_state_dict(
            {
                name: x[member].T if single.state_dict()[name].ndim == 2 else x[member, 0]
                for name, x in stacked.state_dict().items()
            }
        )
    for training in (True, False):
        expected = torch.stack([x.train(training)(r) for x, r in zip(singles, rows, strict=True)])
        assert_close(stacked.train(training)(rows), expected, atol=1e-4, rtol=1e-4)
    assert_close(stacked(rows[:1]), expected[:1], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("backbone", OURS, ids=lambda x: type(x).__name__)
def test_networks_with_our_backbones_are_rebuilt(backbone):
    head = modules.CategoricalHead(7, -1, 3)
    for network in (
        modules.SquashedGaussianActor(box(3), box(2), backbone=backbone, min_log_std=-1),
        modules.RainbowNetwork(box(3), spaces.Discrete(3), hidden=[4], backbone=backbone),
        modules.CriticEnsemble(box(3), box(2), backbone=backbone, head=head),
    ):
        rebuilt, batch = build_network(describe_network(network)), transitions(5)
        rebuilt.load_state_dict(network.state_dict())
        assert_close(*(each.eval()(batch.clone()).to_dict() for each in (rebuilt, network)))
    assert describe_network(modules.DeterministicActor(box(3), box(2), backbone=nn.Linear)) is None


def test_networks_take_torchrl_specs():
    for env in (GymEnv("Pendulum-v1"), SerialEnv(2, lambda: GymEnv("Pendulum-v1"))):
        specs = env.observation_spec, env.full_action_spec
        actor = modules.SquashedGaussianActor(*specs, hidden=[4])
        rollout = env.rollout(3, actor).detach()
        assert actor.action_space == box(1, 2) and actor.encoder.out_features == 3
        assert SACLoss(actor, modules.CriticEnsemble(*specs))(rollout)["loss_qvalue"].isfinite()
    for numbers in (True, False):
        env = GymEnv("CartPole-v1", categorical_action_encoding=numbers)
        network = modules.RainbowNetwork(env.observation_spec, env.action_spec)
        assert RainbowLoss(network)(env.rollout(3, network))["loss_qvalue"].isfinite()


def halved(base, method):
    """An actor whose actions are half its parent's, by an override of `method`."""

    def forward(self, batch):
        return base.forward(self, batch).set("action", batch["action"] / 2)

    def choose(self, observation, explore=False):
        return base.choose(self, observation, explore) / 2

    def sample(self, observation):
        action, log_prob = base.sample(self, observation)
        return action / 2, log_prob

    override = {"forward": forward, "choose": choose, "sample": sample}[method]
    actor = type("Halved", (base,), {method: override})(box(1), box(1), hidden=[])
    actor.net[0].weight.data.zero_()
    actor.net[0].bias.data[0] = 9.0 if base is modules.SquashedGaussianActor else 3.0
    return actor


@pytest.mark.filterwarnings("ignore:Halved overrides sample")
@pytest.mark.parametrize(
    ("kind", "method"),
    [(SACLoss, "forward"), (SACLoss, "choose"), (SACLoss, "sample"), (TD3Loss, "forward")],
)
def test_the_collector_and_the_loss_see_one_policy(kind, method):
    base = modules.SquashedGaussianActor if kind is SACLoss else modules.DeterministicActor
    actor, critics, judged = halved(base, method), modules.CriticEnsemble(box(1), box(1)), []
    values = critics.values
    critics.values = lambda batch, action, k: judged.append(action) or values(batch, action, k)
    batch = GymCollector(Counter(action_space=box(1)), actor, frames_per_batch=6).collect()[0]
    loss = kind(actor, critics, **({} if kind is SACLoss else {"policy_noise": 0}))
    assert "net.0.bias" in reached(loss(batch)["loss_actor"], actor)
    assert len(judged) == 3
    for actions in (batch["action"], *judged):
        assert_close(actions, torch.full((6, 1), 0.5), atol=0.01, rtol=0)


def test_an_override_that_evaluation_would_miss_is_named():
    with pytest.warns(match="Halved overrides sample, which evaluation does not call"):
        halved(modules.SquashedGaussianActor, "sample")


@pytest.mark.parametrize("method", ["forward", "choose"])
def test_an_action_that_is_changed_afterwards_keeps_the_density_of_its_sample(method):
    actor, batch = halved(modules.SquashedGaussianActor, method), transitions(5, observations=1)
    with torch.random.fork_rng():
        action, log_prob = actor.sample(batch)
    assert_close(act_with_log_prob(actor, batch), (action / 2, log_prob))
    assert "action_log_prob" not in batch


def test_an_actor_whose_density_is_unknown_is_refused():
    class Greedy(modules.SquashedGaussianActor):
        def forward(self, batch):
            return batch.set("action", self.gaussian(batch)[0].tanh())

    with pytest.raises(InputError, match="no known density"):
        SACLoss(Greedy(box(3), box(2)), modules.CriticEnsemble(box(3), box(2)))(transitions(4))


class OwnNorm(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.register_buffer("centre", torch.zeros(size))

    def forward(self, x):
        if self.training:
            self.centre = 0.5 * (self.centre + x.detach().mean(0))
        return x - self.centre


@pytest.mark.parametrize("kind", [BatchRenorm1d, OwnNorm])
def test_acting_and_target_passes_move_no_statistics_and_noisy_layers_stay_noisy(kind):
    norm, noisy = kind(1), NoisyLinear(1, 1, std_init=0.01, use_exploration_type=False)
    policy = TensorDictModule(nn.Sequential(norm, noisy), ["observation"], ["action"])
    before = {name: buffer.clone() for name, buffer in norm.named_buffers()}
    workspace = GymCollector(
        Counter(action_space=box(1, 99)), policy, frames_per_batch=3
    ).collect()[0]
    assert_close(workspace["action"], noisy(workspace["observation"]), atol=1e-4, rtol=0)
    assert not torch.allclose(workspace["action"], noisy.eval()(workspace["observation"]))
    TD3Loss(policy, modules.CriticEnsemble(box(1), box(1)), action_spec=box(1)).value_loss(
        workspace
    )
    assert_close(dict(norm.named_buffers()), before)
    assert norm.training


def test_evaluation_takes_the_vocabulary_of_training():
    collector = GymCollector(Signpost, frames_per_batch=20, seed=0)
    collector.collect()
    right = int(collector.vocabulary.encode("right")[0])
    policy = TensorDictModule(
        lambda ids: 2.0 * (ids[:, 1:2] == right) - 1, ["instruction"], ["action"]
    )
    assert evaluate(Signpost, policy, vocabulary=collector.vocabulary).mean_return == 1
    with pytest.raises(InputError, match="vocabulary=collector.vocabulary"):
        evaluate(Signpost, policy)


def test_the_density_that_an_override_of_sample_returns_is_the_one_that_counts():
    class Narrow(modules.SquashedGaussianActor):
        def sample(self, observation):
            action, log_prob = super().sample(observation)
            return action / 2, log_prob + 0.7

        def choose(self, observation, explore=False):
            return self.sample(observation)[0] if explore else super().choose(observation) / 2

    actor, batch = Narrow(box(3), box(1), hidden=[]), transitions(5)
    with torch.random.fork_rng():
        expected = actor.sample(batch)
    assert_close(act_with_log_prob(actor, batch), expected)
