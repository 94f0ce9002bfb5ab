"""How many cores are this process's to use, when other ranks run beside it."""

import math
import os
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from fractions import Fraction
from pathlib import Path

from megabpdec.cgroups import core_limits

SYS = Path("/sys")


def available_cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def physical_cores() -> set[int]:
    """One number for each available core's hardware threads, which gain nothing in a matrix product."""

    def first_sibling(core: int) -> int:
        with suppress(OSError):
            siblings = (SYS / f"devices/system/cpu/cpu{core}/topology/thread_siblings_list").read_text()
            return int(siblings.replace("-", ",").partition(",")[0])
        return core

    return set(map(first_sibling, available_cores()))


def fair_share(mine: Collection[int], on_this_node: Sequence[Collection[int]]) -> int:
    """Each core is divided among the ranks that may run on it, so any binding works, and so does none."""
    claims = Counter(core for cores in on_this_node for core in cores)
    share = sum(Fraction(1, claims[core]) for core in mine)
    return max(1, int(min(share, _allowance() / len(on_this_node))))


def _allowance() -> float:
    """SLURM and containers can grant fewer cores than they let a process see."""
    return min([float(os.environ.get("SLURM_CPUS_ON_NODE", math.inf)) or math.inf, *core_limits()])
