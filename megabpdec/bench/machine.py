"""The hardware and the versions that a result was got with."""

import platform
import re
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from megabpdec import __version__
from megabpdec.utils.resources import available_cores

PACKAGES = ("torch", "triton", "deepspeed", "transformers")
CPU_FEATURES = ("avx2", "fma", "avx512f", "avx512_bf16", "amx_bf16", "asimd", "sve", "bf16")


def version_of(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def describe_machine() -> dict[str, Any]:
    cpu = path.read_text() if (path := Path("/proc/cpuinfo")).exists() else ""
    name = re.search(r"model name\s*: (.+)", cpu)
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0  # NVML counts GPUs that CUDA can't start
    gpus = map(torch.cuda.get_device_properties, range(count))
    return {
        "cpu": name[1] if name else platform.machine(),
        "cpu_features": [feature for feature in CPU_FEATURES if re.search(rf"\s{feature}\s", cpu)],
        "cores": len(available_cores()),
        "threads": torch.get_num_threads(),
        "gpus": [f"{gpu.name} (sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB)" for gpu in gpus],
        "cuda": torch.version.cuda,
        "python": platform.python_version(),
        "megabpdec": __version__,
        **{package: version_of(package) for package in PACKAGES},
    }
