"""Training from logged data with no environment."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from tests.datasets.test_hdf5 import WON, demos, write  # noqa: F401 (a fixture)
from tests.datasets.test_layouts import played
from tests.datasets.test_training import demonstrations
from tests.helpers import arguments, assert_same_run, box, metrics, refusal, train
from trl_components import cli, load_policy
from trl_components.datasets.outline import outline_of
from trl_components.reports import compare
from trl_components.runs.files.folder import RunFolder
from trl_components.runs.files.plots import draw_curve
from trl_components.settings import IQLSettings, SACSettings
from trl_components.settings.loading import as_dataclass, load_settings

pytestmark = pytest.mark.filterwarnings("ignore:eval.* has no effect without env.id")
OFFLINE = "total_steps=0 data.updates=4 log.every=2"


@pytest.fixture
def data(tmp_path):
    return f"{OFFLINE} data.source={demonstrations(tmp_path / 'data.npz', 3)}"


@pytest.mark.parametrize(
    ("recipe", "settings"), [("iql", "replay.n_step=2"), ("td3", "preset=bc"), ("sac", "")]
)
def test_a_run_logs_resumes_exactly_and_saves_a_policy(recipe, settings, data, tmp_path):
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    result = train(recipe, whole, f"{settings} {data} data.updates=8")
    assert (result["eval_return"], result["env_steps"], result["updates"]) == (None, 0, 8)
    assert [row["updates"] for row in metrics(whole) if "loss_qvalue" in row] == [2, 4, 6, 8]
    assert RunFolder(whole).read_config()["env"]["id"] is None
    train(recipe, parts, f"{settings} {data}")
    cli.main(["resume", str(parts), "data.updates=8"])
    assert_same_run(whole, parts)
    (tmp_path / "data.npz").unlink()
    cli.main(["export", str(whole)])
    policy, places = load_policy(whole), np.float32([[0.1], [0.9]])
    exported = torch.export.load(whole / "policy.pt2").module()(torch.from_numpy(places))
    np.testing.assert_allclose(exported.detach(), policy.act(places), atol=1e-6)
    assert policy.action_space == box(1) and policy.q_values(places).shape == (2, 2)


def test_it_learns_what_it_would_with_the_environment_and_can_be_scored_later(
    data, tmp_path, capsys
):
    task, alone, beside = "tests.toys:Corridor", tmp_path / "alone", tmp_path / "beside"
    train("iql", alone, data)
    assert "nothing is evaluated" in capsys.readouterr().out
    score = train("iql", beside, f"{data} env.id={task}")["eval_return"]
    assert metrics(alone)[0] == metrics(beside)[0]
    cli.main(["eval", str(alone), "--env", task])
    assert f"Return {score:.2f}" in capsys.readouterr().out
    assert "--env ID" in refusal(capsys, ["eval", alone])
    assert "has the spaces" in refusal(capsys, ["eval", alone, "--env", "Pendulum-v1"])
    assert "this has tests.toys" in refusal(capsys, ["eval", beside, "--env", task])
    assert "needs an environment" in refusal(capsys, ["resume", alone, "total_steps=10"])
    online = f"{data} env.id={task} init_from={alone} data.updates=0 total_steps=60"
    assert train("iql", tmp_path / "online", online)["env_steps"] == 60


def test_a_report_gives_it_no_score_and_shows_its_losses(data, tmp_path):
    train("iql", tmp_path / "runs/alone", data)
    train("iql", tmp_path / "runs/beside", f"{data} env.id=tests.toys:Corridor")
    with pytest.warns(match="have no score"):
        report = compare(tmp_path / "runs")
    scored = {row["env.id"]: "eval_return" in row for row in report.table}
    assert scored == {"no environment": False, "tests.toys:Corridor": True}
    rows = metrics(tmp_path / "runs/alone")
    (curve,) = compare(tmp_path / "runs/alone", metric="loss_value").curves
    assert curve.y.tolist() == pytest.approx([row["loss_value"] for row in rows])
    drawn = {axes.get_ylabel() for axes in draw_curve(rows, "iql").axes}
    assert drawn == {"loss_actor", "loss_qvalue", "loss_value"}


def test_bounds_other_than_one_must_be_declared(tmp_path, capsys):
    np.savez(path := tmp_path / "data.npz", **played("Pendulum-v1", 2, 20)[0])
    data = f"{OFFLINE} data.source={path}"
    assert "env.action_bounds=2" in refusal(capsys, arguments("iql", tmp_path / "a", data))
    narrow = arguments("iql", tmp_path / "a", f"{data} env.action_bounds=1.2")
    assert "lies outside" in refusal(capsys, narrow)
    train("iql", tmp_path / "a", f"{data} env.action_bounds=[-2,3]")
    cli.main(["resume", str(tmp_path / "a"), "data.updates=6"])
    assert load_policy(tmp_path / "a").action_space == spaces.Box(-2, 3, (1,))


@pytest.mark.parametrize(
    ("recipe", "task"),
    [
        ("td7", "env.id=Pendulum-v1"),
        ("sac", "env.id=tests.toys:Signpost-v0"),
        ("rainbow", "env.id=tests.odd_envs:Board env.kwargs.mask_in=info"),
    ],
)
def test_runs_and_minari_datasets_state_their_spaces(recipe, task, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    train(recipe, tmp_path / "source", f"{task} total_steps=60")
    cli.main(["dataset", str(tmp_path / "source"), "logs-v0"])
    expected = load_policy(tmp_path / "source")
    for name, source in {"run": tmp_path / "source", "minari": "logs-v0"}.items():
        result = train(recipe, tmp_path / name, f"{OFFLINE} data.source={source}")
        policy = load_policy(tmp_path / name)
        assert result["eval_return"] is None and policy.action_space == expected.action_space
        kinds = ({x.key: x.kind for x in each.entries} for each in (policy, expected))
        assert next(kinds) == next(kinds)
    if recipe == "sac":  # Minari has sorted the observation's entries.
        cli.main(["eval", str(tmp_path / "minari"), "--env", task.removeprefix("env.id=")])


def test_a_file_of_robomimics_is_all_that_iql_needs(write, tmp_path):  # noqa: F811
    train("iql", tmp_path / "run", f"{OFFLINE} data.source={write(demos(WON, WON))}")
    policy = load_policy(tmp_path / "run")
    assert {x.name: x.kind for x in policy.entries} == {"camera": "image", "place": "vector"}
    assert policy.act({"camera": np.zeros((4, 4, 3), np.uint8), "place": [3.0]}).shape == (2,)


def test_the_spaces_that_arrays_show(tmp_path, capsys):
    observed = {"observations/0": np.arange(4), "observations/1/said": np.array(["go"] * 4)}
    np.savez(path := tmp_path / "data.npz", **observed, actions=np.array([0, 2, 1, 0]))
    found = outline_of(str(path), None, has_bounds=False)
    assert found.observation_space[0] == box(1, np.inf)
    assert isinstance(found.observation_space[1]["said"], spaces.Text)
    assert found.action_space == spaces.Discrete(3)
    argv = arguments("iql", tmp_path / "run", f"{OFFLINE} data.source={path}")
    assert "needs continuous actions" in refusal(capsys, argv)
    np.savez(path, obs=np.ones(3), actions=np.ones(3))
    assert "no array 'observations'" in refusal(capsys, argv)


@pytest.mark.parametrize(
    ("recipe", "settings", "message"),
    [
        ("sac", "total_steps=100", "total_steps=100 needs an environment"),
        ("goal_sac", "", "her.strategy needs an environment"),
        ("iql", "eval.env.id=Pendulum-v1", "eval.env needs an environment"),
        ("iql", "eval.every=2 eval.stop_return=0", "eval.stop_return needs an environment"),
        ("iql", "env.id=null env.kwargs.g=3", "env.kwargs needs an environment"),
        ("iql", "env.id=null data.source=null", "set env.id or data.source"),
    ],
)
def test_what_needs_an_environment_is_refused(recipe, settings, message, data, tmp_path, capsys):
    assert message in refusal(capsys, arguments(recipe, tmp_path / "run", f"{data} {settings}"))


def test_an_environment_that_is_asked_for_in_any_way_stays(tmp_path):
    class Named(IQLSettings):
        env = {"id": "Pendulum-v1"}

    class Made(IQLSettings):
        def env_factory(self, task=None):
            return super().env_factory(task)

    (file := tmp_path / "mine.yaml").write_text("env: {id: Pendulum-v1}")
    data = {"data.source": "x.npz"}
    kept = [
        *(load_settings(as_dataclass(kind), data) for kind in (Named, Made)),
        load_settings(IQLSettings, data, file),
        load_settings(IQLSettings, data | {"env.kwargs.g": 14}),
    ]
    assert [cfg.env.id for cfg in kept] == ["Pendulum-v1"] * 4
    assert load_settings(IQLSettings, data | {"env.action_bounds": 2}).env.id is None


def test_a_run_goes_on_in_the_default_environment_only_from_one_that_played_it(tmp_path):
    train("sac", tmp_path / "same", "total_steps=60")
    train("sac", tmp_path / "other", "total_steps=60 env.kwargs.g=3")
    assert load_settings(SACSettings, {"data.source": str(tmp_path / "same")}).has_env
    with pytest.raises(ValueError, match="needs an environment"):
        load_settings(SACSettings, {"data.source": str(tmp_path / "other")})
