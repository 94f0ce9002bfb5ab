"""The hardware that a process may use: cgroup limits, CPU cores, GPU specifications and the memory allocator."""

import ctypes
import math
import os
import platform
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

OWN_GROUPS, GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
SYS = Path("/sys")


def memory_limits() -> Iterator[float]:
    """The memory limits, in bytes, that SLURM or a container has set through cgroups."""
    return (size for (size,) in _read_cgroups("memory", ["memory.max"], ["memory.limit_in_bytes"]))


def core_limits() -> Iterator[float]:
    """The CPU quotas, in cores, that SLURM or a container has set through cgroups."""
    quotas = _read_cgroups("cpu", ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])
    return (quota / period for quota, period in quotas if quota > 0)


def _read_cgroups(controller: str, v2_files: list[str], v1_files: list[str]) -> Iterator[list[int]]:
    """The numbers in these files, for this process's cgroup and each of its parents."""
    for line in OWN_GROUPS.read_text().splitlines() if OWN_GROUPS.exists() else []:
        _, controllers, name = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        root, files = (GROUPS / controller, v1_files) if controllers else (GROUPS, v2_files)
        group = Path(name.lstrip("/"))
        for folder in (group, *group.parents):
            with suppress(OSError, ValueError):  # no such file, or the limit is `max`
                yield [int(word) for file in files for word in (root / folder / file).read_text().split()]


def available_cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def physical_cores() -> set[int]:
    """The available cores, counting the hyperthreads of a core as one, since they don't speed up a matmul."""

    def first_sibling(core: int) -> int:
        with suppress(OSError):
            siblings = (SYS / f"devices/system/cpu/cpu{core}/topology/thread_siblings_list").read_text()
            return int(siblings.replace("-", ",").partition(",")[0])
        return core

    return set(map(first_sibling, available_cores()))


def fair_share(mine: Collection[int], on_this_node: Sequence[Collection[int]]) -> int:
    """This rank's number of threads, given its cores and those of every rank on its node.

    Each core is divided among the ranks that may run on it, which is right with any CPU binding or none.
    """
    claims = Counter(core for cores in on_this_node for core in cores)
    share = sum(Fraction(1, claims[core]) for core in mine)
    return max(1, int(min(share, _granted_cores() / len(on_this_node))))


def _granted_cores() -> float:
    """SLURM and containers can grant fewer cores than they let a process see."""
    return min([float(os.environ.get("SLURM_CPUS_ON_NODE", math.inf)) or math.inf, *core_limits()])


# GB/s in one direction: half of what the data sheets quote.
NVLINK_5, NVLINK_4, NVLINK_3, PCIE_5, PCIE_4 = 900, 450, 300, 64, 32


class Gpu(NamedTuple):
    """A GPU's specifications as NVIDIA publishes them. Memory is what CUDA reports, rounded down."""

    name: str  # how its name ends in `nvidia-smi`
    memory_gib: float
    tflops: float  # dense, in half precision with fp32 accumulation
    fp32_tflops: float  # without tensor cores, as PyTorch multiplies by default
    link_gb_per_s: float  # to the others in its node
    network_gbit_per_s: float = 25  # for each GPU of NVIDIA's own DGX node; for cards without one, a guess


GPUS = {
    "b200": Gpu("B200", 178, 2250, 75, NVLINK_5, 400),
    "h200": Gpu("H200", 139, 989, 67, NVLINK_4, 400),
    "h100": Gpu("H100 80GB HBM3", 79, 989, 67, NVLINK_4, 400),
    "h100-nvl": Gpu("H100 NVL", 93, 835, 60, PCIE_5),  # its bridge joins only pairs
    "h100-pcie": Gpu("H100 PCIe", 79, 756, 51, PCIE_5),
    "a100": Gpu("A100-SXM4-80GB", 79, 312, 19.5, NVLINK_3, 200),
    "a100-40": Gpu("A100-SXM4-40GB", 39, 312, 19.5, NVLINK_3, 200),
    "a100-pcie": Gpu("A100 80GB PCIe", 79, 312, 19.5, PCIE_4),
    "l40s": Gpu("L40S", 44, 362, 91.6, PCIE_4),
    "a40": Gpu("A40", 44, 150, 37.4, PCIE_4),
    "l4": Gpu("L4", 22, 121, 30.3, PCIE_4),
    "a10": Gpu("A10", 22, 125, 31.2, PCIE_4),
    "rtx5090": Gpu("RTX 5090", 31, 210, 104.8, PCIE_5),
    "rtx4090": Gpu("RTX 4090", 23, 165, 82.6, PCIE_4),
    "rtx3090": Gpu("RTX 3090", 23, 71, 35.6, PCIE_4),
}


def find_gpu(device_name: str) -> Gpu | None:
    return next((gpu for gpu in GPUS.values() if device_name.endswith(f" {gpu.name}")), None)


M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def keep_freed_memory() -> None:
    """Stop glibc from returning freed memory to the kernel, which speeds up training on a CPU.

    By default it hands each large tensor back, and the next step has a page fault for every page.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_MAX, 0)
        mallopt(M_TRIM_THRESHOLD, -1)
