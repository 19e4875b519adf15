"""Two real processes on loopback."""

import os
import signal
import socket
import subprocess
import sys
import time

import pytest
import torch
from torch.testing import assert_close

from tests import helpers
from tests.helpers import (
    MODERN,
    arguments,
    assert_same,
    box,
    newest_checkpoint,
    refusal,
    start_process,
    transitions,
)
from trl_components import cli
from trl_components.modules import CriticEnsemble, DeterministicActor
from trl_components.objectives import TD3Loss
from trl_components.process import distributed
from trl_components.training import Group, Learner


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def as_rank(rank, port, function, args):
    os.environ.update(
        RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port)
    )
    os.environ.update(GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo")
    function(*args)


def start_ranks(function, *args):
    port = free_port()
    return [start_process(as_rank, rank, port, function, args) for rank in range(2)]


def run_ranks(function, *args):
    processes = start_ranks(function, *args)
    for process in processes:
        process.join(300)
        process.kill()
    assert [process.exitcode for process in processes] == [0, 0]


def sgd_step(batch, seed, compile=False):
    torch.manual_seed(seed)
    networks = (kind(box(3), box(2), hidden=[8]) for kind in (DeterministicActor, CriticEnsemble))
    loss = TD3Loss(*networks, policy_noise=0)
    group = Group(["loss_qvalue", "loss_actor"], torch.optim.SGD(loss.parameters(), 1.0), clip=0.5)
    learner = Learner(loss, {"all": group}, compile=compile)
    learner.update(batch)
    return learner.state_dict()["loss"], learner.metrics()


def step_on_half(folder, compile):
    torch.manual_seed(0)
    halves, calls, all_reduce = transitions(2, 8), [], torch.distributed.all_reduce
    torch.distributed.all_reduce = lambda tensor: calls.append(all_reduce(tensor))
    with distributed.joined(torch.device("cpu"), 200):
        rank = distributed.rank()
        torch.save(sgd_step(halves[rank], rank, compile), folder / f"{rank}.pt")
    assert len(calls) == 1


@pytest.mark.parametrize("compile", [False, True])
def test_two_processes_take_the_step_of_one_with_both_batches(compile, tmp_path):
    run_ranks(step_on_half, tmp_path, compile)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert_same(first, second)
    assert_close(first, sgd_step(transitions(2, 8), 0), rtol=1e-5, atol=1e-6)


RECIPES = {
    "sac": "replay.prioritized=true",
    "td3": "control.every=100 control.episodes=1",
    "td7": "target_delay=25",
    "drqv2": helpers.LAMP,
    "iql": f"{helpers.PENDULUM_LOGS} env.id=Pendulum-v1",
    "goal_sac": "env.id=tests.toys:PointGoal-v0",
    "language_sac": "env.num_envs=1 round_steps=2 hindsight.method=hipss",
    "dqn": "",
    "rainbow": "",
    "vaml": "updates_per_step=1 model.fit_every=60 model.likelihood_steps=90 model.max_epochs=3 "
    "model.hidden=[8] rollout.per_step=3",
    "continual": "method=ewc fisher_states=3 env.kwargs.max_episode_steps=20",
}


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        *((name, RECIPES[name]) for name in cli.RECIPES),
        ("sac", MODERN),
        ("sac", "env.id=tests.chooser:Chooser"),
    ],
)
@pytest.mark.slow
def test_ranks_agree_on_everything_but_their_data(recipe, settings, tmp_path):
    run_ranks(cli.main, arguments(recipe, tmp_path, f"{settings} total_steps=200"))
    first, second = (newest_checkpoint(tmp_path, shard)["parts"] for shard in ("", "-rank1"))
    for part in ("loss", "optimizers", "updates"):  # With the temperature and the normalisers.
        assert_same(first["learner"][part], second["learner"][part])
    assert first["replay"].get("rewards", {}).get("moments") == second["replay"].get(
        "rewards", {}
    ).get("moments")
    assert first["collector"]["vocabulary"] == second["collector"]["vocabulary"]
    assert first["collector"]["seed"] != second["collector"]["seed"] and first["learner"]["updates"]
    assert helpers.summary(tmp_path)["processes"] == 2


def test_a_job_resumes_exactly_and_only_with_as_many_processes(tmp_path, capsys):
    for name, total in (("whole", 300), ("parts", 160)):
        run_ranks(
            cli.main,
            arguments("goal_sac", tmp_path / name, f"{RECIPES['goal_sac']} total_steps={total}"),
        )
    assert "made by 2 processes, not 1" in refusal(capsys, ["resume", tmp_path / "parts"])
    run_ranks(cli.main, ["resume", str(tmp_path / "parts"), "total_steps=300"])
    helpers.assert_same_run(tmp_path / "whole", tmp_path / "parts")


def test_torchrun_learns_a_toy_task(tmp_path):
    settings = "env.id=tests.toys:Mimic-v0 hidden=[32,32] lr=0.005 total_steps=700 eval.episodes=30"
    launcher = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    recipe = ["-m", "trl_components", *arguments("td3", tmp_path, settings)]
    subprocess.run([sys.executable, *launcher, *recipe], check=True, timeout=300)
    result = helpers.summary(tmp_path)
    assert result["env_steps"] == 700 and result["eval_return"] > -0.15


@pytest.mark.parametrize("fate", ["dies", "hangs"])
def test_a_lost_rank_ends_the_job_with_an_error(fate, tmp_path):
    first, second = start_ranks(
        cli.main, arguments("sac", tmp_path, "total_steps=1e7 rank_timeout=8")
    )
    while first.is_alive() and not (tmp_path / "metrics.csv").exists():
        time.sleep(0.05)
    os.kill(second.pid, signal.SIGKILL if fate == "dies" else signal.SIGSTOP)
    first.join(90)
    first.kill()
    second.kill()
    assert first.exitcode == 1 and (tmp_path / "metrics.csv").exists()


def test_ranks_train_on_logs_without_an_environment(tmp_path):
    settings = f"{helpers.PENDULUM_LOGS} env.action_bounds=2 total_steps=0"
    run_ranks(cli.main, arguments("iql", tmp_path, settings))
    first, second = (newest_checkpoint(tmp_path, shard)["parts"] for shard in ("", "-rank1"))
    assert_same(first["learner"]["loss"], second["learner"]["loss"])
    assert first["learner"]["updates"] == 5
