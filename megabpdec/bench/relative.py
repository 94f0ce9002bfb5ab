"""The `relative` suite: attention with the model's relative terms, forward and backward, tables included."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from megabpdec.bench.kernels import AttentionCalls, AttentionJob, attention_work, padded
from megabpdec.bench.results import Row, Side, compare
from megabpdec.bench.workload import Workload, build_batch, micro_batch_samples
from megabpdec.model.layers import Dropout, DropoutSite
from megabpdec.model.relative import distance_buckets
from megabpdec.objectives.batch import Capacity
from megabpdec_kernels.attention import RelativeTerms, VarlenMetadata
from megabpdec_kernels.attention.check import TABLES
from megabpdec_kernels.attention.reference import pair_buckets


def bench_relative(workload: Workload) -> list[Row]:
    """Times a global encoder layer's attention beside the same kernel without the terms, and beside PyTorch's SDPA.

    Our kernel has the run's hidden keys. SDPA hides none, so that all sequences share one matrix of buckets.
    """
    run, device = workload.run(), workload.device
    architecture = run.architecture
    attend, batch = workload.kernel(run).attend, build_batch(run, micro_batch_samples(run), Capacity()).to(device)
    lengths, heads, head_size = batch.cu_seqlens.diff().tolist(), architecture.heads, architecture.head_size
    scale = ((1 + architecture.content_terms) * head_size) ** -0.5

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, device=device).to(workload.dtype)

    query, key, value = random(sum(lengths), 3, heads, head_size).unbind(1)
    rows = architecture.relative_rows, heads
    tables = {
        TABLES[term]: random(*rows) if term == "bias" else random(*rows, head_size)
        for term in architecture.relative_terms
    }
    buckets = distance_buckets(architecture, False).to(device)
    varlen = VarlenMetadata(batch.cu_seqlens, batch.cu_seqlens, batch.key_limits[0], batch.max_seqlen, batch.max_seqlen)

    def terms(positions: Tensor, *given: Tensor) -> RelativeTerms:
        return RelativeTerms(positions, positions, buckets, **dict(zip(tables, given, strict=True)))

    def ours(job: AttentionJob, has_terms: bool = True) -> AttentionCalls:
        seeds = (
            Dropout(DropoutSite("bench", job.dropout, 0), batch.max_seqlen, heads).to(device).seeds(batch.dropout_seeds)
        )

        def call(query: Tensor, key: Tensor, value: Tensor, *given: Tensor) -> Tensor:
            return attend(query, key, value, varlen, seeds, scale, terms(batch.positions, *given) if given else None)

        return AttentionCalls(call, [[query, key, value, *(tables.values() if has_terms else ())]])

    def dense(job: AttentionJob) -> AttentionCalls:
        slots = torch.arange(max(lengths), device=device)
        pairs = pair_buckets(RelativeTerms(slots, slots, buckets))
        is_padding = slots >= batch.cu_seqlens.diff()[:, None, None, None] if min(lengths) < max(lengths) else None

        def call(query: Tensor, key: Tensor, value: Tensor, *given: Tensor) -> Tensor:
            mask = _dense_terms(query, key, terms(slots, *given), pairs, scale)
            mask = mask if is_padding is None else mask.masked_fill(is_padding, -torch.inf)
            return F.scaled_dot_product_attention(query, key, value, mask.contiguous(), job.dropout, scale=scale)

        calls = padded(job, call)
        return calls._replace(inputs=[[*calls.inputs[0], *tables.values()]])

    in_order = torch.cat([torch.arange(length) for length in lengths]).to(batch.cu_seqlens)
    all_keys = varlen._replace(limits=batch.cu_seqlens.diff().repeat_interleave(batch.cu_seqlens.diff()))
    expected, results = attend(query, key, value, all_keys, None, scale, terms(in_order, *tables.values())), []
    for rate in sorted({0.0, run.config.model.dropout}):
        job = AttentionJob(query, key, value, lengths, lengths, rate)
        sides = [
            Side("ours", partial(attention_work, ours, job, None), is_ours=True),
            Side("ours (no terms)", partial(attention_work, partial(ours, has_terms=False), job, None), is_ours=True),
            Side("sdpa (dense terms)", partial(attention_work, dense, job, expected)),
        ]
        results += [{"dropout": rate, **row} for row in compare(sides, workload.turns, device)]
    return results


def _dense_terms(query: Tensor, key: Tensor, relative: RelativeTerms, pairs: Tensor, scale: float) -> Tensor:
    """Every pair's terms, gathered as `transformers` does. `query` and `key` are [sequences, heads, tokens, size]."""
    parts, shape = [], (*query.shape[:2], *pairs.shape)
    if relative.bias is not None:
        parts.append(F.embedding(pairs, relative.bias).permute(2, 0, 1)[None])
    if relative.keys is not None:
        parts.append((query @ (relative.keys * scale).permute(1, 2, 0)).gather(3, pairs.expand(shape)))
    if relative.queries is not None:
        parts.append((key @ (relative.queries * scale).permute(1, 2, 0)).gather(3, pairs.T.expand(shape)).mT)
    return sum(parts[1:], parts[0])
