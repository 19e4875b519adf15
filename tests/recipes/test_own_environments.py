"""Recipes on environments as people write them."""

import logging
import re
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
import yaml

from tests import odd_envs
from tests.helpers import (
    TINY,
    arguments,
    assert_same,
    assert_same_run,
    metrics,
    newest_checkpoint,
    refusal,
    train,
)
from trl_components import cli, load_policy, modules, objectives
from trl_components.collectors import GymCollector, evaluate
from trl_components.envs import make_env

ODD = "env.id=tests.odd_envs:"


def config(folder):
    return yaml.safe_load((folder / "config.yaml").read_text())


def test_the_manual_goes_from_a_class_in_a_file_to_a_policy(tmp_path, monkeypatch, capsys):
    docs = Path(__file__).parents[2] / "docs"
    page = (docs / "tutorial.md").read_text() + (docs / "environments.md").read_text()
    code, commands, use, config = (
        re.search(f"```{kind}\n(.*?)```", page, re.DOTALL)[1]
        for kind in ("python", "sh", "py", "yaml")
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("corridor.py").write_text(code)
    Path("corridor.yaml").write_text(config)
    training, scoring = (line.split()[1:] for line in commands.splitlines())
    handlers = list(logging.getLogger().handlers)
    cli.main([*training, *TINY.split()])
    assert logging.getLogger().handlers == handlers
    cli.main(scoring)
    exec(use, {})
    assert capsys.readouterr().out.split()[-1] in ("True", "False")
    assert train("sac", tmp_path / "wrapped", "--config corridor.yaml")["eval_return"] < 0
    assert load_policy("wrapped").observation_space.shape == (2,)


def test_a_reward_that_the_environment_reuses_is_learnt(tmp_path):
    settings = f"{ODD}Lever total_steps=300 v_min=-2 v_max=2 lr=0.01"
    assert train("rainbow", tmp_path, settings)["eval_return"] == 1


def test_returns_beyond_the_support_get_a_warning_that_names_it(tmp_path):
    with pytest.warns(match="v_max"):
        train("rainbow", tmp_path, f"{ODD}Lever env.kwargs.prizes=[150,1000] v_max=100")


def test_arguments_that_the_environment_consumes_reach_every_copy_and_the_record(tmp_path):
    assert train("sac", tmp_path, f"{ODD}Configured env.kwargs.config.gain=5")["eval_return"] == 25
    assert config(tmp_path)["env"]["kwargs"] == {"config": {"gain": 5}}


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("no", False),
        ("'no'", "no"),
        ("None", None),
        ("(24,100)", (24, 100)),
        ("'(24,100)'", "(24,100)"),
        ("{'a':1}", {"a": 1}),
        ("[1e-3,on]", [0.001, True]),
    ],
)
def test_arguments_mean_what_they_say_also_when_the_run_is_opened_again(typed, meant, tmp_path):
    train("sac", tmp_path, f"{ODD}Arguments env.kwargs.value={typed} total_steps=60")
    assert repr(odd_envs.Arguments.given) == repr(meant)
    odd_envs.Arguments.given = "unset"
    cli.main(["eval", str(tmp_path)])
    assert repr(odd_envs.Arguments.given) == repr(meant)


@pytest.mark.parametrize(
    "settings",
    [
        "env.id=Blackjack-v1",
        *(
            f"{ODD}Sampled env.kwargs.space={x}"
            for x in ("number_keys", "our_names", "empty_entry")
        ),
        f"{ODD}FixedAction",
    ],
)
def test_unusual_spaces_train_and_their_policies_act(settings, tmp_path):
    recipe = "rainbow" if "Blackjack" in settings else "sac"
    normalize = "" if recipe == "rainbow" else "normalize=true"
    assert train(recipe, tmp_path, f"{settings} {normalize}")["updates"] > 0
    policy = load_policy(tmp_path)
    assert policy.act(policy.observation_space.sample()) in policy.action_space
    assert all(np.isfinite(value) for value in metrics(tmp_path)[-1].values())


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ("float_instruction", "instruction [4] is read as a vector"),
        ("gray", "1,600 flat numbers, not as an image"),
        ("gray trunk=canonical", "40 x 40 with 1 channels, by the canonical trunk"),
        ("float_image trunk=canonical", "40 x 40 with 3 channels, by the canonical trunk"),
        ("board images.channels=last", "6 x 7 with 12 channels"),
    ],
)
def test_a_run_says_how_each_entry_is_read_and_settings_change_it(settings, said, tmp_path, capsys):
    train("sac", tmp_path, f"{ODD}Sampled total_steps=60 env.kwargs.space={settings}")
    assert said in capsys.readouterr().out
    layers = load_policy(tmp_path).modules()
    assert any(isinstance(x, torch.nn.Conv2d) for x in layers) == ("channels" in said)


def test_an_environment_that_opens_once_trains_as_a_single_instance(tmp_path, capsys):
    said = refusal(capsys, arguments("sac", tmp_path / "a", f"{ODD}Arm"))
    assert "env.single_instance=true" in said and not (tmp_path / "a").exists()
    odd_envs.Arm.is_open = False
    settings = f"{ODD}Arm env.single_instance=true eval.every=30 eval.episodes=3"
    assert train("sac", tmp_path / "whole", settings)["eval_return"] == 7
    assert sum("eval_return" in row for row in metrics(tmp_path / "whole")) == 3
    train("sac", tmp_path / "parts", f"{settings} total_steps=60")
    cli.main(["resume", str(tmp_path / "parts"), "total_steps=100"])
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    cli.main(["eval", str(tmp_path / "whole")])
    assert "Return 7.00" in capsys.readouterr().out and not odd_envs.Arm.is_open


def test_a_single_instance_keeps_its_normalisers_while_evaluation_opens_another_kind(tmp_path):
    settings = f"{ODD}Scripted env.single_instance=true"
    settings += " env.wrappers=[gymnasium.wrappers:NormalizeReward]"
    for name, more in (("turns", "eval.every=30 eval.env.wrappers=[]"), ("alone", "")):
        train("sac", tmp_path / name, f"{settings} {more}")
    turns, alone = (newest_checkpoint(tmp_path / x)["parts"]["replay"] for x in ("turns", "alone"))
    assert_same(turns, alone)


def test_a_file_in_place_of_a_module_gets_the_right_spelling(tmp_path, capsys):
    assert "sims.arm:Arm" in refusal(capsys, arguments("sac", tmp_path, "env.id=./sims/arm.py:Arm"))


def test_evaluation_takes_turns_with_training_in_a_shared_simulator(tmp_path):
    settings = "env.single_instance=true eval.episodes=10 eval.every=30 log.every=10"
    train("sac", tmp_path, f"{ODD}OneWorld {settings}")
    for name in ("train_return", "eval_return"):
        assert {row[name] for row in metrics(tmp_path) if name in row} == {20}


@pytest.mark.parametrize("place", ["observation", "info"])
def test_no_illegal_move_is_ever_played(place, tmp_path):
    settings = f"{ODD}Board env.kwargs.mask_in={place} v_min=0 v_max=20 eval_epsilon=0.5"
    train("rainbow", tmp_path, f"{settings} replay.n_step=2")
    cli.main(["export", str(tmp_path)])
    policy, exported = load_policy(tmp_path), torch.export.load(tmp_path / "policy.pt2").module()
    for move, mask in enumerate(np.eye(3, dtype=np.int8), start=1):
        inputs = [torch.tensor([2]), torch.tensor(mask)[None].float()]
        if place == "info":
            assert policy.act(2, action_mask=mask) == move
            with pytest.warns(match="trained with masks"):
                assert policy.act(2) == policy.act(2, action_mask=np.ones(3, np.int8))
        else:
            assert policy.act({"turn": 2, "action_mask": mask}) == move
            inputs = [inputs[x.key == "action_mask"] for x in policy.entries]
        assert exported(*inputs).tolist() == [move]


def test_the_target_does_not_bootstrap_from_an_illegal_move():
    env = odd_envs.Board("info")
    fixed = {"sigma0": 0, "v_min": -10, "v_max": 10}  # So that the loss repeats.
    network = modules.RainbowNetwork(env.observation_space, env.action_space, hidden=[8], **fixed)
    loss, batch = (
        objectives.RainbowLoss(network),
        GymCollector(env, frames_per_batch=5).collect()[0],
    )
    favourite = network.q_values(batch["next"].exclude("action_mask")).argmax(-1)

    def error(allowed):
        return loss(batch.clone().set(("next", "action_mask"), allowed.float()))["loss_qvalue"]

    only_it = torch.nn.functional.one_hot(favourite, 3)
    assert error(only_it) == error(torch.ones(5, 3)) != error(1 - only_it)
    assert error(torch.zeros(5, 3)) == error(batch["action_mask"])


def test_an_entry_of_another_shape_masks_nothing():
    space = gym.spaces.Dict(action_mask=gym.spaces.Discrete(2))
    network, rows = modules.RainbowNetwork(space, gym.spaces.Discrete(3)), 1 - torch.eye(3).long()
    for row in rows:  # As many observations as actions.
        batch = {"action_mask": row}
        assert torch.equal(network.choose(batch), network.q_values(batch).argmax(-1))


def test_wrappers_hold_in_training_and_evaluation_unless_that_has_its_own(tmp_path):
    halved = "{name:gymnasium.wrappers:ClipReward,kwargs:{max_reward:0.5}}"
    settings = f"{ODD}Scripted env.wrappers=[{halved}]"
    assert train("sac", tmp_path / "a", settings)["eval_return"] == 2.5
    other = train("sac", tmp_path / "b", f"{settings} eval.env={{wrappers:[],kwargs:{{length:9}}}}")
    assert (other["eval_return"], metrics(tmp_path / "b")[-1]["train_return"]) == (9, 2.5)


def test_an_evaluation_environment_with_other_spaces_is_refused(tmp_path, capsys):
    settings = "eval.env.id=MountainCarContinuous-v0"
    assert "eval.env has the spaces" in refusal(capsys, arguments("sac", tmp_path, settings))


def test_gymnasiums_normalisers_resume_and_returns_are_raw(tmp_path, capsys):
    names = ",".join(f"gymnasium.wrappers:Normalize{x}" for x in ("Reward", "Observation"))
    settings = f"env.wrappers=[{names}] env.kwargs.max_episode_steps=30"
    result = train("sac", tmp_path / "whole", settings)
    assert result["eval_return"] < -50 and metrics(tmp_path / "whole")[-1]["train_return"] < -50
    train("sac", tmp_path / "parts", f"{settings} total_steps=70")
    cli.main(["resume", str(tmp_path / "parts"), "total_steps=100"])
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    cli.main(["eval", str(tmp_path / "whole")])
    assert f"Return {result['eval_return']:.2f} (" in capsys.readouterr().out


def test_returns_under_a_reward_normaliser_are_those_without_it():
    plain, wrapped = gym.make("Pendulum-v1"), gym.wrappers.NormalizeReward(gym.make("Pendulum-v1"))
    assert evaluate(wrapped, None, episodes=2) == evaluate(plain, None, episodes=2)


@pytest.mark.parametrize("steps", [60, 63])
def test_rewards_that_depend_on_earlier_episodes_get_a_warning_on_resuming(steps, tmp_path):
    train("sac", tmp_path, f"{ODD}Curriculum round_steps=3 total_steps={steps}")
    with pytest.warns(match="gave other rewards"):
        cli.main(["resume", str(tmp_path), "total_steps=100"])


def test_a_native_vector_environment_trains(tmp_path):
    result = train("rainbow", tmp_path, "env.id=CartPole-v1 env.native_vector=true env.num_envs=5")
    assert result["env_steps"] == 100 and result["eval_return"] >= 8


def test_deepmind_control_trains(tmp_path):
    settings = "env.id=dm_control/cartpole-swingup-v0 env.kwargs.max_episode_steps=20"
    assert 0 <= train("sac", tmp_path, settings)["eval_return"] <= 20
    assert {x.key for x in load_policy(tmp_path).entries} == {"position", "velocity"}


def test_a_function_gets_its_arguments_and_a_time_limit():
    env = make_env("tests.odd_envs:pendulum", g=3, max_episode_steps=2)
    env.reset(seed=0)
    assert env.unwrapped.g == 3 and [env.step([0])[3] for _ in range(2)] == [False, True]
