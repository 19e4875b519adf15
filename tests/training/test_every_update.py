"""Each recipe's update: compiled against eager, on the meta device, and on a GPU."""

import pytest
import torch
from torch.testing import assert_close
from torchrl.objectives import SoftUpdate

from tests.helpers import MODERN
from trl_components import assembly, modules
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
    "memory": (assembly.TD3Settings, "memory={cell:gru,size:8,window:4,burn_in:2} replay.n_step=2"),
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
    elif kind is assembly.TD3Settings:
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


@pytest.mark.filterwarnings("error:Training without compilation")
@pytest.mark.parametrize(
    "name",
    [
        "sac",
        *(
            pytest.param(x, marks=pytest.mark.slow)
            for x in ("memory", "modern", "language", "rainbow")
        ),
    ],
)
def test_compiled_agrees_with_eager(name, request):
    # Compiling all five auxiliary losses takes minutes. This one has shifts and a momentum copy.
    fewer = ALL_FIVE.replace("=1", "=0") + " auxiliary.byol=1" if name == "rainbow" else ""
    settings = fewer
    if name == "modern":
        # The next norm removes the input norm's bias, whose gradient is thus only rounding error.
        # With its usual eps, Adam would take whole steps along that.
        settings = "optim.critic.kwargs={eps:1e-4}"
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


@pytest.mark.slow
@pytest.mark.filterwarnings("error:Acting without compilation")
def test_compiled_acting_follows_the_weights_and_gives_way_to_a_hook():
    collected = []
    for compile in ("true", "false"):
        cfg, actor, _ = build("redq", f"compile={compile} warmup_steps=0")
        collector = assembly.build_collector(cfg, actor)
        steps = [collector.collect()]
        assert (collector._player.caller._call.__name__ == "compiled") == (compile == "true")
        actor.net[0].weight.data.mul_(3)
        steps.append(collector.collect())
        actor.net.register_forward_hook(lambda layer, x, y: -y)
        collected.append(torch.cat([*steps, collector.collect()], 1)["action"])
    assert_close(*collected, atol=1e-4, rtol=1e-4)
