"""What this machine allows: CPUs and open files."""

import contextlib
import math
import os
import platform
import resource
from pathlib import Path
from typing import Any

_MOST_FILES = 1 << 20


def usable_cpus(cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """The CPUs that affinity and every enclosing cgroup quota leave us, rounded down."""
    limits = [float(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)]
    own = next((line[4:] for line in _read(membership).splitlines() if line.startswith("0::/")), "")
    quotas = [_read(cgroups / folder / "cpu.max") for folder in (Path(own), *Path(own).parents)]
    quotas.append(f"{_read(cgroups / 'cpu/cpu.cfs_quota_us')} {_read(cgroups / 'cpu/cpu.cfs_period_us')}")
    for quota in quotas:
        numbers = quota.split()
        if len(numbers) == 2 and all(number.isdigit() for number in numbers):
            limits.append(int(numbers[0]) / int(numbers[1]))
    return max(1, math.floor(min(limits)))


def file_limit() -> int:
    """The most files that a worker can have open, once it has raised its own limit."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    return _MOST_FILES if hard == resource.RLIM_INFINITY else min(hard, _MOST_FILES)


def raise_file_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = file_limit()
    # macOS reports no hard limit, but refuses values above a limit of its own.
    while wanted > soft:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            return
        wanted //= 2


def describe_machine() -> dict[str, Any]:
    models = (
        line.partition(":")[2].strip() for line in _read(Path("/proc/cpuinfo")).splitlines() if "model name" in line
    )
    return {
        "system": f"{platform.system()} {platform.release()}",
        "architecture": platform.machine(),
        "cpu": next(models, None),
        "cpus": usable_cpus(),
        "python": platform.python_version(),
    }


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
