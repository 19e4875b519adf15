"""eval, export, report and the loggers."""

import shutil
import subprocess
import sys

import imageio.v2 as imageio
import numpy as np
import onnxruntime
import pytest
import torch

from tests.helpers import refusal, summary, train
from trl_components import cli, load_policy
from trl_components.collectors import GymCollector
from trl_components.runs.files.folder import RunFolder


@pytest.mark.parametrize("suffix", ["gif", "mp4"])
def test_eval_repeats_the_score_and_films_it(suffix, tmp_path, capsys):
    result = train("sac", tmp_path, "env.kwargs.max_episode_steps=5")
    cli.main(["eval", str(tmp_path), "--video", str(tmp_path / f"a film.{suffix}")])
    assert f"Return {result['eval_return']:.2f}" in capsys.readouterr().out
    assert len(imageio.mimread(tmp_path / f"a film.{suffix}")) == 5
    assert ".gif or an .mp4" in refusal(capsys, ["eval", tmp_path, "--video", "a.avi"])
    assert "greater than or equal to 1" in refusal(capsys, ["eval", tmp_path, "--episodes", "0"])
    assert "not a run folder" in refusal(capsys, ["eval", tmp_path / "nothing"])


def test_exported_policies_run_without_this_library(tmp_path):
    inputs = {
        "sac": {"observation": torch.randn(3, 3)},
        "language_sac": {
            "instruction": torch.randint(5, (3, 4)),
            "observation": torch.randn(3, 23),
        },
        "rainbow": {"pixels": torch.randint(256, (3, 1, 5, 5)).byte()},
    }
    extra = {
        "sac": "normalize=true",
        "language_sac": "text.max_length=4",
        "rainbow": "env.id=trl/Catch-v0",
    }
    for recipe, batch in inputs.items():
        train(recipe, tmp_path / recipe, extra[recipe])
        cli.main(["export", str(tmp_path / recipe)])
        actor = load_policy(tmp_path / recipe).actor
        torch.save(
            ([batch[key] for key in actor.in_keys], actor.choose(batch)),
            tmp_path / recipe / "case.pt",
        )
    code = (
        "import sys; sys.modules.update(trl_components=None, tensordict=None); import torch\n"
        "for name in sys.argv[1:]:\n"
        "    inputs, actions = torch.load(f'{name}/case.pt')\n"
        "    policy = torch.export.load(f'{name}/policy.pt2').module()\n"
        "    torch.testing.assert_close(policy(*inputs), actions)"
    )
    subprocess.run([sys.executable, "-c", code, *inputs], cwd=tmp_path, check=True)


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        ("sac", "normalize=true actor.backbone=batch_norm"),
        ("language_sac", "text.max_length=4"),
        ("rainbow", "env.id=trl/Catch-v0"),
        ("rainbow", "env.id=MiniGrid-Empty-5x5-v0 trunk=symbols"),
    ],
)
def test_onnxruntime_acts_as_the_policy_does(recipe, settings, tmp_path):
    train(recipe, tmp_path, settings)
    cli.main(["export", str(tmp_path), "--out", str(tmp_path / "new folder/p.onnx")])
    session = onnxruntime.InferenceSession(tmp_path / "new folder/p.onnx")
    policy, env_id = load_policy(tmp_path), RunFolder(tmp_path).read_config()["env"]["id"]
    steps = GymCollector(
        env_id, frames_per_batch=7, seed=0, vocabulary=policy.vocabulary
    ).collect()[0]
    for rows in (steps, steps[:1]):
        (actions,) = session.run(["action"], {key: rows[key].numpy() for key in policy.in_keys})
        np.testing.assert_allclose(actions, policy(rows.copy())["action"], atol=1e-5)


def test_export_does_not_overwrite_the_run(tmp_path, capsys):
    train("sac", run := tmp_path / "a")
    shutil.copytree(run, tmp_path / "b")
    names = ("policy.safetensors", "checkpoints/../metrics.csv", "checkpoints/p.pt2")
    for name in (*names, "../b/policy.safetensors"):
        assert "run's own files" in refusal(capsys, ["export", run, "--out", run / name])


def logged_returns(logger, folder):
    if logger == "tensorboard":
        from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

        return {
            x.step: x.value
            for x in EventAccumulator(str(folder / "tensorboard")).Reload().Scalars("eval_return")
        }
    (file,) = folder.glob("mlruns/*/*/metrics/eval_return")
    return {int(line.split()[2]): float(line.split()[1]) for line in file.read_text().splitlines()}


@pytest.mark.parametrize("logger", ["tensorboard", "mlflow", "wandb"])
def test_loggers_get_the_metrics_and_continue_after_a_resume(logger, tmp_path, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    train("sac", tmp_path, f"log.logger={logger}")
    cli.main(["resume", str(tmp_path), "total_steps=120"])
    if logger == "wandb":
        files = list(tmp_path.glob("wandb/offline-run-*/*.wandb"))
        assert len({file.name for file in files}) == 1
        assert all(b"eval_return" in file.read_bytes() for file in files)
    else:
        returns = logged_returns(logger, tmp_path)
        assert returns[120] == pytest.approx(summary(tmp_path)["eval_return"])
