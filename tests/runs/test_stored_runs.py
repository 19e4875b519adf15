"""Runs that a release stored must open, whole, in every later one. Never regenerate them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

from tests.helpers import metrics, newest_checkpoint, refusal, summary
from trl_components import cli, load_policy
from trl_components.envs import make_env
from trl_components.runs.files.folder import RunFolder
from trl_components.runs.files.formats import FORMAT_VERSION
from trl_components.settings import RainbowSettings, SACSettings, VAMLSettings
from trl_components.settings.loading import load_settings

FIXTURES = Path(__file__).parents[1] / "fixtures"
STORED = {
    f"{file.parent.name}/{name}": expected
    for file in sorted(FIXTURES.glob("format-*/actions.json"))
    for name, expected in json.loads(file.read_text()).items()
}


def test_the_current_format_has_stored_runs():
    assert f"format-{FORMAT_VERSION}/sac" in STORED


@pytest.mark.parametrize("name", STORED)
def test_a_stored_run_acts_resumes_and_reports(name, tmp_path, monkeypatch):
    run = shutil.copytree(FIXTURES / name, tmp_path / "run")
    observation, _ = make_env(STORED[name]["env"]).reset(seed=0)
    if "frames" in STORED[name]:
        observation = np.stack([observation] * STORED[name]["frames"])
    assert load_policy(run).act(observation) == pytest.approx(STORED[name]["action"], abs=1e-5)
    monkeypatch.chdir((FIXTURES / name).parent)  # Logged data and wrappers lie beside the run.
    rows, before = metrics(run), summary(run)
    longer = [] if name.endswith("continual") else [f"total_steps={2 * before['env_steps']}"]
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
    run = FIXTURES / "format-1" / recipe
    weights = newest_checkpoint(run)["parts"]["learner"]["loss"]
    values = load_policy(run).q_values([1, 0, 0], [0.5])
    assert values.shape == (2,) and values[0] != values[1]
    with pytest.warns(match="untrained"):
        start = ["--config", run / "config.yaml", f"init_from={run}", "total_steps=10"]
        cli.main([recipe, *map(str, start), "control.every=0", f"run_dir={tmp_path}"])
    taken = newest_checkpoint(tmp_path)["parts"]["learner"]["loss"]
    assert torch.equal(taken["qvalue_network.net.0.weight"], weights["qvalue_network.net.0.weight"])


def test_a_normaliser_that_a_stored_run_froze_stays_frozen(tmp_path, monkeypatch):
    run = shutil.copytree(FIXTURES / "format-3/frozen", tmp_path / "run")
    monkeypatch.chdir(FIXTURES / "format-3")
    cli.main(["resume", str(run), "total_steps=60"])
    (statistics,) = load_policy(run).observation_statistics
    assert summary(run)["env_steps"] == 60
    assert statistics["count"] == pytest.approx(25 + 3, abs=0.01)  # Its steps and its resets.


def test_a_setting_that_a_stored_run_did_not_have_cannot_change_it(tmp_path, capsys):
    run = shutil.copytree(FIXTURES / "format-1/sac", tmp_path / "run")
    assert "activation cannot change" in refusal(capsys, ["resume", run, "activation=silu"])


def test_a_stored_run_of_scalar_critics_has_today_s_default_support():
    critic = RunFolder(FIXTURES / "format-2/logged").read_settings()["critic"]
    assert (critic["head"], critic["v_min"], critic["v_max"]) == ("scalar", "auto", "auto")


def test_a_stored_config_gives_the_settings_that_its_run_had(tmp_path):
    text = (FIXTURES / "format-2/memory/config.yaml").read_text()
    (tmp_path / "config.yaml").write_text(text.replace("preset: null", "preset: xqc"))
    cfg = load_settings(SACSettings, {}, tmp_path / "config.yaml")
    assert (cfg.preset, cfg.lr_schedule.own_steps, cfg.critic.v_min) == ("xqc", False, "auto")


@pytest.mark.parametrize("name", ["format-1/vaml", "format-2/vaml"])
def test_a_stored_run_of_vaml_keeps_its_plain_networks(name):
    cfg = load_settings(VAMLSettings, {}, FIXTURES / name / "config.yaml")
    assert (cfg.actor.backbone, cfg.critic.backbone, cfg.critic.head) == (
        "plain",
        "plain",
        "scalar",
    )
    assert (cfg.unit_norm, cfg.normalize_rewards, cfg.min_log_std) == (False, "none", -20)


@pytest.mark.parametrize("name", ["format-1/rainbow", "format-2/stacked"])
def test_a_stored_run_keeps_its_importance_weights(name):
    replay = RunFolder(FIXTURES / name).read_settings()["replay"]
    assert (replay["beta"], replay["unit_weight"]) == (0.4, "largest")


def test_a_run_keeps_what_its_preset_held_at_the_time(tmp_path):
    run = shutil.copytree(FIXTURES / "format-2/sac", tmp_path / "run")
    again = {"preset": "fast", "resume": True, "run_dir": str(run)}
    for cfg in (
        load_settings(SACSettings, again),
        load_settings(SACSettings, {}, run / "config.yaml"),
    ):
        assert (cfg.preset, cfg.tau, cfg.replay.recent) == ("fast", 0.01, 1)


def test_the_default_of_a_setting_that_a_run_never_read_may_have_changed(tmp_path):
    run = shutil.copytree(FIXTURES / "format-2/rainbow", tmp_path / "run")
    config = yaml.safe_load((run / "config.yaml").read_text())
    usual = load_settings(RainbowSettings, {}).batch_size
    assert config.pop("batch_size") != usual
    (run / "config.yaml").write_text(yaml.safe_dump(config))
    cli.main(["resume", str(run)])
    assert RunFolder(run).read_config()["batch_size"] == usual
