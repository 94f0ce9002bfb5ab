"""The suites that check training on this device: `soundness` (a short run against the reference) and `resume`."""

import json
import math
import shutil
import subprocess
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from unittest.mock import patch

import torch
from torch._dynamo.utils import counters

from megabpdec.bench.results import Row, Skip, require, run_checks
from megabpdec.bench.workload import Workload
from megabpdec.distributed.pipeline import StageModule
from megabpdec.training.run_dir import METRICS, TILES_FILE

STEPS = 20
SOUNDNESS_SETTINGS = (f"train.steps={STEPS}", "optimizer.warmup=0.25")
REFERENCE_SETTINGS = ("model.kernels=torch", "train.compile=false")
# The relative errors allowed in any step's loss, and in the first gradient norm.
TOLERANCES = {"fp32": (1e-4, 1e-3), "bf16": (1e-2, 5e-2), "fp16": (1e-2, 5e-2)}
SYNC_WARNING = "called a synchronizing CUDA operation"
RESUME_SETTINGS = ("train.steps=6", "optimizer.warmup=2", "checkpoint.every=2", "train.validate_every=2")
VALIDATION_SETTINGS = ("data.split=90,10", "train.validate_rows=8")
COMPARED_METRICS = ("step", "loss", "grad_norm", "valid_loss")


class SyncDetector:
    """Records each line of code at which the host synchronises with the GPU."""

    def __init__(self) -> None:
        self.locations: set[str] = set()
        self.passes_watched = 0

    @contextmanager
    def watching(self) -> Iterator[None]:
        self.passes_watched += 1
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            _set_sync_mode("warn")
            try:
                yield
            finally:
                _set_sync_mode("default")
        self.locations |= {
            f"{warning.filename}:{warning.lineno}" for warning in caught if SYNC_WARNING in str(warning.message)
        }

    @contextmanager
    def watching_passes(self) -> Iterator[None]:
        """Watches every forward and backward pass, but not the optimizer step, which may read the gradient norm."""
        with (
            patch.object(StageModule, "forward", self.watching()(StageModule.forward)),
            patch.object(torch.autograd, "backward", self.watching()(torch.autograd.backward)),
        ):
            yield


def check_soundness(workload: Workload) -> list[Row]:
    """A short run must follow the reference's loss curve, compile only in its warm-up, and not synchronise."""
    run, detector = workload.run(*SOUNDNESS_SETTINGS), SyncDetector()
    kernel, numbers = workload.kernel(run), range(1, STEPS + 1)
    is_compiled = workload.compiles(run)

    graphs_before, steps = _compiled_graphs(), workload.trainer(run).steps(numbers)
    history = list(islice(steps, workload.warm_ups))
    warm_graphs = _compiled_graphs()
    with detector.watching_passes():
        history += steps
    graphs = warm_graphs - graphs_before, _compiled_graphs() - warm_graphs

    def against_reference() -> Row:
        reference = list(workload.trainer(workload.run(*SOUNDNESS_SETTINGS, *REFERENCE_SETTINGS)).steps(numbers))
        return check_same_curve(history, reference, workload.precision)

    checks = {
        f"the loss curve with {kernel.name} attention": against_reference,
        "no recompilation": lambda: check_compiled_once(is_compiled, *graphs),
        "no synchronisation": lambda: check_no_sync(detector, workload.device),
    }
    return run_checks(checks)


def check_same_curve(history: list[Row], reference: list[Row], precision: str) -> Row:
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


def check_compiled_once(is_compiled: bool, warm_up_graphs: int, later_graphs: int) -> Row:
    if not is_compiled:
        raise Skip("nothing is compiled: set train.compile=true")
    require(warm_up_graphs > 0, "nothing was compiled")
    require(
        later_graphs == 0, f"{later_graphs} more graphs were compiled after the warm-up. TORCH_LOGS=recompiles says why"
    )
    return {"detail": f"{warm_up_graphs} graphs, all in the warm-up"}


def check_no_sync(detector: SyncDetector, device: torch.device) -> Row:
    require(detector.passes_watched > 0, "no pass was watched")
    require(not detector.locations, f"the host waits at {', '.join(sorted(detector.locations))}")
    if device.type != "cuda":
        raise Skip("there is no GPU to wait for")
    control = SyncDetector()
    with control.watching():
        torch.zeros(1, device=device).item()
    require(bool(control.locations), "PyTorch doesn't report even a deliberate wait")
    return {"detail": f"in {detector.passes_watched} forward and backward passes"}


def _compiled_graphs() -> int:
    return counters["stats"]["unique_graphs"]


def _set_sync_mode(mode: str) -> None:
    if torch.cuda.is_available():
        torch.cuda.set_sync_debug_mode(mode)


def check_resume(workload: Workload) -> list[Row]:
    """The real `train` command, stopped and resumed, must give the metrics of an unbroken run to the bit."""
    ranks = min(2, max(1, torch.cuda.device_count()))
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"] if ranks > 1 else []
    settings = workload.folder / "resume.yaml"
    settings.write_text(workload.run(*RESUME_SETTINGS, *VALIDATION_SETTINGS).config.model_dump_json())

    def train(folder: Path, *overrides: str) -> list[Row]:
        command = [sys.executable, *launcher, "-m", "megabpdec", "train", str(settings), f"run.dir={folder}"]
        done = subprocess.run([*command, *overrides], capture_output=True, text=True)
        require(done.returncode == 0, f"train failed: {done.stderr[-500:]}")
        lines = map(json.loads, (folder / METRICS).read_text().splitlines())
        return [{name: line.get(name) for name in COMPARED_METRICS} for line in lines]

    def check() -> Row:
        unbroken = train(workload.folder / "unbroken")
        (workload.folder / "resumed").mkdir()
        # Without a cache, the two runs might choose different tiles.
        for record in (workload.folder / "unbroken").glob(TILES_FILE):
            shutil.copy(record, workload.folder / "resumed")
        train(workload.folder / "resumed", "run.stop_step=3")
        for found, expected in zip(train(workload.folder / "resumed"), unbroken, strict=True):
            require(found == expected, f"the resumed run has {found}, and the unbroken one {expected}")
        return {"detail": f"{len(unbroken)} steps, equal to the bit; ranks: {ranks}"}

    return run_checks({"stopping and resuming": check})
