"""What passes between a run, its snapshots, its dataset and the run that goes on from it."""

import shutil

import pytest
import torch

from tests.helpers import assert_same, refusal, train
from tests.runs.test_stored_runs import FIXTURES
from trl_components import cli, load_policy
from trl_components.datasets import load_dataset
from trl_components.runs.files.folder import RunFolder
from trl_components.runs.files.migrations import rename_offline_snapshots
from trl_components.settings import DQNSettings
from trl_components.settings.loading import load_settings


def test_offline_snapshots_outlive_online_ones(tmp_path, capsys):
    offline = f"env.id=Pendulum-v1 data.source={FIXTURES}/format-3/sac data.updates=20"
    train("td3", tmp_path, f"{offline} total_steps=0 warmup_steps=0 checkpoint.policy_every=10")
    before = load_policy(tmp_path, step=20).actor.state_dict()
    cli.main(["resume", str(tmp_path), "total_steps=20"])
    assert_same(load_policy(tmp_path, step="update-20").actor.state_dict(), before)
    online = load_policy(tmp_path, step=20).actor.state_dict()
    assert not all(map(torch.equal, online.values(), before.values()))
    assert "[10, 20, update-10, update-20]" in refusal(capsys, ["eval", tmp_path, "--step", "5"])


def test_an_earlier_releases_offline_snapshot_is_not_overwritten(tmp_path):
    folder = RunFolder(tmp_path)
    folder.snapshots.mkdir()
    for step, name in ((10, "format-2/sac"), (20, "format-3/sac")):
        shutil.copy(FIXTURES / name / "policy.safetensors", folder.snapshot(step))
    rename_offline_snapshots(folder)
    assert (folder.snapshots_at("update"), folder.snapshots_at()) == ([10], [20])


@pytest.mark.parametrize(("more", "share"), [([], 0.2), (["--step", "50"], 0.35)])
def test_a_sampled_dataset_explores_as_training_last_did(more, share, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    run = tmp_path / "run"
    train("dqn", run, "epsilon={end:0.4,steps:100,start:1.0} checkpoint.policy_every=50")
    cli.main(["dataset", str(run), "own-v0", "--episodes", "40", "--sample", *more])
    policy = load_policy(run, step=more[1] if more else None)
    steps = load_dataset("own-v0", policy.observation_space, policy.action_space)
    differs = policy.act(steps["observation"].numpy()) != steps["action"].numpy()
    assert differs.mean() == pytest.approx(share, abs=0.06)  # Half of epsilon, with two actions.


@pytest.mark.parametrize(
    ("given", "first"),
    [
        ({}, 1),
        ({"init_from": "runs/a"}, 0.05),
        ({"data.source": "a.npz", "data.updates": 1, "env.id": "CartPole-v1"}, 0.05),
        ({"init_from": "runs/a", "epsilon.start": 0.5}, 0.5),
    ],
)
def test_a_trained_dqn_does_not_start_at_random(given, first):
    epsilon = load_settings(DQNSettings, given).collector_options()["epsilon"]
    assert epsilon(0) == pytest.approx(first)
