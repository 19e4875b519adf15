"""What only a GPU can show. `make gpu-check` runs these, with no optional package."""

import contextlib

import pytest
import torch
from torch.testing import assert_close

from tests import helpers, tensor_envs
from tests.training.test_every_update import ALL_FIVE, UPDATES, build, trained
from trl_components import assembly, cli, modules
from trl_components.collectors import GymCollector
from trl_components.data import PrioritySampler, ReplayBuffer, ReplayStorage, RewardScaler
from trl_components.graphs.recording import Recorded

pytestmark = pytest.mark.cuda


@contextlib.contextmanager
def never_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.filterwarnings("error:.*which is slower")
@pytest.mark.parametrize("name", UPDATES)
def test_compiled_and_graphed_updates_agree_with_eager_ones(name, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # It keeps only three digits.
    # Compiling all five auxiliary losses would take too long.
    fewer = ALL_FIVE.replace("=1", "=0") + " auxiliary.byol=1" if name == "rainbow" else ""
    expected = trained(name, f"device=cuda compile=false {fewer}")
    for mode in ("compile=true", "compile=false cuda_graphs=true", "compile=true cuda_graphs=true"):
        assert_close(trained(name, f"device=cuda {mode} {fewer}"), expected, rtol=1e-2, atol=1e-3)


@pytest.mark.parametrize("name", UPDATES)
def test_writing_drawing_and_updating_never_wait(name):
    drawing = "" if name in ("memory", "language") else "replay.n_step=3 replay.prioritized=true"
    cfg, actor, learner = build(name, f"device=cuda compile=false {drawing}")
    collector = assembly.build_collector(cfg, actor)
    replay = assembly.build_replay(cfg, collector)
    for guard in (contextlib.nullcontext, never_waiting):
        workspace = collector.collect(40)
        with guard():
            replay.extend(workspace)
            for batch in replay.batches(4):
                replay.update_priority(batch["index"], learner.update(batch)["td_error"])
    assert batch["action"].is_cuda and learner.metrics()["loss_qvalue"] > 0


def test_simulated_copies_reach_replay_without_the_host():
    actor = modules.DeterministicActor(helpers.box(2), helpers.box(1)).cuda()
    collector = GymCollector(tensor_envs.Vector(1024, "cuda"), actor, frames_per_batch=4096)
    storage = ReplayStorage(20_000, n_step=3, gamma=1.0, device="cuda")
    parts = {"sampler": PrioritySampler(20_000), "reward_scaler": RewardScaler(0.9)}
    replay = ReplayBuffer(storage, batch_size=512, **parts)
    replay.extend(collector.collect())
    with never_waiting():
        replay.extend(collector.collect())
        batch = replay.sample()
    times = (batch["next", "observation"] - batch["observation"])[:, 0]
    assert torch.equal(times.long(), batch["steps_to_next_obs"])


def test_a_checkpoint_moves_to_the_cpu_and_back(tmp_path):
    helpers.train("sac", tmp_path, "device=cuda")
    for device, steps in (("cpu", 120), ("cuda", 140)):
        cli.main(["resume", str(tmp_path), f"device={device}", f"total_steps={steps}"])
        assert helpers.summary(tmp_path)["updates"] == steps - 50


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        ("sac", "lr_schedule.kind=linear lr_schedule.updates=30"),
        ("td7", "target_delay=10 replay.prioritized=false control.every=0"),
    ],
    ids=["schedule", "td7"],
)
def test_a_graphed_run_that_is_resumed_follows_an_eager_one(recipe, settings, tmp_path):
    helpers.train(recipe, tmp_path / "eager", f"{settings} device=cuda")
    settings += " device=cuda cuda_graphs=true total_steps=60"
    helpers.train(recipe, tmp_path / "graphed", settings)
    cli.main(["resume", str(tmp_path / "graphed"), "total_steps=100"])
    found = (helpers.newest_checkpoint(tmp_path / x)["parts"] for x in ("graphed", "eager"))
    assert_close(*(parts["learner"]["loss"] for parts in found), rtol=1e-2, atol=1e-3)


@pytest.mark.filterwarnings("error:.*without")
@pytest.mark.parametrize("compile", ["false", "true"])
@pytest.mark.parametrize("settings", ["lr_schedule.kind=cosine", "replay.prioritized=true"])
def test_a_recorded_round_agrees_with_an_eager_one_and_never_waits(settings, compile):
    ends = []
    for mode in ("compile=false", f"compile={compile} cuda_graphs=true"):
        cfg, actor, learner = build("td3", f"device=cuda replay.n_step=3 {settings} {mode}")
        collector = assembly.build_collector(cfg, actor)
        replay = assembly.build_replay(cfg, collector)
        for number in range(9):  # The ring wraps.
            replay.extend(collector.collect(40))
            with never_waiting() if number == 8 else contextlib.nullcontext():
                learner.train(replay, 4)
        ends.append(learner.state_dict()["loss"])
    assert_close(*ends, rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize(
    "waiting", [lambda x: x[x > 0].sum(), lambda x: x.new_tensor(x.relu().sum().item())]
)
def test_a_function_that_waits_is_never_captured(waiting):
    positive = Recorded(lambda inputs: waiting(inputs[0]), [])
    with pytest.warns(match="the host waits"):
        sums = [positive([torch.arange(5.0, device="cuda") - x]).item() for x in range(6)]
    assert sums == [10, 6, 3, 1, 0, 0]
