"""Builds the stand-in as one library, linked under the name of each NVIDIA library that PyTorch loads.

python tests/cuda/build.py FOLDER, where FOLDER/site holds the CUDA wheel of torch, and FOLDER/headers CUDA's headers.
"""

import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = Path(__file__).resolve().with_name("library")
NVIDIA_FUNCTION = re.compile(r"__cuda|cu(da)?[A-Z]|cu(blas|dnn|fft|pti|rand|solver|sparse)|nccl|nv(ml|rtc|shmem)")
OPENED_BY_NAME = {"libcuda.so", "libcuda.so.1", "libnvidia-ml.so.1"}


def run(*command):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def symbols(*arguments):
    return {line.split("@")[0] for line in run("nm", "--just-symbols", *arguments).split()}


def build(folder, scratch):
    torch, headers = folder / "site/torch", folder / "headers/nvidia/cu13/include"
    libraries = list(torch.glob("lib/*.so"))
    compiler = ["g++", "-std=c++17", "-O1", "-Wall", "-fPIC", "-fvisibility=hidden"]
    compiler += ["-isystem", headers, "-isystem", torch / "include"]

    def compile_one(source):
        run(*compiler, "-c", source, "-o", output := scratch / f"{source.stem}.o")
        return output

    with ThreadPoolExecutor(2) as pool:
        objects = list(pool.map(compile_one, SOURCES.glob("*.cpp")))

    # The loader wants every function that PyTorch links to. Triton and PyTorch look the driver's up by name.
    wanted = set(filter(NVIDIA_FUNCTION.match, symbols("--dynamic", "--undefined-only", *libraries)))
    wanted |= set(re.findall(r"CUresult\s+(cu\w+)\(", run(*compiler, "-E", "-x", "c++", headers / "cuda.h")))
    lacking = sorted(wanted - symbols("--defined-only", *objects))
    lines = ['#include "standin.h"', "EXPORT void standin_lacks(const char*);"]
    lines += [f'EXPORT void {name}() {{ standin_lacks("{name}"); }}' for name in lacking]
    (scratch / "lacking.cpp").write_text("\n".join(lines))

    # NVIDIA versions its symbols by their library's name. Those versions must exist, but may be empty.
    names = set(re.findall(r"NEEDED\s+(lib(?:cu|nccl|nv)\S+)", run("objdump", "--private-headers", *libraries)))
    (scratch / "versions").write_text("".join(f"{name} {{}};\n" for name in [*sorted(names), "NVSHMEM"]))
    linker = f"-Wl,--version-script={scratch}/versions,-Bsymbolic,-soname,libcuda.so.1"
    run(*compiler, "-shared", f"-I{SOURCES}", scratch / "lacking.cpp", *objects, linker, "-o", scratch / "built.so")

    (folder / "lib").mkdir(exist_ok=True)
    for name in names | OPENED_BY_NAME:
        if not (link := folder / "lib" / name).is_symlink():
            link.symlink_to("standin.so")
    (scratch / "built.so").replace(folder / "lib/standin.so")  # never in place: a process may have it loaded


if __name__ == "__main__":
    folder = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        build(folder, Path(scratch))
