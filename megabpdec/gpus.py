"""What NVIDIA publishes about its GPUs. Memory is what CUDA reports, rounded down."""

from typing import NamedTuple

# GB/s in one direction: half of what the data sheets quote.
NVLINK_5, NVLINK_4, NVLINK_3, PCIE_5, PCIE_4 = 900, 450, 300, 64, 32


class Gpu(NamedTuple):
    called: str  # how its name ends in `nvidia-smi`
    memory_gib: float
    tflops: float  # dense, in half precision with fp32 sums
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
    return next((gpu for gpu in GPUS.values() if device_name.endswith(f" {gpu.called}")), None)
