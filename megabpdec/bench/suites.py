"""The `bench` job: each suite is a module with a function `measure`."""

import gc
import logging
import tempfile
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from megabpdec.bench.machine import describe_machine
from megabpdec.bench.results import add_results, failure, new_report, save
from megabpdec.bench.workload import Workload, micro_batch
from megabpdec.distributed.context import init_distributed
from megabpdec.distributed.parallel_dims import check_parallel_dims
from megabpdec.errors import UserError
from megabpdec.utils.resources import keep_freed_memory

log = logging.getLogger(__name__)


def bench(suites: list[str], preset: str, overrides: list[str], output: Path | None, **options: Any) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder, init_distributed() as dist_ctx:
        if dist_ctx.world_size > 1:
            raise UserError("bench times one device. Start it without a launcher.")
        workload = Workload(preset, overrides, Path(folder), dist_ctx, **options)
        run = workload.run()  # a mistake in the settings is refused once, not by each suite
        check_parallel_dims(run.config.parallel, run.architecture, dist_ctx.world_size)
        if not run.config.objective.is_masked_lm:
            _check_other_objective(suites)
        settings = {
            "config": " ".join([preset, *overrides]),
            "text": workload.config.data.train or "synthetic",
            "length": run.config.data.seq_len,
            "step_rows": run.config.train.global_batch,
            "micro_batch_rows": len(micro_batch(run)),
            "dropout": run.config.model.dropout,
            "precision": workload.precision,
            "turns": workload.turns,
        }
        # Timed now if need be, before the sides' processes share the GPU.
        if dist_ctx.device.type == "cuda" and set(suites) - {"masking"} and (tiles := workload.kernel(run).tiles):
            settings["attention_tiles"] = tiles
        report = new_report("bench", machine=describe_machine(), settings=settings)
        save(report, output)  # a path that can't be written is refused before the work
        keep_freed_memory()  # as training does; the peers that run in this process gain as much
        for suite in suites:
            log.info("suite: %s", suite)
            try:
                rows = import_module(f"megabpdec.bench.{suite}").measure(workload)
            except Exception as error:
                rows = [failure(error)]
            add_results(report, suite, rows, output)
            torch.compiler.reset()  # or one suite's shapes would make the next one's code dynamic
            gc.collect()
        return report


def _check_other_objective(suites: list[str]) -> None:
    if unfit := [suite for suite in suites if suite in ("attention", "pointwise")]:
        raise UserError(
            f"The peers of `bench {unfit[0]}` do only masked LM's work. Leave out the objective's settings."
        )
    if {"training", "masking", "memory"} & set(suites):
        log.warning("Every side but `ours` does masked language modelling, whatever the objective.")
