"""Each recipe's update: compiled against eager, on the meta device, and on a GPU."""

import pytest
import torch
from torch.testing import assert_close
from torchrl.objectives import SoftUpdate

from tests.helpers import MODERN
from trl_components import assembly, modules
from trl_components.assembly import learners
from trl_components.settings.arguments import parse_arguments
from trl_components.settings.loading import load_settings

ALL_FIVE = " ".join(
    f"auxiliary.{x}=1" for x in ("future", "reward", "byol", "autoencoder", "rotation")
)
UPDATES = {
    "sac": (assembly.SACSettings, ""),
    "td3": (assembly.TD3Settings, ""),
    "redq": (
        assembly.SACSettings,
        "critic.members=3 subset_size=2 critic.layer_norm=true normalize=true",
    ),
    "modern": (assembly.SACSettings, f"{MODERN} actor.backbone=residual"),
    "language": (assembly.LanguageSACSettings, "env.num_envs=1"),
    "rainbow": (
        assembly.RainbowSettings,
        f"env.id=trl/Catch-v0 auxiliary.shift_main=true {ALL_FIVE}",
    ),
}


def build(name, extra=""):
    kind, settings = UPDATES[name]
    argv = f"hidden=[16] batch_size=16 replay.capacity=300 device=cpu {settings} {extra}".split()
    cfg = load_settings(kind, parse_arguments(kind, argv).overrides)
    torch.manual_seed(0)
    spaces = assembly.env_spaces(cfg)
    if name == "rainbow":
        actor = assembly.build_rainbow_network(cfg, *spaces)
        learner = assembly.build_rainbow(cfg, actor)
    elif name == "td3":
        actor, critics = assembly.build_networks(cfg, modules.DeterministicActor, *spaces)
        learner = assembly.build_td3(cfg, actor, critics)
    else:
        actor, critics = assembly.build_networks(cfg, modules.SquashedGaussianActor, *spaces)
        learner = assembly.build_sac(cfg, actor, critics)
    return cfg, actor, learner


def batches(cfg, actor, count):
    collector = assembly.build_collector(cfg, actor)
    replay = assembly.build_replay(cfg, collector)
    replay.extend(collector.collect(100))
    return list(replay.batches(count))


def trained(name, extra):
    cfg, actor, learner = build(name, extra)
    outputs = []
    for batch in batches(cfg, actor, 8):
        for target in learner._targets:  # A large tau that changes, so that a frozen one shows.
            if isinstance(target.updater, SoftUpdate):
                target.updater.eps *= 0.9
        outputs.append(learner.update(batch).to_dict())
    return outputs, learner.state_dict()["loss"]


@pytest.mark.parametrize(
    "name",
    [
        "sac",
        *(
            pytest.param(x, marks=pytest.mark.slow)
            for x in ("td3", "modern", "language", "rainbow")
        ),
    ],
)
def test_compiled_agrees_with_eager(name, request):
    # Compiling all five auxiliary losses takes minutes. This one has shifts and a momentum copy.
    fewer = ALL_FIVE.replace("=1", "=0") + " auxiliary.byol=1" if name == "rainbow" else ""
    settings = fewer
    if name == "sac":  # Large enough for its products to be split between threads.
        settings = "batch_size=128 hidden=[64,64]"
        torch.set_num_threads(2)
        request.addfinalizer(lambda: torch.set_num_threads(1))
    assert_close(
        trained(name, f"compile=true {settings}"),
        trained(name, f"compile=false {settings}"),
        rtol=1e-3,
        atol=1e-4,
    )


@pytest.mark.parametrize("name", UPDATES)
def test_no_update_reads_from_the_device(name, monkeypatch):
    cfg, actor, _ = build(name)
    data = batches(cfg, actor, 2)
    monkeypatch.setattr(learners, "learner_device", lambda cfg: torch.device("meta"))
    # Neither this check of TorchRL's updaters nor fused Adam has a kernel for the device.
    monkeypatch.setattr(torch.Tensor, "is_set_to", lambda *_: False)
    parts = [
        "critic",
        *["actor"] * (name != "rainbow"),
        *["alpha"] * (name not in ("rainbow", "td3")),
    ]
    learner = build(name, " ".join(f"optim.{part}.kwargs.foreach=true" for part in parts))[2]
    for batch in data:
        assert all(value.is_meta for value in learner.update(batch).values())


@pytest.mark.cuda
@pytest.mark.parametrize("name", UPDATES)
@pytest.mark.parametrize(
    "mode", ["compile=true", "compile=false cuda_graphs=true", "compile=true cuda_graphs=true"]
)
def test_gpu_paths_agree_with_eager(name, mode):
    expected = trained(name, "device=cuda compile=false")
    assert_close(trained(name, f"device=cuda {mode}"), expected, rtol=1e-2, atol=1e-3)


@pytest.mark.cuda
@pytest.mark.parametrize("name", UPDATES)
def test_a_gpu_update_never_waits_for_the_host(name):
    cfg, actor, learner = build(name, "device=cuda compile=false")
    data = batches(cfg, actor, 4)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert all(learner.update(batch)["td_error"].is_cuda for batch in data)
    finally:
        torch.cuda.set_sync_debug_mode("default")
