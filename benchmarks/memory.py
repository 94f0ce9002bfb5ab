"""Memory for each rank: state bytes against what the layout should give, and the peak in each phase.

    python benchmarks/memory.py bpdec-base --ranks 4 "parallel.zero=3" "parallel.tensor=2 parallel.pipeline=2"
    python benchmarks/memory.py bpdec-large --ranks 4 --phases "parallel.zero=3"

It runs on Linux, on the CPU, in fp32, on random tokens with the family's usual vocabulary size.
"""

import argparse
import multiprocessing
import os
import re
import socket
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

os.environ |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}

import torch

from megabpdec.bench.workload import make_synthetic_tokenizer, write_synthetic_dataset
from megabpdec.config import Config, load_config
from megabpdec.convert.export import export
from megabpdec.distributed.context import init_distributed
from megabpdec.engine.hardware import choose_kernel
from megabpdec.model.families import FAMILIES, choose_hf_type
from megabpdec.model.init import shapes
from megabpdec.training.checkpointing import Saver, Scorer
from megabpdec.training.metrics import MetricsLogger
from megabpdec.training.resume import checkpoint_to_resume
from megabpdec.training.setup import prepare
from megabpdec.training.trainer import Trainer

MB = 1e6
# The weights that tensor parallelism splits, stated again to check the product's table.
SPLIT = re.compile(r"words|vocabulary|qkv|mlp\.up|output\.weight|relative\.(head_bias|query|key)")


@contextmanager
def phase(name: str, peaks: dict[str, float]) -> Iterator[None]:
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    yield
    peaks[name] = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / MB


def held(tensors: Iterable[torch.Tensor]) -> float:
    """The memory behind these tensors, with any that they are only views of."""
    return sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values()) / MB


def measured_state(trainer: Trainer) -> list[float]:
    parameters, state = trainer.engine.parameters.values(), trainer.engine.backend.optimizer.state
    weights = [*parameters, *(p.ds_tensor for p in parameters if hasattr(p, "ds_tensor"))]
    return [held(weights), held([*state, *(tensor for moments in state.values() for tensor in moments.values())])]


def expected_state(trainer: Trainer) -> list[float]:
    """4 bytes for each weight on the rank, and 12 (a master copy and two moments) shared among data ranks."""
    parallel_dims, architecture = trainer.engine.parallel_dims, trainer.run.architecture
    layers = set(trainer.engine.stages[parallel_dims.pipeline.index])
    count = sum(
        shape.numel() / (parallel_dims.tensor.size if SPLIT.search(name) else 1)
        for name, shape in shapes(architecture).items()
        if layers.intersection(trainer.engine.model.layers_using[name])
    )
    weight_shares = parallel_dims.data.size if trainer.run.config.parallel.zero == 3 else 1
    return [4 * count / weight_shares / MB, 12 * count / parallel_dims.data.size / MB]


def take_a_step(preset: str, settings: list[str], then_save: bool) -> dict[str, Any]:
    config = load_config(preset, settings)
    peaks: dict[str, float] = {}
    with init_distributed() as dist_ctx:
        resumed = checkpoint_to_resume(config, dist_ctx)
        with phase("resume" if resumed else "start", peaks):
            run = prepare(config, dist_ctx, resumed)
            trainer = Trainer(run, dist_ctx, "fp32", choose_kernel("auto", dist_ctx.device, 64, "fp32", 0))
        step = run.start.progress.step + 1
        with phase(f"step {step}", peaks):
            loss = next(trainer.steps(range(step, step + 1)))["loss"]
        state = {"measured": measured_state(trainer), "expected": expected_state(trainer)}
        if then_save:
            with phase("save", peaks):
                saver = Saver(run, trainer.engine, MetricsLogger(), Scorer())
                saver.begin(run.start.progress.model_copy(update={"step": step, "updates": step}))
                saver.finish()
    return {"peaks": peaks, "loss": loss, **state}


def write_text(folder: Path, config: Config) -> None:
    tokenizer = make_synthetic_tokenizer(folder / "tokenizer", FAMILIES[choose_hf_type(config.model)])
    write_synthetic_dataset(folder / "data", tokenizer, config.data.seq_len)


def export_run(run: Path) -> dict[str, float]:
    peaks: dict[str, float] = {}
    with phase("export", peaks):
        export(run, run / "exported")
    return peaks


def on_ranks(ranks: int, job: Callable[..., Any], *arguments: Any) -> list[Any]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        rendezvous = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": str(ranks)}
    results = multiprocessing.SimpleQueue()

    def as_rank(rank: int) -> None:
        os.environ |= rendezvous | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
        results.put((rank, job(*arguments)))

    torch.multiprocessing.start_processes(as_rank, nprocs=ranks, start_method="fork")
    return [result for _, result in sorted(results.get() for _ in range(ranks))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("preset")
    parser.add_argument("layouts", nargs="+", help="overrides, in one quoted argument for each layout")
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--phases", action="store_true", help="also save, resume and export")
    options = parser.parse_args()

    for parallel_dims in options.layouts:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            on_ranks(1, write_text, folder, load_config(options.preset, parallel_dims.split()))
            small = [f"train.global_batch={options.ranks}", "train.micro_batch=1", "train.validate_rows=2"]
            small.append("checkpoint.background=false")
            settings = [f"data.train={folder}/data", f"run.dir={folder}/run", *small, *parallel_dims.split()]
            results = on_ranks(options.ranks, take_a_step, options.preset, settings, options.phases)
            print(
                f"\n{options.preset} on {options.ranks} ranks, {parallel_dims}: loss {results[0]['loss']:.4f}. In MB:"
            )
            if options.phases:
                again = on_ranks(options.ranks, take_a_step, options.preset, settings, False)
                for result, later in zip(results, again, strict=True):
                    result["peaks"] |= later["peaks"]
                results[0]["peaks"] |= on_ranks(1, export_run, folder / "run")[0]
            for rank, result in enumerate(results):
                pairs = zip(("weights", "optimizer"), result["measured"], result["expected"], strict=True)
                state = ", ".join(f"{kind} {got:.0f} ({got / due:.3f} of {due:.0f})" for kind, got, due in pairs)
                peaks = ", ".join(f"{name} {peak:.0f}" for name, peak in result["peaks"].items())
                print(f"rank {rank}: {state}; peak resident: {peaks}", flush=True)


if __name__ == "__main__":
    main()
