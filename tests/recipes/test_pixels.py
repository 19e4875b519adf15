"""Runs that observe pictures."""

import numpy as np
import pytest
import torch

from tests.helpers import LAMP, arguments, metrics, newest_checkpoint, refusal, train
from trl_components import cli, load_policy
from trl_components.collectors import GymCollector
from trl_components.modules import DeterministicActor
from trl_components.settings import DrQV2Settings
from trl_components.settings.arguments import parse_arguments
from trl_components.settings.loading import load_settings


def opened(settings):
    overrides = parse_arguments(DrQV2Settings, f"{LAMP} {settings}".split()).overrides
    return load_settings(DrQV2Settings, overrides).env_factory()()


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
    env = opened("env.wrappers=[gymnasium.wrappers:GrayscaleObservation] env.frames=1")
    assert env.reset(seed=0)[0].shape == (16, 16)


@pytest.mark.parametrize(
    ("recipe", "settings", "message"),
    [
        ("sac", "env.frames=2", "env.frames stacks images"),
        ("sac", "env.pixels=true env.id=tests.toys:Counter", "render_mode"),
        ("drqv2", "env.id=trl/Pendulums-v0 env.native_vector=true", "prepare its own images"),
        ("sac", "images.model=timm/resnet18.a1_in1k", "images.model needs an image"),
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


def test_two_cameras_each_get_a_neck(tmp_path):
    assert train("drqv2", tmp_path, f"{LAMP} env.kwargs.sees=cameras total_steps=60")["updates"]
    assert len(load_policy(tmp_path).actor.encoder.necks) == 2


@pytest.mark.parametrize("neck", ["null", "8", "auto"])
def test_a_run_takes_its_neck_from_the_one_that_it_starts_from(neck, tmp_path):
    settings = "env.id=tests.toys:Lamp env.kwargs.sees=pixels total_steps=10"
    train("td3", tmp_path / "a", f"{settings} images.neck={neck}")
    train("td3", tmp_path / "b", f"{settings} init_from={tmp_path}/a")
    width = {"null": 16 * 18 * 38, "8": 8, "auto": 50}[neck]
    assert load_policy(tmp_path / "b").actor.encoder.out_features == width


def test_the_atari_preset_trains(tmp_path):
    settings = "preset=atari100k env.id=ALE/Pong-v5 batch_size=2 total_steps=56 eval.max_steps=3"
    with pytest.warns(UserWarning, match="cut at the cap"):
        assert train("dqn", tmp_path, settings)["updates"] > 0
