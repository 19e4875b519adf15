"""TensorBoard and MLflow hold what metrics.csv holds."""

import os

import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from tests.helpers import arguments, metrics, train
from tests.recipes.test_own_method import ROOT, script, tiny
from trl_components import cli

OFTEN = "env.kwargs.max_episode_steps=5 log.every=10 checkpoint.every=40 eval.every=40"


def in_csv(folder, name):
    return [(row["env_steps"], pytest.approx(row[name])) for row in metrics(folder) if name in row]


def in_tensorboard(folder, name):
    """As its own server reads the files."""
    events = EventAccumulator(str(folder / "tensorboard")).Reload().Tensors(name)
    return [(x.step, x.tensor_proto.float_val[0]) for x in events]


def in_mlflow(folder, name, store="mlruns"):
    (file,) = folder.glob(f"{store}/*/*/metrics/{name}")
    lines = map(str.split, file.read_text().splitlines())
    return [(int(step), float(value)) for _, value, step in lines]


def test_each_job_of_a_sweep_logs_each_step_once_into_its_own_folder(tmp_path):
    cli.main(arguments("sac", tmp_path, f"{OFTEN} -m seed=0,1 log.logger=mlflow"))
    assert "MLFLOW_TRACKING_URI" not in os.environ
    for folder in (tmp_path / "seed=0", tmp_path / "seed=1"):
        for name in ("updates", "eval_return", "loss_actor"):
            assert in_mlflow(folder, name) == in_csv(folder, name)
        assert len(in_mlflow(folder, "wall_s")) == 10


def test_the_users_own_store_is_used_and_an_odd_name_loses_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "store")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    loop = "        while run.active:"
    hook = "        run.every(20, lambda run: __import__('os').chdir(run.path) or {'gap (%)': 1})\n"
    main = script(tmp_path, (ROOT / "recipes/sac.py").read_text(), (loop, hook + loop))["main"]
    main.run(tiny("run", f"{OFTEN} log.logger=mlflow"))
    assert in_mlflow(tmp_path, "updates", "store") == in_csv(tmp_path / "run", "updates")
    assert len(in_mlflow(tmp_path, "gap ___", "store")) == 5


@pytest.mark.parametrize(("name", "read"), [("tensorboard", in_tensorboard), ("mlflow", in_mlflow)])
def test_rows_that_a_resumed_run_plays_again_are_there_once(name, read, tmp_path):
    train("sac", tmp_path, f"{OFTEN} log.logger={name}")
    max(tmp_path.glob("checkpoints/*")).unlink()  # As if it had been killed after step 80's.
    for _ in range(2):  # The second time, it has finished.
        cli.main(["resume", str(tmp_path)])
        for column in ("updates", "eval_return", "train_return"):
            assert read(tmp_path, column) == in_csv(tmp_path, column)


def test_tensorboard_drops_the_last_evaluation_of_a_run_that_is_extended(tmp_path):
    train("sac", tmp_path, f"{OFTEN} log.logger=tensorboard")
    cli.main(["resume", str(tmp_path), "total_steps=120"])
    assert [step for step, _ in in_tensorboard(tmp_path, "eval_return")] == [40, 80, 120]
    assert in_tensorboard(tmp_path, "updates") == in_csv(tmp_path, "updates")
