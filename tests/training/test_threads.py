"""The load on a machine changes how threads wait, and never what they compute."""

import itertools
import os
import subprocess
import sys

import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torch.testing import assert_close

from tests import helpers
from trl_components.process import machine, threads
from trl_components.process.threads import THREADS
from trl_components.training import Group, Learner


class Machine:
    """A made-up machine, whose clock is ours."""

    def __init__(self, monkeypatch, cores, quota=float("inf")):
        self.count, self.wall, self.own, self.busy = cores, 0.0, 0.0, 0.0
        monkeypatch.delenv("OMP_NUM_THREADS")
        monkeypatch.setattr(torch, "get_num_threads", lambda: self.count)
        monkeypatch.setattr(torch, "set_num_threads", lambda count: setattr(self, "count", count))
        monkeypatch.setattr(machine, "allowed_cpus", lambda: list(range(cores)))
        monkeypatch.setattr(machine, "busy_seconds", lambda cpus: self.busy)
        monkeypatch.setattr(machine, "cpu_quota", lambda: (quota, self.busy))
        monkeypatch.setattr(threads, "time", self)

    def monotonic(self):
        return self.wall

    def process_time(self):
        return self.own

    def a_second_with(self, others):
        self.wall, self.own, self.busy = self.wall + 1, self.own + 1, self.busy + 1 + others
        THREADS.mind_load()
        return self.count, THREADS.sleeps


@pytest.mark.parametrize(("cores", "quota"), [(2, float("inf")), (64, 2.0)])
def test_threads_sleep_while_their_cores_are_shared_and_stay_as_many(cores, quota, monkeypatch):
    host = Machine(monkeypatch, cores, quota)
    with THREADS.chosen(None):
        found = [host.a_second_with(x) for x in (0, 1, 0.2, 1, 1, 0.2, 0.05, 1)]
    assert found == [(2, sleeps) for sleeps in (0, 0, 0, 0, 1, 1, 0, 0)]
    assert host.count == cores and not THREADS.sleeps


def test_only_large_networks_take_many_of_a_large_machines_cores(monkeypatch):
    host = Machine(monkeypatch, 64)
    with THREADS.chosen(None):
        THREADS.plan(nn.Linear(512, 512), 256)
        assert host.a_second_with(58) == (4, False)
        THREADS.plan(nn.Conv2d(1, 1, 1), 32)
        assert [host.a_second_with(x) for x in (58, 58)] == [(16, False), (16, True)]


@pytest.mark.parametrize(("given", "stored", "count"), [(None, 16, 16), (None, 2, 4), (3, 16, 3)])
def test_a_resumed_run_has_the_threads_that_its_networks_earned(given, stored, count, monkeypatch):
    host = Machine(monkeypatch, 64)
    with THREADS.chosen(given):
        THREADS.resume(stored)
        assert host.count == count


def test_a_number_that_the_user_gives_stays(monkeypatch):
    host = Machine(monkeypatch, 8)
    with THREADS.chosen(6):
        THREADS.plan(nn.Conv2d(1, 1, 1), 32)
        assert [host.a_second_with(7) for _ in range(2)] == [(6, False), (6, True)]
    with THREADS.chosen(None):
        torch.set_num_threads(3)
        THREADS.plan(nn.Conv2d(1, 1, 1), 32)
        assert [host.a_second_with(7) for _ in range(2)] == [(3, False), (3, True)]


@pytest.fixture
def two_threads():
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        ("sac", f"{helpers.MODERN} hidden=[64] batch_size=64"),
        ("rainbow", "env.id=trl/Catch-v0"),
    ],
    ids=["batch norm", "convolutions"],
)
@pytest.mark.usefixtures("two_threads")
def test_a_run_ends_with_the_same_weights_under_any_load(recipe, settings, tmp_path, monkeypatch):
    """The sums of both depend on the number of threads."""
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr(threads, "_PERIOD_S", 0)
    monkeypatch.setattr(machine, "allowed_cpus", lambda: [0, 1])
    monkeypatch.setattr(machine, "cpu_quota", lambda: (2, 0))
    weights = []
    for name, loads in (("idle", [-1e3]), ("busy", [1e3, 1e3, 1e3, -1e3])):
        busy = itertools.accumulate(itertools.cycle(loads))
        monkeypatch.setattr(machine, "busy_seconds", lambda cpus, busy=busy: next(busy))
        helpers.train(recipe, tmp_path / name, f"{settings} total_steps=70 updates_per_step=0.5")
        weights.append(helpers.newest_checkpoint(tmp_path / name)["parts"]["learner"]["loss"])
    assert_close(*weights, rtol=0, atol=0)


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.zeros(2))

    def forward(self, batch):
        return TensorDict(loss=(self.table[batch["row"]] * batch["x"]).sum())


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.usefixtures("two_threads")
def test_the_gradient_of_a_lookup_is_added_in_the_order_of_its_rows(compile):
    loss, size = Lookup(), 200_000
    learner = Learner(
        loss, {"all": Group("loss", torch.optim.SGD([loss.table], 1.0))}, compile=compile
    )
    batch = TensorDict(row=torch.arange(size) % 2, x=torch.randn(size), batch_size=[size])
    in_order = batch["x"].view(-1, 2).numpy().cumsum(0)[-1]
    for _ in range(3):
        loss.table.data.zero_()
        learner.update(batch)
        assert (-loss.table).tolist() == in_order.tolist()
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.skipif(sys.platform != "linux" or len(machine.allowed_cpus()) < 2, reason="GNU OpenMP")
def test_threads_that_are_told_to_sleep_do_so_though_torch_was_imported_first():
    """The kernel counts each time that a thread gives up its core."""
    script = """
import itertools, resource, torch
from trl_components.process import machine, threads

threads._PERIOD_S, busy = 0, itertools.count(step=1000)
machine.busy_seconds = lambda cpus: next(busy)
with threads.THREADS.chosen(2):
    threads.THREADS.mind_load(), threads.THREADS.mind_load()
    shared, alone = torch.ones(100_000), torch.ones(30_000)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
    for _ in range(200):
        shared.neg_(), alone.lgamma()
    print(resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw - before)
"""
    env = {name: x for name, x in os.environ.items() if "OMP_" not in name}
    assert int(subprocess.check_output([sys.executable, "-c", script], env=env)) >= 150


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/job/step",
            {
                "job/step/cpu.max": "max 100000",
                "job/cpu.max": "150000 100000",
                "job/cpu.stat": "usage_usec 7000000\nuser_usec 1",
                "job/memory.max": "1000",
            },
        ),
        (
            "3:cpu,cpuacct:/docker/x\n2:memory:/docker/x",
            {
                "cpu,cpuacct/cpu.cfs_quota_us": "150000",
                "cpu,cpuacct/cpu.cfs_period_us": "100000",
                "cpu,cpuacct/cpuacct.usage": "7000000000",
                "memory/memory.limit_in_bytes": "1000",
            },
        ),
    ],
)
def test_the_limits_of_control_groups_are_read(membership, files, tmp_path, monkeypatch):
    for name, text in {**files, "own": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "own")
    assert machine.cpu_quota() == (1.5, 7) and machine.free_memory() == 1000
