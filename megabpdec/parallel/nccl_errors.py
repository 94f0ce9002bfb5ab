"""NCCL's errors that read like a full memory or a full disk, and are neither."""

import errno
import os
import re
import resource
import shutil
from contextlib import suppress

MIB = 1 << 20
REGISTERS_MEMORY = re.compile(r"\bibv_|NET/(IB|OFI)")  # InfiniBand, RoCE and EFA pin their buffers


def nccl_cause(text: str) -> str | None:
    """The cause and the remedy, given an error's text."""
    if "nccl" not in text.lower():
        return None
    if os.strerror(errno.ENOMEM) in text and REGISTERS_MEMORY.search(text):
        return _locked_memory()
    if "creating shared memory segment" in text or ("/dev/shm" in text and os.strerror(errno.ENOSPC) in text):
        return _shared_memory()
    return None


def _locked_memory() -> str:
    what = "NCCL couldn't lock memory for the network card"
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if limit == resource.RLIM_INFINITY:
        return f"{what}, though `ulimit -l` is unlimited. Check the card's driver, and the job's memory limit."
    return (
        f"{what}: `ulimit -l` is {limit // 1024} KiB here. Make it unlimited on every node: in limits.conf, "
        "by LimitMEMLOCK=infinity for slurmd, or by Docker's --ulimit memlock=-1."
    )


def _shared_memory() -> str:
    size = ""
    with suppress(OSError):
        usage = shutil.disk_usage("/dev/shm")
        size = f", which has {usage.free // MIB} MiB free of {usage.total // MIB}"
    return (
        f"NCCL couldn't get shared memory in /dev/shm{size}. Enlarge it, as with Docker's --shm-size=8g or "
        "--ipc=host, or remove what old jobs left there."
    )
