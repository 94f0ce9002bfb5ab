"""The limits by which SLURM and containers grant less than the machine has."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

OWN_GROUPS, GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def memory_limits() -> Iterator[float]:
    """In bytes."""
    return (size for (size,) in _numbers("memory", ["memory.max"], ["memory.limit_in_bytes"]))


def core_limits() -> Iterator[float]:
    quotas = _numbers("cpu", ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])
    return (quota / period for quota, period in quotas if quota > 0)


def _numbers(controller: str, in_version_2: list[str], in_version_1: list[str]) -> Iterator[list[int]]:
    """What those files hold, for this process's control group and each above it."""
    for line in OWN_GROUPS.read_text().splitlines() if OWN_GROUPS.exists() else []:
        _, controllers, name = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        root, files = (GROUPS / controller, in_version_1) if controllers else (GROUPS, in_version_2)
        group = Path(name.lstrip("/"))
        for folder in (group, *group.parents):
            with suppress(OSError, ValueError):  # no such file, or the limit is `max`
                yield [int(word) for file in files for word in (root / folder / file).read_text().split()]
