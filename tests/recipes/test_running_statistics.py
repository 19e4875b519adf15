"""Each place that keeps running statistics, crossed with each use of them.

The references are what the raw environment saw, and each normaliser's formula worked by hand.
"""

import re
import shutil
import zlib
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.helpers import metrics, summary, train
from tests.scaled_envs import LENGTH, PLACES, PLAYED, Gauge
from trl_components import cli, load_policy
from trl_components.datasets import load_dataset

pytestmark = pytest.mark.filterwarnings("ignore:.*does its own resetting")
SHORT = "warmup_steps=20 total_steps=40 updates_per_step=0.1 eval.episodes=2 log.every=20"


def played():
    """The raw observations, actions and rewards since the last call."""
    columns = [np.array(column) for column in zip(*PLAYED, strict=True)]
    PLAYED.clear()
    return columns


@pytest.fixture(scope="module", params=PLACES)
def run(request, tmp_path_factory):
    random = np.random.default_rng(zlib.crc32(request.param.encode()))
    place, folder = PLACES[request.param], tmp_path_factory.mktemp("run")
    centre = round(random.choice([-1, 1]) * random.uniform(20, 50))
    common = f"{place.settings} {SHORT} seed={random.integers(1000)}"
    settings = f"{common} env.kwargs.centre={centre}"
    PLAYED.clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("trl_components.runs.live.recorder.Recorder.draw", lambda self: None)
        train("sac", folder, settings)
    steps, policy = played(), load_policy(folder)
    return SimpleNamespace(**locals())


def assert_acted_as(policy, place, raw, actions):
    assert np.ptp(actions) > 0.01
    assert policy.act(place.by_hand(policy, raw))[:, 0] == pytest.approx(actions, abs=2e-4)


def printed(capsys, words):
    return float(re.search(rf"{words} (-?\d+\.\d+)", capsys.readouterr().out)[1])


def count_of(run, folder, **options):
    return run.place.moments(load_policy(folder, **options))[2]


def test_the_stored_statistics_are_those_of_training(run):
    mean, _, count = run.place.moments(run.policy)
    assert 20 <= count <= 47 and mean == pytest.approx([run.centre] * 2, abs=3)


def test_evaluation_freezes_them_and_reports_raw_returns(run, capsys):
    raw, actions, rewards = (column[-2 * LENGTH :] for column in run.steps)
    assert_acted_as(run.policy, run.place, raw, actions)
    assert summary(run.folder)["eval_return"] == pytest.approx(rewards.sum() / 2, rel=1e-5)
    PLAYED.clear()
    cli.main(["eval", str(run.folder), "--seed", "1"])
    raw, actions, rewards = played()
    assert_acted_as(run.policy, run.place, raw, actions)
    assert printed(capsys, "Return") == pytest.approx(rewards.sum() / 2, abs=0.01)


def test_training_reports_raw_returns(run):
    first = next(row for row in metrics(run.folder) if "train_return" in row)
    assert first["train_return"] == pytest.approx(run.steps[2][:20].sum() / 2, rel=1e-5)


def test_a_resumed_run_goes_on_from_them(run, tmp_path):
    folder = shutil.copytree(run.folder, tmp_path / "run")
    cli.main(["resume", str(folder), "total_steps=60"])
    assert 1.35 < count_of(run, folder) / count_of(run, run.folder) < 1.65


def test_init_from_goes_on_from_them(run, tmp_path):
    train("sac", tmp_path, f"{run.settings} init_from={run.folder} warmup_steps=0 total_steps=20")
    assert 1.35 < count_of(run, tmp_path) / count_of(run, run.folder) < 1.65


def test_each_task_keeps_its_own(run, tmp_path):
    tasks = ", ".join(f"{{kwargs: {{centre: {x}}}}}" for x in (run.centre, -run.centre))
    (tmp_path / "tasks.yaml").write_text(f"tasks: [{tasks}]")
    more = f"scenario={tmp_path / 'tasks.yaml'} method=packnet finetune_updates=2 total_steps=20"
    result = train("continual", tmp_path / "run", f"{run.common} {more} warmup_steps=10")
    first, second = (load_policy(tmp_path / "run", task=task) for task in (0, 1))
    assert result["forgetting"] == 0
    assert run.place.moments(first)[0] == pytest.approx([run.centre] * 2, abs=4)
    assert run.place.moments(second)[0] == pytest.approx([0, 0], abs=4)  # They go on.


def test_offline_training_takes_those_of_its_source(run, tmp_path):
    data = f"data.source={run.folder} data.updates=2 total_steps=0"
    train("sac", tmp_path, f"{run.settings} {data}")
    policy, (raw, actions, _) = load_policy(tmp_path), played()
    for found, expected in zip(*map(run.place.moments, (policy, run.policy)), strict=True):
        assert found == pytest.approx(expected, rel=1e-5)
    assert_acted_as(policy, run.place, raw[-LENGTH:], actions[-LENGTH:])


@pytest.mark.parametrize("more", [[], ["--episodes", "2"]], ids=["replay", "rollouts"])
def test_a_dataset_holds_raw_steps(run, more, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    PLAYED.clear()
    cli.main(["dataset", str(run.folder), "gauge-v0", *more])
    raw, actions, rewards = played() if more else run.steps
    steps = load_dataset("gauge-v0", run.policy.observation_space, Gauge.action_space)
    rows = [raw.tolist().index(x) for x in steps["observation"].tolist()]
    assert len(set(rows)) >= 20 and steps["next", "reward"][:, 0] == pytest.approx(rewards[rows])
    goes_on = ~steps["next", "done"][:-1, 0]
    assert torch.equal(
        steps["next", "observation"][:-1][goes_on], steps["observation"][1:][goes_on]
    )
    episodes = np.split(rewards[rows], np.flatnonzero(steps["next", "done"]) + 1)
    mean = np.mean([paid.sum() for paid in episodes if len(paid) == LENGTH])
    assert printed(capsys, "mean return is") == pytest.approx(mean, abs=0.01)
    if more:
        assert_acted_as(run.policy, run.place, raw[rows], actions[rows])


def test_an_exported_file_and_act_take_raw_observations(run, tmp_path):
    spread = np.geomspace(1, 100, 16)[:, None] * run.random.normal(size=(16, 2))
    raw = np.float32(run.centre + spread)
    expected = run.policy.act(run.place.by_hand(run.policy, raw))
    cli.main(["export", str(run.folder), "--out", str(tmp_path / "policy.pt2")])
    program = torch.export.load(tmp_path / "policy.pt2").module()
    assert program(torch.from_numpy(raw)).numpy() == pytest.approx(expected, abs=2e-4)
    found = run.policy.act(run.place.shown(run.policy, raw), raw=True)
    assert found == pytest.approx(expected, abs=2e-4)
