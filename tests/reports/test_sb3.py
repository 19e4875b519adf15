"""Stable-Baselines3's files. `fixtures/sb3/write.py` had it write the fixtures."""

import shutil
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import yaml
from pytest import approx

from tests.reports.folders import logged
from trl_components import reports
from trl_components.errors import InputError

REAL = Path(__file__).parents[1] / "fixtures/sb3"


def monitor(path, rows, start=100, env="Env-v0", end="\r\n"):
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = "\r\n".join(["r,l,t", *rows.split()])
    path.write_bytes(f'#{{"t_start": {start}, "env_id": "{env}"}}\n{lines}{end}'.encode())


def evaluations(folder, steps=(10, 20), results=((1, 3), (5, 7)), **others):
    folder.mkdir(parents=True, exist_ok=True)
    np.savez(folder / "evaluations.npz", timesteps=steps, results=results, **others)


def points(path, **arguments):
    (curve,) = reports.compare(labels={"sb3": path}, **arguments).curves
    return curve.x.tolist(), curve.y.tolist()


@pytest.mark.parametrize(
    ("x", "ours", "theirs"),
    [("steps", [50, 200], [100, 200]), ("seconds", [1, 4], [1.4946, 2.1977])],
)
def test_real_seeds_share_a_panel_with_ours(x, ours, theirs, tmp_path):
    logged(tmp_path / "a", "50,1,1 200,2,4", "env_steps,eval_return,wall_s", env="Pendulum-v1")
    report = reports.compare(labels={"ours": tmp_path, "SB3": REAL / "seeds"}, x=x)
    assert [(c.panel, c.label, c.seeds) for c in report.curves] == [
        ("Pendulum-v1", "ours", 1),
        ("Pendulum-v1", "SB3", 2),
    ]
    assert [c.x.tolist() for c in report.curves] == [ours, approx(theirs, abs=0.005)]
    # The last evaluations are -290.33 and -378.86 for one seed, -367.78 and -279.28 for the other.
    assert report.table[1]["eval_return"] == approx(-329.06, abs=0.01)


def test_real_copies_add_up_in_order_of_time_and_without_the_evaluations():
    x, y = points(REAL / "seeds/seed0", metric="train_return")
    assert (x, y) == ([50, 100, 150, 200], approx([-139.35, -192.05, -354.24, -308.55], abs=0.01))


def test_a_real_vec_monitor_names_no_environment():
    (curve,) = reports.compare(REAL / "vec", x="seconds", envs=["Pendulum-v1"]).curves
    assert (curve.panel, curve.x.tolist()) == ("Pendulum-v1", [0.088107, 0.950948])


def test_a_real_file_of_both_training_and_evaluation_gives_no_training_returns():
    with pytest.warns(match="no log of training"), pytest.raises(InputError, match="No run has"):
        points(REAL / "one_env", metric="train_return")


def test_evaluations_in_parallel_copies_are_no_training_either(tmp_path):
    monitor(tmp_path / "0.monitor.csv", "9,10,1 1.5,10,2 5.5,10,3")
    monitor(tmp_path / "1.monitor.csv", "9,10,1 3.5,10,2 7.5,10,3")
    evaluations(tmp_path, results=[[1.5, 3.5], [5.5, 7.5]])
    with pytest.warns(match="no log of training"):
        assert points(tmp_path) == ([10, 20], [2.5, 6.5])


@pytest.mark.parametrize(
    ("training", "judge", "archive"),
    [
        ("{}/monitor.csv", "{}/eval.monitor.csv", "{}"),
        ("{}/train/0.monitor.csv", "{}/eval/0.monitor.csv", "{}/eval"),
        ("{}/monitor/monitor.csv", "{}/test_monitor.csv", "{}/logs/results"),
        ("train/{}/monitor.csv", "eval/{}/monitor.csv", "eval/{}"),
        ("{}/monitor.csv", "{}_eval/monitor.csv", "{}/best_model"),
    ],
)
def test_the_parts_of_a_run_are_found_in_any_usual_layout(training, judge, archive, tmp_path):
    for name, reward in (("a", 2), ("b", 4)):
        monitor(tmp_path / training.format(name), f"0,8,2 {reward},8,6")
        monitor(tmp_path / judge.format(name), "99,5,3")
        evaluations(tmp_path / archive.format(name))
    assert points(tmp_path, metric="train_return") == ([8, 16], [0, 3])
    # Step 20 lies past the last episode, at the mean pace of 6 seconds for 16 steps.
    assert points(tmp_path, x="seconds") == ([3, 7.5], [2, 6])


def test_evaluations_are_timed_by_the_steps_of_all_copies(tmp_path):
    for rank in (0, 1):
        monitor(tmp_path / f"{rank}.monitor.csv", "0,10,4")
    evaluations(tmp_path, successes=[[False, False], [True, False]])
    assert points(tmp_path, x="seconds") == ([2, 4], [0, 0.5])


@pytest.mark.filterwarnings("ignore:.*to draw")
def test_a_monitor_of_a_part_of_the_training_gives_no_times(tmp_path):
    monitor(tmp_path / "monitor.csv", "0,5,1 0,5,2")
    evaluations(tmp_path)
    with pytest.warns(match="Monitor file of the whole training"):
        assert reports.compare(tmp_path, x="seconds").curves == []


@pytest.mark.filterwarnings("ignore:.*to draw")
def test_training_returns_are_compared_only_with_training_returns(tmp_path):
    header, log = "env_steps,eval_return,train_return", {"every": 10}
    logged(tmp_path / "ours", "10,1,-1 20,1,-2", header, log=log)
    monitor(tmp_path / "sb3/monitor.csv", "1,5,1 3,5,2 5,4,3 9,6,4")
    monitor(tmp_path / "sb3/eval.monitor.csv", "99,5,3")
    labels = {name: tmp_path / name for name in ("ours", "sb3")}
    with pytest.warns(match="at which steps"), pytest.warns(match="pass --metric train_return"):
        report = reports.compare(labels=labels)
    assert [x.label for x in report.curves] == ["ours"] and "eval_return" not in report.table[1]
    with pytest.warns(match="at which steps"):
        report = reports.compare(labels=labels, metric="train_return")
    assert [x.y.tolist() for x in report.curves] == [[-1, -2], [2, 7]]


@pytest.mark.parametrize("cut", ["-", "7,1", "7,10,", "7,10,1"])
def test_a_half_written_line_is_left_out(cut, tmp_path):
    monitor(tmp_path / "monitor.csv", f"1,10,5 2,10,11 {cut}", end="")
    assert points(tmp_path, metric="train_return") == ([10, 20], [1, 2])


def test_a_monitor_file_that_a_spreadsheet_saved(tmp_path):
    text = '"#{""t_start"": 1.5";" ""env_id"": ""A/B-v0""}";\r\nr;l;t\r\n1,5;10;0,25'
    (tmp_path / "monitor.csv").write_text(text, "utf-8-sig")
    (curve,) = reports.compare(tmp_path, metric="train_return", x="seconds").curves
    assert (curve.panel, curve.x.tolist(), curve.y.tolist()) == ("A/B-v0", [0.25], [1.5])


def test_files_named_for_their_seeds_are_runs(tmp_path):
    for seed in (0, 1):
        monitor(tmp_path / f"seed{seed}.monitor.csv", f"{seed},10,1")
    assert points(tmp_path, metric="train_return") == ([10], [0.5])


def test_a_folder_with_a_config_and_checkpoints_is_not_always_ours(tmp_path):
    evaluations(tmp_path)
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "config.yaml").write_text("lr: 1")
    assert points(tmp_path) == ([10, 20], [2, 6])


@pytest.mark.parametrize(
    ("name", "second", "cause"),
    [
        ("1", {"start": 200}, "did not start together"),
        ("td3", {}, "are not named 0.monitor.csv"),
        ("2", {}, "a numbered file is missing"),
        ("1", {"env": "Other-v0"}, "are of Env-v0 and Other-v0"),
        ("1", {"rows": "1,10,5 1,10,2"}, "goes back in line 4"),
    ],
)
def test_monitor_files_that_are_not_one_run_are_refused(name, second, cause, tmp_path):
    monitor(tmp_path / "0.monitor.csv", "1,10,5")
    monitor(tmp_path / f"{name}.monitor.csv", **{"rows": "1,10,5", **second})
    with pytest.raises(InputError, match=cause):
        reports.compare(tmp_path, metric="train_return")


def test_one_of_several_copies_is_not_a_run():
    with pytest.raises(InputError, match="was not named"):
        reports.compare(REAL / "seeds/seed0/0.monitor.csv", metric="train_return")


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"results": np.array([[1], [2, 3]], object)}, "Pickled arrays are not loaded"),
        ({"results": [[1, 2]]}, "a row of results for each"),
        ({"steps": [10, 10]}, "reset_num_timesteps"),
        (None, "cut short"),
    ],
)
def test_unusable_evaluations_are_refused(arrays, cause, tmp_path):
    evaluations(tmp_path, **arrays or {})
    if arrays is None:
        (file := tmp_path / "evaluations.npz").write_bytes(file.read_bytes()[:200])
    with pytest.raises(InputError, match=cause):
        reports.compare(tmp_path)


def test_the_zoo_s_settings_tell_its_runs_apart(tmp_path):
    runs = [("sac", 0, 0.9, -1), ("sac", 1, 0.9, 200), ("sac", 0, 0.5, -1), ("td3", 0, 0.9, 900)]
    for number, (algo, seed, gamma, steps) in enumerate(runs):
        run = shutil.copytree(REAL / "seeds/seed0", tmp_path / f"{algo}/Pendulum-v1_{number}")
        (run / "Pendulum-v1").mkdir()
        args = {"algo": algo, "env": "Pendulum-v1", "seed": seed, "n_timesteps": steps}
        config = {"gamma": gamma, "n_timesteps": 200.0, "train_freq": (1, "episode")}
        for name, values in (("args", args | {"env_kwargs": None}), ("config", config)):
            (run / f"Pendulum-v1/{name}.yml").write_text(yaml.dump(OrderedDict(values)))
    with pytest.warns(match="Pendulum-v1_3 ends at step 200 of 900"):
        rows = reports.compare(tmp_path).table
    assert [(x["recipe"], x["args.gamma"], x["seeds"], x["status"][:8]) for x in rows] == [
        ("Stable-Baselines3 sac", "0.9", 2, "finished"),
        ("Stable-Baselines3 sac", "0.5", 1, "finished"),
        ("Stable-Baselines3 td3", "0.9", 1, "unfinish"),
    ]


def test_a_monitor_that_counts_skipped_frames_gives_no_axis(tmp_path):
    monitor(tmp_path / "monitor.csv", "1,40,1 2,40,2")
    evaluations(tmp_path)
    with pytest.warns(UserWarning, match="adds up to 80 steps, and the evaluations end at 20"):
        assert points(tmp_path) == ([10, 20], [2, 6])
        with pytest.raises(InputError, match="train_return"):
            points(tmp_path, metric="train_return")


def test_the_monitor_of_an_atari_game_is_refused_alone(tmp_path):
    monitor(tmp_path / "monitor.csv", "1,40,1 2,40,2", env="PongNoFrameskip-v4")
    with pytest.raises(InputError, match="may count frames and not actions"):
        points(tmp_path, metric="train_return")


def test_a_dead_seed_is_unfinished_also_if_the_logs_start_late(tmp_path):
    for seed, count in enumerate((10, 10, 2)):
        (tmp_path / f"seed{seed}").mkdir()
        steps, results = 1_000 + 100 * np.arange(count), np.arange(count)[:, None]
        np.savez(tmp_path / f"seed{seed}/evaluations.npz", timesteps=steps, results=results)
    with pytest.warns(match="seed2 ends at step 1,100 of 1,900"):
        table = reports.compare(labels={"tuned": tmp_path}, envs=["Hopper-v5"]).table
    assert [row["eval_return"] for row in table] == [9, 1]
