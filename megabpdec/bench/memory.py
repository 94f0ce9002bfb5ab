"""The peak memory of one micro-batch's forward and backward pass, above the weights and their gradients."""

import gc
from collections.abc import Callable
from itertools import accumulate

import torch
from torch import nn

from megabpdec.bench.results import Row, attempt
from megabpdec.bench.workload import Workload, batch_of, micro_batch
from megabpdec.model.model import Model
from megabpdec.training.setup import Run
from megabpdec_kernels.attention import Attend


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


def activation_bytes(run: Run, attend: Attend, device: torch.device, dtype: torch.dtype, fused: bool = False) -> int:
    """For one micro-batch of `run`, with the whole model on one rank."""
    config = run.config
    model = Model(run.architecture, attend, config.model.dropout, config.run.seed, config.train.recompute)
    for name, parameter in model.named_weights():
        torch.utils.swap_tensors(parameter, nn.Parameter(run.start.weights(name).to(dtype)))
    model.to(device)
    if fused:
        model.apply_compile()
    batch = batch_of(run, micro_batch(run)).to(device)
    return _second_pass(lambda: model(batch)["loss"].backward(), device)


def measure(workload: Workload) -> list[Row]:
    from megabpdec.bench.peer import Peer, sequences_of  # `transformers` takes seconds, and only this needs it

    run, device = workload.run(), workload.device
    sequences = sequences_of(run, micro_batch(run))

    def figures(peak: int) -> Row:
        return {"peak_mb": peak / 1e6, "kb_per_token": peak / 1e3 / sum(map(len, sequences))}

    def our_peak() -> int:
        return activation_bytes(run, workload.kernel(run).attend, device, workload.dtype, workload.compiles(run))

    def peers_peak() -> int:
        peer = Peer(workload, run)
        batch = peer.collate(sequences)
        return _second_pass(lambda: peer.loss(batch).backward(), device)

    ours = attempt(lambda: figures(our_peak()))
    theirs = attempt(lambda: figures(peers_peak()), is_ours=False)
    if ours["status"] == theirs["status"] == "ok":
        ours["share_of_peer"] = ours["peak_mb"] / theirs["peak_mb"]
    return [{"side": "ours", **ours}, {"side": "transformers", **theirs}]


def _second_pass(forward_and_backward: Callable[[], object], device: torch.device) -> int:
    """The first leaves the gradients behind, and the second adds to them."""
    forward_and_backward()
    return peak_bytes(forward_and_backward, device)
