"""Running the real command in real processes. They are forked from a server that has done the slow imports."""

import faulthandler
import hashlib
import json
import multiprocessing
import os
import pickle
import socket
import sys
import tempfile
import time
from contextlib import chdir
from dataclasses import dataclass, field
from multiprocessing import forkserver
from multiprocessing.connection import wait
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file

CONTEXT = multiprocessing.get_context("forkserver")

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
    "optimizer.name": "adamw",
    "optimizer.lr": 1e-3,
    "optimizer.warmup": 2,
    "optimizer.clip": 0.1,
}
TENSOR_2, PIPELINE_2, SEQUENCE = "parallel.tensor=2", "parallel.pipeline=2", "parallel.sequence=true"
TIMINGS = ("tokens_per_s", "tflops", "mfu", "data_wait")


@dataclass
class Outcome:
    codes: list
    stdout: str
    stderr: str
    left_behind: list = field(default_factory=list)  # ranks that didn't end by themselves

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


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def rare(*values):
    return pytest.param(*values, marks=[pytest.mark.slow, pytest.mark.rare])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start_fork_server():
    """The server keeps the environment that it starts in, and finds `tests` only in its working folder."""
    CONTEXT.set_forkserver_preload(["tests.jobs", "tests.preload"])
    with chdir(Path(__file__).parents[1]):
        forkserver.ensure_running()


def _rank(arguments, environment, folder, before, timeout):
    # The server ignores an ImportError. Every process would then repeat the slow imports, and start their threads.
    assert "tests.preload" in sys.modules, "The fork server didn't load tests/preload.py. Import it to see why."
    from megabpdec.cli import main

    os.environ.update(environment)
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(Path(folder, name), os.O_WRONLY | os.O_APPEND), descriptor)
    if before:
        before()
    faulthandler.dump_traceback_later(timeout - 2, file=2)  # shows where a hung rank is
    sys.argv = ["megabpdec", *arguments]
    main()


class Job:
    """Ranks that are running. `before` is called in each first. No launcher watches over them."""

    def __init__(self, *arguments, ranks=1, before=None, environment=None, timeout=180):
        shared = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        self._folder = tempfile.TemporaryDirectory()
        self._outputs = [Path(self._folder.name, name) for name in ("stdout", "stderr")]
        for path in self._outputs:
            path.touch()
        self.processes = []
        for rank in range(ranks):
            launch = shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} if ranks > 1 else {}
            settings = (list(map(str, arguments)), launch | (environment or {}), self._folder.name, before, timeout)
            self.processes.append(CONTEXT.Process(target=_rank, args=settings))
            self.processes[-1].start()
        self._deadline = time.monotonic() + timeout

    def wait_for(self, condition):
        """False if a rank ends first, or the time runs out."""
        while not condition():
            if wait([process.sentinel for process in self.processes], 0.01) or time.monotonic() > self._deadline:
                return False
        return True

    def finish(self, grace=5):
        """As a launcher would, this kills the ranks that are left `grace` seconds after one has failed."""
        deadline = self._deadline
        while (running := [p.sentinel for p in self.processes if p.is_alive()]) and time.monotonic() < deadline:
            if any(process.exitcode for process in self.processes):
                deadline = min(deadline, time.monotonic() + grace)
            wait(running, deadline - time.monotonic())
        left_behind = [rank for rank, process in enumerate(self.processes) if process.is_alive()]
        for process in self.processes:
            process.kill()
            process.join()
        with self._folder:
            return Outcome([p.exitcode for p in self.processes], *(p.read_text() for p in self._outputs), left_behind)


def command(*arguments, **options):
    return Job(*arguments, **options).finish()


def made_once(path, make):
    """The result of `make()`. The first pytest worker to ask calls it, and stores it at `path` for the others."""
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            path.write_bytes(pickle.dumps(make()))
        return pickle.loads(path.read_bytes())


def make_manual(folder, sentinels=0):
    """Real English from Python's manual: `text.jsonl`, its `tokenizer` of a prime size, and the dataset `all`."""
    paragraphs = [" ".join(part.split()) for text in topics.values() for part in text.split("\n\n")]
    text, tokenizer = folder / "text.jsonl", folder / "tokenizer"
    text.write_text("\n".join(json.dumps({"text": paragraph}) for paragraph in paragraphs if len(paragraph) > 40))
    options = ["--kind", "wordpiece", "--vocab-size", 509, "--sentinels", sentinels]
    command("tokenizer", text, *options, "--output", tokenizer).check()
    command("preprocess", text, "--tokenizer", tokenizer, "--output", folder / "all", "--split-sentences").check()
    return folder


def overrides(settings):
    """From "a=1 b=2", a list or a dictionary."""
    if isinstance(settings, dict):
        return [f"{key}={value}" for key, value in settings.items()]
    return settings.split() if isinstance(settings, str) else settings


@dataclass
class Trained:
    folder: Path
    outcome: Outcome

    @property
    def metrics(self):
        self.outcome.check()
        return [json.loads(line) for line in (self.folder / "metrics.jsonl").read_text().splitlines()]

    @property
    def results(self):
        """The metrics that must be the same in every run."""
        return [{name: value for name, value in line.items() if name not in TIMINGS} for line in self.metrics]

    @property
    def status(self):
        return json.loads((self.folder / "status.json").read_text())

    def column(self, name):
        return [line[name] for line in self.metrics if name in line]

    @property
    def kept(self):
        return sorted(path.name for path in (self.folder / "checkpoints").iterdir())

    def checkpoint(self, step=None):
        return self.folder / "checkpoints" / f"step-{step or self.metrics[-1]['step']:08}"

    @property
    def tensor_kinds(self):
        """`weights`, and the name of each kind of optimizer state."""
        return {path.name.partition("-")[0] for path in self.checkpoint().glob("*-*.safetensors")}

    def tensors(self, kind="weights", step=None):
        checkpoint = self.checkpoint(step)
        return {name: value for file in checkpoint.glob(f"{kind}-*") for name, value in load_file(file).items()}


class Trainings:
    def __init__(self, dataset, folder):
        self.settings, self.folder = overrides(TOY | {"data.train": dataset}), folder

    def once(self, settings="", ranks=1, **options):
        """A run that several tests share, whichever pytest worker they are on. They must not change its folder."""
        name = hashlib.sha256(repr([self.settings, overrides(settings), ranks, options]).encode()).hexdigest()
        return made_once(self.folder / name, lambda: self.run(settings, ranks, **options))

    def run(self, settings="", ranks=1, folder=None, **options):
        folder = folder or Path(tempfile.mkdtemp(dir=self.folder))
        return Trained(folder, self.start(settings, ranks, folder, **options).finish())

    def start(self, settings, ranks, folder, **options):
        return Job("train", "tiny", *self.settings, f"run.dir={folder}", *overrides(settings), ranks=ranks, **options)


def assert_identical(run, unbroken):
    assert run.results == unbroken.results
    assert run.tensor_kinds == unbroken.tensor_kinds and "weights" in run.tensor_kinds
    for kind in run.tensor_kinds:
        torch.testing.assert_close(run.tensors(kind), unbroken.tensors(kind), rtol=0, atol=0)


def assert_same_run(run, alone):
    assert run.column("step") == alone.column("step")
    assert run.column("tokens") == alone.column("tokens")
    assert run.column("loss") == pytest.approx(alone.column("loss"), rel=1e-5)
    assert run.column("grad_norm") == pytest.approx(alone.column("grad_norm"), rel=1e-4)
    for name in (
        name for name, last in alone.metrics[-1].items() if last is not None and name.startswith(("valid_", "loss_"))
    ):
        assert run.column(name) == pytest.approx(alone.column(name), rel=1e-5)
    torch.testing.assert_close(run.tensors(), alone.tensors(), rtol=0, atol=1e-4)
    torch.testing.assert_close(run.tensors("exp_avg"), alone.tensors("exp_avg"), rtol=1e-3, atol=1e-7)


def allow_fp16():
    from deepspeed import get_accelerator

    get_accelerator().is_fp16_supported = lambda: True
