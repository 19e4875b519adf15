import copy

import pytest
import torch
import torchrl.objectives as stock
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torch.testing import assert_close
from torchrl.objectives import SoftUpdate

from tests.helpers import transitions
from tests.objectives.test_against_torchrl import critic, gaussian_actor
from trl_components.errors import InputError, NonFiniteError, RunError
from trl_components.training import Group, Learner


class Linear(nn.Module):
    """Each loss has a gradient of x for its own weights, and `loss_b` also touches `a`."""

    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Parameter(torch.zeros(2)), nn.Parameter(torch.zeros(2))
        self.register_buffer("scale", torch.ones(()))

    def forward(self, batch):
        x = batch["x"] * self.scale
        return TensorDict(loss_a=self.a @ x, loss_b=(self.a + self.b) @ x, mean=x.mean())


def x(*values):
    return TensorDict(x=torch.tensor(values))


def sgd_learner(loss, updaters=(), **options):
    groups = {
        "a": Group("loss_a", torch.optim.SGD([loss.a], 1.0), clip=2.5),
        "b": Group("loss_b", torch.optim.SGD([loss.b], 1.0), period=2),
    }
    return Learner(loss, groups, updaters, **{"compile": False, **options})


def test_groups_periods_and_clipping():
    class Updater:
        steps = 0

        def step(self):
            self.steps += 1

    loss, updater = Linear(), Updater()
    learner = sgd_learner(loss, [(updater, 3)])
    first = learner.update(x(3.0, 4.0))
    assert first.to_dict() == {"loss_a": 0, "mean": 3.5, "grad_norm_a": 5}
    for _ in range(3):
        learner.update(x(3.0, 4.0))
    assert_close(loss.a.data, torch.tensor([-6.0, -8.0]))
    assert loss.b.tolist() == [-6, -8] and updater.steps == 1


def test_the_first_non_finite_update_is_remembered_and_blocks_saving():
    learner = sgd_learner(Linear())
    for value in (1.0, 1.0, torch.nan, 1.0):
        learner.update(x(value, 1.0))
    for read in (learner.metrics, learner.state_dict):
        with pytest.raises(NonFiniteError, match="loss_a is not finite at update 3"):
            read()


def test_compiled_adam_is_torchs_and_sees_scheduled_values():
    results = []
    for compile in (False, True):
        loss = Linear()
        optimizers = (
            torch.optim.Adam([loss.a], 0.1, weight_decay=0.3),
            torch.optim.AdamW([loss.b], 0.1),
        )
        groups = {n: Group(f"loss_{n}", o, clip=4.0) for n, o in zip("ab", optimizers, strict=True)}
        learner = Learner(loss, groups, compile=compile)
        for step in range(6):
            optimizers[0].param_groups[0]["lr"] *= 0.5
            loss.scale += 1
            learner.update(x(step - 2.0, 0.01))
            if step == 2:
                learner.load_state_dict(copy.deepcopy(learner.state_dict()))
        state = loss.state_dict(), learner.metrics(), optimizers[1].state[loss.b]
        results.append(copy.deepcopy(state))
        learner.update(x(torch.inf, 0.0))
        with pytest.raises(NonFiniteError, match="update 7"):
            learner.check_finite()
    assert_close(*results)


def test_a_parameter_that_is_frozen_later_stops_moving_when_compiled():
    loss = Linear()
    learner = Learner(
        loss, {"all": Group("loss_b", torch.optim.SGD(loss.parameters(), 1.0))}, compile=True
    )
    learner.update(x(1.0, 0.0))
    loss.a.requires_grad_(False)
    learner.update(x(1.0, 0.0))
    assert (loss.a[0], loss.b[0]) == (-1, -2)


def test_torchrls_own_sac_compiles_and_matches_a_plain_loop():
    results = []
    for ours in (False, True):
        torch.manual_seed(0)
        loss = stock.SACLoss(gaussian_actor(nn.Linear(3, 4), NormalParamExtractor()), critic())
        optimizer, updater = torch.optim.SGD(loss.parameters(), 0.1), SoftUpdate(loss, tau=0.1)
        keys = ["loss_actor", "loss_qvalue", "loss_alpha"]
        learner = Learner(loss, {"all": Group(keys, optimizer)}, [updater], compile=True)
        for batch in transitions(3, 16):
            if ours:
                assert learner.update(batch)["td_error"].shape == (16,)
                continue
            optimizer.zero_grad()
            sum(loss(batch).select(*keys).values()).backward()
            optimizer.step()
            updater.step()
        results.append(learner.state_dict()["loss"])
    assert_close(*results)


def test_buffers_reach_the_targets_of_torchrls_own_losses():
    net = nn.Sequential(nn.BatchNorm1d(3, momentum=0.0), nn.Linear(3, 2))
    actor = TensorDictModule(net, ["observation"], ["action"])
    loss = stock.TD3Loss(actor, critic(), bounds=(-1, 1))
    group = Group(["loss_actor", "loss_qvalue"], torch.optim.SGD(loss.parameters(), 0.1))
    learner = Learner(loss, {"all": group}, [SoftUpdate(loss, tau=0.01)])
    net[0].running_mean.fill_(3)
    learner.update(transitions(8))
    assert loss.target_actor_network_params["module", "0", "running_mean"].tolist() == [3, 3, 3]


def test_auto_compiles_only_long_runs_and_long_extensions():
    short, long = (sgd_learner(Linear(), compile="auto", total_updates=n) for n in (100, 10**6))
    assert not short.compiled and long.compiled
    long.load_state_dict(short.state_dict())
    assert long.compiled
    long.load_state_dict({**short.state_dict(), "updates": 10**6 - 100})
    assert not long.compiled


def test_without_a_compiler_auto_warns_once_and_true_is_refused(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    learner = sgd_learner(Linear(), compile="auto", total_updates=10**6)
    with pytest.warns(match="no C\\+\\+ compiler") as caught:
        for _ in range(4):
            learner.update(x(1.0, 0.0))
    assert len(caught) == 1 and learner.loss.a.tolist() == [-4, 0]
    with pytest.raises(InputError, match="compile=false"):
        sgd_learner(Linear(), compile=True)


def test_a_loss_that_branches_on_its_data_is_never_frozen():
    class Branching(Linear):
        def forward(self, batch):
            return super().forward(batch if batch["x"].sum() > 0 else -batch)

    learner = sgd_learner(Branching(), compile="auto", total_updates=10**6)
    with pytest.warns(match="without compilation"):
        learner.update(x(1.0, 0.0))
    learner.update(x(-1.0, 0.0))
    assert learner.loss.a.tolist() == [-2, 0]
    with pytest.raises(RunError, match="Cannot compile"):
        sgd_learner(Branching(), compile=True).update(x(1.0, 0.0))


def test_wrong_groups_are_named():
    loss = Linear()
    for key, message in (("loss_c", "no output 'loss_c'"), ("loss_a", "reaches no parameter")):
        with pytest.raises(InputError, match=message):
            Learner(loss, {"b": Group(key, torch.optim.SGD([loss.b]))}).update(x(1.0, 1.0))


def test_a_weight_without_gradient_never_gets_subnormal_moments():
    loss = Linear()
    adam, reference = torch.optim.Adam([loss.a]), nn.Parameter(torch.zeros(2))
    plain = torch.optim.Adam([reference])
    learner = Learner(loss, {"a": Group("loss_a", adam)}, compile=False)
    smallest = torch.finfo(torch.float32).tiny
    for update in range(900):
        batch = x(float(update == 0), 1e-9)
        learner.update(batch)
        reference.grad = batch["x"]
        plain.step()
        assert not 0 < adam.state[loss.a]["exp_avg"][0] < smallest
    assert 0 < plain.state[reference]["exp_avg"][0] < smallest
    assert torch.equal(loss.a, reference)
