"""Whether this machine's GPUs are all there, and compute. A SLURM job asks each of its nodes before it trains.

Checking the collectives that training uses, on the ranks at hand or on new ones.

The `doctor` job. Checks import what they test, so that a broken installation is a finding.
"""

import os
import shutil
import socket
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from megabpdec.bench.apart import Apart
from megabpdec.bench.machine import PACKAGES, describe_machine, version_of
from megabpdec.bench.results import FAILED, Row, Skip, add_results, attempt, failure, new_report, require
from megabpdec.distributed.collectives import all_gather, all_reduce, reduce_scatter
from megabpdec.distributed.context import DistContext, init_distributed
from megabpdec.distributed.parallel_dims import ParallelGroup
from megabpdec.distributed.placement import VISIBLE, visible_gpus
from megabpdec.errors import UserError

SIDE = 1024


def check_gpus() -> Row:
    if not (count := len(visible_gpus())):
        raise Skip("there is no GPU")
    named = os.environ.get(VISIBLE, "")  # by SLURM. CUDA passes over the first that is missing, and all after it
    require(count >= len(named.split(",")), f"{VISIBLE} is {named}, but CUDA finds only {count}")
    for index in range(count):
        check_product(torch.device("cuda", index))
    return {"detail": f"{count} multiply matrices exactly"}


def check_product(device: torch.device) -> None:
    """Small integers, so that every precision and every order of summing gives the same."""
    values = torch.randint(-1, 2, (SIDE, SIDE), generator=torch.Generator().manual_seed(0)).float()
    on_device = values.to(device)
    require(torch.equal((on_device @ on_device).cpu(), values @ values), f"{device} multiplies matrices wrongly")


SHARE = 1 << 14  # values for each rank
PATIENCE = 120  # seconds


def check_collectives(dist_ctx: DistContext) -> Row:
    """All of them run before any is judged, so that no rank leaves the others waiting."""
    size, rank = dist_ctx.world_size, dist_ctx.rank

    def values_of(other: int) -> torch.Tensor:
        return (torch.arange(size * SHARE, device=dist_ctx.device) * (other + 1) % 251).float()

    mine, everyone = values_of(rank), ParallelGroup(rank, list(range(size)), None)
    total = sum(map(values_of, range(1, size)), values_of(0))
    from_last, from_previous = mine.clone(), mine.clone()
    dist.broadcast(from_last, size - 1)
    if size > 1:
        ring = [
            dist.P2POp(dist.isend, mine, (rank + 1) % size),
            dist.P2POp(dist.irecv, from_previous, (rank - 1) % size),
        ]
        for request in dist.batch_isend_irecv(ring):
            request.wait()
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # newer PyTorch renames two of them
        results = {
            "all-reduce": (all_reduce(mine, everyone), total),
            "all-gather": (all_gather(mine[:SHARE], everyone), torch.cat([values_of(r)[:SHARE] for r in range(size)])),
            "reduce-scatter": (reduce_scatter(mine, everyone), total.chunk(size)[rank]),
            "broadcast": (from_last, values_of(size - 1)),
            **({"send": (from_previous, values_of((rank - 1) % size))} if size > 1 else {}),
        }
    wrong = [name for name, (actual, expected) in results.items() if not torch.equal(actual, expected)]
    require(not wrong, f"{' and '.join(wrong)} gave wrong values")
    return {"detail": f"{', '.join(results)}; {dist.get_backend()}, ranks: {size}"}


def check_on_new_ranks() -> Row:
    """One for each GPU, or two on a CPU."""
    size = torch.cuda.device_count() or 2
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": str(size)}
    meeting["TORCHELASTIC_USE_AGENT_STORE"] = "False"  # under torchrun, they would look for its store at our port
    with ExitStack() as closing:
        places = [{"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(size)]
        ranks = [closing.enter_context(Apart(_as_rank, meeting | place)) for place in places]
        first, *_ = [rank.receive(PATIENCE) for rank in ranks]
    return first


def _as_rank(environment: dict[str, str]) -> Iterator[Row]:
    os.environ.update(environment)
    with init_distributed() as dist_ctx:
        row = check_collectives(dist_ctx)
        dist_ctx.barrier()
    yield row


EXTENSIONS = ("megabpdec._native", "megabpdec_kernels._cpu")
OPTIONAL_PACKAGES = ("mpi4py", "pyarrow", "apex")
DROPOUT = 0.1


def examine(output: Path | None, only_this_node: bool = False) -> dict[str, Any] | None:
    """Every rank checks itself, and the first gets the report."""
    ranks = [_run([("installation", _installation), ("GPUs", check_gpus)])] if only_this_node else _on_every_rank()
    if not ranks:
        return None
    extras = {package: version_of(package) for package in OPTIONAL_PACKAGES}
    compiler = shutil.which(os.environ.get("CC", "cc"))  # Triton and torch.compile need one
    report = new_report("doctor", machine=describe_machine() | extras | {"compiler": compiler, "ranks": len(ranks)})
    failed_elsewhere = [
        row | {"check": f"{row['check']} on rank {rank}"}
        for rank, rows in enumerate(ranks[1:], 1)
        for row in rows
        if row["status"] == FAILED
    ]
    add_results(report, "checks", ranks[0] + failed_elsewhere, output)
    return report


def _on_every_rank() -> list[list[Row]]:
    """Each rank's rows, on the first rank alone."""
    try:
        with init_distributed() as dist_ctx:
            ranks = dist_ctx.all_gather_object(_run(_checks(dist_ctx)))
    except UserError as error:
        return [[{"check": "start-up", **failure(error)}]]
    return ranks if dist_ctx.is_main else []


def _run(checks: Iterable[tuple[str, Callable[[], Row]]]) -> list[Row]:
    return [{"check": name, **attempt(check)} for name, check in checks]


def _checks(dist_ctx: DistContext) -> Iterator[tuple[str, Callable[[], Row]]]:
    yield "installation", _installation
    yield "masker", _masker
    for kernel in ("C++", "PyTorch", "Triton"):
        yield f"attention in {kernel}", partial(_attention, kernel, dist_ctx.device)
    yield "products and norms in C++", _cpu_layers
    yield "dropout", partial(_dropout, dist_ctx.device)
    yield "collectives", partial(check_collectives, dist_ctx) if dist_ctx.world_size > 1 else check_on_new_ranks


def _installation() -> Row:
    missing = [package for package in PACKAGES if package != "triton" and not version_of(package)]
    require(not missing, f"{' and '.join(missing)} must be installed")
    return {"detail": ", ".join(Path(str(import_module(name).__file__)).name for name in EXTENSIONS)}


def _masker() -> Row:
    from megabpdec.bench.workload import Workload, batch_of
    from megabpdec.objectives.batch import NO_LABEL
    from megabpdec.objectives.preview import written_order

    with tempfile.TemporaryDirectory() as folder:
        run, samples = Workload("bpdec-base", [], Path(folder), DistContext()).run(), range(32)
        written, sequences = run.corpus.rows(np.array(samples)).ids, written_order(batch_of(run, samples))
        require(sequences == written_order(batch_of(run, samples)), "the same rows got other masks the second time")
    inputs, labels, visible = (np.array([one[key] for one in sequences]) for key in ("input_ids", "labels", "visible"))
    is_target, is_ordinary = labels != NO_LABEL, ~np.isin(written, list(run.tokenizer.special_ids))
    require(np.array_equal(np.where(is_target, labels, inputs), written), "inputs and labels don't give the text back")
    require(bool(is_ordinary[is_target].all()), "a special token is a target")
    require(np.array_equal(visible[:, 0], ~is_target), "the encoder doesn't see exactly the tokens that aren't targets")
    rate = is_target[is_ordinary].mean()
    require(abs(rate - run.config.objective.rate) < 0.005, f"{rate:.1%} of the tokens are targets")
    return {"detail": f"{rate:.1%} of {is_ordinary.sum():,} tokens are hidden targets"}


def _attention(kernel: str, device: torch.device) -> Row:
    from megabpdec.engine.hardware import choose_precision
    from megabpdec.model.layers import DTYPES
    from megabpdec_kernels.attention.check import check_attention
    from megabpdec_kernels.attention.cpu_attention import cpu_attention
    from megabpdec_kernels.attention.torch_attention import torch_attention
    from megabpdec_kernels.instruction_sets import INSTRUCTION_SETS

    dtype = DTYPES[choose_precision("auto", device) if device.type == "cuda" else "fp32"]
    builds: dict[str, tuple[Any, torch.dtype]] = {str(device): (torch_attention, dtype)}
    if kernel == "C++":
        builds = {name: (partial(cpu_attention, kernel=name), its) for name, its in INSTRUCTION_SETS.items()}
        device = torch.device("cpu")
    elif kernel == "Triton":
        if device.type == "cpu" and os.environ.get("TRITON_INTERPRET") != "1":
            raise Skip("there is no GPU")
        builds = {str(device): (import_module("megabpdec_kernels.attention.triton_attention").triton_attention, dtype)}
    errors = {
        name: max(check_attention(build, 64, its, device, rate) for rate in (0, DROPOUT))
        for name, (build, its) in builds.items()
    }
    return {"detail": "from the reference: " + ", ".join(f"{error:.0e} ({name})" for name, error in errors.items())}


def _cpu_layers() -> Row:
    from megabpdec_kernels.cpu_check import check_cpu_layers

    types = {"fp32": torch.float32, "bf16": torch.bfloat16}
    if not (own := [f"{layer} in {name}" for name, dtype in types.items() for layer in check_cpu_layers(dtype)]):
        raise Skip("this CPU uses PyTorch's")
    return {"detail": f"as the reference: {', '.join(own)}"}


def _dropout(device: torch.device) -> Row:
    from megabpdec.model.layers import Dropout, DropoutSite
    from megabpdec_kernels.dropout import Noise, reference_dropout

    generator = torch.Generator().manual_seed(0)
    keys = torch.randint(-(2**31), 2**31, (513,), generator=generator).int() | 1
    values, layer = torch.randn(513, 771, generator=generator), Dropout(DropoutSite("doctor", DROPOUT, 0), 771)
    expected = reference_dropout(values, Noise(DROPOUT, keys, layer.site_keys))
    inputs = values.to(device).requires_grad_()
    dropped = layer.to(device)(inputs, keys.to(device))
    for result in (dropped, *torch.autograd.grad(dropped, inputs, inputs)):
        require(torch.allclose(result.cpu(), expected), "it differs from the reference")
    share = (dropped == 0).double().mean().item()
    require(abs(share - DROPOUT) < 0.005, f"it drops {share:.1%} of the values at a rate of {DROPOUT}")
    return {"detail": f"as the reference, forward and backward; {share:.1%} dropped"}
