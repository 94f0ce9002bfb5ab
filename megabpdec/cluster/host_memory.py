"""The main memory that a job asks for. Left to itself, SLURM often grants only a gigabyte or so for each core."""

import math

from megabpdec.cluster.request import Request
from megabpdec.model.weights import parameter_count
from megabpdec.parallel.memory import footprint, stages_of
from megabpdec.parallel.room import CPU_MARGIN, GIB, needed
from megabpdec.training.run import Run

# For each rank: the libraries and the data's pages, and with a GPU also CUDA, NCCL and the compiler.
CPU_BASE_GIB, GPU_BASE_GIB = 2, 12
AUTO_ROWS = 8  # on a CPU, train.micro_batch=auto then takes what fits in the grant
BYTES_TO_LOAD, BYTES_TO_FINETUNE = 8, 48  # a parameter: two fp32 copies; Adam's state and the activations too


def training_gib(run: Run, request: Request) -> int:
    """For each node."""
    config, on_gpu = run.config, request.gpus_per_node is not None
    stages = stages_of(config, run.architecture, request.nodes * request.ranks_per_node, "fp32", on_gpu)
    if on_gpu:
        held = max(footprint(stage, 1).host for stage in stages)
    else:
        requested = config.train.micro_batch_on(gpu=False)
        rows = AUTO_ROWS if requested == "auto" else requested
        held = needed(stages, min(rows, math.ceil(config.train.global_batch / stages[0].data_ranks)))
    tensors = held / (1 - CPU_MARGIN) + BYTES_TO_LOAD * parameter_count(run.architecture)
    return math.ceil(request.ranks_per_node * ((GPU_BASE_GIB if on_gpu else CPU_BASE_GIB) + tensors / GIB))


def scoring_gib(run: Run) -> int:
    return math.ceil(GPU_BASE_GIB + BYTES_TO_FINETUNE * parameter_count(run.architecture) / GIB)
