"""Each recipe's update: compiled against eager, on the meta device, and on a GPU."""

import importlib

import pytest
import torch
from torch.testing import assert_close

from tests.helpers import LAMP, MODERN, assert_same
from trl_components import assembly, modules, objectives
from trl_components.settings import (
    DQNSettings,
    DrQV2Settings,
    IQLSettings,
    LanguageSACSettings,
    RainbowSettings,
    SACSettings,
    TD3Settings,
)
from trl_components.settings.arguments import parse_arguments
from trl_components.settings.loading import load_settings

ALL_FIVE = " ".join(
    f"auxiliary.{x}=1" for x in ("future", "reward", "byol", "autoencoder", "rotation")
)
UPDATES = {
    "sac": (SACSettings, ""),
    "td3": (TD3Settings, ""),
    "drqv2": (DrQV2Settings, f"{LAMP} auxiliary.intensity=0.05"),
    "iql": (IQLSettings, "data.updates=0 total_steps=1000"),
    "redq": (
        SACSettings,
        "critic.members=3 subset_size=2 critic.layer_norm=true normalize=true",
    ),
    "modern": (SACSettings, f"{MODERN} actor.backbone=residual"),
    "memory": (TD3Settings, "memory={cell:gru,size:8,window:4,burn_in:2} replay.n_step=2"),
    "choices": (SACSettings, "env.id=tests.chooser:Chooser env.kwargs.masked=true"),
    "dqn": (DQNSettings, "dueling=true replay.n_step=2"),
    "language": (LanguageSACSettings, "env.num_envs=1"),
    "rainbow": (
        RainbowSettings,
        f"env.id=trl/Catch-v0 auxiliary.shift_main=true {ALL_FIVE}",
    ),
}


def build(name, extra=""):
    kind, settings = UPDATES[name]
    argv = f"hidden=[16] batch_size=16 replay.capacity=300 device=cpu {settings} {extra}".split()
    cfg = load_settings(kind, parse_arguments(kind, argv).overrides)
    torch.manual_seed(0)
    spaces = assembly.env_spaces(cfg)
    recipe = importlib.import_module(f"trl_components.recipes.{kind.recipe}")
    actor = recipe.make_policy(cfg, *spaces)
    if name == "rainbow":
        loss = objectives.RainbowLoss(actor)
    elif name == "dqn":
        loss = objectives.DQNLoss(actor)
    else:
        slots = {
            "backbone": assembly.build_backbone(cfg, "critic"),
            "head": assembly.build_head(cfg),
        }
        encoder, members = actor.encoder.sibling(), cfg.critic.members
        critics = modules.CriticEnsemble(encoder, spaces[1], members=members, **slots)
        make = {
            "td3": objectives.TD3Loss,
            "drqv2": objectives.DrQV2Loss,
            "iql": objectives.IQLLoss,
        }.get(kind.recipe)
        value = [modules.ValueNetwork(encoder.sibling(), hidden=[16])] if name == "iql" else []
        loss = (make or objectives.SACLoss)(actor, critics, *value, **cfg.loss_options())
    learner = assembly.build_learner(cfg, loss)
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
        for target, _ in learner._targets:  # A large tau that changes, so that a frozen one shows.
            target.tau = 1 - 0.9 * (1 - target.tau)
        outputs.append(learner.update(batch).to_dict())
    return outputs, learner.state_dict()["loss"]


@pytest.mark.filterwarnings("error:Training without compilation")
@pytest.mark.parametrize(
    "name",
    [
        "sac",
        *(
            pytest.param(x, marks=pytest.mark.slow)
            for x in ("iql", "memory", "modern", "choices", "dqn", "language", "rainbow")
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
    if name == "sac":  # Large enough for two threads to share its products.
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


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("sac", "replay.prioritized=true replay.n_step=3 lr_schedule.kind=cosine"),
        ("td3", "normalize_rewards=std"),
        ("memory", "replay.prioritized=true"),
        ("rainbow", "target_period=4"),
        pytest.param("td3", "replay.prioritized=true compile=true", marks=pytest.mark.slow),
    ],
)
def test_a_round_equals_the_loop_by_hand_bit_for_bit(name, settings):
    ends = []
    for by_hand in (False, True):
        cfg, actor, learner = build(name, f"compile=false {settings}")
        collector = assembly.build_collector(cfg, actor)
        replay = assembly.build_replay(cfg, collector)
        for count in (5, 0, 4):
            replay.extend(collector.collect(40))
            learner.train(replay, 0 if by_hand else count)
            for batch in replay.batches(count if by_hand else 0):
                replay.update_priority(batch["index"], learner.update(batch)["td_error"])
        ends.append([learner.state_dict(), replay.state_dict(), torch.get_rng_state()])
    assert ends[0][0]["updates"] == 9
    assert_same(*ends)
