"""What a user changes between updates reaches eager and compiled updates alike."""

import copy
import math
from unittest import mock

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler
from torch.testing import assert_close
from torchrl.objectives import HardUpdate, SoftUpdate

from tests.helpers import transitions
from tests.objectives.test_actor_critic import make
from tests.training.test_learner import Linear, x
from trl_components.data import ReplayBuffer
from trl_components.graphs import cache
from trl_components.objectives import TD3Loss
from trl_components.runs.files.trees import load_tree, save_tree
from trl_components.training import Group, Learner, rate_schedule


@pytest.fixture
def compilations(monkeypatch):
    calls, real = [], cache.compile_step
    monkeypatch.setattr(cache, "compile_step", lambda *a: calls.append(1) or real(*a))
    return calls


def adam_learner(compile, schedule=lambda optimizer: None):
    loss = Linear()
    optimizer = torch.optim.Adam(loss.parameters(), 0.1)
    group = Group(["loss_a", "loss_b"], optimizer, scheduler=schedule(optimizer))
    return loss, optimizer, Learner(loss, {"all": group}, compile=compile)


@pytest.mark.parametrize("compile", [False, True])
def test_clearing_or_loading_an_optimisers_state_takes_effect(compile, compilations):
    loss, optimizer, learner = adam_learner(compile)
    for _ in range(9):
        learner.update(x(1.0, 1.0))
    stored = copy.deepcopy(optimizer.state_dict())
    optimizer.state.clear()
    learner.update(x(-1.0, -1.0))  # A first step of Adam is the rate, against the gradient.
    assert_close(loss.b.data, torch.full((2,), -0.8))
    assert learner.state_dict()["optimizers"]["all"]["state"][0]["step"] == 1
    optimizer.load_state_dict(stored)
    learner.update(x(1.0, 1.0))
    assert_close(loss.b.data, torch.full((2,), -0.9))
    assert optimizer.state[loss.b]["step"] == 10 and len(compilations) == compile


def test_tensors_that_are_replaced_reach_a_compiled_update():
    loss, _, learner = adam_learner(True)
    learner.update(x(1.0, 1.0))
    loss.b.data = torch.full((2,), 5.0)
    assert_close(learner.update(x(1.0, 1.0))["loss_b"], torch.tensor(9.8))
    loss.scale = torch.tensor(3.0)
    assert learner.update(x(1.0, 1.0))["mean"] == 3
    assert_close(loss.b.data, torch.full((2,), 4.8), atol=0.02, rtol=0)


def test_a_brief_change_in_a_long_array_reaches_a_compiled_update():
    class Weighted(Linear):
        def forward(self, batch):
            return super().forward(batch).apply(lambda value: value * float(self.weights[0]))

    loss = Weighted()
    loss.weights = np.ones(2_000)
    learner = Learner(
        loss, {"all": Group("*", torch.optim.SGD(loss.parameters(), 0.0))}, compile=True
    )
    means = []
    for weight in (1.0, 1.0, 3.0):
        loss.weights[0] = weight
        means.append(learner.update(x(1.0, 1.0))["mean"].item())
    assert means == [1, 1, 3]


def test_a_loss_that_replaces_its_buffer_is_never_frozen():
    class Counting(Linear):
        def forward(self, batch):
            self.scale = self.scale + 1
            return super().forward(batch)

    loss = Counting()
    group = Group("*", torch.optim.SGD(loss.parameters(), 0.0))
    learner = Learner(loss, {"all": group}, total_updates=10**6)
    with pytest.warns(match="replaces its buffer 'scale'"):
        assert [learner.update(x(1.0, 1.0))["mean"] for _ in range(3)] == [2, 3, 4]


def test_a_loss_that_no_group_names_is_warned_of_once():
    loss = Linear()
    learner = Learner(loss, {"a": Group("loss_a", torch.optim.SGD([loss.a]))})
    with pytest.warns(match="gives loss_b, which no Group names") as caught:
        for size in (1.0, 2.0):
            learner.update(x(size, 1.0))
    assert len(caught) == 1


class Slower(SoftUpdate):
    pass


@pytest.mark.parametrize(("kind", "share"), [(SoftUpdate, 0.25), (Slower, 0.25), (HardUpdate, 0)])
def test_the_target_of_a_weight_that_is_freed_later_moves_like_any_other(kind, share):
    loss = make(TD3Loss)
    weight = loss.qvalue_network.net[0].weight.requires_grad_(False)
    updater = kind(loss, **({"tau": 0.25} if share else {"value_network_update_interval": 2}))
    group = Group(loss.out_keys, torch.optim.SGD(loss.parameters(), 1.0))
    learner, start = Learner(loss, {"all": group}, [updater]), weight.clone()
    weight.requires_grad_(True)
    learner.update(transitions(8))
    target = loss.target_qvalue_network_params["net", "0", "weight"]
    assert not torch.equal(weight, start)
    assert_close(target, start.lerp(weight, share))
    learner.update(transitions(8))
    assert torch.equal(target, weight) == (kind is HardUpdate)


@pytest.mark.parametrize(
    ("kind", "factors"),
    [
        ("constant", [0.5, 1, 1, 1, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 0.8, 0.6, 0.4, 0.2, 0.2]),
        ("cosine", [0.5, 1, 1, 0.6 + math.sqrt(0.08), 0.6, 0.6 - math.sqrt(0.08), 0.2, 0.2]),
    ],
)
def test_schedules_by_hand(kind, factors):
    loss, _, learner = adam_learner(
        False, lambda optimizer: rate_schedule(optimizer, kind, steps=6, warmup=2, final=0.2)
    )
    for factor in factors:
        before = loss.b[0].item()
        learner.update(x(1.0, 1.0))
        assert before - loss.b[0].item() == pytest.approx(0.1 * factor, rel=1e-4)


SCHEDULERS = {
    "multi-step": lambda o: lr_scheduler.MultiStepLR(o, [2, 5, 6]),
    "one cycle": lambda o: lr_scheduler.OneCycleLR(o, 0.3, total_steps=9),
    "restarts": lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 3),
    "plateau": lambda o: lr_scheduler.ReduceLROnPlateau(o, "max", patience=1),
    "sequence": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o), lr_scheduler.ExponentialLR(o, 0.5)], [5]
    ),
}


@pytest.mark.filterwarnings("error:.*lr_scheduler.step")
@pytest.mark.parametrize("name", SCHEDULERS)
def test_torchs_schedulers_compile_once_resume_and_match_a_plain_loop(name, compilations, tmp_path):
    reference = Linear()
    optimizer = torch.optim.Adam(reference.parameters(), 0.1)
    scheduler, (loss, _, learner) = (
        SCHEDULERS[name](optimizer),
        adam_learner(True, SCHEDULERS[name]),
    )
    for step in range(8):
        if step == 4:
            assert len(compilations) == 1
            save_tree(tmp_path / "state", learner.state_dict())
            loss, _, learner = adam_learner(True, SCHEDULERS[name])
            learner.load_state_dict(load_tree(tmp_path / "state"))
        learner.update(x(step + 1.0, 1.0))
        optimizer.zero_grad()
        total = sum(reference(x(step + 1.0, 1.0)).select("loss_a", "loss_b").values())
        total.backward()
        optimizer.step()
        scheduler.step(*[total.item()] * (name == "plateau"))
    assert_close(loss.state_dict(), reference.state_dict())
    assert learner.metrics()["lr_all"] == pytest.approx(optimizer.param_groups[0]["lr"])


def clamping(optimizer):
    (group,) = optimizer.param_groups
    optimizer.register_step_post_hook(lambda *_: [p.data.clamp_(-0.2) for p in group["params"]])


@pytest.mark.parametrize(
    ("change", "end"),
    [(clamping, -0.2), (lambda optimizer: optimizer.param_groups[0].update(maximize=True), None)],
)
def test_a_hook_or_an_option_that_an_optimiser_gets_later_takes_effect(change, end):
    ends = []
    for compile in (False, True):
        loss, optimizer, learner = adam_learner(compile)
        for update in range(8):
            if update == 2:
                change(optimizer)
            learner.update(x(1.0, 1.0))
        ends.append(loss.b.data)
    assert_close(*ends)
    assert ends[1][0] == pytest.approx(end) if end else ends[1][0] > -0.2


@pytest.mark.parametrize("compile", [False, True])
def test_a_value_that_an_updater_changes_inside_a_round_takes_effect_at_once(compile):
    class Flipping(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.sign = torch.nn.Parameter(torch.zeros(())), 1.0

        def forward(self, batch):
            return {"loss": self.sign * self.weight}

        def step(self):
            self.sign = -1.0

    loss, replay = Flipping(), ReplayBuffer(9, batch_size=2)
    replay.extend(transitions(4))
    group = Group("loss", torch.optim.Adam(loss.parameters(), 1.0, betas=(0.0, 0.0)))
    with mock.patch.dict(globals(), __reads_only_attributes__=True):
        Learner(loss, {"all": group}, [(loss, 4)], compile=compile).train(replay, 7)
    assert loss.weight.item() == pytest.approx(-4 + 3)


def test_a_resume_keeps_a_new_tau_and_a_coefficient_that_is_back_at_its_first_value(tmp_path):
    def built():
        loss = make(TD3Loss, policy_noise=0.25)
        updater = SoftUpdate(loss, tau=0.005)
        group = Group(loss.out_keys, torch.optim.Adam(loss.parameters()))
        learner = Learner(loss, {"all": group}, [updater], compile=False)
        loss.policy_noise = 0
        return loss, updater, learner

    loss, updater, learner = built()
    loss.policy_noise, updater.eps = 0.25, 0.8
    save_tree(tmp_path / "state", learner.state_dict())
    loss, updater, learner = built()
    loss.gamma = 0.5  # Never assigned in the stored run, so it stays the code's.
    learner.load_state_dict(load_tree(tmp_path / "state"))
    assert (loss.policy_noise, updater.eps, loss.gamma) == (0.25, 0.8, 0.5)


def test_a_learner_with_an_updater_that_has_slots_resumes():
    updater = type("Idle", (), {"__slots__": (), "step": lambda self: None})()
    loss = Linear()
    group = Group(["loss_a", "loss_b"], torch.optim.Adam(loss.parameters()))
    first, second = (Learner(loss, {"all": group}, [updater], compile=False) for _ in range(2))
    first.update(x(1.0, 1.0))
    second.load_state_dict(first.state_dict())
    assert second.updates == 1
