"""How much of the machine this process may use, under the limits that containers and Slurm set."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def _groups(controller: str) -> Iterator[Path]:
    """This process's control groups and those above them, in either version's layout."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            yield from (CGROUPS / controllers / part for part in (group, *group.parents))


def _words(file: Path) -> list[str]:
    return file.read_text().split() if os.access(file, os.R_OK) else []


def free_memory() -> int:
    names = ("memory.max", "memory.limit_in_bytes")
    limits = [x for group in _groups("memory") for name in names for x in _words(group / name)]
    return min([psutil.virtual_memory().available, *(int(x) for x in limits if x.isdigit())])


def allowed_cpus() -> list[int]:
    has_affinity = hasattr(os, "sched_getaffinity")
    return sorted(os.sched_getaffinity(0) if has_affinity else range(os.cpu_count() or 1))


def cpu_quota() -> tuple[float, float]:
    """The tightest quota, in cores, and the CPU seconds that all under it have used."""
    quotas = [(math.inf, 0.0)]
    for group in _groups("cpu"):
        first = [x for name in ("quota", "period") for x in _words(group / f"cpu.cfs_{name}_us")]
        if (words := _words(group / "cpu.max") or first) and words[0].isdigit():
            stat, nanoseconds = _words(group / "cpu.stat"), _words(group / "cpuacct.usage") or ["0"]
            used = int(stat[1]) / 1e6 if stat[:1] == ["usage_usec"] else int(nanoseconds[0]) / 1e9
            quotas.append((int(words[0]) / int(words[1]), used))
    return min(quotas)


def busy_seconds(cpus: list[int]) -> float:
    """The time that these CPUs have spent on anyone's work."""
    times = psutil.cpu_times(percpu=True)
    return sum(
        times[cpu].user + times[cpu].system + getattr(times[cpu], "nice", 0)
        for cpu in cpus
        if cpu < len(times)
    )
