"""`megabpdec doctor`: checks the installation, the GPUs, the kernels and the collectives.

Each check imports what it tests, so that a broken installation is reported as a failed check.
"""

import os
import shutil
import socket
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from megabpdec.bench.results import (
    FAILED,
    PACKAGES,
    Row,
    Skip,
    Worker,
    add_results,
    describe_machine,
    error_row,
    new_report,
    package_version,
    require,
    run_checks,
)
from megabpdec.distributed.collectives import all_gather, all_reduce, reduce_scatter
from megabpdec.distributed.context import DistContext, init_distributed
from megabpdec.distributed.parallel_dims import ParallelGroup
from megabpdec.distributed.placement import VISIBLE_DEVICES, visible_gpus
from megabpdec.errors import UserError

EXTENSIONS = ("megabpdec._native", "megabpdec_kernels._cpu")
OPTIONAL_PACKAGES = ("mpi4py", "pyarrow", "apex")
DROPOUT = 0.1
MATMUL_SIZE = 1024
ELEMENTS_PER_RANK = 1 << 14
RANK_TIMEOUT_SECONDS = 120


def run_doctor(output: Path | None, only_this_node: bool = False) -> dict[str, Any] | None:
    """Every rank checks itself. Returns the report on rank 0, and None on the others."""
    if only_this_node:
        ranks = [run_checks({"installation": _check_installation, "GPUs": check_gpus})]
    else:
        try:
            with init_distributed() as dist_ctx:
                ranks = dist_ctx.all_gather_object(_check_rank(dist_ctx))
            if not dist_ctx.is_main:
                return None
        except UserError as error:
            ranks = [[{"check": "start-up", **error_row(error)}]]
    extras = {package: package_version(package) for package in OPTIONAL_PACKAGES}
    compiler = shutil.which(os.environ.get("CC", "cc"))  # Triton and torch.compile need one
    report = new_report("doctor", machine=describe_machine() | extras | {"compiler": compiler, "ranks": len(ranks)})
    rows = ranks[0]
    for rank, results in enumerate(ranks[1:], 1):
        rows += [row | {"check": f"{row['check']} on rank {rank}"} for row in results if row["status"] == FAILED]
    add_results(report, "checks", rows, output)
    return report


def _check_rank(dist_ctx: DistContext) -> list[Row]:
    checks: dict[str, Callable[[], Row]] = {"installation": _check_installation, "masker": _check_masking}
    for kernel in ("C++", "PyTorch", "Triton"):
        checks[f"attention in {kernel}"] = partial(_check_attention, kernel, dist_ctx.device)
    checks["products and norms in C++"] = _check_cpu_layers
    checks["dropout"] = partial(_check_dropout, dist_ctx.device)
    checks["collectives"] = partial(check_collectives, dist_ctx) if dist_ctx.world_size > 1 else _check_new_ranks
    return run_checks(checks)


def _check_installation() -> Row:
    missing = [package for package in PACKAGES if package != "triton" and not package_version(package)]
    require(not missing, f"{' and '.join(missing)} must be installed")
    return {"detail": ", ".join(Path(str(import_module(name).__file__)).name for name in EXTENSIONS)}


def _check_masking() -> Row:
    from megabpdec.bench.workload import Workload, build_batch
    from megabpdec.objectives.batch import NO_LABEL
    from megabpdec.objectives.preview import unpack_sequences

    with tempfile.TemporaryDirectory() as folder:
        run, samples = Workload("bpdec-base", [], Path(folder), DistContext()).run(), range(32)
        token_ids, sequences = run.train_data.read(np.array(samples)).ids, unpack_sequences(build_batch(run, samples))
        require(sequences == unpack_sequences(build_batch(run, samples)), "the masks are not reproducible")
    inputs, labels, visible = (np.array([one[key] for one in sequences]) for key in ("input_ids", "labels", "visible"))
    is_target, is_ordinary = labels != NO_LABEL, ~np.isin(token_ids, list(run.tokenizer.special_ids))
    require(np.array_equal(np.where(is_target, labels, inputs), token_ids), "inputs and labels lose the text")
    require(bool(is_ordinary[is_target].all()), "a special token is a target")
    require(np.array_equal(visible[:, 0], ~is_target), "the encoder doesn't see exactly the tokens that aren't targets")
    rate = is_target[is_ordinary].mean()
    require(abs(rate - run.config.objective.rate) < 0.005, f"{rate:.1%} of the tokens are targets")
    return {"detail": f"{rate:.1%} of {is_ordinary.sum():,} tokens are hidden targets"}


def _check_attention(kernel: str, device: torch.device) -> Row:
    from megabpdec.engine.hardware import choose_precision
    from megabpdec.model.layers import DTYPES
    from megabpdec_kernels.attention.check import TABLES, check_attention
    from megabpdec_kernels.attention.cpu_attention import cpu_attention
    from megabpdec_kernels.attention.torch_attention import torch_attention
    from megabpdec_kernels.instruction_sets import INSTRUCTION_SETS

    dtype = DTYPES[choose_precision("auto", device) if device.type == "cuda" else "fp32"]
    builds: dict[str, tuple[Any, torch.dtype]] = {str(device): (torch_attention, dtype)}
    if kernel == "C++":
        builds = {name: (partial(cpu_attention, kernel=name), dtype) for name, dtype in INSTRUCTION_SETS.items()}
        device = torch.device("cpu")
    elif kernel == "Triton":
        if device.type == "cpu" and os.environ.get("TRITON_INTERPRET") != "1":
            raise Skip("there is no GPU")
        builds = {str(device): (import_module("megabpdec_kernels.attention.triton_attention").triton_attention, dtype)}
    # The reference's time for relative terms grows with the head size.
    variants = [(64, 0, ()), (64, DROPOUT, ()), (16, DROPOUT, tuple(TABLES))]
    errors = {
        name: max(check_attention(build, size, dtype, device, rate, True, terms) for size, rate, terms in variants)
        for name, (build, dtype) in builds.items()
    }
    return {"detail": "from the reference: " + ", ".join(f"{error:.0e} ({name})" for name, error in errors.items())}


def _check_cpu_layers() -> Row:
    from megabpdec_kernels.cpu_check import check_cpu_layers

    types = {"fp32": torch.float32, "bf16": torch.bfloat16}
    checked = [f"{layer} in {name}" for name, dtype in types.items() for layer in check_cpu_layers(dtype)]
    if not checked:
        raise Skip("this CPU uses PyTorch's operators")
    return {"detail": f"as the reference: {', '.join(checked)}"}


def _check_dropout(device: torch.device) -> Row:
    from megabpdec.model.layers import Dropout, DropoutSite
    from megabpdec_kernels.dropout import DropoutSeeds, reference_dropout

    generator = torch.Generator().manual_seed(0)
    seeds = torch.randint(-(2**31), 2**31, (513,), generator=generator).int() | 1
    values, layer = torch.randn(513, 771, generator=generator), Dropout(DropoutSite("doctor", DROPOUT, 0), 771)
    expected = reference_dropout(values, DropoutSeeds(DROPOUT, seeds, layer.site_seeds))
    inputs = values.to(device).requires_grad_()
    dropped = layer.to(device)(inputs, seeds.to(device))
    for result in (dropped, *torch.autograd.grad(dropped, inputs, inputs)):
        require(torch.allclose(result.cpu(), expected), "it differs from the reference")
    share = (dropped == 0).double().mean().item()
    require(abs(share - DROPOUT) < 0.005, f"it drops {share:.1%} of the values at a rate of {DROPOUT}")
    return {"detail": f"as the reference, forward and backward; {share:.1%} dropped"}


def check_gpus() -> Row:
    """Checks that CUDA finds every GPU that was granted, and that each computes. A SLURM job runs it on each node."""
    count = len(visible_gpus())
    if not count:
        raise Skip("there is no GPU")
    named = os.environ.get(VISIBLE_DEVICES, "")  # CUDA silently ignores a missing GPU, and all that are named after it
    require(count >= len(named.split(",")), f"{VISIBLE_DEVICES} is {named}, but CUDA finds only {count}")
    for index in range(count):
        check_matmul(torch.device("cuda", index))
    return {"detail": f"{count} multiply matrices exactly"}


def check_matmul(device: torch.device) -> None:
    """Multiplies matrices of small integers, whose result is exact in any precision and order of summation."""
    values = torch.randint(-1, 2, (MATMUL_SIZE, MATMUL_SIZE), generator=torch.Generator().manual_seed(0)).float()
    on_device = values.to(device)
    require(torch.equal((on_device @ on_device).cpu(), values @ values), f"{device} multiplies matrices wrongly")


def check_collectives(dist_ctx: DistContext) -> Row:
    """Runs all the collectives before it checks any, so that a failing rank leaves no other waiting."""
    size, rank = dist_ctx.world_size, dist_ctx.rank

    def values_of(other: int) -> torch.Tensor:
        return (torch.arange(size * ELEMENTS_PER_RANK, device=dist_ctx.device) * (other + 1) % 251).float()

    local, world = values_of(rank), ParallelGroup(rank, list(range(size)), None)
    total = sum(map(values_of, range(1, size)), values_of(0))
    from_last, from_previous = local.clone(), local.clone()
    dist.broadcast(from_last, size - 1)
    if size > 1:
        send = dist.P2POp(dist.isend, local, (rank + 1) % size)
        for request in dist.batch_isend_irecv([send, dist.P2POp(dist.irecv, from_previous, (rank - 1) % size)]):
            request.wait()
    shards = [values_of(other)[:ELEMENTS_PER_RANK] for other in range(size)]
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # newer PyTorch renames two of them
        results = {
            "all-reduce": (all_reduce(local, world), total),
            "all-gather": (all_gather(shards[rank], world), torch.cat(shards)),
            "reduce-scatter": (reduce_scatter(local, world), total.chunk(size)[rank]),
            "broadcast": (from_last, values_of(size - 1)),
        }
    if size > 1:
        results["send"] = from_previous, values_of((rank - 1) % size)
    wrong = [name for name, (actual, expected) in results.items() if not torch.equal(actual, expected)]
    require(not wrong, f"{' and '.join(wrong)} gave wrong values")
    return {"detail": f"{', '.join(results)}; {dist.get_backend()}, ranks: {size}"}


def _check_new_ranks() -> Row:
    """Checks the collectives on new ranks: one for each GPU, or two on a CPU."""
    size = torch.cuda.device_count() or 2
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        rendezvous = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": str(size)}
    rendezvous["TORCHELASTIC_USE_AGENT_STORE"] = "False"  # under torchrun, they would look for its store at our port
    with ExitStack() as closing:
        places = [{"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(size)]
        ranks = [closing.enter_context(Worker(_check_as_rank, env=rendezvous | place)) for place in places]
        rows = [rank.receive(RANK_TIMEOUT_SECONDS) for rank in ranks]
    return rows[0]


def _check_as_rank() -> Iterator[Row]:
    with init_distributed() as dist_ctx:
        row = check_collectives(dist_ctx)
        dist_ctx.barrier()
    yield row
