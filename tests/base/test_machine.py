import os
from types import SimpleNamespace

import psutil
import pytest

from fedflower.base import machine

GB = 10**9
JOB = "system.slice/slurmstepd.scope/job_7"
V1_JOB = "slurm/uid_1000/job_7"
LAYOUTS = {
    "Slurm on v2": (
        f"0::/{JOB}/step_0/user/task_0",
        {
            f"{JOB}/step_0/user/task_0/memory.max": "max",
            f"{JOB}/step_0/user/task_0/cpu.max": "max 100000",
            f"{JOB}/memory.max": 8 * GB,
            f"{JOB}/memory.stat": f"anon {GB}\nfile {5 * GB}\nshmem {GB}",
            f"{JOB}/cpu.max": "350000 100000",
            "system.slice/memory.max": 50 * GB,
        },
        (6 * GB, 3),
    ),
    "Slurm on v1": (
        f"5:memory:/{V1_JOB}/step_0\n3:cpu,cpuacct:/{V1_JOB}\n1:name=systemd:/other",
        {
            f"memory/{V1_JOB}/step_0/memory.limit_in_bytes": 2**63 - 4096,
            f"memory/{V1_JOB}/memory.limit_in_bytes": 8 * GB,
            f"memory/{V1_JOB}/memory.stat": f"rss 0\ntotal_rss {GB}\ntotal_cache {5 * GB}",
            "cpu/cpu.cfs_quota_us": -1,
            "cpu/cpu.cfs_period_us": 100000,
            f"cpu/{V1_JOB}/cpu.cfs_quota_us": 200000,
            f"cpu/{V1_JOB}/cpu.cfs_period_us": 100000,
        },
        (7 * GB, 2),
    ),
    "a container that sees only its own group": ("0::/docker/a", {"memory.max": GB, "cpu.max": "5 10"}, (GB, 1)),
    "no limit": ("0::/", {}, (100 * GB, 16)),
    "no Linux": (None, {}, (100 * GB, 16)),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_tightest_limit_above_the_process_counts(name, tmp_path, monkeypatch):
    own, files, expected = LAYOUTS[name]
    for path, content in (files | ({"own": own} if own else {})).items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(f"{content}\n")
    monkeypatch.setattr(machine, "_CGROUP", tmp_path)
    monkeypatch.setattr(machine, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=100 * GB))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    assert (machine.available_memory(), machine.cores()) == expected
