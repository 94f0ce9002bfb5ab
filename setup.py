"""Builds the C++ extensions and maps the folders that ship inside the package."""

import sys
from pathlib import Path

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import find_packages, setup


def extension(name: str, folder: str, *flags: str) -> Pybind11Extension:
    # No -march=native: one build has to run on every node of a cluster.
    return Pybind11Extension(
        name,
        sorted(map(str, Path(folder).glob("*.cpp"))),
        depends=sorted(map(str, Path("csrc").rglob("*.h"))),
        include_dirs=["csrc"],
        cxx_std=17,
        extra_compile_args=["-O3", "-Wall", *flags],
        extra_link_args=list(flags),
    )


# On Linux, OpenMP gives the kernels PyTorch's own threads.
THREADS = ["-fopenmp"] if sys.platform == "linux" else []

ParallelCompile().install()
setup(
    packages=[
        *find_packages(include=["megabpdec", "megabpdec.*"]),
        *find_packages("kernels"),
        "megabpdec.presets",
        "megabpdec.presets.studies",
        "megabpdec.presets.studies.arms",
        "megabpdec.launchers",
    ],
    package_dir={
        "megabpdec": "megabpdec",
        "megabpdec_kernels": "kernels/megabpdec_kernels",
        "megabpdec.presets": "configs",
        "megabpdec.launchers": "launchers",
    },
    package_data={"": ["*.yaml", "*.html", "*.sh", "*.pyi", "*.md", "py.typed"]},
    ext_modules=[
        # Fused multiply-adds would let masks depend on the CPU.
        extension("megabpdec._native", "csrc/data", "-ffp-contract=off"),
        extension("megabpdec_kernels._cpu", "csrc/cpu", "-ffp-contract=fast", *THREADS),
    ],
)
