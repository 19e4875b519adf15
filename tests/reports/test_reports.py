import csv
import shutil
import tracemalloc
from pathlib import Path

import imageio.v3 as imageio
import numpy as np
import pytest
from markdown_it import MarkdownIt

from tests.helpers import refusal, train
from tests.reports.folders import fake_run
from trl_components import cli, reports
from trl_components.errors import InputError

# Scores [tasks, seeds] of two methods.
OURS = [
    [0.2, 0.2, 0.2, 0.2, 0.1, 0.0, 0.2],
    [1.0, 0.4, 0.6, 0.4, 0.7, 0.8, 0.8],
    [1.4, 1.5, 1.6, 1.5, 0.9, 1.1, 0.7],
    [0.0, 0.9, 0.5, 0.7, -0.1, 0.5, 0.2],
]
THEIRS = [
    [0.1, -0.2, 0.1, 0.1, 0.5],
    [1.0, 0.8, 1.3, 1.0, 0.5],
    [0.5, 1.3, 0.8, 0.6, 1.3],
    [0.3, 0.2, 0.4, 0.4, 0.4],
]


def report(root, *options):
    cli.main(["report", str(root), "--out", str(root / "out"), *map(str, options)])
    return list(csv.DictReader((root / "out/report.csv").read_text().splitlines(keepends=True)))


def test_interquartile_mean_and_its_interval():
    assert reports.interquartile_mean(np.array([1000.0, 2, 3, 4, 5, -70, 1, 6])) == 3.5
    assert reports.interquartile_mean(np.array([1.0, 2, 6])) == 3
    assert reports.stratified_interval(np.array([[0.0, 1.0]])) == (0, 1)
    # The interquartile mean of n standard normals has a deviation near 1.093 / sqrt(n).
    low, high = reports.stratified_interval(np.random.default_rng(1).standard_normal((1, 900)))
    assert high - low == pytest.approx(2 * 1.96 * 1.093 / 30, rel=0.15)


def test_statistics_take_lists_and_any_kind_of_number():
    assert reports.interquartile_mean([[1, 2], [3, 100]]) == 2.5
    low, high = np.array([[1, 2]], np.uint8), np.array([[5, 6]], np.uint8)
    assert reports.probability_of_improvement(low, high) == 0
    assert reports.probability_of_improvement([True, False], [False]) == 0.75
    assert reports.stratified_interval([0, 1]) == (0, 1)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: reports.interquartile_mean([1, 2, 3, np.nan]), "finite"),
        (lambda: reports.interquartile_mean([]), "at least one"),
        (lambda: reports.interquartile_mean([[1, 2], [3]]), "as many for each task"),
        (lambda: reports.probability_of_improvement([[1]], [[1], [2]]), "the same tasks"),
        (lambda: reports.stratified_interval(np.ones((2, 2, 2))), "tasks, seeds"),
        (lambda: reports.stratified_interval([1, 2], statistic=np.mean), "keep the first"),
    ],
)
def test_statistics_refuse_scores_that_they_would_misread(call, cause):
    with pytest.raises(InputError, match=cause):
        call()


def test_aggregates_over_tasks_agree_with_rliable(tmp_path):
    for name, scores in (("ours", OURS), ("theirs", THEIRS)):
        for (task, seed), score in np.ndenumerate(scores):
            folder, raw = tmp_path / f"{name}/{task}-{seed}", 10 + float(score) * 10**task
            fake_run(folder, seed, score=raw, env=f"Task{task}", total_steps=20 + task)
    found = reports.compare(
        labels={name: tmp_path / name for name in ("ours", "theirs")},
        references={f"Task{task}": [10, 10 + 10**task] for task in range(4)},
    )
    # From rliable 1.2.0, with 20,000 and 5,000 resamples.
    ours, (chance,) = found.aggregates[0], found.improvements
    assert (ours["iqm"], ours["mean"]) == pytest.approx((0.54285714, 0.61428571))
    assert (ours["iqm_low"], ours["iqm_high"]) == pytest.approx((0.4286, 0.6643), abs=0.015)
    assert (ours["mean_low"], ours["mean_high"]) == pytest.approx((0.5179, 0.7071), abs=0.015)
    assert (chance["method"], chance["probability"]) == ("ours", pytest.approx(0.57142857))
    bounds = chance["probability_low"], chance["probability_high"]
    assert bounds == pytest.approx((0.4071, 0.7214), abs=0.02)
    assert [curve.panel for curve in found.curves[::2]] == [
        *(f"Task{n}" for n in range(4)),
        "all tasks",
    ]
    assert found.curves[-2].y[-1] == pytest.approx(ours["iqm"])


def test_runs_are_grouped_by_the_settings_that_differ_and_unfinished_ones_stand_apart(tmp_path):
    for seed, score in enumerate([1, 2, 4, 100]):
        fake_run(tmp_path / f"a{seed}", seed, "=1+x", score)
    fake_run(tmp_path / "b", 0, "plain", 7)
    fake_run(tmp_path / "b again", 0, "plain", 7)
    fake_run(tmp_path / "c", 1, "plain", 3, finished=False)
    with (tmp_path / "c/metrics.csv").open("a") as file:
        file.write("30,9,4")  # Half of a row.
    with pytest.warns(match="unfinished|no independent sample") as caught:
        rows = [list(row.values()) for row in report(tmp_path)]
    assert len(caught) == 2 and rows == [
        ["'=1+x", "4", "finished", "3.0", "1.0", "100.0"],
        ["plain", "1", "finished", "7.0", "", ""],
        ["plain", "1", "unfinished, at step 20", "3.0", "", ""],
    ]
    assert imageio.imread(tmp_path / "out/curves.png").std() > 0
    picture = (tmp_path / "out/curves.pdf").read_bytes()
    assert picture.startswith(b"%PDF") and b"/Type3" not in picture


def test_runs_can_be_pooled_across_a_setting(tmp_path, capsys):
    for seed in (0, 1):
        fake_run(tmp_path / str(seed), seed, f"from {seed}", seed)
    report(tmp_path, "--ignore", "env.kwargs.label")
    assert "| 2     | 0.5 [0, 1]" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("x", "expected"),
    [("steps", [10, 20]), ("updates", [0, 5]), ("seconds", [1.5, 3.5]), ("cpu_minutes", [0.8, 2])],
)
def test_curves_over_any_axis(x, expected, tmp_path):
    for seed in (0, 1):
        fake_run(tmp_path / str(seed), seed, score=2 + 2 * seed)
    (curve,) = reports.compare(tmp_path, x=x).curves
    assert (curve.x.tolist(), curve.y.tolist(), curve.high.tolist()) == (expected, [0, 3], [0, 4])


def test_any_column_can_be_the_metric_and_groups_take_labels(tmp_path, capsys):
    fake_run(tmp_path / "lr=1/run")
    (row,) = report(tmp_path, "--metric", "alpha", "--label", f"a=b={tmp_path / 'lr=1'}")
    assert (row["label"], row["alpha"]) == ("a=b", "0.5")
    assert "Did you mean 'alpha'" in refusal(capsys, ["report", tmp_path, "--metric", "alfa"])


def test_runs_of_the_first_release_pool_with_new_ones(tmp_path):
    old = shutil.copytree(Path(__file__).parents[1] / "fixtures/format-1/sac", tmp_path / "old")
    cli.main(["sac", "--config", str(old / "config.yaml"), "seed=9", f"run_dir={tmp_path / 'new'}"])
    with pytest.warns(match="old is pooled with runs of a later release"):
        assert [row["seeds"] for row in report(tmp_path)] == ["2"]


def test_an_old_run_stands_apart_if_its_settings_now_give_another_network(tmp_path):
    old = shutil.copytree(Path(__file__).parents[1] / "fixtures/format-2/stacked", tmp_path / "old")
    again = ["--config", str(old / "config.yaml"), "seed=9", f"run_dir={tmp_path / 'new'}"]
    cli.main(["rainbow", *again])
    rows = report(tmp_path)
    assert [row["seeds"] for row in rows] == ["1", "1"]
    assert rows[0]["policy_size"] != rows[1]["policy_size"]
    with pytest.warns(match="old is pooled with runs of a later release"):
        assert [row["seeds"] for row in report(tmp_path, "--ignore", "policy_size")] == ["2"]


def test_linked_runs_and_runs_without_metrics_are_used(tmp_path):
    fake_run(tmp_path / "elsewhere", 0)
    fake_run(tmp_path / "runs/bare", 1)
    (tmp_path / "runs/bare/metrics.csv").unlink()
    (tmp_path / "runs/link").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "runs/loop").symlink_to(tmp_path / "runs")
    with pytest.warns(match="bare/metrics.csv is missing or empty"):
        assert [row["seeds"] for row in report(tmp_path / "runs")] == ["2"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("summary.json", "[]"),
        ("summary.json", '{"format_version": 2}'),
        ("config.yaml", "format_version: 2\nrecipe: sac\nenv:\n"),
        ("config.yaml", "format_vers"),
        ("metrics.csv", "env_steps,eval_return\n1,two\n"),
    ],
)
def test_a_damaged_file_is_named(name, content, tmp_path, capsys):
    fake_run(tmp_path / "run")
    (tmp_path / "run" / name).write_text(content)
    assert f"run/{name}" in refusal(capsys, ["report", tmp_path, "--out", tmp_path])


@pytest.mark.parametrize("text", ["[x](y)", "_u_ *v* `w`", "a\nb", "<b>|&amp;~~x~~", "$x^$\\"])
def test_values_stay_text(text, tmp_path):
    fake_run(tmp_path / "a", label=text)
    fake_run(tmp_path / "b")
    assert report(tmp_path)[0]["env.kwargs.label"] == text
    tokens = MarkdownIt("gfm-like", {"linkify": False}).parse(
        (tmp_path / "out/report.md").read_text()
    )
    cell = tokens[[token.type for token in tokens].index("td_open") + 1]
    assert [(x.type, x.content) for x in cell.children] == [("text", text.replace("\n", r"\n"))]


def test_memory_does_not_grow_with_seeds_times_evaluations(tmp_path):
    rows = "".join(f"{step},{step % 7}\n" for step in range(1, 101))
    for seed in range(60):
        fake_run(tmp_path / str(seed), seed)
        (tmp_path / f"{seed}/metrics.csv").write_text(f"env_steps,eval_return\n{rows}")
    tracemalloc.start()
    (curve,) = reports.compare(tmp_path).curves
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(curve.low) == 100 and peak < 20e6  # All the resamples at once would be 96 MB.


def test_a_live_run_draws_its_curve_after_an_evaluation(tmp_path, monkeypatch):
    drawn = []
    monkeypatch.setattr("trl_components.runs.live.recorder._EVALUATED_S", 0)
    monkeypatch.setattr(
        "trl_components.runs.live.recorder.Recorder.draw",
        lambda self: drawn.append(self._table.rows[-1]["env_steps"]),
    )
    train("sac", tmp_path, "eval.every=30 log.every=10 checkpoint.every=0")
    assert drawn[:4] == [30, 60, 90, 100]
