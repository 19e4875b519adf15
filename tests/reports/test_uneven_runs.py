"""Runs that do not match each other: dead, diverged, offline, or from other presets and scripts."""

import numpy as np
import pytest

from tests.reports.folders import fake_run, logged
from trl_components import reports
from trl_components.errors import InputError
from trl_components.reports.figures import draw_curves
from trl_components.runs.files.folder import RunFolder
from trl_components.settings.sources import packaged, preset

unfinished = pytest.mark.filterwarnings("ignore:.*is unfinished")


@unfinished
def test_unfinished_runs_are_scored_at_the_step_that_all_have_reached(tmp_path):
    logged(tmp_path / "dead", "10,1,2 15,2,", finished=False)
    logged(tmp_path / "live", "10,1,4 20,2,100", seed=1, finished=False)
    (row,) = reports.compare(tmp_path).table
    assert (row["status"], row["eval_return"]) == ("unfinished, at step 15", 3)


@unfinished
def test_an_unfinished_sequence_of_tasks_has_no_score(tmp_path):
    fake_run(tmp_path / "run", finished=False, tasks=[{"name": "first"}, {"name": "second"}])
    assert "eval_return" not in reports.compare(tmp_path).table[0]


@unfinished
@pytest.mark.parametrize("stray", [{"env": "Z"}, {"env": "X", "total_steps": 7}])
def test_a_dead_trial_leaves_the_aggregates_alone(stray, tmp_path):
    fake_run(tmp_path / "x", env="X", score=1, total_steps=20)
    fake_run(tmp_path / "y", env="Y", score=2, total_steps=30)
    fake_run(tmp_path / "dead", finished=False, **stray)
    (row,) = reports.compare(labels={"ours": tmp_path}).aggregates
    assert (row["method"], row["mean"]) == ("ours", 1.5)


def test_scripts_of_one_name_are_told_apart_by_their_content(tmp_path):
    for seed, text in enumerate(["weight = 1", "weight = 1", "weight = 1000"]):
        fake_run(tmp_path / str(seed), seed, script="sac.py")
        (tmp_path / f"{seed}/source").mkdir()
        (tmp_path / f"{seed}/source/sac.py").write_text(text)
    assert [row["seeds"] for row in reports.compare(tmp_path).table] == [2, 1]
    assert [row["seeds"] for row in reports.compare(tmp_path, ignore="script_hash").table] == [3]


def test_a_preset_names_its_group_with_only_what_departs_from_it(tmp_path):
    fast = {name: x for name, x in preset("sac", "fast").items() if not isinstance(x, dict)}
    fast |= {
        name: packaged("sac")[name] | x
        for name, x in preset("sac", "fast").items()
        if name not in fast
    }
    fake_run(tmp_path / "a", preset="fast", **fast | {"tau": 0.5})
    fake_run(tmp_path / "b")
    report = reports.compare(tmp_path)
    assert [x.label for x in report.curves] == ["preset=fast, tau=0.5", "preset=None, tau=0.005"]
    assert [row["batch_size"] for row in report.table] == [128, 256]
    assert "batch_size" not in reports.write_report(report, tmp_path / "out")
    assert "batch_size=128" in reports.compare(tmp_path, ignore=["preset"]).curves[0].label


def test_a_panel_has_one_unit_when_a_run_took_no_steps(tmp_path):
    logged(tmp_path / "offline", "0,100,1 0,200,2", label="offline")
    (curve,) = reports.compare(tmp_path).curves
    assert (curve.axis, curve.x.tolist()) == ("updates", [100, 200])
    fake_run(tmp_path / "online")
    with pytest.warns(match="offline took no steps"):
        curves = reports.compare(tmp_path).curves
    assert [(x.axis, x.x.tolist()) for x in curves] == [("steps", [0, 0]), ("steps", [10, 20])]


@pytest.mark.parametrize(
    ("x", "expected"), [("updates", [100, 200, 200, 300]), ("cpu_minutes", [0.5, 1, 1.25, 2])]
)
def test_rows_of_equal_steps_or_updates_are_all_drawn_in_any_order(x, expected, tmp_path):
    logged(tmp_path / "run", "50,200,3 0,200,2 100,300,4 0,100,1")
    (curve,) = reports.compare(tmp_path, x=x).curves
    assert (curve.x.tolist(), curve.y.tolist()) == (expected, [1, 2, 3, 4])


def test_runs_that_share_no_steps_get_a_warning(tmp_path):
    logged(tmp_path / "early", "10,1,1")
    logged(tmp_path / "late", "20,1,1", seed=1)
    with pytest.warns(match="share no steps"):
        assert reports.compare(tmp_path).curves == []


def test_references_are_returns_also_where_success_is_reported(tmp_path):
    for env in "XY":
        fake_run(tmp_path / env, env=env)
        RunFolder(tmp_path / env).write_summary({"eval_return": -15, "eval_success": 0.9})
    references = {"X": [-50, 0], "Y": np.array([-50.0, 0])}
    (row,) = reports.compare(tmp_path, references=references).aggregates
    assert (row["of"], row["iqm"]) == ("normalized eval_return", 0.7)


@pytest.mark.parametrize("rows", ["10,1,1 20,2,nan", "10,1, 20,2,"])
def test_a_run_that_diverged_or_lacks_the_metric_is_named_and_no_score_is_given(rows, tmp_path):
    for name, env, seed in (("a", "X", 0), ("b", "Y", 0), ("c", "Y", 1)):
        logged(tmp_path / name, "10,1,1 20,2,3", "env_steps,updates,loss", env=env, seed=seed)
    logged(tmp_path / "odd", rows, "env_steps,updates,loss", env="X", seed=1)
    with pytest.warns(match="odd has") as caught:
        report = reports.compare(tmp_path, metric="loss")
    assert [row.get("loss") for row in report.table] == [None, 3] and not report.aggregates
    assert len(caught) == 3  # For the curve, the score and the aggregate.


def test_an_aggregate_takes_the_seeds_that_the_tasks_share(tmp_path):
    for env, seeds in (("X", (1, 2, 3)), ("Y", (2, 3))):
        for seed in seeds:
            fake_run(tmp_path / f"{env}{seed}", seed, score=seed, env=env)
    with pytest.warns(match="leaves out .*X1"):
        report = reports.compare(tmp_path)
    assert report.aggregates[0]["mean"] == 2.5
    (legend,) = draw_curves(report.curves).legends
    assert [text.get_text() for text in legend.texts] == ["sac (2 to 3 seeds)"]


def test_a_run_cannot_have_two_labels(tmp_path):
    fake_run(tmp_path / "b/run")
    with pytest.raises(InputError, match="two labels, 'B' and 'all'"):
        reports.compare(labels={"B": tmp_path / "b", "all": tmp_path})


def test_a_metric_does_not_overwrite_the_setting_of_its_name(tmp_path):
    for lr in (1, 2):
        logged(tmp_path / str(lr), "10,1,0.3", "env_steps,updates,lr", lr=lr)
    rows = reports.compare(tmp_path, metric="lr").table
    assert [(row["lr"], row["logged lr"]) for row in rows] == [(1, 0.3), (2, 0.3)]


def test_a_mistyped_setting_to_ignore_gets_a_warning(tmp_path):
    fake_run(tmp_path / "run")
    with pytest.warns(match="Did you mean 'init_from'"):
        reports.compare(tmp_path, ignore=["init_form"])


def test_a_report_replaces_the_files_of_an_earlier_one(tmp_path):
    fake_run(tmp_path / "run")
    for name in ("matrices.png", "aggregates.csv"):
        (tmp_path / name).touch()
    reports.write_report(reports.compare(tmp_path), tmp_path)
    assert not any((tmp_path / name).exists() for name in ("matrices.png", "aggregates.csv"))


def test_labels_do_not_hide_that_methods_played_different_tasks(tmp_path):
    fake_run(tmp_path / "a", label="metres", lr=1)
    fake_run(tmp_path / "b", label="feet", lr=2)
    table = reports.compare(labels={x: tmp_path / x for x in "ab"}).table
    assert [row["env.kwargs.label"] for row in table] == ["metres", "feet"]
    assert "lr" not in table[0]


def test_a_seed_whose_last_cell_is_empty_has_diverged(tmp_path):
    rows = [f"Env-v0,{seed},{step},{step}" for seed in (0, 1) for step in range(1, 101)]
    rows[-1] = "Env-v0,1,100,"
    (tmp_path / "curves.csv").write_text("\n".join(["env,seed,steps,eval_return", *rows, ""]))
    with pytest.warns(match="seed 1"):
        (row,) = reports.compare(labels={"paper": tmp_path / "curves.csv"}).table
    assert not np.isfinite(row.get("eval_return") or np.nan)
