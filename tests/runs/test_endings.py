"""Whatever ends a run, it saves first, and goes on as if it had never stopped."""

import contextlib
import os
import random
import shutil
import signal
import subprocess
import sys
import time
import weakref

import psutil
import pytest

from tests import helpers
from tests.helpers import (
    arguments,
    assert_same_run,
    metrics,
    refusal,
    start_process,
    train,
    wait_for,
)
from tests.recipes.test_own_method import ROOT, script, tiny
from trl_components import cli
from trl_components.assembly import replay as replay_builder
from trl_components.collectors import GymCollector, evaluation
from trl_components.graphs import cache
from trl_components.process.signals import STOP_SIGNALS
from trl_components.runs.files import loggers
from trl_components.training import learner

COUNTER = "env.id=tests.toys:Counter-v0 log.every=10 checkpoint.every=0"
SAC = (ROOT / "recipes/sac.py").read_text()


def has_trained(folder):
    return (folder / "metrics.csv").exists() and "alpha" in (folder / "metrics.csv").read_text()


def saved_steps(folder):
    return helpers.newest_checkpoint(folder)["parts"]["collector"]["frames"]


def signal_during(monkeypatch, owner, name, call, *numbers):
    """Send signals at the start of that call of a function. Returns the list of calls."""
    usual, calls = getattr(owner, name), []

    def signalling(*given, **options):
        calls.append(given)
        for number in numbers if len(calls) == call else ():
            signal.raise_signal(number)
        return usual(*given, **options)

    monkeypatch.setattr(owner, name, signalling)
    return calls


@pytest.mark.parametrize(
    "numbers", [*((x,) for x in STOP_SIGNALS), (signal.SIGTERM, signal.SIGTERM, signal.SIGINT)]
)
def test_any_signal_saves_first_and_so_do_several(numbers, tmp_path, monkeypatch, capsys):
    with default_handlers(numbers):
        signal_during(monkeypatch, learner.Learner, "update", 15, *numbers)
        said = refusal(capsys, arguments("sac", tmp_path, COUNTER), code=128 + numbers[0])
    assert f"{numbers[0].name}: saved at step 70" in said and saved_steps(tmp_path) == 70


@contextlib.contextmanager
def default_handlers(numbers):
    """Whoever runs the tests may ignore some signals."""
    before = {number: signal.signal(number, signal.SIG_DFL) for number in set(numbers)}
    yield
    for number, handler in before.items():
        assert signal.signal(number, handler) == signal.SIG_DFL


def test_a_second_sigint_aborts(tmp_path, monkeypatch, capsys):
    signal_during(monkeypatch, learner.Learner, "update", 15, signal.SIGINT, signal.SIGINT)
    refusal(capsys, arguments("sac", tmp_path, COUNTER), code=130)
    assert not (tmp_path / "checkpoints").exists()


def test_a_hang_up_that_nohup_ignores_stays_ignored(tmp_path, monkeypatch):
    signal_during(monkeypatch, learner.Learner, "update", 15, signal.SIGHUP)
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    assert train("sac", tmp_path, COUNTER)["env_steps"] == 100
    signal.signal(signal.SIGHUP, before)


@pytest.mark.parametrize(
    "call", [5, 205, 405, 605, 805], ids=["control", "eval", "last", "control", "best"]
)
def test_a_signal_cuts_an_evaluation_short_and_stops_the_sweep(call, tmp_path, monkeypatch, capsys):
    settings = "eval.every=60 control.every=60 control.episodes=1"
    train("sac", tmp_path / "whole", settings)
    calls = signal_during(monkeypatch, evaluation, "stack_observations", call, signal.SIGTERM)
    refusal(capsys, arguments("sac", tmp_path / "sweep", f"{settings} -m seed=0,1"), code=143)
    assert len(calls) == call and not (tmp_path / "sweep/seed=1").exists()
    cli.main(["resume", str(tmp_path / "sweep/seed=0")])
    assert_same_run(tmp_path / "whole", tmp_path / "sweep/seed=0")


@pytest.mark.slow
def test_random_signals_at_random_moments_change_nothing(tmp_path):
    settings = "log.every=10 checkpoint.every=50 eval.every=10 total_steps=500 resume=true"
    folder, chance, during = tmp_path / "run", random.Random(0), set()
    table = folder / "metrics.csv"
    numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU]
    for attempt in range(10):
        steps, number = attempt and saved_steps(folder), chance.choice(numbers)
        process = start_process(cli.main, arguments("sac", folder, settings))
        if attempt % 4 == 0:  # While a checkpoint is being written.
            wait_for(lambda: list(folder.glob("checkpoints/.*")), process)
        else:
            wait_for(lambda steps=steps: f"\n{steps + 10}," in table.read_text(), process)
            time.sleep(chance.uniform(0, 0.1))
        os.kill(process.pid, number)
        process.join(60)
        assert process.exitcode == 128 + number
        during.add(helpers.newest_checkpoint(folder)["position"]["hooks_called"])
    train("sac", folder, settings)
    train("sac", tmp_path / "whole", settings)
    assert_same_run(tmp_path / "whole", folder)
    assert during == {None, 1}  # Between rounds, and in an evaluation.


@pytest.mark.parametrize(
    ("settings", "steps"),
    [
        ("env.kwargs.at=75 replay.n_step=3", 70),
        ("env.kwargs.at=0 eval.env.kwargs.at=3 eval.every=80", 80),
        ("env.kwargs.at=75 env.kwargs.error=OSError", 70),
    ],
)
def test_an_error_of_the_environment_saves_first_and_keeps_its_traceback(settings, steps, tmp_path):
    (fault := tmp_path / "fault").touch()
    settings += f" env.id=tests.odd_envs:Breaks env.kwargs.while_exists={fault} log.every=10"
    with pytest.raises((ValueError, OSError), match=f"(?s)link is down.*Saved at step {steps}"):
        train("sac", tmp_path / "run", settings)
    fault.unlink()
    cli.main(["resume", str(tmp_path / "run")])
    train("sac", tmp_path / "whole", settings)
    assert_same_run(tmp_path / "whole", tmp_path / "run")


def test_a_worker_that_dies_loses_only_its_open_episode(tmp_path, capsys):
    settings = "env.id=tests.toys:Faulty-v0 env.kwargs={fault:crash,at:75} replay.n_step=2"
    refusal(capsys, arguments("sac", tmp_path, f"{settings} env.subprocesses=true"), code=1)
    assert saved_steps(tmp_path) == 70
    with pytest.warns(match="not exact"):
        cli.main(["resume", str(tmp_path), "env.subprocesses=false"])


def test_an_error_in_a_hook_saves_and_each_hook_still_runs_once(tmp_path):
    hooks = """        run.every(40, lambda run: {"first": CALLS.append(run.steps) or 0})
        run.every(40, lambda run: {"second": 1 / (len(CALLS) != FAILS_AT)})
        while run.active:"""
    edit, calls = ("        while run.active:", hooks), []
    main = script(tmp_path, SAC, edit)["main"]
    main.function.__globals__.update(CALLS=calls, FAILS_AT=2)
    with pytest.raises(ZeroDivisionError):
        main.run(tiny(tmp_path / "run"))
    main.function.__globals__.update(FAILS_AT=-1)
    main.run(tiny(tmp_path / "run", "resume=true"))
    assert calls == [40, 80]
    main.run(tiny(tmp_path / "whole"))
    assert_same_run(tmp_path / "whole", tmp_path / "run")


def test_a_hook_that_exits_saves_and_is_called_again_under_other_periods(tmp_path):
    hook = "        run.every(80, lambda run: CALLS.append(run.steps) or AFTER())\n"
    main, calls = (
        script(tmp_path, SAC, ("        while run.a", f"{hook}        while run.a"))["main"],
        [],
    )
    main.function.__globals__.update(CALLS=calls, AFTER=sys.exit)
    with pytest.raises(SystemExit):
        main.run(tiny(tmp_path / "run", "eval.every=80"))
    assert saved_steps(tmp_path / "run") == 80
    main.function.__globals__.update(AFTER=dict)
    main.run(tiny(tmp_path / "run", "resume=true eval.every=0"))
    assert calls == [80, 80]


def test_a_signal_in_a_short_round_names_the_step_that_is_saved(tmp_path, monkeypatch, capsys):
    signal_during(monkeypatch, GymCollector, "collect", 7, signal.SIGTERM)
    said = refusal(capsys, arguments("sac", tmp_path, "total_steps=65"), code=143)
    assert "saved at step 60." in said and saved_steps(tmp_path) == 60


def test_a_closed_pipe_does_not_end_a_run(tmp_path):
    command = [sys.executable, "-m", "trl_components", *arguments("sac", tmp_path)]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    process.stdout.close()
    assert process.wait(200) == 0 and helpers.summary(tmp_path)["updates"] == 50


@pytest.mark.parametrize("method", ["__init__", "log"])
def test_a_failing_logger_does_not_end_a_run(method, tmp_path, monkeypatch):
    monkeypatch.setattr(loggers.ExternalLogger, method, lambda *_: 1 / 0)
    with pytest.warns(match="tensorboard failed with ZeroDivisionError"):
        train("sac", tmp_path, f"{COUNTER} log.logger=tensorboard")
    assert len(metrics(tmp_path)) == 10


def test_a_restart_is_announced_and_keeps_the_old_metrics(tmp_path):
    train("sac", tmp_path, COUNTER)
    shutil.rmtree(tmp_path / "checkpoints")
    (tmp_path / "policy.safetensors").unlink()
    old = (tmp_path / "metrics.csv").read_bytes()
    with pytest.warns(match="starts again from step 0.*metrics-attempt-1.csv"):
        cli.main(["resume", str(tmp_path)])
    assert (tmp_path / "metrics-attempt-1.csv").read_bytes() == old


def test_a_run_whose_folder_is_deleted_stops_and_leaves_the_next_one_alone(tmp_path):
    folder = tmp_path / "run"
    process = start_process(cli.main, arguments("sac", folder, f"{COUNTER} total_steps=1e6"))
    wait_for(lambda: has_trained(folder), process)
    os.kill(process.pid, signal.SIGSTOP)
    shutil.rmtree(folder)
    train("td3", folder)
    os.kill(process.pid, signal.SIGCONT)
    process.join(60)
    assert process.exitcode == 1 and len(metrics(folder)) == 1
    assert len(list(folder.glob("checkpoints/*"))) == 1


def test_resuming_after_the_time_is_up_says_why_nothing_trains(tmp_path):
    train("sac", tmp_path, "max_seconds=1e-6")
    with pytest.warns(match="max_seconds=1e-06 is reached already"):
        cli.main(["resume", str(tmp_path)])


def test_a_long_extension_gets_compiled(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "BREAK_EVEN_UPDATES", 60)
    monkeypatch.setattr(cache, "compile_step", lambda step, *_: step)
    assert not train("sac", tmp_path, "compile=auto")["compiled"]
    with pytest.warns(match="now long enough to compile"):
        cli.main(["resume", str(tmp_path), "total_steps=150"])
    assert helpers.summary(tmp_path)["compiled"]


@pytest.mark.parametrize(
    "command", ["sac -m seed=0,1", "continual env.kwargs.max_episode_steps=5 method=finetune"]
)
def test_the_old_replay_is_freed_before_the_next_is_sized(command, tmp_path, monkeypatch):
    columns, alive, check = [], [], replay_builder.sizing.check_replay_fits
    allocate = replay_builder.ReplayStorage._publish

    def publish(storage):
        columns.extend(map(weakref.ref, storage._columns.tensors.values()))
        allocate(storage)

    def checking(*given):
        check(*given)
        alive.append(sum(column() is not None for column in columns))

    monkeypatch.setattr(replay_builder.ReplayStorage, "_publish", publish)
    monkeypatch.setattr(replay_builder.sizing, "check_replay_fits", checking)
    recipe, _, settings = command.partition(" ")
    cli.main(arguments(recipe, tmp_path, settings))
    assert columns and len(alive) > 1 and not any(alive)


def launched(folder, launcher):
    settings = f"{COUNTER} -m hydra/launcher={launcher}"
    command = [sys.executable, "-m", "trl_components", *arguments("sac", folder, settings)]
    return subprocess.Popen(command, cwd=ROOT, start_new_session=True)


@pytest.mark.slow
@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_lets_every_job_of_a_parallel_sweep_save(send, tmp_path):
    sweep = launched(tmp_path, "joblib hydra.launcher.n_jobs=2 seed=0,1,2 total_steps=1e6")
    wait_for(lambda: all(has_trained(tmp_path / f"seed={seed}") for seed in (0, 1)))
    send(sweep.pid, signal.SIGTERM)
    assert sweep.wait(100) == 143 and not (tmp_path / "seed=2").exists()
    assert all(saved_steps(tmp_path / f"seed={seed}") > 50 for seed in (0, 1))


@pytest.mark.slow
def test_a_job_at_its_time_limit_is_requeued_and_goes_on(tmp_path):
    sweep = launched(tmp_path, "submitit_local seed=0 total_steps=1500")
    wait_for(lambda: has_trained(tmp_path / "run"))
    children = psutil.Process(sweep.pid).children(recursive=True)
    job = [child for child in children if "submitit.core._submit" in child.cmdline()][-1]
    job.send_signal(signal.SIGTERM)  # Slurm sends this first when it pre-empts a job.
    wait_for(lambda: list(tmp_path.glob("run/checkpoints/step-*")))
    job.send_signal(signal.SIGUSR2)
    assert sweep.wait(200) == 0
    log = "".join(file.read_text() for file in tmp_path.rglob("*log.*"))
    assert "Requeued" in log or "requeuing" in log.lower()
    assert not list(tmp_path.glob("run/metrics-attempt*"))
    train("sac", tmp_path / "whole", f"{COUNTER} total_steps=1500")
    assert_same_run(tmp_path / "whole", tmp_path / "run")
