"""Toy tasks that are learnt in seconds, also by combinations of parts."""

import numpy as np
import pytest
from gymnasium.wrappers import OrderEnforcing

from tests.helpers import MODERN, metrics, train
from trl_components import load_policy
from trl_components.envs import make_env
from trl_components.process.seeding import derive_seed

FAST = "hidden=[32,32] batch_size=64 lr=0.005 eval.episodes=30 replay.capacity=5000 log.every=100"
MIMIC = f"{FAST} env.id=tests.toys:Mimic-v0 total_steps=400"
GOAL = f"{FAST} env.id=tests.toys:PointGoal-v0 total_steps=1000 warmup_steps=300 gamma=0.8 tau=0.05"
CATCH = f"{FAST} env.id=trl/Catch-v0 total_steps=700 warmup_steps=300 gamma=0.9"
# At a constant rate, batch norm keeps a policy swinging, and its last score depends on rounding.
SETTLING = "alpha.init=0.01 lr_schedule.kind=linear"
TASKS = {
    "sac": ("sac", f"{MIMIC} alpha.init=0.05", -0.15),
    "td3": ("td3", f"{MIMIC} replay.prioritized=true", -0.15),
    "td7": ("td7", f"{MIMIC} target_delay=25 total_steps=600", -0.15),
    "sac with modern critics": ("sac", f"{MIMIC} {MODERN} {SETTLING} total_steps=600", -0.2),
    "td3 with quantiles": ("td3", f"{MIMIC} critic.head=quantile critic.atoms=8", -0.15),
    "goal_sac with modern critics": ("goal_sac", f"{GOAL} {MODERN} alpha.init=0.01", -4),
    "goal_sac": ("goal_sac", f"{GOAL} alpha.init=0.05", -4),
    "td3 with HER and n-step": ("td3", f"{GOAL} her.strategy=future replay.n_step=2", -4),
    "language_sac": (
        "language_sac",
        f"{FAST} env.id=tests.toys:Signpost-v0 total_steps=400 eval.episodes=40",
        0.8,
    ),
    "rainbow from pixels": (
        "rainbow",
        f"{CATCH} atoms=11 v_min=-1 v_max=1 target_period=20 replay.n_step=3 total_steps=1600",
        0.8,
    ),
    "vaml": (
        "vaml",
        f"{MIMIC} total_steps=150 updates_per_step=4 alpha.init=0.05 model.fit_every=50 "
        "model.likelihood_steps=90 model.hidden=[32,32] model.members=2 model.elites=2 "
        "rollout.per_step=20",
        -0.2,
    ),
    "sac from pixels with an auxiliary loss": (
        "sac",
        f"{CATCH} env.kwargs.continuous=true auxiliary.reward=1 auxiliary.shift=0 tau=0.1 "
        "alpha.init=0.05 replay.n_step=3 lr=0.002",
        0.8,
    ),
}


@pytest.mark.parametrize("name", TASKS)
def test_a_toy_task_is_learnt(name, tmp_path):
    recipe, settings, score = TASKS[name]
    assert train(recipe, tmp_path, settings)["eval_return"] > score


def test_td3_returns_its_best_control_policy_and_can_charge_the_steps(tmp_path):
    # A huge learning rate wrecks the policy once warm-up ends.
    settings = (
        "env.id=tests.toys:Mimic-v0 total_steps=200 lr=5 control.every=50 control.episodes=20"
    )
    best = train("td3", tmp_path / "best", f"{settings} eval.episodes=20")
    last = train("td3", tmp_path / "last", f"{settings} eval.episodes=20 control.keep=last")
    assert (best["best_step"], best["control_steps"], best["env_steps"]) == (50, 80, 200)
    assert (
        best["eval_return"] > last["eval_return"] == metrics(tmp_path / "best")[-1]["eval_return"]
    )
    assert (
        abs(load_policy(tmp_path / "best").act([0.0]))
        < 1
        < abs(load_policy(tmp_path / "last").act([0.0]))
    )
    assert train("td3", tmp_path / "charged", f"{settings} control.charge=true")["env_steps"] == 150


def test_a_run_stops_at_its_limit_in_seconds(tmp_path):
    result = train("sac", tmp_path, "total_steps=1e9 max_seconds=1")
    assert "max_seconds" in result["stopped_by"] and result["wall_s"] >= 1
    assert result["env_steps"] < 1e6


@pytest.mark.parametrize(
    ("recipe", "env_id"),
    [
        ("sac", "Pendulum-v1"),
        ("goal_sac", "FetchReach-v4"),
        ("language_sac", "trl/LanguageReach-v0"),
        ("language_sac", "tests.toys:Signpost-v0"),
        ("rainbow", "MiniGrid-GoToDoor-5x5-v0"),
    ],
)
def test_the_saved_policy_repeats_the_evaluation_from_raw_observations(
    recipe, env_id, tmp_path, monkeypatch
):
    # Untrained policies score 0 on the sparse tasks, so their actions are compared too.
    taken, step = [], OrderEnforcing.step
    monkeypatch.setattr(OrderEnforcing, "step", lambda env, a: taken.append(a) or step(env, a))
    exact = "eval_epsilon=0" if recipe == "rainbow" else "normalize=true"
    summary = train(recipe, tmp_path, f"env.id={env_id} {exact}")
    evaluated, policy, env = taken.copy(), load_policy(tmp_path), make_env(env_id)
    observation, _ = env.reset(seed=derive_seed(derive_seed(0, "evaluation"), 0))
    actions, total, done = [], 0, False
    while not done:
        actions.append(policy.act(observation))
        assert env.action_space.contains(actions[-1])
        observation, reward, *ends, _ = env.step(actions[-1])
        total, done = total + reward, any(ends)
    np.testing.assert_allclose(actions, evaluated[-len(actions) :], atol=1e-5)
    assert total == pytest.approx(summary["eval_return"], rel=1e-5)
    assert total != 0 or env_id.startswith(("trl/", "MiniGrid"))


def test_a_saved_language_policy_keeps_its_words(tmp_path):
    train("language_sac", tmp_path, "total_steps=400")
    policy, (observation, _) = load_policy(tmp_path), make_env("trl/LanguageReach-v0").reset(seed=0)
    red, shouted, blue, unseen = (
        policy.act({**observation, "instruction": text}).tolist()
        for text in (
            "reach the red square",
            "Reach the RED square!",
            "reach the blue square",
            "fetch a zebra",
        )
    )
    assert red == shouted and red != blue != unseen
    with pytest.raises(ValueError, match="limit is 32"):
        policy.act({**observation, "instruction": "go " * 33})


def test_float64_spaces_train(tmp_path):
    assert (
        train("sac", tmp_path, "env.id=tests.toys:Counter-v0 env.kwargs.dtype=float64")["updates"]
        == 50
    )
