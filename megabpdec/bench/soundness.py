"""A short run must learn as the reference path does, compile only at first, and never wait for the GPU in a pass."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from unittest.mock import patch

import torch
from torch._dynamo.utils import counters

from megabpdec.bench.results import Row, Skip, attempt, require
from megabpdec.bench.workload import Workload
from megabpdec.distributed.pipeline import StageModule

STEPS = 20
SCHEDULE = (f"train.steps={STEPS}", "optimizer.warmup=0.25")
REFERENCE = ("model.kernels=torch", "train.compile=false")
# Shares of the reference's loss at any step, and of its first gradient's norm. Those for half precision are estimates.
TOLERANCES = {"fp32": (1e-4, 1e-3), "bf16": (1e-2, 5e-2), "fp16": (1e-2, 5e-2)}
SYNCHRONISED = "called a synchronizing CUDA operation"


class SyncWatch:
    """Notes each line at which the host waits for the GPU."""

    def __init__(self) -> None:
        self.places: set[str] = set()
        self.stretches = 0

    @contextmanager
    def watching(self) -> Iterator[None]:
        self.stretches += 1
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            _set_sync_mode("warn")
            try:
                yield
            finally:
                _set_sync_mode("default")
        self.places |= {
            f"{warning.filename}:{warning.lineno}" for warning in caught if SYNCHRONISED in str(warning.message)
        }

    @contextmanager
    def in_passes(self) -> Iterator[None]:
        """The optimizer is left out: clipping reads the gradient's norm."""
        with (
            patch.object(StageModule, "forward", self.watching()(StageModule.forward)),
            patch.object(torch.autograd, "backward", self.watching()(torch.autograd.backward)),
        ):
            yield


def measure(workload: Workload) -> list[Row]:
    run, watch = workload.run(*SCHEDULE), SyncWatch()
    kernel, numbers = workload.kernel(run), range(1, STEPS + 1)
    is_compiled = workload.compiles(run)

    graphs_before, steps = _graphs(), workload.trainer(run).steps(numbers)
    history = list(islice(steps, workload.warm_ups))
    warm_graphs = _graphs()
    with watch.in_passes():
        history += steps
    graphs = warm_graphs - graphs_before, _graphs() - warm_graphs

    def against_reference() -> Row:
        reference = list(workload.trainer(workload.run(*SCHEDULE, *REFERENCE)).steps(numbers))
        return same_curve(history, reference, workload.precision)

    checks = {
        f"the loss curve with {kernel.name} attention": against_reference,
        "no recompilation": lambda: compiled_once(is_compiled, *graphs),
        "no synchronisation": lambda: never_waited(watch, workload.device),
    }
    return [{"check": name, **attempt(check)} for name, check in checks.items()]


def same_curve(history: list[Row], reference: list[Row], precision: str) -> Row:
    ours, theirs = ([step["loss"] for step in steps] for steps in (history, reference))
    curves = f"{[round(loss, 3) for loss in ours]} against {[round(loss, 3) for loss in theirs]}"
    require(all(map(math.isfinite, ours + theirs)), f"a loss is not finite: {curves}")
    loss_gap = max(abs(mine / other - 1) for mine, other in zip(ours, theirs, strict=True))
    norms = zip((step["grad_norm"] for step in history), (step["grad_norm"] for step in reference), strict=True)
    norm_gap = next((abs(mine / other - 1) for mine, other in norms if math.isfinite(other)), math.inf)  # fp16 skips
    loss_tolerance, norm_tolerance = TOLERANCES[precision]
    require(loss_gap <= loss_tolerance, f"the losses differ by up to {loss_gap:.2%}: {curves}")
    require(norm_gap <= norm_tolerance, f"the first gradients' norms differ by {norm_gap:.2%}")
    require(theirs[-1] < theirs[0] * (1 - 2 * loss_tolerance), f"the loss fell too little to show a match: {curves}")
    detail = f"from {ours[0]:.3f} to {ours[-1]:.3f}, within {loss_gap:.1e} of the reference's"
    return {"detail": detail, "curves": {"ours": ours, "reference": theirs}}


def compiled_once(is_compiled: bool, while_warming_up: int, later: int) -> Row:
    if not is_compiled:
        raise Skip("nothing is compiled: set train.compile=true")
    require(while_warming_up > 0, "nothing was compiled")
    require(later == 0, f"{later} more graphs were compiled after the warm-up. TORCH_LOGS=recompiles says why")
    return {"detail": f"{while_warming_up} graphs, all in the warm-up"}


def never_waited(watch: SyncWatch, device: torch.device) -> Row:
    require(watch.stretches > 0, "no pass was watched")
    require(not watch.places, f"the host waits at {', '.join(sorted(watch.places))}")
    if device.type != "cuda":
        raise Skip("there is no GPU to wait for")
    control = SyncWatch()
    with control.watching():
        torch.zeros(1, device=device).item()
    require(bool(control.places), "PyTorch doesn't report even a deliberate wait")
    return {"detail": f"in {watch.stretches} forward and backward passes"}


def _graphs() -> int:
    return counters["stats"]["unique_graphs"]


def _set_sync_mode(mode: str) -> None:
    if torch.cuda.is_available():
        torch.cuda.set_sync_debug_mode(mode)
