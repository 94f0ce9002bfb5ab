"""Rank placement: each process's rank, local rank, device and number of threads.

These follow from what all the processes see, and not from a launcher's variables, on which launchers disagree.
A process that was given a GPU never falls back to the CPU.
"""

import ctypes
import json
import math
import os
import warnings
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

from megabpdec.distributed.rendezvous import Rendezvous
from megabpdec.errors import UserError, one_line
from megabpdec.utils.launcher import launcher_environment
from megabpdec.utils.resources import fair_share, physical_cores

VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"
CHOSEN_GPUS = "MEGABPDEC_CHOSEN_GPUS"  # deepspeed.sh sets it if the user chose CUDA_VISIBLE_DEVICES
NO_GPUS = ("", "-1", "NoDevFiles")  # values that hide every GPU. The last is from older SLURM
DEVICE_FILES = Path("/dev")
OLDEST_DRIVER = {12: 525, 13: 580}  # by CUDA's major version


class RankResources(NamedTuple):
    """What one process has to work with."""

    node: str
    cores: list[int]
    gpus: list[str]  # by UUID, since SLURM can show each task another GPU as number 0
    is_first: bool = False  # it will be rank 0
    cuda_failure: str | None = None


class RankPlacement(NamedTuple):
    rank: int
    local_rank: int
    gpu: int  # an index into the GPUs that the process sees
    threads: int
    nodes: tuple[str, ...]  # the node of each rank


def find_placement(joined: Rendezvous) -> RankPlacement:
    """Every process publishes its resources in the rendezvous store, and works out its placement from all of them."""
    store, (task, world_size) = joined.store, joined.task
    try:
        gpus, cuda_failure = visible_gpus(), None
    except UserError as error:  # rank 0 reports it, for all
        gpus, cuda_failure = [], str(error)
    own = RankResources(joined.node, sorted(physical_cores()), gpus, joined.is_first, cuda_failure)
    store.set(f"resources/{task}", json.dumps(own))
    published = store.multi_get([f"resources/{other}" for other in range(world_size)])
    resources = [RankResources(*json.loads(value)) for value in published]
    problem = gpu_problem(resources)
    if problem:
        store.set(f"leaving/{task}", "")
        if not own.is_first:
            raise SystemExit(0)  # on a non-zero exit, the launcher might kill rank 0 before it has reported
        store.wait([f"leaving/{other}" for other in range(world_size)])
        raise UserError(problem)
    return place(resources, task)


def place(resources: list[RankResources], task: int) -> RankPlacement:
    """The placement of the launcher's task `task`. Ranks are numbered node by node, whatever the tasks' order."""
    nodes = list(dict.fromkeys(each.node for each in sorted(resources, key=lambda each: not each.is_first)))
    order = sorted(range(len(resources)), key=lambda index: nodes.index(resources[index].node))
    own = resources[task]
    earlier_on_node = [each for each in resources[:task] if each.node == own.node]
    return RankPlacement(
        rank=order.index(task),
        local_rank=len(earlier_on_node),
        gpu=sum(each.gpus == own.gpus for each in earlier_on_node),
        threads=fair_share(own.cores, [each.cores for each in resources if each.node == own.node]),
        nodes=tuple(resources[index].node for index in order),
    )


def gpu_problem(resources: list[RankResources]) -> str | None:
    """None if every rank has a GPU to itself, or no rank has one."""
    for each in resources:
        if each.cuda_failure:
            return f"On {each.node}: {each.cuda_failure}"
    for (node, gpus), ranks in Counter((each.node, tuple(each.gpus)) for each in resources).items():
        if not gpus and any(each.gpus for each in resources):
            return f"A rank on {node} sees no GPU, while others do. Give every rank one, or check that node."
        if 0 < len(gpus) < ranks:
            shared = "1 GPU" if len(gpus) == 1 else f"{len(gpus)} GPUs"
            return f"{ranks} ranks on {node} share {shared}. Start one rank for each GPU."
    return None


def check_tensor_groups(tensor: int, nodes: Sequence[str]) -> None:
    """Refuse a tensor-parallel group that spans nodes: it communicates in every layer, which is too slow there."""
    counts = Counter(nodes).values()
    uneven = [count for count in counts if count % tensor]
    if uneven:
        raise UserError(
            f"parallel.tensor={tensor} would split a tensor-parallel group between nodes, since a node has "
            f"{uneven[0]} {'rank' if uneven[0] == 1 else 'ranks'}. Start a multiple of {tensor} on each, "
            f"or set parallel.tensor={math.gcd(tensor, *counts)}."
        )


def device_type() -> str:
    """Either "cuda" or "cpu". Raises if this process was given a GPU, but CUDA doesn't start."""
    if torch.cuda.is_available():
        return "cuda"
    evidence = _evidence_of_gpu()
    if evidence:
        raise _cuda_failure(evidence)
    return "cpu"


def visible_gpus() -> list[str]:
    """The UUIDs of the GPUs that this process sees. This starts CUDA."""
    if _is_under_deepspeed() and _visible_to_launcher() in NO_GPUS:  # the user asked for the CPU
        os.environ[VISIBLE_DEVICES] = ""
    if device_type() == "cpu":
        return []
    try:
        return [str(torch.cuda.get_device_properties(index).uuid) for index in range(torch.cuda.device_count())]
    except RuntimeError:  # PyTorch may have counted them through NVML, which works where CUDA doesn't
        raise _cuda_failure("PyTorch counts one") from None


def _evidence_of_gpu() -> str | None:
    """What shows that this process is meant to use a GPU, if anything does."""
    chosen = os.environ.get(VISIBLE_DEVICES)
    if chosen in NO_GPUS:
        return None
    count = os.environ.get("SLURM_GPUS_ON_NODE", "0")  # SLURM's other GPU variables may be left from an earlier job
    if count != "0":
        return f"SLURM_GPUS_ON_NODE={count}"
    if chosen and (not _is_under_deepspeed() or os.environ.get(CHOSEN_GPUS) or _visible_to_launcher()):
        return f"{VISIBLE_DEVICES}={chosen}"
    if "SLURM_JOB_ID" in os.environ:  # the node's GPUs are for other jobs
        return None
    exposed = os.environ.get("NVIDIA_VISIBLE_DEVICES", "")
    if exposed not in ("", "none", "void"):
        return f"NVIDIA_VISIBLE_DEVICES={exposed}"
    return next((f"there is {path}" for path in sorted(DEVICE_FILES.glob("nvidia[0-9]*"))), None)


def _is_under_deepspeed() -> bool:
    """DeepSpeed's launcher overwrites CUDA_VISIBLE_DEVICES with the local ranks, even on a machine without a GPU."""
    return "CROSS_RANK" in os.environ and "LOCAL_SIZE" in os.environ


def _visible_to_launcher() -> str | None:
    return (launcher_environment() or {}).get(VISIBLE_DEVICES)


def _cuda_failure(evidence: str) -> UserError:
    return UserError(
        f"This job has a GPU ({evidence}), but CUDA doesn't start. {_why_cuda_fails()} "
        f"To use the CPU instead, set {VISIBLE_DEVICES} to the empty string."
    )


def _why_cuda_fails() -> str:
    torch_name = f"PyTorch {torch.__version__}"
    if not torch.version.cuda:
        return f"{torch_name} is a build without CUDA: install a CUDA build."
    message = "no GPU is available"
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.init()
    except Exception as error:
        message = one_line(error).rstrip(".")
    try:
        supported = _driver_cuda()
    except OSError as error:
        return (
            f"NVIDIA's driver can't be loaded ({error}). In a container, add Apptainer's --nv or Docker's --gpus all; "
            f"otherwise install the driver. PyTorch says: {message}."
        )
    major = int(torch.version.cuda.partition(".")[0])
    if supported and supported[0] < major:
        needed = f"driver {OLDEST_DRIVER[major]} or later" if major in OLDEST_DRIVER else "a newer driver"
        return (
            f"The driver is too old: it supports CUDA {supported[0]}.{supported[1]}, and {torch_name} is built for "
            f"{torch.version.cuda}. Install {needed}, or a PyTorch for CUDA {supported[0]}. PyTorch says: {message}."
        )
    return f"Check nvidia-smi, and that {VISIBLE_DEVICES} names GPUs that it lists. PyTorch says: {message}."


def _driver_cuda() -> tuple[int, int] | None:
    """The newest CUDA version that the driver supports."""
    driver, version = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    with suppress(AttributeError):
        driver.cuDriverGetVersion(ctypes.byref(version))
    return (version.value // 1000, version.value % 1000 // 10) if version.value else None
