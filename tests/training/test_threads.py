"""Threads follow the free cores. The machine here is made up, and its clock is ours."""

import pytest
import torch
from torch import nn

from trl_components import machine
from trl_components.training import threads


class Machine:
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

    def a_second_with(self, others, own=1):
        self.wall, self.own, self.busy = self.wall + 1, self.own + own, self.busy + own + others
        threads.THREADS.adapt()
        return self.count


@pytest.mark.parametrize(("cores", "quota"), [(2, float("inf")), (64, 2.0)])
def test_a_run_gives_way_to_another_and_takes_the_core_back(cores, quota, monkeypatch):
    host = Machine(monkeypatch, cores, quota)
    with threads.THREADS.chosen(None):
        assert [host.a_second_with(x) for x in (0, 0.2, 1, 1, 0.2, 0.05)] == [2, 2, 2, 1, 1, 2]
    assert host.count == cores


def test_a_starved_run_gives_way_and_one_that_paused_does_not(monkeypatch):
    host = Machine(monkeypatch, 2)
    with threads.THREADS.chosen(None):
        for working in (0, 0.7):  # The pause takes the whole period, or a part of it.
            assert host.a_second_with(2 - working, own=working) == 2
            assert host.a_second_with(0, own=2) == 2
        assert [host.a_second_with(1.8, own=0.2) for _ in range(3)] == [2, 1, 1]


def test_only_large_networks_take_many_of_a_large_machines_cores(monkeypatch):
    host = Machine(monkeypatch, 64)
    with threads.THREADS.chosen(None):
        threads.THREADS.plan(nn.Linear(512, 512), 256)
        assert host.a_second_with(0) == 4
        threads.THREADS.plan(nn.Conv2d(1, 1, 1), 32)
        assert [host.a_second_with(x) for x in (0, 58, 58)] == [16, 16, 6]


def test_a_number_that_the_user_gives_stays(monkeypatch):
    host = Machine(monkeypatch, 8)
    with threads.THREADS.chosen(6):
        assert host.a_second_with(7) == 6
    with threads.THREADS.chosen(None):
        torch.set_num_threads(3)
        assert host.a_second_with(7) == 3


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
