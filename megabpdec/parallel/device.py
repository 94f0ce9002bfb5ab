"""Whether this process computes on a GPU. One that was granted a GPU never falls back to the CPU."""

import ctypes
import os
import warnings
from contextlib import suppress
from pathlib import Path

import torch

from megabpdec.discovery import launcher_environment
from megabpdec.errors import UserError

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
