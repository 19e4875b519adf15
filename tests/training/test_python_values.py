"""A compiled update equals an eager one, whatever becomes of the Python values that it reads."""

import collections
import dataclasses
import functools
import itertools
import os
import random
import sys
import types

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor
from torch import nn
from torch.testing import assert_close
from torchrl.objectives import SACLoss as TorchRLSACLoss

from tests.helpers import box, transitions
from tests.objectives.test_actor_critic import make
from tests.objectives.test_against_torchrl import critic, gaussian_actor
from tests.training.test_every_update import UPDATES, batches, build
from trl_components import assembly, modules
from trl_components.collectors import GymCollector
from trl_components.collectors.acting import compiled as acting
from trl_components.graphs import guard
from trl_components.modules import CriticEnsemble, SquashedGaussianActor
from trl_components.objectives import SACLoss
from trl_components.runs.files.trees import load_tree, save_tree
from trl_components.training import Group, Learner

pytestmark = pytest.mark.filterwarnings("error:(Training|Acting) without compilation")

SPACES = box(3), box(2)
FACTOR = 1.0
config = types.ModuleType("config")


@pytest.fixture(autouse=True)
def traces(monkeypatch, request):
    """A trace freezes as much as its compiled form does, in far less time."""
    made = []
    if "really_compiled" not in request.node.name:
        compile = lambda graph, *_, **__: made.append(graph) or graph  # noqa: E731
        monkeypatch.setattr(torch._inductor, "standalone_compile", compile)
    monkeypatch.setattr(sys.modules[__name__], "FACTOR", 1.0)
    return made


@pytest.fixture
def rehearsals(monkeypatch):
    calls, real = [], guard.rehearse
    monkeypatch.setattr(guard, "rehearse", lambda *a, **k: calls.append(1) or real(*a, **k))
    return calls


class Scaled(nn.Module):
    """At a rate of 1, an update takes `read(loss)` off the weight."""

    def __init__(self, read, **attributes):
        super().__init__()
        self.weight, self.read = nn.Parameter(torch.zeros(())), read
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, batch):
        return TensorDict(loss=self.weight * batch["x"].sum() * self.read(self))


def learner_of(loss, compile=True, optimizer=torch.optim.SGD):
    group = Group("*", optimizer(loss.parameters(), 1.0))
    return Learner(loss, {"all": group}, compile=compile, total_updates=10**6)


def moves(learner, count):
    """How far each of `count` updates moves the weight."""
    found = []
    for _ in range(count):
        before = learner.loss.weight.item()
        learner.update(TensorDict(x=torch.ones(1)))
        found.append(before - learner.loss.weight.item())
    return found


@dataclasses.dataclass
class Options:
    factor: float = 1.0


@dataclasses.dataclass(slots=True)
class Slots:
    factor: float = 1.0


def attribute(first, last, read=lambda x: x):
    loss = Scaled(lambda loss: read(loss.held), held=first)
    return loss, lambda: setattr(loss, "held", last)


def entry(held, key, read=None):
    loss = Scaled(lambda loss: (read or (lambda x: x[key]))(loss.held), held=held)
    return loss, lambda: held.__setitem__(key, 3.0)


def field(held):
    loss = Scaled(lambda loss: getattr(loss.held[0], "factor", 1.0), held=[held])
    return loss, lambda: setattr(held, "factor", 3.0)


def class_attribute(is_shadowed):
    class Base(Scaled):
        factor = 1.0

    loss = type("Derived", (Base,), {})(lambda loss: loss.factor)
    return loss, lambda: setattr(loss if is_shadowed else Base, "factor", 3.0)


def closure():
    factor = 1.0

    def change():
        nonlocal factor
        factor = 3.0

    return Scaled(torch.no_grad()(lambda _: factor)), change


def read_global(_):
    return sum(FACTOR for _ in range(1))


def global_behind(read):
    return Scaled(read), lambda: globals().update(FACTOR=3.0)


def module_attribute():
    config.factor = 1.0
    return Scaled(lambda _: config.factor), lambda: setattr(config, "factor", 3.0)


def appended():
    loss = Scaled(lambda loss: 1.0 + sum(loss.held), held=collections.deque())
    return loss, lambda: loss.held.append(2.0)


def layer_hook():
    loss = Scaled(lambda loss: loss.layer(torch.ones(())), layer=nn.Identity())
    return loss, lambda: loss.layer.register_forward_hook(lambda layer, x, y: 3 * y)


def gradient_hook():
    loss = Scaled(lambda _: 1.0)
    return loss, lambda: loss.weight.register_hook(lambda gradient: 3 * gradient)


def backward_only():
    class Reversal(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: gradient * FACTOR)

    class Reversed(Scaled):
        def forward(self, batch):
            return TensorDict(loss=Reversal.apply(self.weight) * batch["x"].sum())

    return Reversed(None), lambda: globals().update(FACTOR=3.0)


def slope():
    loss = Scaled(lambda loss: -loss.layer(-torch.ones(())), layer=nn.LeakyReLU(1.0))
    return loss, lambda: setattr(loss.layer, "negative_slope", 3.0)


CHANGES = {
    "attribute": lambda: attribute(1.0, 3.0),
    "None": lambda: attribute(None, 3.0, lambda x: x or 1.0),
    "flag": lambda: attribute(False, True, lambda x: 3.0 if x else 1.0),
    "tuple": lambda: attribute((0, 1.0), (0, 3.0), lambda x: x[1]),
    "tensor": lambda: attribute(torch.tensor(1.0), torch.tensor(3.0)),
    "made into a tensor": lambda: attribute([1.0], [3.0], lambda x: torch.tensor(x).sum()),
    "function": lambda: attribute(lambda: 1.0, lambda: 3.0, lambda x: x()),
    "list": lambda: entry([0, 1.0], 1),
    "dict": lambda: entry({"a": 1.0}, "a"),
    "new key": lambda: entry({}, "a", lambda x: x.get("a", 1.0)),
    "array": lambda: entry(np.ones(2), 1),
    "TensorDict": lambda: entry(TensorDict(a=1.0), "a"),
    "deque": appended,
    "dataclass": lambda: field(Options()),
    "slots": lambda: field(Slots()),
    "namespace": lambda: field(types.SimpleNamespace(factor=1.0)),
    "new field": lambda: field(types.SimpleNamespace()),
    "base class": lambda: class_attribute(False),
    "class, shadowed": lambda: class_attribute(True),
    "closure": closure,
    "global": lambda: global_behind(read_global),
    "global in a helper": lambda: global_behind(functools.partial(lambda _: read_global(None))),
    "module": module_attribute,
    "torch's layer": slope,
    "layer's hook": layer_hook,
    "gradient's hook": gradient_hook,
    "backward": backward_only,
}


@pytest.mark.parametrize(("case", "compile"), zip(CHANGES, itertools.cycle(["auto", True])))
def test_a_change_reaches_the_very_next_update(case, compile, traces):
    loss, change = CHANGES[case]()
    learner = learner_of(loss, compile)
    assert moves(learner, 3) == [1, 1, 1]
    change()
    assert moves(learner, 3) == [3, 3, 3]
    assert learner.compiled and len(traces) == 2


def test_a_global_reaches_a_really_compiled_update():
    learner = learner_of(Scaled(read_global))
    assert moves(learner, 3) == [1, 1, 1]
    globals().update(FACTOR=0.0)
    assert moves(learner, 2) == [0, 0] and learner.compiled


def test_a_change_in_the_last_digit_is_seen():
    loss, change = attribute(1.0, 1 + 2**-23)
    learner = learner_of(loss)
    moves(learner, 3)
    change()
    assert learner.update(TensorDict(x=torch.ones(1)))["grad_norm_all"].item() == 1 + 2**-23


@pytest.mark.parametrize("compile", ["auto", True])
def test_a_value_that_keeps_changing_turns_updates_eager_also_after_a_resume(compile, tmp_path):
    learner, found = learner_of(Scaled(lambda loss: loss.held), compile), []
    with pytest.warns(match="Scaled.held has changed, too soon") as caught:
        for learner.loss.held in (1.0, 2.0, 3.0, 4.0):
            found += moves(learner, 1)
    assert found == [1, 2, 3, 4] and len(caught) == 1 and not learner.compiled
    save_tree(tmp_path / "state", learner.state_dict())
    resumed = learner_of(Scaled(lambda loss: 5.0), compile)
    resumed.load_state_dict(load_tree(tmp_path / "state"))
    assert moves(resumed, 1) == [5] and not resumed.compiled


def test_a_change_that_alters_no_operation_keeps_the_graph(traces):
    learner = learner_of(Scaled(lambda loss: 1.0 if loss.step < 4 else 3.0, log=[]))
    for learner.loss.step in range(4):
        learner.loss.log.append("a note")
        assert moves(learner, 1) == [1] and len(traces) == 1
    learner.loss.step = 4
    assert moves(learner, 1) == [3] and learner.compiled


def test_a_counter_that_costs_a_check_at_every_update_turns_updates_eager():
    learner, found = learner_of(Scaled(lambda loss: 1.0 if loss.step < 208 else 3.0)), []
    with pytest.warns(match="Scaled.step keeps changing"):
        for learner.loss.step in range(210):
            found += moves(learner, 1)
    assert found == [1] * 208 + [3] * 2


def test_an_equal_value_that_is_assigned_again_costs_no_check(rehearsals):
    learner = learner_of(Scaled(lambda loss: loss.held[0], held=(1.0,)))
    moves(learner, 2)
    rehearsals.clear()
    learner.loss.held = (float("1"),)
    assert moves(learner, 2) == [1, 1] and not rehearsals


def test_what_cannot_be_watched_is_found_within_a_hundred_updates_and_reported(monkeypatch):
    learner = learner_of(Scaled(lambda _: float(os.environ.get("FACTOR_OF_A_TEST", "1"))))
    moves(learner, 100)
    monkeypatch.setenv("FACTOR_OF_A_TEST", "3")
    with pytest.warns(match="cannot be watched.*Updates 3 to 101 may have missed"):
        assert moves(learner, 3) == [1, 3, 3]


def count_in_attribute(loss):
    loss.held += 1
    return loss.held


def count_in_list(loss):
    loss.log.append(1)
    return len(loss.log)


def count_in_global(_):
    global FACTOR
    FACTOR += 1
    return FACTOR - 1


def count_in_namespace(loss):
    loss.notes.calls = getattr(loss.notes, "calls", 0) + 1
    return loss.notes.calls


def count_in_class(loss):
    type(loss).calls = getattr(type(loss), "calls", 0) + 1
    return type(loss).calls


@pytest.mark.parametrize("compile", ["auto", True])
@pytest.mark.parametrize(
    ("count", "message"),
    [
        (count_in_attribute, "changes Counting.held at each call"),
        (count_in_list, r"changes Counting.log\[\d\] at each call"),
        (count_in_global, "changes FACTOR at each call"),
        (count_in_namespace, "changes Counting.notes.calls at each call"),
        (count_in_class, "changes Counting.calls at each call"),
        (lambda loss: loss.buffer.add_(1).tolist(), "copies a tensor's values to Python"),
        (None, "Counting.numbers, which is an iterator"),
    ],
)
def test_a_loss_that_counts_its_calls_in_python_counts_each_once(count, message, compile):
    loss = type("Counting", (Scaled,), {})(count, held=0, log=[], buffer=torch.zeros(()))
    loss.notes = types.SimpleNamespace()
    if count is None:
        loss.read, loss.numbers = lambda loss: next(loss.numbers), itertools.count(1)
    with pytest.warns(match=message):
        assert moves(learner_of(loss, compile), 3) == [1, 2, 3]


@pytest.mark.parametrize("compile", ["auto", True])
@pytest.mark.parametrize(
    "draw",
    [
        lambda _: random.random(),
        lambda _: np.random.rand(),
        lambda loss: loss.numpys[0].random(),
        lambda loss: torch.rand((), generator=loss.torchs),
    ],
)
def test_a_loss_that_draws_outside_torchs_generator_gets_the_eager_draws(draw, compile):
    def drawn(compile):
        random.seed(0), np.random.seed(0)
        loss = Scaled(draw, numpys=[np.random.default_rng(0)], torchs=torch.Generator())
        return moves(learner_of(loss, compile), 3)

    with pytest.warns(match="draws random numbers from Python or NumPy"):
        assert drawn(compile) == drawn(False)


def test_a_first_call_that_sets_things_from_its_data_is_made_once():
    def scale(loss):
        if not loss.is_set:
            loss.held.copy_(2 + loss.weight.detach())
            loss.is_set = True
        return loss.held

    learner = learner_of(Scaled(scale, is_set=False, held=torch.zeros(())))
    assert moves(learner, 3) == [2, 2, 2] and learner.compiled


def test_a_tensor_or_a_batch_that_the_loss_changes_in_place_changes_once_in_an_update():
    class Doubling(Scaled):
        def forward(self, batch):
            batch["x"].mul_(2)
            return super().forward(batch)

    learner = learner_of(Doubling(lambda loss: loss.held[0].add_(1), held=[torch.zeros(())]))
    assert moves(learner, 3) == [2, 4, 6] and learner.compiled


def test_a_limit_that_the_weights_are_projected_to_may_change():
    class Limited(Scaled):
        @torch.no_grad()
        def project_weights(self):
            self.weight.clamp_(min=self.limit)

    learner = learner_of(Limited(lambda _: 1.0, limit=-0.25), optimizer=torch.optim.Adam)
    assert moves(learner, 3) == [0.25, 0, 0]
    learner.loss.limit = -0.75
    assert moves(learner, 2) == [0.5, 0]


def test_a_layer_that_is_put_in_evaluation_mode_reaches_a_compiled_update():
    learner = learner_of(Scaled(lambda loss: loss.drop(torch.ones(())), drop=nn.Dropout(1.0)))
    assert moves(learner, 1) == [0]
    learner.loss.drop.eval()
    assert moves(learner, 1) == [1]


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        first = nn.utils.parametrizations.spectral_norm(nn.Linear(3, 4))
        self.net = nn.Sequential(first, nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1))

    def forward(self, batch):
        return TensorDict(loss=(self.net(batch["x"]) + torch.randn(8, 1)).square().mean())


def test_a_check_leaves_weights_buffers_moments_and_random_state_alone(rehearsals, monkeypatch):
    ends, counts = [], []
    for period in (2, 100):
        monkeypatch.setattr(guard, "CHECK_PERIOD", period)
        torch.manual_seed(0)
        learner = learner_of(Noisy(), optimizer=torch.optim.Adam)
        for _ in range(8):
            learner.update(TensorDict(x=torch.randn(8, 3)))
        state = learner.state_dict()
        ends.append([state["loss"], state["optimizers"]["all"]["state"], torch.get_rng_state()])
        counts.append(len(rehearsals))
        rehearsals.clear()
    assert_close(*ends, rtol=0, atol=0)
    assert counts[0] - counts[1] == 3  # At updates 4, 6 and 8.


def slow_sgd(weights, _):
    return torch.optim.SGD(weights, 0.1)


class MySAC(SACLoss):
    def alpha_loss(self, log_prob):
        return super().alpha_loss(log_prob)


@pytest.mark.parametrize(
    ("kind", "is_declared", "checks"), [(SACLoss, False, 0), (MySAC, False, 2), (MySAC, True, 0)]
)
def test_only_undeclared_code_pays_for_checks(kind, is_declared, checks, rehearsals, monkeypatch):
    monkeypatch.setattr(guard, "CHECK_PERIOD", 2)
    monkeypatch.setitem(globals(), "__reads_only_attributes__", is_declared)
    learner = learner_of(
        kind(SquashedGaussianActor(*SPACES, hidden=[8]), CriticEnsemble(*SPACES, hidden=[8])),
        optimizer=slow_sgd,
    )
    learner.update(transitions(8))
    rehearsals.clear()
    for _ in range(3):
        learner.update(transitions(8))
    assert len(rehearsals) == checks


def our_sac():
    return make(SACLoss), "subset_size", 1


def torchrls_sac():
    loss = TorchRLSACLoss(gaussian_actor(nn.Linear(3, 4), NormalParamExtractor()), critic())
    return loss, "loss_function", "l1"


@pytest.mark.filterwarnings("ignore:No target network updater")
@pytest.mark.parametrize("made", [our_sac, torchrls_sac])
def test_a_plain_attribute_of_a_librarys_loss_may_change(made, traces):
    weights = []
    for compile in (True, False):
        torch.manual_seed(0)
        loss, name, value = made()
        learner = learner_of(loss, compile, slow_sgd)
        for update in range(4):
            if update == 2:
                setattr(loss, name, value)
            learner.update(transitions(8))
        weights.append(learner.state_dict()["loss"])
    assert_close(*weights)
    assert len(traces) == 2


@pytest.mark.parametrize("name", UPDATES)
def test_the_recipes_updates_raise_no_alarm_on_other_batches(name, rehearsals, monkeypatch):
    monkeypatch.setattr("trl_components.graphs.cache.compile_step", lambda step, *_: step)
    cfg, actor, learner = build(name, "compile=true")
    drawn = batches(cfg, actor, 6)
    learner.update(drawn[0])
    assert learner._steps  # An eager first update would keep a resumed run from being exact.
    learner.update(drawn[1])
    rehearsals.clear()
    for batch in drawn[2:4]:
        learner.update(batch)
    assert not rehearsals
    learner.loss.unused = 1
    monkeypatch.setattr("trl_components.graphs.cache.compile_step", None)
    for batch in drawn[4:]:
        learner.update(batch)
    assert rehearsals and learner.compiled


def test_a_new_sentence_of_known_words_costs_no_check(rehearsals, monkeypatch):
    monkeypatch.setattr("trl_components.graphs.cache.compile_step", lambda step, *_: step)
    cfg, actor, learner = build("language", "compile=true")
    (batch,) = batches(cfg, actor, 1)
    learner.update(batch)
    rehearsals.clear()
    actor.encoder.vocabulary.encode("the the the")
    learner.update(batch)
    assert not rehearsals


def actions(compile, change):
    cfg, actor, _ = build("redq", f"compile={compile} warmup_steps=0")
    collector = assembly.build_collector(cfg, actor)
    steps = [collector.collect(), collector.collect()]
    change(actor)
    return torch.cat([*steps, collector.collect()], 1)["action"]


def test_compiled_acting_follows_a_plain_attribute(traces):
    def change(actor):
        actor.encoder.normalizer.clip = 0.1

    changed = actions("true", change)
    assert len(traces) == 1
    assert_close(changed, actions("false", change), atol=1e-4, rtol=1e-4)
    assert not torch.allclose(changed, actions("false", lambda actor: None), atol=1e-3)


def test_acting_that_cannot_be_compiled_says_why_and_goes_on(monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("Python.h is missing")

    monkeypatch.setattr(acting, "compile_step", fail)
    with pytest.warns(match="Acting without compilation.*Python.h is missing"):
        found = actions("true", lambda actor: None)
    assert torch.equal(found, actions("false", lambda actor: None))


@pytest.mark.parametrize(
    ("owner", "name", "last"),
    [
        (lambda: torch.tensor(1.0), "data", torch.tensor(3.0)),
        (nn.Sequential, "factor", torch.tensor(3.0)),
        (types.SimpleNamespace, "_factor", 3.0),
    ],
)
def test_a_new_tensor_or_a_private_name_reaches_the_very_next_update(owner, name, last):
    setattr(held := owner(), name, last / 3)
    learner = learner_of(Scaled(lambda loss: getattr(loss.held, name), held=held))
    assert moves(learner, 3) == [1, 1, 1]
    setattr(held, name, last)
    assert moves(learner, 2) == [3, 3] and learner.compiled


def test_a_policy_that_explores_in_a_rare_branch_of_its_own_code_goes_on_exploring(monkeypatch):
    class Rarely(modules.DeterministicActor):
        def choose(self, observation, explore=False):
            return torch.full((1, 1), float(np.random.default_rng(len(calls)).random() < 0.2))

    calls = []
    monkeypatch.setattr(acting, "compile_step", lambda *_, **__: pytest.fail("It was compiled."))
    actor = Rarely(box(3), box(1), hidden=[])
    options = {"frames_per_batch": 1, "wrap_call": acting.CompiledActing(actor)}
    collector = GymCollector("Pendulum-v1", actor, **options)
    for _ in range(30):
        calls.append(collector.collect()["action"].item())
    assert calls == [np.random.default_rng(seed).random() < 0.2 for seed in range(30)]


@pytest.mark.filterwarnings("ignore:No target network updater")
def test_set_keys_reaches_a_compiled_loss_of_torchrls(traces):
    weights = []
    for compile in (True, False):
        torch.manual_seed(0)
        learner = learner_of(loss := torchrls_sac()[0], compile, slow_sgd)
        for update in range(4):
            if update == 2:
                loss.set_keys(reward="bonus")
            batch = transitions(8)
            learner.update(batch.set(("next", "bonus"), batch["next", "reward"] + 5))
        weights.append(learner.state_dict()["loss"])
    assert_close(*weights)
    assert len(traces) == 2


@pytest.mark.parametrize(
    "select",
    [lambda x, kept: x[kept], torch.masked_select, lambda x, kept: x[kept.nonzero()[:, 0]]],
)
def test_a_loss_that_selects_rows_by_their_data_gets_the_eager_gradient(select):
    class Selecting(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))

        def forward(self, batch):
            return TensorDict(loss=select(self.weight * batch["x"], batch["x"] > 0).mean())

    loss = Selecting()
    learner = Learner(loss, {"all": Group("loss", torch.optim.Adam([loss.weight]))}, compile=True)
    batches = [TensorDict(x=torch.tensor(x), batch_size=[2]) for x in ([1.0, 3], [-1.0, 3])]
    with pytest.warns(match="shape in it depends on the data"):
        assert [learner.update(batch)["grad_norm_all"] for batch in batches] == [2, 3]
