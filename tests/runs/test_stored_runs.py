"""Runs that a release stored must open, whole, in every later one. Never regenerate them."""

import json
import shutil
from pathlib import Path

import pytest

from tests.helpers import metrics, summary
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
