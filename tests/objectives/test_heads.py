"""SAC and TD3 with each value head, beside slow references, and what batch norm reads and moves."""

import pytest
import torch
from torch.testing import assert_close

from tests.helpers import SMALL, box, episode, train, transitions
from trl_components import functional, modules
from trl_components.data import ReplayBuffer, RewardScaler, mixed_batches
from trl_components.errors import InputError
from trl_components.objectives import SACLoss, TD3Loss
from trl_components.training import Group, Learner

BOTH = pytest.mark.parametrize("kind", [SACLoss, TD3Loss])


def make(kind, head=None, backbone=None, **options):
    backbone = backbone or modules.PlainBackbone([8])
    actor = modules.SquashedGaussianActor if kind is SACLoss else modules.DeterministicActor
    critics = modules.CriticEnsemble(box(3), box(2), backbone=backbone, head=head)
    options |= {"alpha_init": 0.3} if kind is SACLoss else {"policy_noise": 0}
    loss = kind(actor(box(3), box(2), backbone=backbone), critics, gamma=0.9, **options)
    for target in loss.target_qvalue_network_params.values(True, True):
        target.data.add_(0.3 * torch.randn_like(target))
    return loss


def slow_categorical(own, following, reward, discount, penalty):
    support = [-2.0, -1.0, 0.0, 1.0, 2.0]
    means = [sum(p * z for p, z in zip(x.softmax(0), support, strict=True)) for x in following]
    wanted = [0.0] * 5
    for mass, atom in zip(following[means.index(min(means))].softmax(0), support, strict=True):
        moved = min(max(reward + discount * (atom - penalty), -2), 2)
        for place, other in enumerate(support):
            wanted[place] += mass * max(0, 1 - abs(moved - other))
    return sum(-m * x for logits in own for m, x in zip(wanted, logits.log_softmax(0), strict=True))


def slow_quantile(own, following, reward, discount, penalty):
    lowest, total = min(following, key=lambda x: x.mean()), 0
    for quantiles in own:
        for place, quantile in enumerate(quantiles):
            for sample in lowest:
                error = reward + discount * (sample - penalty) - quantile
                huber = error**2 / 2 if abs(error) < 1 else abs(error) - 0.5
                total += abs((place + 0.5) / 5 - float(error < 0)) * huber / 25
    return total


@BOTH
@pytest.mark.parametrize(
    ("head", "reference"),
    [
        (modules.CategoricalHead(5, -2, 2), slow_categorical),
        (modules.QuantileHead(5), slow_quantile),
    ],
)
def test_the_critics_loss_is_the_slow_references(kind, head, reference):
    loss, batch = make(kind, head, reduction="none"), transitions(12)
    actor, critics, following = loss.actor_network, loss.qvalue_network, batch["next"]
    torch.manual_seed(1)
    found = loss(batch)
    torch.manual_seed(1)
    action, log_prob = (
        actor.sample(following) if kind is SACLoss else (actor.choose(following), torch.zeros(12))
    )
    with loss.using_target("qvalue_network"):
        targets = critics.outputs(following, action, 2)
    own, discount = critics.outputs(batch, batch["action"], 2), 0.9 * ~following["terminated"][:, 0]
    rows = zip(
        own.unbind(1),
        targets.unbind(1),
        following["reward"][:, 0],
        discount,
        0.3 * log_prob,
        strict=True,
    )
    assert_close(found["loss_qvalue"], torch.stack([reference(*row) for row in rows]))
    # The actor climbs the expected values.
    action, log_prob = actor.sample(batch) if kind is SACLoss else (actor.choose(batch), 0)
    outputs = critics.outputs(batch, action, 2)
    means = (
        outputs.mean(-1)
        if reference is slow_quantile
        else outputs.softmax(-1) @ torch.arange(-2.0, 3)
    )
    assert_close(
        found["loss_actor"], 0.3 * log_prob - (means.amin(0) if kind is SACLoss else means[0])
    )


def test_the_quantile_loss_by_hand():
    # Fractions 1/4 and 3/4. The errors are 3 and -1/2.
    loss = functional.quantile_huber_loss(torch.tensor([0.0, 3.5]), torch.tensor([3.0]))
    assert loss == (0.25 * 2.5 + 0.25 * 0.125) / 2


def test_a_head_refuses_a_second_loss():
    with pytest.raises(InputError, match="own loss"):
        make(SACLoss, modules.QuantileHead(), loss_function="l1")


@BOTH
def test_which_statistics_each_pass_reads_and_moves(kind):
    loss, batch = make(kind, backbone=modules.BatchNormBackbone([4])), transitions(6)
    passes = {"actor": [], "critics": []}
    norms = {"actor": loss.actor_network.net[0], "critics": loss.qvalue_network.net[0]}
    for name, norm in norms.items():
        norm.running_mean.fill_(0.5)
        norm.register_forward_hook(
            lambda norm, inputs, output, name=name: passes[name].append(
                (
                    inputs[0].detach(),
                    ((output - norm.bias[: len(output)]) / norm.weight[: len(output)]).detach(),
                )
            )
        )
    loss(batch)

    def by_batch(x):
        return (x - x.mean(-2, keepdim=True)) / (
            x.var(-2, correction=0, keepdim=True) + 1e-3
        ).sqrt()

    # a' comes from the running statistics. The actor's own loss uses the batch's, and moves them.
    (following, read), (now, trained) = passes["actor"]
    assert_close(read, (following - 0.5) / 1.001**0.5)
    assert_close(trained, by_batch(now))
    assert_close(norms["actor"].running_mean, 0.99 * 0.5 + 0.01 * now.mean(0))
    # Target and online critics see one batch of both halves. Only the online pass moves anything.
    (joint, target), (same, online), (climbed, judged) = passes["critics"]
    assert torch.equal(joint, same) and torch.equal(joint[0, :, :3], torch.cat([now, following]))
    assert_close(target, by_batch(joint), atol=1e-4, rtol=1e-4)
    assert_close(online, by_batch(joint))
    mean, variance = norms["critics"].running_mean, norms["critics"].running_var
    assert_close(mean, 0.99 * 0.5 + 0.01 * joint.mean(1, keepdim=True))
    assert_close(variance, 0.99 + 0.01 * joint.var(1, correction=0, keepdim=True))
    assert_close(judged, ((climbed - mean) / (variance + 1e-3).sqrt())[: len(judged)])


def test_the_next_half_stays_in_the_online_critics_graph():
    loss, batch = make(TD3Loss, backbone=modules.BatchNormBackbone([4])), transitions(6)
    following = batch["next", "observation"].requires_grad_()
    assert torch.autograd.grad(loss(batch)["loss_qvalue"], following)[0].all()


@pytest.mark.parametrize("backbone", [modules.BatchNormBackbone, modules.ResidualBackbone])
def test_unit_norms_hold_after_each_step_and_targets_are_not_projected(backbone):
    loss = make(TD3Loss, backbone=backbone([8], unit_norm=True))
    actor, critics = loss.actor_network.net, loss.qvalue_network.net
    start, target = (
        critics[1].weight.clone(),
        loss.target_qvalue_network_params["net", "1", "weight"],
    )
    old_target = target.clone()
    assert_close(actor[-1].weight @ actor[-1].weight.T, torch.eye(2), atol=1e-5, rtol=0)
    Learner(loss, {"all": Group("*", torch.optim.Adam(loss.parameters(), 0.2))}).update(
        transitions(9)
    )
    assert not torch.allclose(critics[1].weight, start) and torch.equal(target, old_target)
    for norms in (actor[1].weight.norm(dim=1), *(critics[i].weight.norm(dim=1) for i in (1, -1))):
        assert_close(norms, torch.ones_like(norms))
    size = (actor[0].weight.square() + actor[0].bias.square()).sum()
    assert torch.isclose(size, torch.tensor(3.0)) == (backbone is modules.ResidualBackbone)


@pytest.mark.parametrize(("limit", "size"), [(None, 2**0.5), (1.0, 4.5 / 0.875)])
def test_reward_scaling_by_hand(limit, size):
    # G is 2, then 0.5 x 2 + 4 = 5, then 2 at the episode's end. Its variance is 2.
    # The episode is cut with a sum of 0.5 x 5 + 2, which covers 1 - 0.5^3 of the horizon.
    replay = ReplayBuffer(9, batch_size=30, reward_scaler=RewardScaler(0.5, limit=limit))
    replay.extend(episode([2.0], end=None))
    replay.extend(episode([4.0, 2.0], start=1))
    assert replay.storage[:]["next", "reward"].flatten().tolist() == [2, 4, 2]
    for batch in (replay.sample(), next(replay.batches(3))):
        assert_close(batch["next", "reward"].unique(), torch.tensor([2.0, 4.0]) / size)
    other = ReplayBuffer(9)
    other.extend(episode([10.0]))
    mixed = next(mixed_batches(replay, other, 1, real_share=0.5))
    assert_close(mixed["next", "reward"].unique(), torch.tensor([2.0, 4.0, 10.0]) / size)


@pytest.mark.parametrize(
    ("gamma", "end", "largest"),
    [(0.99, "truncated", 200), (0.99, "terminated", 200 * (1 - 0.99**19)), (1, "truncated", 38)],
)
def test_a_bounded_scale_looks_past_a_time_limit_as_values_do(gamma, end, largest):
    first, second = RewardScaler(gamma, limit=1), RewardScaler(gamma, limit=1)
    first.observe(episode([2.0] * 13, end=None))
    second.load_state_dict(first.state_dict())
    second.observe(episode([2.0] * 7, end=end))
    assert second.factor == pytest.approx(1 / largest)


def test_masked_steps_are_skipped_and_each_environment_keeps_its_own_return():
    # G is 2 and then 5 in one environment, and 8 in the other. Its variance is 6.
    steps = torch.stack([episode([2.0, 99.0, 4.0], end=None), episode([99.0, 8.0, 99.0], end=None)])
    steps["collector", "mask"] = steps["next", "reward"][..., 0] < 99
    for length in (1, 3):
        replay = ReplayBuffer(9, reward_scaler=RewardScaler(0.5))
        replay.extend(steps.clone().set(("collector", "mask"), torch.zeros(2, 3, dtype=torch.bool)))
        for workspace in steps.split(length, 1):
            replay.extend(workspace)
        assert replay.reward_scaler.factor == pytest.approx(6**-0.5)


def test_batch_norm_refuses_to_train_on_one_row():
    actor = modules.DeterministicActor(box(3), box(2), backbone=modules.BatchNormBackbone([4]))
    with pytest.raises(InputError, match="one row"):
        actor(transitions(1))
    assert actor.eval()(transitions(1))["action"].shape == (1, 2)


def test_widths_that_a_preset_overrides_are_pointed_out(tmp_path):
    with pytest.warns(match="hidden=.16. has no effect without actor.hidden=null"):
        train("sac", tmp_path, f"preset=fast {SMALL} total_steps=60 eval.max_steps=2")


def test_rewards_that_have_all_been_zero_are_left_alone():
    scaler = RewardScaler(0.9, limit=5)
    scaler.observe(episode([0.0, 0.0]))
    assert scaler.factor == 1
