"""The real `train` command, stopped and run again, must end as an unbroken run does."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import torch

from megabpdec.bench.results import Row, attempt, require
from megabpdec.bench.workload import Workload
from megabpdec.training.attention_tiles import RECORD
from megabpdec.training.run_dir import METRICS

SCHEDULE = ("train.steps=6", "optimizer.warmup=2", "checkpoint.every=2", "train.validate_every=2")
VALIDATION = ("data.split=90,10", "train.validate_rows=8")
COMPARED = ("step", "loss", "grad_norm", "valid_loss")


def measure(workload: Workload) -> list[Row]:
    ranks = min(2, max(1, torch.cuda.device_count()))
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"] * (ranks > 1)
    settings = workload.folder / "resume.yaml"
    settings.write_text(workload.run(*SCHEDULE, *VALIDATION).config.model_dump_json())

    def train(folder: Path, *overrides: str) -> list[Row]:
        command = [sys.executable, *launcher, "-m", "megabpdec", "train", str(settings), f"run.dir={folder}"]
        done = subprocess.run([*command, *overrides], capture_output=True, text=True)
        require(done.returncode == 0, f"train failed: {done.stderr[-500:]}")
        lines = map(json.loads, (folder / METRICS).read_text().splitlines())
        return [{name: line.get(name) for name in COMPARED} for line in lines]

    def check() -> Row:
        unbroken = train(workload.folder / "unbroken")
        (workload.folder / "resumed").mkdir()
        for record in (workload.folder / "unbroken").glob(RECORD):  # without a cache, two runs might choose otherwise
            shutil.copy(record, workload.folder / "resumed")
        train(workload.folder / "resumed", "run.stop_step=3")
        for found, expected in zip(train(workload.folder / "resumed"), unbroken, strict=True):
            require(found == expected, f"the resumed run has {found}, and the unbroken one {expected}")
        return {"detail": f"{len(unbroken)} steps, equal to the bit; ranks: {ranks}"}

    return [{"check": "stopping and resuming", **attempt(check)}]
