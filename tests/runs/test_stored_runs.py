"""Runs that a release stored must open, whole, in every later one. Never regenerate them."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from tests.helpers import metrics, newest_checkpoint, refusal, summary
from trl_components import cli, load_policy
from trl_components.envs import make_env

FIXTURES = Path(__file__).parents[1] / "fixtures/format-1"
ACTIONS = json.loads((FIXTURES / "actions.json").read_text())


@pytest.mark.parametrize("recipe", ACTIONS)
def test_a_stored_run_acts_resumes_and_reports(recipe, tmp_path):
    run = shutil.copytree(FIXTURES / recipe, tmp_path / "run")
    observation, _ = make_env(ACTIONS[recipe]["env"]).reset(seed=0)
    assert load_policy(run).act(observation) == pytest.approx(ACTIONS[recipe]["action"], abs=1e-5)
    rows, before = metrics(run), summary(run)
    longer = [] if recipe == "continual" else [f"total_steps={2 * before['env_steps']}"]
    cli.main(["resume", str(run), *longer])
    assert [row["env_steps"] for row in metrics(run)][: len(rows)] == [
        row["env_steps"] for row in rows
    ]
    assert metrics(run)[0] == rows[0] and (summary(run)["updates"] > before["updates"]) == bool(
        longer
    )
    cli.main(["report", str(run), "--out", str(tmp_path / "report")])
    assert (tmp_path / "report/curves.png").exists()


@pytest.mark.parametrize("recipe", ["sac", "td3"])
def test_a_stored_run_gives_q_values_and_starts_another(recipe, tmp_path):
    run = FIXTURES / recipe
    weights = newest_checkpoint(run)["parts"]["learner"]["loss"]
    values = load_policy(run).q_values([1, 0, 0], [0.5])
    assert values.shape == (2,) and values[0] != values[1]
    with pytest.warns(match="untrained"):
        start = ["--config", run / "config.yaml", f"init_from={run}", "total_steps=10"]
        cli.main([recipe, *map(str, start), "control.every=0", f"run_dir={tmp_path}"])
    taken = newest_checkpoint(tmp_path)["parts"]["learner"]["loss"]
    assert torch.equal(taken["qvalue_network.net.0.weight"], weights["qvalue_network.net.0.weight"])


def test_a_setting_that_a_stored_run_did_not_have_cannot_change_it(tmp_path, capsys):
    run = shutil.copytree(FIXTURES / "sac", tmp_path / "run")
    assert "activation cannot change" in refusal(capsys, ["resume", run, "activation=silu"])
