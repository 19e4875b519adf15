import csv

import gymnasium as gym
import pytest
import torch

from tests.helpers import MODERN, arguments, assert_same_run, newest_checkpoint, refusal, train
from trl_components import cli, load_policy
from trl_components.methods.continual.measures import forward_transfer, measures
from trl_components.settings import ContinualSettings
from trl_components.settings.loading import load_settings

SCENARIO = """
env: {id: 'tests.toys:Mimic-v0'}
tasks:
  - name: plain
  - {name: mirrored, negate_actions: all}
"""
FAST = "hidden=[32,32] batch_size=64 lr=0.005 eval.episodes=30 total_steps=330 alpha.init=0.05"


def test_measures_by_hand():
    returns = [[-10, -90], [-50, -20]]
    assert measures(returns) == {"final_performance": -35, "forgetting": 20}
    assert forward_transfer(returns, [[-10, 0], [0, -60]], [-100, -100]) == (1 + 2) / 2


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("continual")
    (root / "mine.yaml").write_text(SCENARIO)
    settings = f"{FAST} scenario={root}/mine.yaml finetune_updates=100 l2_coefficient=100"
    methods = ("finetune", "packnet", "scratch", "l2")
    return root, {m: train("continual", root / m, f"{settings} method={m}") for m in methods}


def test_packnet_learns_both_tasks_where_fine_tuning_forgets(runs):
    results = runs[1]
    for method in ("packnet", "scratch"):
        assert min(results[method]["returns"][-1]) > -0.25 and results[method]["forgetting"] == 0
    assert results["packnet"]["stored_size"] < 1.5
    assert (results["finetune"]["stored_size"], results["scratch"]["stored_size"]) == (1, 2)
    assert results["finetune"]["forgetting"] > 0.2 > results["l2"]["forgetting"]


def test_packnet_keeps_each_tasks_norm_statistics(runs, tmp_path):
    settings = f"{FAST} {MODERN} scenario={runs[0]}/mine.yaml finetune_updates=400 alpha.init=0.01"
    result = train("continual", tmp_path, f"{settings} method=packnet total_steps=450 lr=0.002")
    assert result["forgetting"] == 0 and min(result["returns"][-1]) > -0.3
    first, second = (load_policy(tmp_path, task).actor.net[2].running_var for task in (0, 1))
    assert not torch.equal(first, second)


@pytest.mark.parametrize("method", ["packnet", "scratch"])
def test_a_run_that_fails_while_scoring_a_task_resumes_exactly(runs, method, tmp_path, monkeypatch):
    settings = f"scenario={runs[0]}/mine.yaml finetune_updates=10 method={method}"
    train("continual", tmp_path / "whole", settings)

    def fail(*_):
        raise RuntimeError("no score")

    with monkeypatch.context() as patch:
        patch.setattr("trl_components.methods.continual.sequence.weights_of", fail)
        with pytest.raises(RuntimeError, match="no score"):
            train("continual", tmp_path / "broken", settings)
    assert newest_checkpoint(tmp_path / "broken")
    cli.main(["resume", str(tmp_path / "broken")])
    assert_same_run(tmp_path / "whole", tmp_path / "broken")


def test_each_tasks_policy_loads_and_evaluates(runs, capsys):
    folder = runs[0] / "packnet"
    assert load_policy(folder, task=0).act([0.7]) > 0.3 and load_policy(folder).act([0.7]) < -0.3
    cli.main(["eval", str(folder), "--task", "0"])
    assert f"Return {runs[1]['packnet']['returns'][-1][0]:.2f}" in capsys.readouterr().out
    assert "no task 2" in refusal(capsys, ["eval", folder, "--task", "2"])


def test_the_report_draws_matrices_and_measures_transfer_against_scratch(runs, tmp_path):
    cli.main(["report", str(runs[0]), "--out", str(tmp_path)])
    rows = {
        row["method"]: row
        for row in csv.DictReader((tmp_path / "report.csv").read_text().splitlines())
    }
    assert float(rows["scratch"]["forward_transfer"]) == 1 > float(rows["l2"]["forward_transfer"])
    assert (tmp_path / "matrices.png").exists()


@pytest.mark.parametrize("recipe", ["sac", "td3"])
def test_a_warm_start_takes_the_networks_to_a_changed_environment(recipe, tmp_path, capsys):
    train(recipe, tmp_path / "a")
    start = f"init_from={tmp_path}/a seed=1 total_steps=10"
    train(recipe, tmp_path / "b", f"{start} env.kwargs.g=3.0")
    old, new = (newest_checkpoint(tmp_path / name)["parts"]["learner"]["loss"] for name in "ab")
    assert all(torch.equal(new[name], old[name]) for name in old if not name.startswith("target"))
    assert torch.equal(
        new["target_qvalue_network_params.net.0.weight"], old["qvalue_network.net.0.weight"]
    )
    for change, message in (
        ("env.id=MountainCarContinuous-v0", "other spaces"),
        ("hidden=[8]", "other networks"),
    ):
        assert message in refusal(capsys, arguments(recipe, tmp_path / "c", f"{start} {change}"))


def test_a_task_and_then_evaluation_change_their_parts_of_a_nested_argument(tmp_path):
    (tmp_path / "tasks.yaml").write_text(
        f"env: {{id: '{__name__}:configured', kwargs: {{config: {{pay: 5}}}}}}\n"
        "tasks: [{name: calm}, {name: windy, kwargs: {config: {wind: 1}}}]"
    )
    cfg = load_settings(ContinualSettings, {"scenario": str(tmp_path / "tasks.yaml")})
    calm, windy = (cfg.env_factory(task)().unwrapped.config for task in (0, 1))
    assert (calm, windy) == ({"pay": 5}, {"pay": 5, "wind": 1})
    cfg.eval.env.kwargs = {"config": {"wind": 9}}
    scored, chosen_by = (
        cfg.for_evaluation(as_in_training=x).env_factory(1)() for x in (False, True)
    )
    assert (scored.unwrapped.config, chosen_by.unwrapped.config) == ({"pay": 5, "wind": 9}, windy)


def configured(config):
    env = gym.make("Pendulum-v1")
    env.unwrapped.config = config
    return env


@pytest.mark.parametrize("more", ["method=scratch", "method=finetune", "reset_critics=false"])
def test_new_critics_get_a_new_support(more, tmp_path):
    tasks = "[{kwargs: {factor: 10000}}, {kwargs: {factor: 1}}]"
    (tmp_path / "s.yaml").write_text(f"env: {{id: '{__name__}:Constant'}}\ntasks: {tasks}")
    settings = f"scenario={tmp_path}/s.yaml critic.head=categorical method=finetune {more}"
    train("continual", tmp_path / "run", settings)
    weights = newest_checkpoint(tmp_path / "run")["parts"]["learner"]["loss"]
    (reach,) = (x for name, x in weights.items() if name.endswith("head.reach"))
    assert reach == pytest.approx(10_000 if more == "reset_critics=false" else 1, rel=0.05)


class Constant(gym.Env):
    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, factor):
        self.factor = factor

    def reset(self, *, seed=None, options=None):
        return [0.0], {}

    def step(self, action):
        return [0.0], self.factor, True, False, {}
