"""Curves in CSV files, and what all other libraries' runs share: groups, tasks and ends."""

import csv

import pytest

from tests.reports.folders import fake_run
from trl_components import cli, reports
from trl_components.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore:.*(is scored at step|is taken to be|no line end)")
CLEAN = "steps,eval_return\n1000,-1200.5\n2000,12.25\n"


def write(path, content=CLEAN):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace("\n", "\r"),
        CLEAN.strip(),
        CLEAN + ",\n\n,\n",
        CLEAN + "30",
        "sep=;\nStep;Eval Return;\n1000;-1200,5;\n2000;12,25;\n",
        "steps;eval_return\n1.000;\u22121.200,500\n2.000;12,250\n",
        "steps;eval_return\n1\u00a0000;-1\u00a0200,5\n2\u00a0000;12,25\n",
        'steps,eval_return\n"1,000","-1,200.50"\n"2,000",12.250\n',
        'steps,eval_return\n1000,"-1200,5"\n2000,"12,250"\n',
        "My results\n\neval/mean_reward, time/total_timesteps\n12.25, 2e3\n,1500\n-1200.5, 1e3\n",
        "steps,eval_return,note\n1000,-1200.5,caf\xe9\n2000,12.25,\n".encode("cp1252"),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(content, tmp_path):
    (curve,) = reports.compare(write(tmp_path / "a.CSV", content)).curves
    assert (curve.x.tolist(), curve.y.tolist()) == ([1000, 2000], [-1200.5, 12.25])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("steps,return\n1,2\n", "does not say which returns"),
        ("steps;eval_return\n10;1.250\n", "'1.250' for eval_return in line 2.* 1.25 or 1250"),
        ('steps,eval_return\n10,"1,250"\n', "may be 1250 or 1.25"),
        ("steps;eval_return\n10;1,5\n20;2.5\n", "differ in their decimal mark"),
        ("steps;eval_return\n10;-1.234.567.891\n", "line 2, which is not a number"),
        ("steps,eval_return\n10,1,5\n", "Line 2 .* has 3 cells"),
        ("steps,eval_return\n10,#DIV/0!\n", "not a number"),
        ("steps,eval_return\n0.5,1\n", "not a whole number"),
        ("steps,eval_return\n,1\n", "no steps in line 2"),
        ("steps,eval_return\n10,1\n30,2\n20,3\n", "go back in line 4"),
        ("steps,eval_return,eval_return\n10,1,2\n", "several columns named eval_return"),
        ("step,timesteps,eval_return\n1,10,2\n", "step and timesteps"),
        ("seed,steps,eval_return\n0,10,1\n,20,2\n", "no seed in line 3"),
        ("method,steps,eval_return\n\xe9,10,1\n".encode("cp1252"), "not UTF-8"),
        ("steps,train_return\n10,1\n", "only training returns.*--metric train_return"),
    ],
)
def test_an_ambiguous_file_is_refused_with_the_cause(content, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        reports.compare(write(tmp_path / "a.csv", content))


def test_one_file_holds_several_runs_that_were_evaluated_at_other_steps(tmp_path):
    rows = "a,0,0,0,0 a,1,0,2,0 a,0,20,4,2 a,1,10,4,3 a,1,20,8,6 b,0,20,9,1".replace(" ", "\n")
    file = write(tmp_path / "a.csv", f"method,seed,steps,eval_return,seconds\n{rows}\n")
    report = reports.compare(labels={"paper": file}, x="seconds")
    assert [(x["algorithm"], x["seeds"], x["eval_return"]) for x in report.table] == [
        ("a", 2, 6),
        ("b", 1, 9),
    ]
    assert (report.curves[0].x.tolist(), report.curves[0].y.tolist()) == ([0, 2, 4], [1, 3, 6])


def test_a_last_line_that_may_be_cut_gets_a_warning(tmp_path):
    with pytest.warns(match="no line end"):
        reports.compare(write(tmp_path / "a.csv", CLEAN[:-2]))


def test_without_a_label_only_seeds_are_pooled(tmp_path):
    for name in ("sac/seed0", "sac/seed1", "batch_64", "batch_256"):
        write(tmp_path / f"{name}.csv")
    with pytest.warns(match="--label NAME=FOLDER pools"):
        rows = reports.compare(tmp_path, envs="X").table
    assert {x["recipe"]: x["seeds"] for x in rows} == {
        "CSV batch_256.csv": 1,
        "CSV batch_64.csv": 1,
        "CSV sac/seed*.csv": 2,
    }


def test_a_seed_that_ends_early_is_reported_apart(tmp_path):
    write(tmp_path / "a.csv")
    write(tmp_path / "b.csv", "steps,eval_return\n1000,5\n")
    with pytest.warns(match="b.csv ends at step 1,000 of 2,000"):
        rows = reports.compare(labels={"x": tmp_path}).table
    assert [(x["status"], x["eval_return"]) for x in rows] == [
        ("finished", 12.25),
        ("unfinished, at step 1,000", 5),
    ]


@pytest.mark.parametrize(
    ("whole", "other", "statuses"),
    [
        ([100, 1000, 1100, 1200, 1300], [100, 1000], ["finished", "unfinished, at step 1,000"]),
        ([103, 211, 304], [101, 215], ["finished", "unfinished, at step 215"]),
        ([103, 211, 324], [101, 215, 302], ["finished"]),
    ],
)
def test_a_seed_is_finished_if_it_has_the_last_evaluation(whole, other, statuses, tmp_path):
    for name, steps in ("a", whole), ("b", other):
        write(tmp_path / f"{name}.csv", "steps,eval_return\n" + "".join(f"{x},1\n" for x in steps))
    rows = reports.compare(labels={"x": tmp_path}).table
    assert [x.get("status", "finished") for x in rows] == statuses


def test_scores_of_unlike_steps_get_a_warning(tmp_path):
    fake_run(tmp_path / "ours")
    with pytest.warns(match="b is scored at step 2,000 of Env-v0, and a at step 20"):
        reports.compare(labels={"a": tmp_path / "ours", "b": write(tmp_path / "b.csv")})


def test_a_stray_file_beside_runs_is_not_a_run(tmp_path):
    fake_run(tmp_path / "ours")
    write(tmp_path / "ours/inside.csv")
    write(tmp_path / "export.csv", "steps,return\n1,2\n")
    with pytest.warns(match=r"not read: [^,]*export.csv\."):
        assert len(reports.compare(tmp_path).table) == 1


@pytest.mark.filterwarnings("ignore:.*no aggregate")
def test_the_environment_comes_from_the_path_the_user_or_the_other_runs(tmp_path):
    def envs(*ours, **arguments):
        report = reports.compare([tmp_path / x for x in ours], **arguments)
        return [row["env.id"] for row in report.table if row.get("label")]

    fake_run(tmp_path / "x", env="module:Reach-v0")
    fake_run(tmp_path / "y", env="Far-Reach-v0")
    bare = {"b": write(tmp_path / "bare.csv")}
    with pytest.warns(match="taken to be of Far-Reach-v0"):
        assert envs("y", labels=bare) == ["Far-Reach-v0"]
    assert envs("x", "y", labels=bare, envs=["Far-Reach-v0"]) == ["Far-Reach-v0"]
    with pytest.raises(InputError, match="could be module:Reach-v0 or Far-Reach-v0. Pass --env"):
        envs("x", "y", labels=bare)

    for name in ("Far-Reach-v0/seed0", "Reach-v0_1"):
        write(tmp_path / f"named/{name}.csv")
    assert envs("x", "y", labels={"b": tmp_path / "named"}) == ["Far-Reach-v0", "module:Reach-v0"]
    assert envs("y", labels={"b": write(tmp_path / "Pendulum-v1.csv")}) == ["Pendulum-v1"]
    with pytest.raises(InputError, match="seems to name one"):
        envs("y", labels={"b": write(tmp_path / "Unknown-v0.csv")})
    for name in ("hopper", "walker"):
        write(tmp_path / f"two/{name}/seed0.csv")
    with pytest.raises(InputError, match="may be of several"):
        envs("y", labels={"b": tmp_path / "two"})


def test_the_command_takes_labels_alone_and_keeps_them_text(tmp_path):
    write(tmp_path / "a.csv")
    for _ in range(2):  # The first report's own files are no runs.
        cli.main(["report", "--label", f"=x={tmp_path}", "--env", "@E", "--out", str(tmp_path)])
    rows = list(csv.reader((tmp_path / "report.csv").read_text().splitlines()))
    assert rows[1:] == [["'=x", "'@E", "1", "12.25"]]


def test_a_column_that_tells_runs_apart_splits_them(tmp_path):
    runs = [("sac", 7, 2), ("sac", 3, 4), ("ddpg", 5, 10), ("ddpg", 1, 20)]
    rows = [f"{x},{agent},{seed},{x * seed},{score}" for agent, seed, score in runs for x in (1, 2)]
    file = write(tmp_path / "a.csv", "\n".join(["steps,agent,seed,loss,eval_return", *rows, ""]))
    found = {x["column.agent"]: x["eval_return"] for x in reports.compare([file]).table}
    assert found == {"sac": 3, "ddpg": 15}
    assert [x["seeds"] for x in reports.compare([file], ignore=["column.agent"]).table] == [4]
