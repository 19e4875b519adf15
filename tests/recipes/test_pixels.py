"""Runs that observe pictures."""

import gymnasium as gym
import numpy as np
import pytest
import torch

from tests.helpers import (
    LAMP,
    arguments,
    assert_same_run,
    metrics,
    newest_checkpoint,
    refusal,
    train,
)
from tests.toys import Lamp
from trl_components import assembly, cli, load_policy
from trl_components.collectors import GymCollector
from trl_components.datasets import load_dataset
from trl_components.envs.pixels import Rendered
from trl_components.modules import CriticEnsemble, DeterministicActor
from trl_components.objectives import DrQV2Loss
from trl_components.settings import DrQV2Settings
from trl_components.settings.arguments import parse_arguments
from trl_components.settings.loading import load_settings


def settings_of(settings):
    overrides = parse_arguments(DrQV2Settings, f"{LAMP} {settings}".split()).overrides
    return load_settings(DrQV2Settings, overrides)


def opened(settings):
    return settings_of(settings).env_factory()()


def test_frames_are_rendered_after_each_repeat_and_the_first_fills_the_stack():
    env = opened("")
    stacks = [env.reset(seed=0)[0], *(env.step(np.ones(1))[0] for _ in range(4)), env.reset()[0]]
    assert env.observation_space.shape == (3, 16, 16, 3) and stacks[1] in env.observation_space
    times = [stack[:, -1, -1, 1].tolist() for stack in stacks]
    assert times == [[0, 0, 0], [0, 0, 2], [0, 2, 4], [2, 4, 6], [4, 6, 7], [0, 0, 0]]
    lit = stacks[-1][0, 8, :, 0] > 127
    assert lit.tolist() == [(x >= 8) == (env.unwrapped.side > 0) for x in range(16)]


def test_own_images_are_stacked_as_they_are_and_other_entries_are_not():
    env = opened("env.kwargs.sees=cameras env.frames=2")
    env.reset(seed=0)
    seen, space = env.step(np.ones(1))[0], env.observation_space
    assert seen["front"].shape == space["rear"]["view"].shape == (2, 20, 40, 3)
    assert (seen["rear"]["view"] == seen["front"][:, ::-1]).all() and seen["clock"] == [2]
    assert env.unwrapped.observation_space["rear"]["view"].shape == (20, 40, 3)


def test_a_picture_replaces_the_state_and_keeps_the_instruction():
    seen = opened("env.kwargs.sees=orders").reset(seed=0)[0]
    assert seen.keys() == {"order", "pixels"} and seen["order"].startswith("Push")


def test_wrappers_see_single_frames():
    env = opened("env.wrappers=[gymnasium.wrappers:GrayscaleObservation] env.frames=2")
    assert env.reset(seed=0)[0].shape == (2, 16, 16)


@pytest.mark.parametrize(
    ("recipe", "settings", "message"),
    [
        ("sac", "env.frames=2", "env.frames stacks images"),
        ("sac", "env.pixels=true env.id=tests.toys:Counter", "render_mode"),
        ("drqv2", "env.id=trl/Pendulums-v0 env.native_vector=true", "prepare its own images"),
        ("sac", "images.model=timm/resnet18.a1_in1k", "images.model needs an image"),
        ("dqn", "env.id=ALE/Pong-v5 env.frames=2", "stacks its frames already"),
        ("dqn", "env.id=ALE/Pong-v5 env.native_vector=true env.action_repeat=2", "lost lives"),
        ("drqv2", "env.id=Pendulum-v1 env.pixels=false env.frames=1", "no image to shift"),
        ("continual", "images.model=any images.fine_tune=true", "no images.fine_tune"),
        ("sac", "text.model=any", "text.model needs an instruction"),
        ("language_sac", "text.model=any hindsight.method=hipss", "Use heir or none"),
    ],
)
def test_what_cannot_work_is_refused(recipe, settings, message, tmp_path, capsys):
    assert message in refusal(capsys, arguments(recipe, tmp_path, settings))


def test_exploration_follows_its_schedule():
    env = opened("env.pixels=false env.frames=1")
    actor = DeterministicActor(env.observation_space, env.action_space, hidden=[])
    for parameter in actor.parameters():
        torch.nn.init.zeros_(parameter)
    options = {"frames_per_batch": 600, "seed": 0, "exploration_noise": lambda x: 0.2 * (x < 400)}
    actions = GymCollector(env, actor, **options).collect()["action"].flatten()
    assert actions[:400].std() == pytest.approx(0.2, rel=0.1) and actions[399] != 0
    assert not actions[400:].any()


@pytest.mark.parametrize("recipe", ["drqv2", "td3"])
def test_a_toy_is_learnt_from_pixels_and_exported(recipe, tmp_path):
    settings = f"{LAMP} env.pixels=true env.action_repeat=1 env.frames=2 replay.n_step=1 gamma=0"
    settings += " lr=0.003 hidden=[32] total_steps=250 warmup_steps=100 updates_per_step=1"
    assert train(recipe, tmp_path, f"{settings} eval.episodes=5")["eval_return"] > 6
    cli.main(["export", str(tmp_path), "--out", str(tmp_path / "policy.pt2")])
    stacks = torch.randint(256, (3, 2, 16, 16, 3), dtype=torch.uint8)
    exported = torch.export.load(tmp_path / "policy.pt2").module()(stacks)
    np.testing.assert_allclose(exported, load_policy(tmp_path).act(stacks.numpy()), atol=1e-5)


def test_replay_keeps_each_frame_once_and_the_noise_falls(tmp_path):
    settings = f"{LAMP} env.pixel_size=40 env.kwargs.length=50 noise.steps=400 log.every=100"
    train("drqv2", tmp_path, f"{settings} total_steps=300 warmup_steps=290")
    frames = newest_checkpoint(tmp_path)["parts"]["replay"]["storage"]["frames"]["pixels"]["frames"]
    assert frames.shape[1:] == (40, 40, 3) and 300 <= len(frames) <= 300 + 13
    assert metrics(tmp_path)[-1]["noise"] == pytest.approx(1 - 0.9 * 290 / 400)


def test_nested_cameras_are_stored_once_and_resume(tmp_path):
    settings = f"{LAMP} env.kwargs.sees=cameras batch_size=2"
    train("drqv2", tmp_path / "whole", f"{settings} total_steps=70")
    train("drqv2", tmp_path / "parts", f"{settings} total_steps=60")
    cli.main(["resume", str(tmp_path / "parts"), "total_steps=70"])
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    pools = newest_checkpoint(tmp_path / "whole")["parts"]["replay"]["storage"]["frames"]
    assert len(pools["rear", "view"]["frames"]) == len(pools["front"]["frames"]) == 70 + 18
    policy = load_policy(tmp_path / "whole")
    logged = load_dataset(tmp_path / "whole", policy.observation_space, policy.action_space)
    assert torch.equal(logged["next", "rear", "view"], logged["next", "front"].flip(2))


def test_an_image_that_only_the_actor_reads_is_shifted():
    cfg = settings_of(
        "env.kwargs.sees=cameras actor.inputs=[front] critic.inputs=[clock] hidden=[4]"
    )
    space, actions = assembly.env_spaces(cfg)
    actor = DeterministicActor(assembly.build_encoder(cfg, space), actions)
    critics = CriticEnsemble(assembly.build_critic_encoder(cfg, actor.encoder, space), actions)
    assert list(assembly.build_learner(cfg, DrQV2Loss(actor, critics)).loss.images) == ["front"]


def test_only_the_string_of_a_nested_entry_stays_beside_the_picture():
    def nest(x, kind=dict):
        return kind({"task": x})

    env = Lamp("rgb_array", "orders")
    env = gym.wrappers.TransformObservation(env, nest, nest(env.observation_space, gym.spaces.Dict))
    assert Rendered(env, 8).reset(seed=0)[0].keys() == {"task_order", "pixels"}


def test_a_saved_policy_that_reads_words_is_evaluated(tmp_path, capsys):
    score = train("sac", tmp_path, "env.id=tests.toys:Lamp env.kwargs.sees=orders")["eval_return"]
    capsys.readouterr()
    cli.main(["eval", str(tmp_path)])
    assert f"Return {score:.2f}" in capsys.readouterr().out


@pytest.mark.parametrize("neck", ["null", "8", "auto"])
def test_a_run_takes_its_neck_from_the_one_that_it_starts_from(neck, tmp_path):
    settings = "env.id=tests.toys:Lamp env.pixels=true env.pixel_size=36 total_steps=10"
    train("td3", tmp_path / "a", f"{settings} images.neck={neck}")
    train("td3", tmp_path / "b", f"{settings} init_from={tmp_path}/a")
    width = {"null": 64, "8": 8, "auto": 50}[neck]
    assert load_policy(tmp_path / "b").actor.encoder.out_features == width


def test_the_atari_preset_trains(tmp_path):
    settings = "preset=atari100k env.id=ALE/Pong-v5 batch_size=2 total_steps=56 eval.max_steps=3"
    with pytest.warns(UserWarning, match="cut at the cap"):
        assert train("dqn", tmp_path, settings)["updates"] > 0


@pytest.mark.parametrize("is_frozen", [False, True])
def test_critics_that_are_apart_share_only_a_frozen_trunk(is_frozen):
    cfg = settings_of("hidden=[4]")
    space, _ = assembly.env_spaces(cfg)
    actor = assembly.build_encoder(cfg, space)
    actor.images[0].requires_grad_(not is_frozen)
    critic = assembly.build_critic_encoder(cfg, actor, space, apart=True)
    shared = set(actor.parameters()) & set(critic.parameters())
    assert shared == (set(actor.images[0].parameters()) if is_frozen else set())


def test_a_repeated_action_stops_at_a_lost_life():
    env = opened("env.id=ALE/Breakout-v5 env.pixels=false env.frames=1 env.action_repeat=5")
    env.reset(seed=0)
    steps = [env.step(1)[-1] for _ in range(14)]  # It serves, and never moves.
    assert sum(info["lost_life"] for info in steps) == 5 - steps[-1]["lives"] > 0
