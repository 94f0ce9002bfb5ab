"""Running the real command in real processes. They are forked from a server that has done the slow imports."""

import faulthandler
import json
import multiprocessing
import os
import socket
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import cache
from multiprocessing.connection import wait
from pathlib import Path

from safetensors.torch import load_file

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [
        "megabpdec.cli",
        "megabpdec.training.loop",
        "megabpdec.parallel.zero",
        "deepspeed.runtime.zero.muon.muon_optimizer",
        "deepspeed.module_inject.auto_ep_layer",
        "torch.utils.tensorboard",
        "transformers.models.bert.modeling_bert",
    ]
)

# A few seconds of training with dropout on, clipping always active, and sizes that nothing divides.
TOY = {
    "data.seq_len": 33,
    "data.format": "doc-sentences",
    "data.split": "95,5",
    "model.family": "bert",
    "model.layers": 2,
    "model.hidden": 32,
    "model.heads": 4,
    "model.mlp": 50,
    "model.max_positions": 40,
    "model.dropout": 0.1,
    "train.steps": 10,
    "train.global_batch": 8,
    "train.micro_batch": 8,
    "train.precision": "fp32",
    "train.validate_every": 5,
    "train.validate_rows": 11,
    "optimizer.lr": 1e-3,
    "optimizer.warmup": 2,
    "optimizer.clip": 0.1,
}


@dataclass
class Outcome:
    codes: list
    stdout: str
    stderr: str

    def check(self):
        assert set(self.codes) == {0}, self.stderr
        return self

    def json(self):
        return json.loads(self.check().stdout)

    def error(self):
        """The one message of a refused command."""
        errors = [line for line in self.stderr.splitlines() if line.startswith("error: ")]
        assert 0 not in self.codes and len(errors) == 1 and "Traceback" not in self.stderr, self.stderr
        return errors[0]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _rank(arguments, environment, folder, before, timeout):
    from megabpdec.cli import main

    os.environ.update(environment)
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(Path(folder, name), os.O_WRONLY | os.O_APPEND), descriptor)
    faulthandler.dump_traceback_later(timeout - 2, file=2)  # shows where a hung rank is
    if before:
        before()
    sys.argv = ["megabpdec", *arguments]
    main()


def command(*arguments, ranks=1, before=None, environment=None, timeout=180):
    """`before` is called in each rank first. As under a launcher, one rank's failure ends the others."""
    shared = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, name) for name in ("stdout", "stderr")]
        for path in outputs:
            path.touch()
        processes = []
        for rank in range(ranks):
            launch = shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} if ranks > 1 else {}
            settings = (list(map(str, arguments)), launch | (environment or {}), folder, before, timeout)
            processes.append(CONTEXT.Process(target=_rank, args=settings))
            processes[-1].start()
        deadline = time.monotonic() + timeout
        while (running := [p.sentinel for p in processes if p.is_alive()]) and time.monotonic() < deadline:
            wait(running, deadline - time.monotonic())
            if any(process.exitcode for process in processes):
                deadline = min(deadline, time.monotonic() + 5)
        for process in processes:
            process.kill()
            process.join()
        return Outcome([process.exitcode for process in processes], *(path.read_text() for path in outputs))


def overrides(settings):
    """From "a=1 b=2", or from a dictionary."""
    return settings.split() if isinstance(settings, str) else [f"{key}={value}" for key, value in settings.items()]


@dataclass
class Trained:
    folder: Path
    outcome: Outcome

    @property
    def metrics(self):
        self.outcome.check()
        return [json.loads(line) for line in (self.folder / "metrics.jsonl").read_text().splitlines()]

    def column(self, name):
        return [line[name] for line in self.metrics if name in line]

    @property
    def kept(self):
        return sorted(path.name for path in (self.folder / "checkpoints").iterdir())

    def tensors(self, kind="weights", step=None):
        checkpoint = self.folder / "checkpoints" / f"step-{step or self.metrics[-1]['step']:08}"
        return {name: value for file in checkpoint.glob(f"{kind}-*") for name, value in load_file(file).items()}


class Trainings:
    def __init__(self, dataset, folder):
        self.settings, self.folder = overrides(TOY | {"data.train": dataset}), folder
        self.once = cache(self.run)  # for runs that several tests compare with

    def run(self, settings="", ranks=1, folder=None, **options):
        folder = folder or Path(tempfile.mkdtemp(dir=self.folder))
        arguments = [*self.settings, f"run.dir={folder}", *overrides(settings)]
        return Trained(folder, command("train", "tiny", *arguments, ranks=ranks, **options))
