"""`Run` by itself, its hooks, and the settings that add some."""

import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch import nn

from tests import helpers
from tests.helpers import arguments, assert_same_run, box, metrics, refusal, summary, train
from trl_components import cli, load_policy
from trl_components.errors import InputError
from trl_components.modules import DeterministicActor
from trl_components.runs import Run
from trl_components.runs.files.folder import RunFolder
from trl_components.training import Group, Learner, Schedule


class Imitate(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor = DeterministicActor(box(1), box(1), hidden=[8])

    def forward(self, batch):
        return TensorDict(
            loss=(self.actor.choose(batch) - batch["observation"] / 2).square().mean()
        )


class Calls:
    def __init__(self):
        self.steps = []

    def __call__(self, run):
        self.steps.append(run.steps or run.updates)
        return {"calls": len(self.steps)}

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


def loop(folder, schedule, stop=None, **options):
    """No settings and no collector."""
    torch.manual_seed(0)
    loss, calls = Imitate(), Calls()
    learner = Learner(loss, {"all": Group("loss", torch.optim.Adam(loss.parameters(), 0.02))})
    with Run(folder, schedule, resume=True, log_every=50, **options) as run:
        run.every(35, calls)
        if stop:
            run.stop_when(stop, "the test")
        run.track(policy=loss.actor, learner=learner, calls=calls)
        while run.active:
            run.add_steps(run.frames_due)
            for _ in range(run.updates_due):
                learner.update(TensorDict(observation=torch.randn(16, 1).tanh(), batch_size=[16]))
            run.report()
        return run.finish(), calls.steps


def test_an_offline_run_counts_in_updates_and_resumes_exactly(tmp_path):
    result, steps = loop(tmp_path / "whole", Schedule(offline_updates=150))
    assert (result["updates"], result["env_steps"], steps) == (150, 0, [35, 70, 105, 140])
    rows = [(row["updates"], row.get("calls")) for row in metrics(tmp_path / "whole")]
    assert rows == [(35, 1), (50, None), (70, 2), (100, None), (105, 3), (140, 4), (150, None)]
    assert load_policy(tmp_path / "whole").act([0.8]) == pytest.approx(0.4, abs=0.05)
    loop(tmp_path / "parts", Schedule(offline_updates=83))
    assert loop(tmp_path / "parts", Schedule(offline_updates=150))[1] == steps
    assert_same_run(tmp_path / "whole", tmp_path / "parts")


def test_a_loop_counts_its_own_steps_and_a_condition_stops_it(tmp_path, capsys):
    schedule = Schedule(total_steps=500, warmup_steps=20, updates_per_step=0.5)
    for _ in range(2):  # The second time it resumes, and stays stopped.
        result, steps = loop(tmp_path, schedule, lambda run: run.latest.get("calls", 0) >= 3)
        assert (steps, result["updates"], result["stopped_by"]) == ([40, 70, 110], 45, "the test")
        assert "after 110 steps. Stopped by the test." in capsys.readouterr().out
    assert "without a recipe" in refusal(capsys, ["resume", tmp_path])


def test_a_config_that_changes_is_refused_unless_it_is_free(tmp_path):
    schedule = Schedule(offline_updates=2)
    loop(tmp_path, schedule, config={"width": 8, "note": "a"})
    loop(tmp_path, schedule, config={"width": 8, "note": "b"}, free_settings=["note"])
    with pytest.raises(InputError, match="width cannot change"):
        loop(tmp_path, schedule, config={"width": 9, "note": "b"})


def test_what_no_checkpoint_could_hold_is_refused_before_training(tmp_path, monkeypatch):
    schedule = Schedule(offline_updates=10**9)
    with pytest.raises(InputError, match="could not hold the settings.*a set"):
        loop(tmp_path, schedule, config={"levels": {1, 2}})
    monkeypatch.setattr(Calls, "state_dict", lambda self: {"counts": np.zeros(2)})
    with pytest.raises(InputError, match="could not hold calls.*ndarray"):
        loop(tmp_path, schedule)
    assert not (tmp_path / "config.yaml").exists()


def test_a_summary_takes_tensors_and_numpys_numbers(tmp_path):
    RunFolder(tmp_path).write_summary({"a": np.float32(0.5), "b": torch.ones(2)})
    assert (summary(tmp_path)["a"], summary(tmp_path)["b"]) == (0.5, [1, 1])


MIMIC = "env.id=tests.toys:Mimic-v0 hidden=[32] lr=0.005 eval.episodes=10"


def test_a_run_stops_at_a_score_and_goes_on_exactly_without_it(tmp_path):
    settings = f"{MIMIC} alpha.init=0.05 eval.every=20 total_steps=300"
    train("sac", tmp_path / "whole", settings)
    first = next(row for row in metrics(tmp_path / "whole") if row["eval_return"] >= -0.25)
    assert 60 < first["env_steps"] < 300
    stopped = train("sac", tmp_path / "parts", f"{settings} eval.stop_return=-0.25")
    assert (stopped["env_steps"], stopped["eval_return"]) == (
        first["env_steps"],
        first["eval_return"],
    )
    cli.main(["resume", str(tmp_path / "parts")])
    assert summary(tmp_path / "parts")["env_steps"] == first["env_steps"]
    cli.main(["resume", str(tmp_path / "parts"), "eval.stop_return=null"])
    assert_same_run(tmp_path / "whole", tmp_path / "parts")


def test_stopping_at_a_success_rate_needs_one(tmp_path, capsys):
    settings = "eval.every=50 eval.stop_success=0.3 eval.episodes=20"
    assert (
        train("sac", tmp_path / "a", f"{settings} env.id=tests.toys:Signpost-v0")["env_steps"] == 50
    )
    assert "needs is_success" in refusal(capsys, arguments("sac", tmp_path / "b", settings))
    assert "set eval.every" in refusal(capsys, arguments("sac", tmp_path, "eval.stop_return=1"))


def test_a_snapshot_is_the_policy_of_a_run_that_ended_there(tmp_path, capsys):
    train("td3", tmp_path / "long", "total_steps=160 checkpoint.policy_every=40")
    short = train("td3", tmp_path / "short", "total_steps=80")
    acts = [
        load_policy(folder, step=step).act([1, 0, 0])
        for folder, step in (
            (tmp_path / "long", 80),
            (tmp_path / "short", None),
            (tmp_path / "long", 120),
        )
    ]
    assert acts[0] == acts[1] != acts[2]
    cli.main(["eval", str(tmp_path / "long"), "--step", "80"])
    assert f"Return {short['eval_return']:.2f} (" in capsys.readouterr().out
    assert "[40, 80, 120, 160]" in refusal(capsys, ["export", tmp_path / "long", "--step", "7"])


def test_xqc_s_actor_follows_the_schedule_only_when_it_steps(tmp_path):
    settings = "preset=xqc actor.hidden=[4] critic.hidden=[4] lr_schedule.updates=60 total_steps=80"
    with pytest.warns(match="hidden=.16. has no effect"):
        train("sac", tmp_path, settings)
    last = metrics(tmp_path)[-1]
    rates = [last[f"lr_{name}"] for name in ("critic", "actor", "alpha")]
    assert last["updates"] == 60 and rates == pytest.approx([3e-5, 2.1e-4, 2.1e-4])


def test_a_rate_schedule_keeps_a_given_horizon_when_the_run_is_extended(tmp_path):
    settings = "lr_schedule.kind=linear lr_schedule.warmup_updates=20 lr_schedule.final=0.1"
    settings += (
        " lr_schedule.updates=50 log.every=10 activation=silu actor.hidden=[4] critic.hidden=[6,5]"
    )
    train("td3", tmp_path / "parts", settings)
    cli.main(["resume", str(tmp_path / "parts"), "total_steps=120"])
    train("td3", tmp_path / "whole", f"{settings} total_steps=120")
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    rates = {
        row["updates"]: (row["lr_critic"], row["lr_actor"]) for row in metrics(tmp_path / "whole")
    }
    # The actor steps at every second update, so its warm-up has ten steps.
    assert rates[10] == pytest.approx((0.00055, 0.0006))
    assert rates[30] == pytest.approx((0.0007, 0.0007))
    assert rates[50] == rates[70] == pytest.approx((0.0001, 0.0001))
    actor = load_policy(tmp_path / "whole").actor
    assert actor.net[0].out_features == 4 and isinstance(actor.net[1], nn.SiLU)
    weights = helpers.newest_checkpoint(tmp_path / "whole")["parts"]["learner"]["loss"]
    assert weights["qvalue_network.net.2.weight"].shape == (2, 6, 5)


@pytest.mark.parametrize(
    ("recipe", "env_id"),
    [("sac", "Pendulum-v1"), ("rainbow", "CartPole-v1"), ("sac", "tests.toys:Signpost-v0")],
)
def test_act_takes_batches_and_can_sample(recipe, env_id, tmp_path):
    train(recipe, tmp_path, f"env.id={env_id}" + " sigma0=30" * (recipe == "rainbow"))
    policy, env = load_policy(tmp_path), gym.make(env_id)
    singles = [env.reset(seed=seed)[0] for seed in range(5)]
    expected = np.array([policy.act(observation) for observation in singles])
    stacked = gym.make_vec(env_id, 5, vectorization_mode="sync").reset(seed=list(range(5)))[0]
    for batch in (singles, stacked):
        np.testing.assert_allclose(policy.act(batch), expected, atol=1e-6)
    assert policy.act(singles[:1]).shape == expected[:1].shape
    sampled = [policy.act(singles[0], deterministic=False) for _ in range(30)]
    assert len(np.unique(sampled)) > 1 and all(action in env.action_space for action in sampled)
    assert np.array_equal(policy.act(singles[0]), expected[0])
    with pytest.raises(InputError, match="one observation of"):
        policy.act(np.zeros((2, 7)))


@pytest.mark.parametrize("scaling", ["reward_scale=5", "normalize_rewards=std"])
def test_q_values_are_in_the_environments_units(scaling, tmp_path):
    train(
        "td3",
        tmp_path,
        f"{MIMIC} {scaling} hidden=[32,32] batch_size=64 warmup_steps=300 total_steps=600",
    )
    policy = load_policy(tmp_path)
    values = policy.q_values([[0.5], [-0.5]], [[-0.5], [0.0]])
    np.testing.assert_allclose(values, [[-1, -1], [-0.5, -0.5]], atol=0.12)
    assert policy.q_values([0.5]) == pytest.approx(policy.q_values([0.5], policy.act([0.5])))


def test_rainbows_q_values_are_by_action(tmp_path):
    train("rainbow", tmp_path)
    policy, observation = load_policy(tmp_path), [0.1, 0, 0.1, 0]
    values = policy.q_values(observation)
    assert values.shape == (2,) and values.argmax() == policy.act(observation)
    assert policy.q_values([observation] * 2, [1, 0]) == pytest.approx(values[::-1], abs=1e-4)
    with pytest.raises(InputError, match="one action of Discrete"):
        policy.q_values(observation, -1)


def test_a_rate_falls_over_the_new_length_in_an_extension_and_in_a_run_from_a_config(tmp_path):
    train("sac", tmp_path / "a", "lr_schedule.kind=linear log.every=10")
    config = str(tmp_path / "a/config.yaml")
    cli.main(["sac", "--config", config, "total_steps=150", f"run_dir={tmp_path / 'b'}"])
    before = load_policy(tmp_path / "a").act([1, 0, 0])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        cli.main(["resume", str(tmp_path / "a"), "total_steps=150"])
    said = {str(x.message) for x in caught if "learning rate" in str(x.message)}
    assert len(said) == 1 and "jumps to its new curve" in said.pop()
    extended, straight = ([x["lr_critic"] for x in metrics(tmp_path / run)[9:]] for run in "ab")
    assert straight == pytest.approx([0.0005, 0.0004, 0.0003, 0.0002, 0.0001, 0])
    assert extended == [0, *straight[1:]]
    assert load_policy(tmp_path / "a").act([1, 0, 0]) != before


def test_packnet_fine_tunes_inside_the_rate_schedule(tmp_path):
    settings = "method=packnet finetune_updates=50 lr_schedule.kind=linear log.every=100 lr=0.001"
    train("continual", tmp_path, f"{settings} env.kwargs.max_episode_steps=5")
    assert metrics(tmp_path)[0]["lr_critic"] == pytest.approx(0.0005)


def test_the_best_policy_keeps_the_reward_scale_of_its_time(tmp_path):
    settings = "normalize_rewards=std control.every=60 control.episodes=1 total_steps=240"
    best = train("sac", tmp_path, f"{settings} checkpoint.policy_every=60 seed=2 lr=0.003")[
        "best_step"
    ]
    final, then = (load_policy(tmp_path, step=step).q_values([1, 0, 0]) for step in (None, best))
    assert best < 240 and final == pytest.approx(then)


def test_init_from_keeps_what_the_critics_mean(tmp_path, capsys):
    settings = "critic.head=categorical normalize_rewards=bounded"
    train("sac", tmp_path / "a", f"{settings} total_steps=200")
    start = f"{settings} init_from={tmp_path / 'a'} total_steps=10"
    with pytest.warns(match="untrained"):
        train("sac", tmp_path / "b", start)
        for change in ("critic.v_max=0", "critic.head=quantile"):
            said = refusal(capsys, helpers.arguments("sac", tmp_path / "c", f"{start} {change}"))
            assert "its head is CategoricalHead" in said
    old, new = (load_policy(tmp_path / name).q_values([1, 0, 0]) for name in "ab")
    assert new == pytest.approx(old, rel=0.1)
    with pytest.warns(match="untrained|scaled its rewards differently") as caught:
        train("sac", tmp_path / "d", f"{start} normalize_rewards=none")
    assert any("scaled" in str(warning.message) for warning in caught)


def test_one_module_can_load_several_snapshots(tmp_path):
    train("td3", tmp_path, "checkpoint.policy_every=50")
    actor = load_policy(tmp_path).actor
    early, late = (load_policy(tmp_path, step=step, actor=actor) for step in (50, 100))
    assert early.act([1, 0, 0]) != late.act([1, 0, 0])
