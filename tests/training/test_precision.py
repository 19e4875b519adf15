"""bfloat16 for inner layers. Where the processor lacks it, torch emulates it."""

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torchrl.data import Categorical
from torchrl.modules import (
    MLP,
    NormalParamExtractor,
    ProbabilisticActor,
    QValueActor,
    TanhNormal,
    ValueOperator,
)
from torchrl.objectives import DQNLoss, SACLoss

from tests.helpers import arguments, assert_same_run, newest_checkpoint, refusal, train, transitions
from tests.training.test_every_update import batches, build
from trl_components import cli, reports
from trl_components.graphs import precision
from trl_components.training import Group, Learner


@pytest.fixture
def capable(monkeypatch):
    for rule in ("can_run", "pays"):
        monkeypatch.setattr(precision, rule, lambda device: True)


class Products(TorchDispatchMode):
    """The sizes in each product of bfloat16, in rising order."""

    def __init__(self):
        super().__init__()
        self.half = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.__name__.endswith("mm.default") and args[-1].dtype == torch.bfloat16:
            self.half.add(tuple(sorted((*args[-2].shape[-2:], args[-1].shape[-1]))))
        return func(*args, **(kwargs or {}))


@pytest.mark.usefixtures("capable")
@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("td3", "hidden=[96,97,98,8]", {(16, 96, 97), (16, 97, 98)}),
        # 348 inputs and 101 atoms make the first and the last layers wide too.
        ("sac", "env.id=Humanoid-v5 hidden=[96,97] critic.head=categorical", {(16, 96, 97)}),
        ("sac", "hidden=[256,256] precision=auto", set()),
        ("sac", "hidden=[128,256,256] batch_size=256 precision=auto", {(256, 256, 256)}),
    ],
)
def test_only_large_inner_layers_multiply_in_bfloat16(name, settings, expected):
    cfg, actor, learner = build(name, f"compile=false precision=bfloat16 {settings}")
    with Products() as products:
        for batch in batches(cfg, actor, 2):
            learner.update(batch)
    assert products.half == expected
    assert {p.dtype for p in learner.loss.parameters()} == {torch.float32}


@pytest.mark.usefixtures("capable")
def test_one_of_torchrls_losses_multiplies_in_bfloat16_too():
    network = QValueActor(MLP(3, 2, num_cells=[96, 97]), spec=Categorical(2))
    loss = DQNLoss(network, action_space="categorical", delay_value=False)
    group = Group("loss", torch.optim.Adam(loss.parameters()))
    batch = transitions(16).set("action", torch.randint(2, (16,)))
    with Products() as products:
        Learner(loss, {"all": group}, precision="bfloat16").update(batch)
    assert products.half == {(16, 96, 97)}


def test_layers_under_vmap_stay_in_float32():
    layers = nn.Sequential(MLP(3, 4, num_cells=[96, 97]), NormalParamExtractor())
    gaussian = TensorDictModule(layers, ["observation"], ["loc", "scale"])
    actor = ProbabilisticActor(gaussian, ["loc", "scale"], distribution_class=TanhNormal)
    critic = ValueOperator(MLP(5, 1, num_cells=[98, 99]), ["observation", "action"])
    loss = SACLoss(actor, critic, target_entropy=-2, delay_qvalue=False)
    group = Group("*", torch.optim.Adam(loss.parameters()))
    with Products() as products:
        Learner(loss, {"all": group}, precision="bfloat16").update(transitions(16))
    assert products.half == {(16, 96, 97)}


class Chain(nn.Module):
    """Three identities. Its loss is the sum of the outputs."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(*(nn.Linear(96, 96) for _ in range(3)))
        for layer, shift in zip(self.net, (-1_000, 0, 5_000), strict=True):
            nn.init.eye_(layer.weight), nn.init.constant_(layer.bias, shift)

    def forward(self, batch):
        outputs = self.net(batch["x"])
        return TensorDict(loss=outputs.sum(), first=outputs[0, 0], second=outputs[0, 1])


@pytest.mark.usefixtures("capable")
@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_offsets_in_inputs_and_outputs_keep_their_digits(compile):
    loss, rows = Chain(), torch.full((2, 96), 1_000.25)
    rows[:, 1] = 1_001 + 2**-9  # Eight bits cannot hold 1 + 2^-9.
    group = Group("loss", torch.optim.SGD(loss.parameters(), 1.0))
    learner = Learner(loss, {"all": group}, compile=compile, precision="bfloat16")
    result = learner.update(TensorDict(x=rows, batch_size=[2]))
    assert (result["first"], result["second"]) == (5_000.25, 5_001)
    assert_close(loss.net[1].weight[0, 2], torch.tensor(-0.5))


@pytest.mark.usefixtures("capable")
def test_a_run_resumes_exactly_and_differs_from_one_in_float32(tmp_path):
    given = "hidden=[96,96] actor.backbone=batch_norm total_steps=70 precision=bfloat16"
    train("sac", tmp_path / "whole", f"{given} log.every=10")
    train("sac", tmp_path / "parts", f"{given} log.every=10 total_steps=60")
    cli.main(["resume", str(tmp_path / "parts"), "total_steps=70"])
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    train("sac", tmp_path / "full", f"{given} precision=float32")
    half, full = (newest_checkpoint(tmp_path / x)["parts"]["learner"] for x in ("whole", "full"))
    assert half["latest"]["q0"] != full["latest"]["q0"]
    assert half["latest"]["q0"].item() == pytest.approx(full["latest"]["q0"].item(), rel=0.05)


def test_auto_keeps_its_first_choice_and_unfit_hardware_is_refused(tmp_path, monkeypatch, capsys):
    def on_hardware(fits):
        for rule in ("can_run", "pays"):
            monkeypatch.setattr(precision, rule, lambda device: fits)

    on_hardware(False)
    said = refusal(capsys, arguments("sac", tmp_path / "no", "precision=bfloat16"))
    assert "no instructions" in said and not (tmp_path / "no").exists()
    train("sac", tmp_path / "old", "precision=auto total_steps=60")
    on_hardware(True)
    train("sac", tmp_path / "new", "precision=auto total_steps=60")
    cli.main(["resume", str(tmp_path / "old"), "total_steps=70"])
    assert newest_checkpoint(tmp_path / "old")["parts"]["learner"]["precision"] == "float32"
    on_hardware(False)
    assert "Set precision=float32" in refusal(capsys, ["resume", tmp_path / "new"])
    cli.main(["resume", str(tmp_path / "new"), "precision=float32"])


@pytest.mark.usefixtures("capable")
def test_auto_applies_when_asked_for_on_resuming_and_reports_keep_that_run_apart(tmp_path):
    train("sac", tmp_path / "mixed", "total_steps=60")
    cli.main(["resume", str(tmp_path / "mixed"), "precision=auto", "total_steps=70"])
    assert newest_checkpoint(tmp_path / "mixed")["parts"]["learner"]["precision"] == "auto"
    train("sac", tmp_path / "pure", "precision=auto total_steps=70 seed=1")
    table = reports.compare([tmp_path]).table
    assert {row["precision.requested"] for row in table} == {"auto", "float32 then auto"}


@pytest.mark.parametrize(
    ("name", "has_flag", "pays"),
    [("AMD EPYC", True, True), ("AMD EPYC", False, False), ("Intel Xeon", True, False)],
)
def test_auto_goes_by_the_kind_of_processor(name, has_flag, pays, monkeypatch):
    monkeypatch.setattr(precision, "can_run", lambda device: True)
    has = {"cpu_name": name, "avx512_bf16": has_flag}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: has)
    assert [precision.pays(torch.device(x)) for x in ("cpu", "cuda")] == [pays, False]
