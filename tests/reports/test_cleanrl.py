"""TensorBoard logs, written in CleanRL's way."""

import sys
import time

import pytest
from torch.utils.tensorboard import SummaryWriter

from tests.reports.folders import fake_run
from trl_components import reports
from trl_components.errors import InputError

EPISODES = ((9, 1), (19, 3))


def log(root, seed=1, episodes=EPISODES, played=(), has_table=True, env="Env-v0", **others):
    args = {"exp_name": "sac", "seed": seed, "env_id": env, "total_timesteps": 20, **others}
    folder, start = root / f"{env}__sac__{seed}__1700000000", time.time()
    with SummaryWriter(folder) as writer:
        if has_table:
            rows = "".join(f"\n|{name}|{value}|" for name, value in args.items())
            writer.add_text("hyperparameters", f"|param|value|\n|-|-|{rows}")
        for step, value in episodes:
            writer.add_scalar("charts/episodic_return", value, step, start + 100 * step)
            writer.add_scalar("losses/alpha", 0.5, step)
        for step, value in played:
            writer.add_scalar("eval/episodic_return", value, step, start + 5000)
    return next(folder.iterdir())


def training(root, **arguments):
    return reports.compare(labels={"CleanRL": root}, metric="train_return", **arguments)


def test_seeds_are_pooled_and_hyperparameters_tell_groups_apart(tmp_path):
    log(tmp_path, 1, tau=1, cuda=True, env="ALE/Pong-v5")
    log(tmp_path, 2, [(9, 2), (9, 4), (19, 7)], tau=1, cuda=False, env="ALE/Pong-v5")
    log(tmp_path, 3, tau=2, env="ALE/Pong-v5")
    assert [(x.panel, x.label, x.x.tolist(), x.y.tolist()) for x in training(tmp_path).curves] == [
        ("ALE/Pong-v5", "CleanRL, args.tau=1", [9, 19], [2, 5]),
        ("ALE/Pong-v5", "CleanRL, args.tau=2", [9, 19], [1, 3]),
    ]
    (curve,) = training(tmp_path, x="seconds", ignore=["args"]).curves
    assert curve.x.tolist() == pytest.approx([900, 1900], abs=30)
    assert reports.compare(tmp_path, metric="losses/alpha").table[0]["losses/alpha"] == 0.5


def test_the_run_s_name_serves_without_hyperparameters(tmp_path):
    log(tmp_path, has_table=False)
    (curve,) = reports.compare(tmp_path, metric="train_return").curves
    assert (curve.panel, curve.label) == ("Env-v0", "CleanRL sac")


def test_the_last_evaluation_counts_episodes_and_not_steps(tmp_path):
    log(tmp_path, played=enumerate([10, 20, 60]))
    (curve,) = reports.compare(tmp_path).curves
    assert (curve.x.tolist(), curve.y.tolist()) == ([20], [30])


def test_no_other_returns_are_taken_for_evaluations(tmp_path):
    log(tmp_path, played=[(1, 10), (2, 20)])
    with pytest.warns(match="is unknown"), pytest.raises(InputError, match="--metric train_return"):
        reports.compare(tmp_path)


@pytest.mark.parametrize(
    ("episodes", "args", "steps"),
    [
        (EPISODES, {"learning_starts": 5}, [18, 38]),
        ([(2, 1), (12, 3)], {"num_steps": 6, "batch_size": 12}, [2, 12]),
    ],
)
def test_steps_are_those_of_all_copies(episodes, args, steps, tmp_path):
    log(tmp_path, episodes=episodes, num_envs=2, **args)
    (curve,) = training(tmp_path).curves
    assert curve.x.tolist() == steps and curve.is_finished


def test_a_log_that_is_cut_short_is_unfinished(tmp_path):
    file = log(tmp_path)
    content = file.read_bytes()
    file.write_bytes(content[: content.rindex(b"charts/")])
    with pytest.warns(match="ends at step 9 of 20"):
        assert training(tmp_path).table[0]["status"] == "unfinished, at step 9"


def test_two_runs_in_one_folder_are_refused(tmp_path):
    log(tmp_path)
    log(tmp_path)
    with pytest.raises(InputError, match="several event files"):
        training(tmp_path)


def test_only_cleanrl_s_logs_need_the_extra(tmp_path, monkeypatch):
    fake_run(tmp_path / "runs/ours")
    log(tmp_path / "runs/other", episodes=())
    log(tmp_path / "cleanrl")
    monkeypatch.setitem(sys.modules, "tensorboard.backend.event_processing.event_file_loader", None)
    assert len(reports.compare(tmp_path / "runs").table) == 1
    with pytest.raises(InputError, match="'tensorboard' extra"):
        training(tmp_path / "cleanrl")
