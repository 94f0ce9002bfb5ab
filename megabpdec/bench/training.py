"""The suites that run the whole model: `training` (throughput), `length` (longer sequences) and `memory`."""

import gc
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import accumulate, count
from pathlib import Path
from statistics import fmean, median

import torch
from torch import nn

from megabpdec.bench.results import Row, Side, Work, Worker, attempt, compare, synchronize
from megabpdec.bench.workload import Workload, build_batch, micro_batch_samples
from megabpdec.distributed.context import DistContext, init_distributed
from megabpdec.engine.hardware import matmul_rate
from megabpdec.model.detection import build_model
from megabpdec.model.flops import flops_per_token
from megabpdec.objectives.batch import Capacity
from megabpdec.objectives.registry import ObjectiveSpec
from megabpdec.training.dataloader import ALIGNMENT, StepData
from megabpdec.training.run import Run
from megabpdec.utils.resources import keep_freed_memory
from megabpdec_kernels.attention import Attend

NO_DECODER = ("decoder.kind=bpdec", "decoder.layers=0", "decoder.unmask=null")
OUR_SIDES = {"ours": (), "bert": (*NO_DECODER, "objective.kind=mlm", "objective.mixture=null", "objective.hide=none")}
ENDLESS = range(1, 1 << 40)
MATMUL_SECONDS = 0.5
LENGTH_FACTORS = (1, 2, 4, 8, 16)


def bench_training(workload: Workload) -> list[Row]:
    """Times whole steps (data, forward, backward, optimizer) on the same sequences, counting only real tokens.

    Each side has its own process, since the allocator's settings would affect every side in a shared one.
    """
    histories: dict[str, list[Row]] = {name: [] for name in workload.sides}
    matmul_rates: list[float] = []

    def wait_until_built(name: str, worker: Worker) -> Work:
        worker.receive()

        def step() -> float:
            histories[name].append(worker.advance())
            return histories[name][-1]["tokens"]

        return step

    def time_matmul() -> None:
        matmul_rates.append(matmul_rate(workload.device, workload.dtype, MATMUL_SECONDS))

    with ExitStack() as closing:
        picklable = replace(workload, dist_ctx=DistContext())
        sides = []
        for name in workload.sides:
            worker = closing.enter_context(Worker(partial(_train_side, picklable, name)))
            sides.append(Side(name, partial(wait_until_built, name, worker), name in OUR_SIDES))
        rows = compare(sides, workload.turns, workload.device, workload.warm_ups, after_turn=time_matmul)
    for row in rows:
        if row["status"] == "ok":
            row |= _summarize_steps(histories[row["side"]][workload.warm_ups :], median(matmul_rates) / 1e12)
    return rows


def _summarize_steps(steps: list[Row], matmul_tflops: float) -> Row:
    common = {key: steps[-1][key] for key in ("how", "peak_rss_mb")}
    if "slots" in steps[0]:
        return common | {"padding": 1 - sum(step["tokens"] for step in steps) / sum(step["slots"] for step in steps)}
    tflops = median(step["tflops"] for step in steps)
    return common | {
        "tflops": tflops,
        "matmul_tflops": matmul_tflops,
        "matmul_share": tflops / matmul_tflops,
        "data_wait": fmean(step["data_wait"] for step in steps),
    }


def _train_side(workload: Workload, side: str) -> Iterator[Row]:
    """Yields an empty row once the side is built, and then each step's metrics."""
    with init_distributed() as dist_ctx:
        workload = replace(workload, dist_ctx=dist_ctx)
        if side in OUR_SIDES:
            run = workload.run(*OUR_SIDES[side])
            steps: Iterator[Row] = workload.trainer(run).steps(ENDLESS)
            attention, is_compiled = workload.kernel(run).name, workload.compiles(run)
        else:
            from megabpdec.bench.hf_baseline import HFTrainer  # `transformers` takes seconds to import

            if side != "transformers":
                keep_freed_memory()
            is_compiled = side == "compiled"
            peer = HFTrainer(workload, workload.run(), is_compiled, sparse=side == "sparse")
            steps, attention = map(peer.step, ENDLESS), peer.how
        how = f"{attention}, compiled" if is_compiled else attention
        yield {}
        for metrics in steps:
            synchronize(dist_ctx.device)
            yield metrics | {"how": how, "peak_rss_mb": _peak_resident_mb()}


def _peak_resident_mb() -> float | None:
    """This process's peak resident memory. getrusage is no use here: its figure starts at the parent's."""
    status = Path("/proc/self/status")
    found = re.search(r"VmHWM:\s*(\d+)", status.read_text()) if status.exists() else None
    return int(found[1]) * 1024 / 1e6 if found else None


def bench_length(workload: Workload) -> list[Row]:
    """Times a token at up to 16 times `data.seq_len`, beside what the FLOPs predict.

    All lengths train one model, in steps of one micro-batch with the same number of tokens.
    """
    runs = workload.longer_runs(LENGTH_FACTORS)
    trainer = workload.trainer(runs[-1])

    def steps_of(run: Run) -> Work:
        capacity = Capacity(run.config.train.global_batch, ALIGNMENT)
        batches = ([build_batch(run, micro_batch_samples(run, index), capacity)] for index in count())
        data_loader = (StepData(batch, 0, trainer.engine.all_reduce_counts(batch)) for batch in batches)
        return lambda: trainer.train_step(1, data_loader).read()["tokens"]

    sides = [Side(f"length {run.config.data.seq_len}", partial(steps_of, run), is_ours=True) for run in runs]
    with torch._dynamo.config.patch(recompile_limit=8 * len(runs)):  # blocks are compiled for each length
        rows = compare(sides, workload.turns, workload.device, workload.warm_ups)
    flops = [sum(flops_per_token(run.architecture, ObjectiveSpec.of(run.config)).values()) for run in runs]
    for row, side_flops in zip(rows[1:], flops[1:], strict=True):
        row["predicted_ratio"] = side_flops / flops[0]
    return rows


def bench_memory(workload: Workload) -> list[Row]:
    """Compares the peak activation memory of one micro-batch, which leaves out the weights and their gradients.

    The peer is measured as it is installed, and as the side `sparse`, whose head gets only the targets.
    """
    from megabpdec.bench.hf_baseline import HFTrainer, sequences_of  # `transformers` takes seconds to import

    run, device = workload.run(), workload.device
    sequences = sequences_of(run, micro_batch_samples(run))

    def memory_row(side: str) -> Row:
        if side == "ours":
            peak = activation_bytes(run, workload.kernel(run).attend, device, workload.dtype, workload.compiles(run))
        else:
            peer = HFTrainer(workload, run, sparse=side == "sparse")
            batch = peer.collate(sequences)
            peak = _second_pass(lambda: peer.loss(batch).backward(), device)
        return {"peak_mb": peak / 1e6, "kb_per_token": peak / 1e3 / sum(map(len, sequences))}

    shares = {"transformers": "share_of_peer", "sparse": "share_of_sparse"}
    ours, *peers = ({"side": side, **attempt(partial(memory_row, side), side == "ours")} for side in ("ours", *shares))
    for peer in peers:
        if ours["status"] == peer["status"] == "ok":
            ours[shares[peer["side"]]] = ours["peak_mb"] / peer["peak_mb"]
    return [ours, *peers]


def peak_bytes(work: Callable[[], object], device: torch.device) -> int:
    """The most bytes of tensors that are alive at once during `work`, beyond those that were before it."""
    gc.collect()  # or older tensors could be freed on the way, and hide new ones
    if device.type == "cuda":
        before = torch.cuda.memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    with torch.autograd.profiler.profile(profile_memory=True) as profiler:
        work()
    events = (event for event in profiler.kineto_results.events() if event.name() == "[memory]")
    return max(accumulate((event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())), initial=0))


def activation_bytes(run: Run, attend: Attend, device: torch.device, dtype: torch.dtype, compiled: bool = False) -> int:
    """The peak memory of one micro-batch's forward and backward pass, with the whole model on one rank."""
    config = run.config
    model = build_model(run.architecture, attend, config.model.dropout, config.run.seed, config.train.recompute)
    for name, parameter in model.named_weights():
        torch.utils.swap_tensors(parameter, nn.Parameter(run.start.weights(name).to(dtype)))
    model.to(device)
    if compiled:
        model.apply_compile()
    batch = build_batch(run, micro_batch_samples(run)).to(device)
    return _second_pass(lambda: model(batch)["loss"].backward(), device)


def _second_pass(forward_and_backward: Callable[[], object], device: torch.device) -> int:
    """The peak memory of a second pass, which accumulates into the gradients that the first pass allocated."""
    forward_and_backward()
    return peak_bytes(forward_and_backward, device)
