"""The real `train` command on the stand-in's devices. Every run has its ranks' NCCL calls replayed."""

import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from tests.cuda.mirror import mirror
from tests.cuda.probes import inspect_memory, reports, skip_attention_check, skip_tile_timing
from tests.cuda.replay import replay
from tests.jobs import Job, Trained, overrides
from tests.sabotage import each

# The toy model with the narrowest heads that the Triton kernels take. In half precision, an MLP of 340 has a bias
# whose size isn't a multiple of 16 bytes.
TOY = "model.hidden=64 model.mlp=340 train.steps=3 train.validate_every=3"
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
MIRRORED, WITHOUT_VALUES = (mirror, skip_tile_timing), (skip_attention_check, skip_tile_timing)


@dataclass
class OnCuda(Trained):
    calls: list  # to NCCL, one for each exchange
    reports: list  # from each rank's probe


def train_on_cuda(arguments, folder, ranks=1, probes=(*MIRRORED, inspect_memory), timeout=600):
    """`arguments` follow `train`. Each of `probes` is called in each rank first."""
    with tempfile.TemporaryDirectory() as shared:
        options = {"before": each(*probes), "environment": {"STANDIN_FOLDER": shared}}
        outcome = Job("train", *arguments, f"run.dir={folder}", ranks=ranks, timeout=timeout, **options).finish()
        try:
            calls = replay(Path(shared))
        except AssertionError as verdict:
            verdict.add_note(outcome.stderr)  # a rank that has failed leaves the others waiting
            raise
        assert "NVIDIA H100" in outcome.check().stderr
        return OnCuda(folder, outcome, calls, reports(Path(shared)))


class Toy:
    def __init__(self, trainings):
        self._trainings = trainings
        self.on_cpu = cache(self._on_cpu)

    def _on_cpu(self, settings=""):
        run = self._trainings.run(f"{TOY} {settings}", environment=NO_GPU)
        assert "device      CPU" in run.outcome.check().stderr
        return run

    def on_cuda(self, settings="", ranks=1, folder=None, **options):
        folder = folder or Path(tempfile.mkdtemp(dir=self._trainings.folder))
        arguments = ["tiny", *self._trainings.settings, *overrides(f"{TOY} train.compile=false {settings}")]
        return train_on_cuda(arguments, folder, ranks, **options)
