"""What this machine has, within the limits of a container or a batch job."""

import os
import platform
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_CGROUP, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def cores() -> int:
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group, is_v2 in _control_groups("cpu"):
        with suppress(OSError, ValueError):
            files = ("cpu.max",) if is_v2 else ("cpu.cfs_quota_us", "cpu.cfs_period_us")
            quota, period = (int(word) for name in files for word in (group / name).read_text().split())
            count = min(count, max(1, quota // period)) if quota > 0 else count
    return count


def available_memory() -> int:
    """A group's cached files count as available, since the kernel drops them before it kills a process."""
    available = int(psutil.virtual_memory().available)
    for group, is_v2 in _control_groups("memory"):
        with suppress(OSError, ValueError):
            limit = int((group / ("memory.max" if is_v2 else "memory.limit_in_bytes")).read_text())
            available = min(available, limit)
            use = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
            held = ("anon", "shmem") if is_v2 else ("total_rss", "total_shmem")
            available = max(0, min(available, limit - sum(int(use.get(kind, 0)) for kind in held)))
    return available


def _control_groups(controller: str) -> Iterator[tuple[Path, bool]]:
    """This process's group and all above it, since Slurm limits the job and not its task, and whether each is of v2."""
    with suppress(OSError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own, root = Path(path.lstrip("/")), _CGROUP / controller if controllers else _CGROUP
                yield from ((root / group, not controllers) for group in (own, *own.parents))


def processor_name() -> str:
    with suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.machine()


def in_bytes(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


def in_time(seconds: float) -> str:
    for limit, unit, length in ((100, "s", 1), (6000, "min", 60), (172_800, "h", 3600)):
        if seconds < limit:
            return f"{seconds / length:.2g} {unit}" if seconds < 99 * length else f"{seconds / length:.0f} {unit}"
    return f"{seconds / 86_400:,.0f} days"
