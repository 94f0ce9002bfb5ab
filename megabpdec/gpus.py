"""What NVIDIA publishes about its GPUs."""

from typing import NamedTuple


class Gpu(NamedTuple):
    called: str  # how its name ends in `nvidia-smi`
    memory_gib: float
    tflops: float  # dense, in half precision with fp32 sums


GPUS = {
    "b200": Gpu("B200", 178, 2250),
    "h200": Gpu("H200", 139, 989),
    "h100": Gpu("H100 80GB HBM3", 79, 989),
    "h100-pcie": Gpu("H100 PCIe", 79, 756),
    "a100": Gpu("A100-SXM4-80GB", 79, 312),
    "a100-40": Gpu("A100-SXM4-40GB", 39, 312),
    "l40s": Gpu("L40S", 44, 362),
    "rtx4090": Gpu("RTX 4090", 23, 165),
}


def find_gpu(device_name: str) -> Gpu | None:
    return next((gpu for gpu in GPUS.values() if device_name.endswith(f" {gpu.called}")), None)
