#!/bin/sh
# Runs a command on the oldest torch that we accept, over the stand-in CUDA that `make install-cuda` builds:
#     tests/cuda/with_cuda.sh pytest tests/cuda
# With CUDA_VISIBLE_DEVICES set to nothing, it is that torch on the CPU.
set -eu
root=$(cd "$(dirname "$0")/../.." && pwd)
folder=$root/.cuda
if [ ! -e "$folder/lib/standin.so" ]; then
    echo "error: The stand-in CUDA is not built. Run: make install-cuda" >&2
    exit 1
fi

export PATH="$root/.venv/bin:$PATH"
export PYTHONPATH="$folder/site${PYTHONPATH:+:$PYTHONPATH}"
export LD_LIBRARY_PATH="$folder/lib" TRITON_LIBCUDA_PATH="$folder/lib"
export PYTORCH_NVML_BASED_CUDA_CHECK=1 # so that ranks can be forked from a process that has imported everything
# Nothing that was built or timed on the stand-in may reach the caches that a real GPU reads.
export XDG_CACHE_HOME="$folder/cache" TRITON_CACHE_DIR="$folder/cache/triton"
export TORCHINDUCTOR_CACHE_DIR="$folder/cache/inductor" USE_PYTORCH_KERNEL_CACHE=0
export TORCHINDUCTOR_COMPILE_THREADS=1 # a pool of compilers for each rank would import torch again
unset PYTHONDONTWRITEBYTECODE
exec "$@"
