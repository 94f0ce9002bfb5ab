"""One encoder layer's attention, forward and backward, on a real micro-batch."""

from collections.abc import Callable
from functools import partial

import torch
from torch.nn.attention import SDPBackend

from megabpdec.bench.attention_peers import Calls, Job, by_shape, dense_mask, flash, flex
from megabpdec.bench.results import Row, require
from megabpdec.bench.timing import Side, Work, compare
from megabpdec.bench.workload import Workload, batch_of, micro_batch
from megabpdec.model.layers import Dropout, DropoutSite
from megabpdec.objectives.batch import Capacity
from megabpdec_kernels.attention import Packing
from megabpdec_kernels.attention.check import TOLERANCES

Layout = Callable[[Job], Calls]

PEERS: dict[str, Layout] = {"sdpa (dense mask)": dense_mask, "sdpa (by shape)": by_shape}
GPU_PEERS: dict[str, Layout] = {
    "flash (varlen)": flash,
    "cudnn (by shape)": partial(by_shape, backend=SDPBackend.CUDNN_ATTENTION),
    "cudnn (dense mask)": partial(dense_mask, backend=SDPBackend.CUDNN_ATTENTION),
    "flex": flex,
}


def measure(workload: Workload) -> list[Row]:
    run, device = workload.run(), workload.device
    kernel, architecture = workload.kernel(run), run.architecture
    batch = batch_of(run, micro_batch(run), Capacity()).to(device)
    packing = Packing(batch.offsets, batch.offsets, batch.limits[0], batch.max_length, batch.max_length)
    lengths, visible = batch.offsets.diff().tolist(), packing.limits[batch.offsets[:-1]].tolist()
    fused = torch.randn(sum(lengths), 3, architecture.heads, architecture.head_size, device=device)
    query, key, value = fused.to(workload.dtype).unbind(1)

    def ours(job: Job) -> Calls:
        dropout = Dropout(DropoutSite("bench", job.dropout, 0), batch.max_length, architecture.heads).to(device)
        noise = dropout.noise(batch.dropout_keys)
        return Calls(partial(kernel.attend, packing=packing, noise=noise), [[query, key, value]])

    layouts = {f"ours: {kernel.name}": ours, **PEERS, **(GPU_PEERS if device.type == "cuda" else {})}
    expected, rows = kernel.attend(query, key, value, packing, None), []
    for rate in sorted({0.0, run.config.model.dropout}):
        job = Job(query, key, value, lengths, visible, rate)
        sides = [Side(name, partial(_passes, lay, job, expected), lay is ours) for name, lay in layouts.items()]
        for row in compare(sides, workload.turns, device):
            if row["status"] == "ok":  # two products forward and four backward, over the keys that are seen
                pairs = sum(queries * keys for queries, keys in zip(lengths, visible, strict=True))
                row["tflops"] = 12 * architecture.hidden * pairs / sum(lengths) * row["tokens_per_s"] / 1e12
            rows.append({"dropout": rate, **row})
    return rows


def _passes(lay_out: Layout, job: Job, expected: torch.Tensor) -> Work:
    """Without dropout, a side is timed only once its output has matched ours."""
    attend, inputs, packed = lay_out(job)
    inputs = [[tensor.detach().requires_grad_() for tensor in call] for call in inputs]
    outputs = [attend(*call).detach() for call in inputs]
    if not job.dropout:
        error = (packed(outputs) - expected).abs().max().item()
        require(error <= 2 * TOLERANCES[expected.dtype], f"its output differs from ours by {error:.2g}")
    leaves, gradients = [tensor for call in inputs for tensor in call], list(map(torch.randn_like, outputs))

    def work() -> float:
        torch.autograd.grad([attend(*call) for call in inputs], leaves, gradients)
        return len(job.query)

    return work
