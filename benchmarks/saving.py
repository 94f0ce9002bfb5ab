"""How long a checkpoint holds training up, saved in the background and not.

    python benchmarks/saving.py [--folder DIR] [SETTING=VALUE ...]

One rank takes short steps of bpdec-base, and saves as `train` does, with checksums and fsync. The two kinds of save
take turns. `stall` is the time spent in the saver's calls until the checkpoint is visible. `slowdown` is how much
longer than usual the steps beside the writer took, which matters if the writer has no core of its own.
It needs about 5 GB of memory.
"""

import argparse
import itertools
import statistics
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from megabpdec.bench.workload import Workload
from megabpdec.checkpoint.format import Progress
from megabpdec.checkpoint.manager import CheckpointManager
from megabpdec.distributed.context import init_distributed
from megabpdec.training.checkpointing import Saver, Scorer
from megabpdec.training.metrics import MetricsLogger

SHORT_STEPS = "data.seq_len=64 train.global_batch=1 train.micro_batch=1 train.precision=fp32 train.compile=false"


def timed(steps: Iterator[dict[str, float]]) -> tuple[int, float]:
    began = time.perf_counter()
    return int(next(steps)["step"]), time.perf_counter() - began


def one_save(saver: Saver, steps: Iterator[dict[str, float]], manager: CheckpointManager) -> tuple[float, float]:
    """The stall and the slowdown, in seconds."""
    timed(steps)  # the first step of all is slow
    saved, usual = timed(steps)
    stall = slowdown = 0.0
    for turn in itertools.count():
        began = time.perf_counter()
        if turn == 0:
            saver.begin(Progress(step=saved))
        saver.after_step(Progress(step=saved), saver.poll(), was_applied=True, is_last=False)
        stall += time.perf_counter() - began
        if manager.path(saved).exists():
            break
        slowdown += timed(steps)[1] - usual
    return stall, slowdown


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("overrides", nargs="*", metavar="SETTING=VALUE")
    parser.add_argument("--folder", type=Path, default=Path.cwd(), help="on the disk to measure; nothing is left there")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as name, init_distributed() as dist_ctx:
        settings = [*SHORT_STEPS.split(), "checkpoint.every=0", "checkpoint.keep=1", f"run.dir={name}"]
        workload = Workload("bpdec-base", [*settings, *options.overrides], Path(name), dist_ctx)
        run, manager = workload.run(), CheckpointManager(Path(name))
        trainer = workload.trainer(run)
        steps = trainer.steps(range(1, run.config.train.steps))
        configs = (run.config.updated("checkpoint", background=background) for background in (False, True))
        savers = [Saver(replace(run, config=config), trainer.engine, MetricsLogger(), Scorer()) for config in configs]

        print("| Blocking save | Background stall | Ratio | Slowdown |\n|---|---|---|---|")
        ratios = []
        for _ in range(options.repeats):
            blocking, _ = one_save(savers[0], steps, manager)
            stall, slowdown = one_save(savers[1], steps, manager)
            savers[1].finish()
            ratios.append(stall / blocking)
            print(f"| {blocking:.2f} s | {stall:.2f} s | {ratios[-1]:.2f} | {slowdown:.2f} s |", flush=True)
        size = sum(path.stat().st_size for path in manager.folder.rglob("*.safetensors"))
        print(f"\nMedian ratio {statistics.median(ratios):.2f}, for a checkpoint of {size / 1e9:.2f} GB.")


if __name__ == "__main__":
    main()
