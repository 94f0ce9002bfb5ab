"""Whether this process computes on a GPU. One that was granted a GPU never falls back to the CPU.

Each rank's number, GPU and threads, worked out from what all ranks see and not from a launcher's variables.
"""

import ctypes
import json
import os
import warnings
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

from megabpdec.distributed.rendezvous import Rendezvous
from megabpdec.errors import UserError
from megabpdec.utils.launcher import launcher_environment
from megabpdec.utils.resources import fair_share, physical_cores

VISIBLE = "CUDA_VISIBLE_DEVICES"
CHOSEN_GPUS = "MEGABPDEC_CHOSEN_GPUS"  # by which deepspeed.sh tells that the value is the user's
HIDES_ALL = ("", "-1", "NoDevFiles")  # the last is from older SLURM, for a job without GPUs
DEVICE_FILES = Path("/dev")
OLDEST_DRIVER = {12: 525, 13: 580}  # by CUDA's major version


def device_type() -> str:
    if torch.cuda.is_available():
        return "cuda"
    if grant := gpu_grant():
        raise _cuda_failure(grant)
    return "cpu"


def visible_gpus() -> list[str]:
    """Their UUIDs. This starts CUDA."""
    _keep_gpus_hidden()
    if device_type() == "cpu":
        return []
    try:
        return [str(torch.cuda.get_device_properties(index).uuid) for index in range(torch.cuda.device_count())]
    except RuntimeError:  # PyTorch may have counted them through NVML, which works where CUDA doesn't
        raise _cuda_failure("PyTorch counts one") from None


def gpu_grant() -> str | None:
    """What shows that this process is meant to use a GPU."""
    chosen = os.environ.get(VISIBLE)
    if chosen in HIDES_ALL:
        return None
    if (count := os.environ.get("SLURM_GPUS_ON_NODE", "0")) != "0":  # sbatch passes SLURM's other ones on, stale
        return f"SLURM_GPUS_ON_NODE={count}"
    if chosen and (not _is_under_deepspeed() or os.environ.get(CHOSEN_GPUS) or _launchers_choice()):
        return f"{VISIBLE}={chosen}"
    if "SLURM_JOB_ID" in os.environ:  # the node's GPUs are for other jobs
        return None
    if (exposed := os.environ.get("NVIDIA_VISIBLE_DEVICES", "")) not in ("", "none", "void"):
        return f"NVIDIA_VISIBLE_DEVICES={exposed}"
    return next((f"there is {path}" for path in sorted(DEVICE_FILES.glob("nvidia[0-9]*"))), None)


def _is_under_deepspeed() -> bool:
    """Its launcher overwrites CUDA_VISIBLE_DEVICES with the ranks' numbers, even on a machine without a GPU."""
    return "CROSS_RANK" in os.environ and "LOCAL_SIZE" in os.environ


def _launchers_choice() -> str | None:
    return (launcher_environment() or {}).get(VISIBLE)


def _keep_gpus_hidden() -> None:
    if _is_under_deepspeed() and _launchers_choice() in HIDES_ALL:
        os.environ[VISIBLE] = ""


def _cuda_failure(grant: str) -> UserError:
    return UserError(
        f"This job has a GPU ({grant}), but CUDA doesn't start. {_cause()} "
        f"To use the CPU instead, set {VISIBLE} to the empty string."
    )


def _cause() -> str:
    torch_name = f"PyTorch {torch.__version__}"
    if not torch.version.cuda:
        return f"{torch_name} is a build without CUDA: install a CUDA build."
    said = _init_error()
    try:
        supported = _driver_cuda()
    except OSError as error:
        return (
            f"NVIDIA's driver can't be loaded ({error}). In a container, add Apptainer's --nv or Docker's --gpus all; "
            f"otherwise install the driver. PyTorch says: {said}."
        )
    major = int(torch.version.cuda.partition(".")[0])
    if supported and supported[0] < major:
        needed = f"driver {OLDEST_DRIVER[major]} or later" if major in OLDEST_DRIVER else "a newer driver"
        return (
            f"The driver is too old: it supports CUDA {supported[0]}.{supported[1]}, and {torch_name} is built for "
            f"{torch.version.cuda}. Install {needed}, or a PyTorch for CUDA {supported[0]}. PyTorch says: {said}."
        )
    return f"Check nvidia-smi, and that {VISIBLE} names GPUs that it lists. PyTorch says: {said}."


def _init_error() -> str:
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.init()
    except Exception as error:
        return " ".join(str(error).split()).rstrip(".")
    return "no GPU is available"


def _driver_cuda() -> tuple[int, int] | None:
    """The newest CUDA that the driver supports."""
    driver, version = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    with suppress(AttributeError):
        driver.cuDriverGetVersion(ctypes.byref(version))
    return (version.value // 1000, version.value % 1000 // 10) if version.value else None


class RankResources(NamedTuple):
    """What one process has to work with."""

    node: str
    cores: list[int]
    gpus: list[str]  # by UUID, since SLURM can show each task another GPU as number 0
    is_first: bool = False
    cuda_failure: str | None = None


class RankPlacement(NamedTuple):
    rank: int
    local_rank: int
    gpu: int  # among those that it sees
    threads: int
    nodes: tuple[str, ...]  # of each rank


def find_place(meeting: Rendezvous) -> RankPlacement:
    store, (task, size) = meeting.store, meeting.task
    try:
        gpus, cuda_failure = visible_gpus(), None
    except UserError as error:  # the first rank reports it, for all
        gpus, cuda_failure = [], str(error)
    mine = RankResources(meeting.node, sorted(physical_cores()), gpus, meeting.is_first, cuda_failure)
    store.set(f"seat/{task}", json.dumps(mine))
    seats = [RankResources(*json.loads(value)) for value in store.multi_get([f"seat/{other}" for other in range(size)])]
    if problem := gpu_problem(seats):
        store.set(f"leaving/{task}", "")
        if not mine.is_first:
            raise SystemExit(0)  # after a failure, the launcher might kill the first rank before it has reported
        store.wait([f"leaving/{other}" for other in range(size)])
        raise UserError(problem)
    return place(seats, task)


def place(seats: list[RankResources], task: int) -> RankPlacement:
    """Ranks are numbered node by node, however the launcher dealt its tasks."""
    nodes = list(dict.fromkeys(seat.node for seat in sorted(seats, key=lambda seat: not seat.is_first)))
    order = sorted(range(len(seats)), key=lambda index: nodes.index(seats[index].node))
    mine = seats[task]
    earlier = [seat for seat in seats[:task] if seat.node == mine.node]
    return RankPlacement(
        rank=order.index(task),
        local_rank=len(earlier),
        gpu=sum(seat.gpus == mine.gpus for seat in earlier),
        threads=fair_share(mine.cores, [seat.cores for seat in seats if seat.node == mine.node]),
        nodes=tuple(seats[index].node for index in order),
    )


def gpu_problem(seats: list[RankResources]) -> str | None:
    if failed := next((seat for seat in seats if seat.cuda_failure), None):
        return f"On {failed.node}: {failed.cuda_failure}"
    for (node, gpus), ranks in Counter((seat.node, tuple(seat.gpus)) for seat in seats).items():
        if not gpus and any(seat.gpus for seat in seats):
            return f"A rank on {node} sees no GPU, while others do. Give every rank one, or check that node."
        if 0 < len(gpus) < ranks:
            return f"{ranks} ranks on {node} share {len(gpus)} GPU{'s' * (len(gpus) > 1)}. Start one rank for each GPU."
    return None


def check_tensor_groups(tensor: int, nodes: Sequence[str]) -> None:
    """Tensor neighbours exchange activations in every layer, which is too slow between nodes."""
    counts = Counter(nodes).values()
    if uneven := [count for count in counts if count % tensor]:
        fits = max(size for size in range(1, tensor) if all(count % size == 0 for count in [*counts, tensor]))
        raise UserError(
            f"parallel.tensor={tensor} would split a tensor-parallel group between nodes, since a node has "
            f"{uneven[0]} rank{'s' * (uneven[0] > 1)}. Start a multiple of {tensor} on each, "
            f"or set parallel.tensor={fits}."
        )
