"""Users' names and values stay text, and only whole names are matched."""

import csv
import io

import matplotlib
import pytest
from matplotlib.backends.backend_agg import RendererAgg

from tests.helpers import summary, train
from tests.reports.folders import fake_run, logged
from trl_components import cli, reports
from trl_components.runs.files.folder import RunFolder
from trl_components.runs.files.metrics import MetricsTable, parse_metrics
from trl_components.runs.live.recorder import Recorder

DRAW = Recorder.draw  # Before conftest.py turns it off.


def nested(name, value):
    first, _, rest = name.partition(".")
    return {first: nested(rest, value) if rest else value}


def with_setting(path, name, value, seed):
    fake_run(path, seed, score=seed)
    folder = RunFolder(path)
    config, (first, *_) = folder.read_config(), name.split(".")
    change = nested(name, value)
    folder.write_config(
        config | change | ({"env": config["env"] | change["env"]} if first == "env" else {})
    )


@pytest.mark.parametrize(
    "name",
    [
        *("env.kwargs.input_device", "env.kwargs.device", "env.kwargs.subprocesses", "my_device"),
        *("eval.every_task", "log.scale", "checkpoint.start", "text.float_ids", "env.kwargs.seed"),
        *("processes", "label", "seeds", "status", "script_hash", "eval_return_low"),
    ],
)
def test_runs_that_differ_in_a_setting_are_two_rows_until_it_is_ignored(name, tmp_path):
    for seed, value in enumerate(("mouse", "joystick")):
        with_setting(tmp_path / str(seed), name, value, seed)
    report = reports.compare(labels={"mine": tmp_path})
    assert [(row["label"], row["seeds"]) for row in report.table] == [("mine", 1)] * 2
    shown = (
        reports.write_report(report, tmp_path / "out")
        if name.endswith("low")
        else str(report.table)
    )
    assert "mouse" in shown and "joystick" in shown
    assert [row["seeds"] for row in reports.compare(tmp_path, ignore=name).table] == [2]


@pytest.mark.parametrize("name", ["act_device", "replay.device", "eval.every", "log.project"])
def test_hardware_and_logging_do_not_split_a_group(name, tmp_path):
    for seed in (0, 1):
        with_setting(tmp_path / str(seed), name, seed, seed)
    assert [row["seeds"] for row in reports.compare(tmp_path).table] == [2]


def test_an_argument_of_none_is_not_one_that_is_left_out(tmp_path):
    with_setting(tmp_path / "a", "env.kwargs.noise", None, 0)
    with_setting(tmp_path / "b", "env.kwargs", {}, 1)
    assert [row.get("env.kwargs.noise") for row in reports.compare(tmp_path).table] == [
        "null",
        None,
    ]


def test_a_scenario_that_was_edited_does_not_name_two_groups(tmp_path):
    for number, scenario in enumerate("aab"):
        fake_run(tmp_path / str(number), scenario=scenario, tasks=[{"gravity": number}])
    assert len({curve.label for curve in reports.compare(tmp_path).curves}) == 3


def test_a_group_of_settings_can_be_ignored_but_not_the_start_of_a_name(tmp_path):
    for seed in (0, 1):
        fake_run(tmp_path / str(seed), seed, label=seed)
    assert len(reports.compare(tmp_path, ignore="env.kwargs").table) == 1
    with pytest.warns(match="no setting that can be ignored"):
        assert len(reports.compare(tmp_path, ignore="env.kw").table) == 2


def test_a_setting_is_not_taken_for_the_bound_of_another(tmp_path):
    for seed in (0, 1):
        fake_run(tmp_path / str(seed), seed, clip=seed, clip_low=70 + seed)
    shown = reports.write_report(reports.compare(tmp_path), tmp_path / "out")
    assert "clip_low" in shown and "71" in shown


def test_a_result_named_returns_does_not_make_a_run_a_sequence_of_tasks(tmp_path):
    fake_run(tmp_path / "run")
    RunFolder(tmp_path / "run").write_summary({"eval_return": 2, "returns": [1, 3]})
    report = reports.compare(tmp_path)
    assert (report.table[0]["eval_return"], report.matrices) == (2, [])


def test_no_cell_of_a_report_is_a_formula(tmp_path):
    for number, (env, value) in enumerate((e, x) for e in ("@X", "+Y") for x in ("=a", " =b")):
        header, setting = "env_steps,updates,-loss", {"=2+2": value}
        logged(tmp_path / str(number), "10,1,-3", header, env=env, **setting)
    reports.write_report(reports.compare(tmp_path, metric="-loss"), tmp_path / "out")
    tables = {x.stem: list(csv.reader(x.open())) for x in tmp_path.glob("out/*.csv")}
    assert tables["report"][:2] == [
        ["env.id", "'=2+2", "seeds", "eval_return", "'-loss"],
        ["'@X", "'=a", "1", "1.0", "-3.0"],
    ]
    assert tables["report"][2][1] == "' =b"
    assert tables["aggregates"][1][:2] == ["'=2+2==a", "'-loss"]
    assert tables["improvements"][1][:2] == ["'=2+2==a", "'=2+2= =b"]


def test_nor_is_a_metrics_name_and_it_is_read_back_as_it_was(tmp_path):
    row, path = {"env_steps": 1, "updates": 0, "=2+2": -1, "'=x": 2, "'y": 3}, tmp_path / "m.csv"
    MetricsTable(path).add(row)
    assert path.read_text().splitlines() == ["env_steps,updates,'=2+2,''=x,'y", "1,0,-1,2,3"]
    assert parse_metrics(path.read_text(), path) == [row]


def test_a_letter_that_the_terminal_lacks_is_escaped_only_there(tmp_path, monkeypatch):
    fake_run(tmp_path / "run")
    monkeypatch.setattr("sys.stdout", out := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    cli.main(["report", "--label", f"λ={tmp_path}", "--out", str(tmp_path)])
    assert rb"\u03bb" in out.buffer.getvalue()
    assert "λ" in (tmp_path / "report.md").read_text(encoding="utf-8")


@pytest.fixture
def drawn(monkeypatch):
    """The text that reaches the canvas as plain letters."""
    texts, draw_text = [], RendererAgg.draw_text

    def noting(self, gc, x, y, text, prop, angle, ismath=False, mtext=None):
        texts.extend([] if ismath else [text])
        draw_text(self, gc, x, y, text, prop, angle, ismath, mtext)

    monkeypatch.setattr(RendererAgg, "draw_text", noting)
    return texts


@pytest.mark.parametrize("style", [{"text.usetex": True}, {"text.parse_math": False}])
def test_every_label_of_a_report_is_drawn_as_typed(style, drawn, tmp_path):
    label, env, metric, task = (f"_{x} 5% & #1 $a^$" for x in ("label", "env", "metric", "task"))
    logged(tmp_path / "run", "10,1,2", f"env_steps,updates,{metric}", env=env)
    matrix = {"tasks": [task], "returns": [[1]], "random_returns": [0], "eval_return": 1}
    RunFolder(tmp_path / "run").write_summary(matrix)
    with matplotlib.rc_context(style):
        reports.write_report(reports.compare(labels={label: tmp_path}, metric=metric), tmp_path)
    assert {f"{label} (1 seed)", env, metric, task, label} <= set(drawn)
    assert (tmp_path / "curves.pdf").exists()


def test_a_run_draws_its_curve_under_usetex(drawn, tmp_path, monkeypatch):
    monkeypatch.setattr(Recorder, "draw", DRAW)
    with matplotlib.rc_context({"text.usetex": True}):
        train("sac", tmp_path, "total_steps=60 eval.max_steps=5")
    assert "sac on Pendulum-v1" in drawn and (tmp_path / "curve.png").exists()


def test_a_figure_that_fails_ends_neither_a_run_nor_a_report(tmp_path, monkeypatch):
    monkeypatch.setattr(Recorder, "draw", DRAW)
    with matplotlib.rc_context({"figure.subplot.left": 1}), pytest.warns(match="Cannot draw"):
        train("sac", tmp_path / "run", "total_steps=70 checkpoint.every=60 eval.max_steps=5")
        reports.write_report(reports.compare(tmp_path), tmp_path)
    assert summary(tmp_path / "run")["updates"] == 20
    assert "eval_return" in (page := (tmp_path / "report.md").read_text()) and "png" not in page
