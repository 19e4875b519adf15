"""Nothing in a run folder is lost."""

import errno
import shutil

import pytest
import torch
from safetensors.torch import save_file

from tests.helpers import (
    arguments,
    assert_same,
    assert_same_run,
    metrics,
    newest_checkpoint,
    refusal,
    summary,
    train,
)
from trl_components import cli, load_policy
from trl_components.runs.files import trees as files
from trl_components.runs.files.folder import RunFolder

SETTINGS = "checkpoint.every=20 log.every=10"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    train("sac", folder, SETTINGS)
    return folder


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("[a-z]*.*")}


def test_what_a_run_folder_holds(run):
    assert sorted(path.name for path in contents(run)) == [
        "config.yaml",
        "curve.png",
        "metrics.csv",
        "origins.json",
        "policy.safetensors",
        "step-0000000080-update-0000000030.safetensors",
        "step-0000000100-update-0000000050.safetensors",
        "summary.json",
    ]
    assert [row["env_steps"] for row in metrics(run)] == list(range(10, 101, 10))
    result = summary(run)
    assert (result["env_steps"], result["updates"], result["eval_success"]) == (100, 50, None)
    assert result["steps_per_s"] > 0 and result["versions"]["torch"] == torch.__version__


def test_trees_round_trip_with_their_types(tmp_path):
    weight = torch.randn(4, 3)
    tree = {
        1: (weight, weight.T, weight[2:]),
        "a": [None, 2**100, -torch.inf, "é", torch.zeros(0), torch.tensor(True)],
    }
    files.save_tree(tmp_path / "x", tree)
    assert_same(files.load_tree(tmp_path / "x"), tree)
    assert isinstance(files.load_tree(tmp_path / "x")[1], tuple)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("", "already holds a run"),
        ("resume=true lr=0.5", "lr cannot change when a run resumes: it was 0.001"),
        ("resume=true env.kwargs.g=1", "env.kwargs.g cannot change"),
        ("resume=true total_steps=50", "has made 100 steps already"),
    ],
)
def test_a_run_is_never_overwritten(run, extra, message, capsys):
    before = contents(run)
    assert message in refusal(capsys, arguments("sac", run, f"{SETTINGS} {extra}"))
    assert contents(run) == before


@pytest.mark.parametrize("command", ["eval", "resume"])
def test_a_config_that_is_cut_between_two_lines_is_named(run, command, capsys):
    config = run / "config.yaml"
    config.write_text(config.read_text().partition("\nseed:")[0])
    assert f"{config} lacks settings" in refusal(capsys, [command, run])


def test_two_writers_cannot_share_a_folder(run, capsys):
    holder = RunFolder(run)
    holder.claim(resume=True)
    assert "Another process is writing" in refusal(capsys, ["resume", run])
    holder.release()


def damage(path, how):
    data = path.read_bytes()
    path.write_bytes(
        {
            "cut": data[:-99],
            "empty": b"",
            "flip": data[:-999] + bytes([data[-999] ^ 1]) + data[-998:],
        }[how]
    )


@pytest.mark.parametrize("how", ["cut", "empty", "flip"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(run, finished, how):
    damage(max(run.glob("checkpoints/*")), how)
    with pytest.warns(match="is damaged.*Falling back to step 80"):
        cli.main(["resume", str(run)])
    assert_same_run(run, finished)


def test_with_no_readable_checkpoint_nothing_is_touched(run, capsys):
    for path in run.glob("checkpoints/*"):
        damage(path, "cut")
    before = contents(run)
    assert "No checkpoint can be read" in refusal(capsys, ["resume", run])
    assert contents(run) == before


def test_a_finished_run_without_its_checkpoints_is_not_started_again(run, capsys):
    shutil.rmtree(run / "checkpoints")
    before = contents(run)
    assert "has no checkpoint" in refusal(capsys, ["resume", run])
    assert contents(run) == before


def test_a_full_disk_leaves_the_last_good_checkpoint(run, finished, monkeypatch, capsys):
    def fill_up(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(files, "save_file", fill_up)
        assert "No space left on device" in refusal(
            capsys, ["resume", run, "total_steps=200"], code=1
        )
    assert len(list(run.glob("checkpoints/*"))) == 2
    cli.main(["resume", str(run), "total_steps=100"])
    assert_same_run(run, finished)


@pytest.mark.parametrize(
    "name",
    [
        "config.yaml",
        "policy.safetensors",
        "checkpoints/step-0000000100-update-0000000050.safetensors",
    ],
)
def test_a_newer_format_asks_for_an_upgrade(run, name, capsys):
    if name.endswith("yaml"):
        (run / name).write_text("format_version: 99")
    else:
        save_file({}, run / name, {"format_version": "99"})
    said = refusal(capsys, ["eval" if "policy" in name else "resume", run])
    assert "format version 99" in said and "Upgrade" in said


def test_a_checkpoint_with_a_gpus_random_state_resumes_on_the_cpu(run):
    state = newest_checkpoint(run)
    state["process"]["random"]["torch_cuda"] = [torch.zeros(16, dtype=torch.uint8)]
    files.save_tree(max(run.glob("checkpoints/*")), state)
    cli.main(["resume", str(run), "total_steps=110"])
    assert summary(run)["updates"] == 60


def test_loading_a_policy_imports_nothing_that_the_folder_names(run):
    (run / "config.yaml").write_text("env: {id: 'no_such_module:Env-v0'}")
    assert load_policy(run).act([1.0, 0, 0]).shape == (1,)
