"""A resumed run has the threads that it had, or says that it has not."""

import warnings

import pytest
import torch

from trl_components.process.threads import THREADS
from trl_components.runs.live import resuming


def resumed_with(stored, cores, monkeypatch):
    count = [cores]
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr("trl_components.process.machine.allowed_cpus", lambda: list(range(cores)))
    monkeypatch.setattr("trl_components.process.machine.cpu_quota", lambda: (cores, 0.0))
    monkeypatch.setattr("trl_components.process.machine.busy_seconds", lambda cpus: 0.0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: count[-1])
    monkeypatch.setattr(torch, "set_num_threads", count.append)
    with THREADS.chosen(None):
        resuming.restore_process_state({**resuming.process_state(), "threads": stored})
        return count[-1]


def test_a_large_network_goes_on_with_its_many_threads(monkeypatch):
    with warnings.catch_warnings(action="error"):
        assert resumed_with(16, 32, monkeypatch) == 16


def test_fewer_cores_are_not_passed_over_in_silence(monkeypatch):
    with pytest.warns(match="Set threads=4"):
        assert resumed_with(4, 2, monkeypatch) == 2
