"""The `window` suite: a local layer's time per token must not grow with the length."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

from megabpdec.bench import kernels
from megabpdec.bench.kernels import AttentionCalls, AttentionJob, Prepare, attention_work
from megabpdec.bench.results import Row, Side, Skip, Work, compare
from megabpdec.bench.workload import Workload, build_batch, micro_batch_samples
from megabpdec.model.attention import AttentionContexts, TransformerBlock
from megabpdec.model.layers import DropoutSite
from megabpdec.objectives.batch import Capacity
from megabpdec.training.run import Run
from megabpdec_kernels.attention import VarlenMetadata, with_window
from megabpdec_kernels.attention.check import Case, check_case
from megabpdec_kernels.fusion import compile_settings

LENGTH_FACTORS = (1, 8)
MAX_DENSE_LENGTH = 8192  # beyond it, a score or a mask for every pair of tokens takes too much memory
PEERS: dict[str, Prepare] = {"sdpa (dense mask)": kernels.dense_mask, "sdpa (in blocks)": kernels.in_blocks}
GPU_PEERS: dict[str, Prepare] = {"flash (varlen)": kernels.flash, "flex": kernels.flex}


class LocalLayer:
    """The run's last local layer, and a micro-batch for it. As in a step, the window's ranges are found beforehand."""

    def __init__(self, workload: Workload, run: Run) -> None:
        architecture, device, dtype = run.architecture, workload.device, workload.dtype
        self.length, self._attend = run.config.data.seq_len, workload.kernel(run).attend
        index = max(filter(architecture.is_local, range(architecture.layers)))
        site = DropoutSite("bench", run.config.model.dropout, 0)
        self._layer = TransformerBlock(architecture, site, self._attend, index).to(device, dtype)
        if workload.compiles(run):
            self._layer.compile(**compile_settings())

        spec = self._layer.attention.spec
        batches = (build_batch(run, samples, Capacity()).to(device) for samples in (micro_batch_samples(run), range(1)))
        self._context, self._first_sample = (
            AttentionContexts(batch, architecture.head_size, dtype).for_tokens(spec, 0) for batch in batches
        )
        lengths = self._context.varlen.cu_seqlens_q.diff().tolist()
        query, key, value = (
            torch.randn(sum(lengths), 3, architecture.heads, architecture.head_size).to(device, dtype).unbind(1)
        )
        self._job = AttentionJob(query, key, value, lengths, lengths, site.rate, spec.radius)

    def whole(self) -> Work:
        hidden = self._job.query.flatten(1).contiguous().requires_grad_()
        gradient = torch.randn_like(hidden)

        def work() -> float:
            torch.autograd.grad(self._layer(hidden, self._context), [hidden, *self._layer.parameters()], gradient)
            return len(hidden)

        return work

    def attention(self) -> Work:
        """Our kernel, with the run's hidden keys. It must first match the reference on one head of one sample."""
        if self.length <= MAX_DENSE_LENGTH:
            varlen = self._first_sample.varlen
            query, key, value = (tensor[: len(varlen.limits), :1] for tensor in self._job[:3])
            check_case(self._attend, Case(query, key, value, varlen, None, torch.randn_like(query)))
        seeds = self._layer.attention.weight_dropout.seeds(self._context.dropout_seeds)
        attend = partial(self._attend, varlen=self._context.varlen, seeds=seeds)
        return attention_work(lambda job: AttentionCalls(attend, [list(job[:3])]), self._job, expected=None)

    def peer(self, prepare: Prepare) -> Work:
        """A peer's attention. It hides no keys, as in ModernBERT, since FlashAttention's window can't."""
        if prepare is kernels.dense_mask and self.length > MAX_DENSE_LENGTH:
            raise Skip("its mask would be too large")
        job, cu_seqlens = self._job, self._context.varlen.cu_seqlens_q
        assert job.radius is not None
        positions = torch.cat([torch.arange(length) for length in job.lengths]).to(cu_seqlens)
        limits = cu_seqlens.diff().repeat_interleave(cu_seqlens.diff())
        varlen = VarlenMetadata(cu_seqlens, cu_seqlens, limits, max(job.lengths), max(job.lengths))
        expected = self._attend(*job[:3], with_window(varlen, positions, positions, job.radius), None)
        return attention_work(prepare, job, expected)


def bench_window(workload: Workload) -> list[Row]:
    """Times a local layer, forward and backward, at `data.seq_len` and at 8 times that, on equally many tokens.

    The `ratio` in a row of the greater length is its time per token over that at the lesser.
    """
    layers = [LocalLayer(workload, run) for run in workload.longer_runs(LENGTH_FACTORS)]

    def rows(part: str, side: str, build: Callable[[LocalLayer], Work]) -> Iterator[Row]:
        lengths = [Side(side, partial(build, layer), is_ours=side == "ours") for layer in layers]
        for layer, row in zip(layers, compare(lengths, workload.turns, workload.device), strict=True):
            yield {"part": part, "side": side, "length": layer.length, **row}

    results = [*rows("layer", "ours", LocalLayer.whole), *rows("attention", "ours", LocalLayer.attention)]
    for name, prepare in (PEERS | (GPU_PEERS if workload.device.type == "cuda" else {})).items():
        results += rows("attention", name, partial(LocalLayer.peer, prepare=prepare))
    return results
