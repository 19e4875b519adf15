"""Hindsight on goal environments as people write them."""

import pytest
import torch
from gymnasium import spaces

from tests.helpers import arguments, box, refusal, train
from trl_components import assembly, modules
from trl_components.collectors import GymCollector
from trl_components.settings import GoalSACSettings
from trl_components.settings.loading import load_settings


def relabelled(env_id, steps=10, **settings):
    settings |= {"env.id": env_id, "her.probability": 1, "her.ends_on_success": False}
    cfg = load_settings(GoalSACSettings, {**settings, "replay.capacity": 999, "device": "cpu"})
    hindsight, info_keys = assembly.build_her(cfg)
    collector = GymCollector(cfg.env_factory(), frames_per_batch=2, info_keys=info_keys, seed=0)
    replay = assembly.build_replay(cfg, collector, hindsight)
    for _ in range(steps // 2):
        replay.extend(collector.collect())
    return replay, replay.sample(2_000)


@pytest.mark.filterwarnings("error:A step paid", "error:No new goal")
@pytest.mark.parametrize(
    "name", [f"{x}Walk" for x in ("", "Nested", "Batch", "Fined", "Wordy", "InPlace", "Masked")]
)
def test_a_relabelled_bump_keeps_its_cost(name):
    keep = {"her.keep_reward_difference": name == "FinedWalk"}
    batch = relabelled(f"tests.odd_envs:{name}", **keep)[1]
    place, goal = batch["next", "achieved_goal"], batch["desired_goal"]
    assert torch.equal(batch["next", "reward"], -(place != goal).float() - 10 * (place == 3))
    assert set(batch["next", "reward"].flatten().tolist()) == {0, -1, -10, -11}


def test_a_bump_that_is_read_only_on_success_is_not_relabelled_as_one():
    batch = relabelled("tests.odd_envs:CarefulWalk")[1]
    place, goal = batch["next", "achieved_goal"], batch["desired_goal"]
    assert torch.equal(batch["next", "reward"] == 0, (place == goal) & (place != 3))
    assert ((place == goal) & (place == 3)).any()


def test_the_moving_share_leaves_out_the_steps_after_the_goal_has_come_to_rest():
    def starts(share):
        batch = relabelled("tests.odd_envs:BlockedWalk", **{"her.moving_share": share})[1]
        return set(batch["achieved_goal"].flatten().tolist())

    assert starts(0) == {0, 1, 2} and starts(1) == {0, 1}


def test_a_bump_that_rules_out_success_still_counts_as_a_move():
    batch = relabelled("tests.odd_envs:CarefulWalk", **{"her.moving_share": 1})[1]
    shares = batch["achieved_goal"].flatten().long().bincount() / len(batch)
    torch.testing.assert_close(shares, torch.full((5,), 0.2), atol=0.03, rtol=0)


def test_a_reward_that_ignores_the_new_goal_gets_a_warning():
    with pytest.warns(match="No new goal has changed a reward"):
        relabelled("tests.odd_envs:ToldWalk")


def test_a_cost_that_compute_reward_does_not_know_is_refused():
    with pytest.raises(
        ValueError, match="paid -11, and compute_reward gives -1.*keep_reward_difference"
    ):
        relabelled("tests.odd_envs:FinedWalk")


def test_a_rare_entry_of_info_can_be_named(tmp_path):
    assert train("goal_sac", tmp_path, "env.id=tests.odd_envs:Walk her.info_keys=[bump]")["updates"]


def test_a_relabelled_crash_in_parking_keeps_its_cost():
    replay, batch = relabelled("parking-v0", steps=300, **{"her.keep_reward_difference": True})
    stored = replay.storage._columns.tensors["next", "reward"][: len(replay)]
    crashed = stored[batch["index"]] < -4
    assert crashed.any() and (batch["next", "reward"][crashed] <= -4.99).all()
    assert (batch["next", "reward"][~crashed] > -4).all()


def test_goals_with_parts_are_refused_with_the_reason_and_train_without_hindsight(tmp_path, capsys):
    kitchen = "env.id=FrankaKitchen-v1 env.kwargs.tasks_to_complete=[kettle] eval.max_steps=3"
    assert "have parts" in refusal(capsys, arguments("goal_sac", tmp_path, kitchen))
    short = "her.strategy=none total_steps=20 warmup_steps=10"
    assert train("goal_sac", tmp_path, f"{kitchen} {short}")["updates"] == 10


def test_goals_of_two_shapes_are_refused_for_hindsight_and_normalised_apart(monkeypatch):
    space = spaces.Dict(achieved_goal=box(1), desired_goal=box(2))
    monkeypatch.setattr("tests.odd_envs.Walk.observation_space", space)
    with pytest.raises(ValueError, match=r"shapes differ: \(1,\) and \(2,\)"):
        relabelled("tests.odd_envs:Walk")
    normalizer = modules.ObservationNormalizer(space)
    normalizer.update({"achieved_goal": torch.ones(4, 1), "desired_goal": torch.full((4, 2), 7.0)})
    assert normalizer("desired_goal", torch.full((2,), 7.0)).tolist() == [0, 0]


def test_hindsight_teaches_rainbow_to_flip_bits(tmp_path):
    settings = "env.id=trl/BitFlip-v0 env.kwargs.bits=5 replay.prioritized=false replay.n_step=1"
    settings += " hidden=[64] lr=0.003 v_min=-6 v_max=0 atoms=13 total_steps=1200 batch_size=64"
    settings += " updates_per_step=1 target_period=50 eval.episodes=40 replay.capacity=2000"
    assert train("rainbow", tmp_path, f"{settings} her.strategy=future")["eval_success"] > 0.8
