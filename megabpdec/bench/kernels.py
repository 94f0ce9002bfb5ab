"""The suites that time single operations, forward and backward, on a real micro-batch: `attention` and `pointwise`."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.utils.rnn import pad_sequence

from megabpdec.bench.results import Row, Side, Skip, Work, compare, require, time_work
from megabpdec.bench.workload import Workload, build_batch, micro_batch_samples
from megabpdec.model.architecture import Architecture
from megabpdec.model.layers import Dropout, DropoutSite, RotaryEmbedding, activate, build_norm
from megabpdec.objectives.batch import NO_LABEL, Batch, Capacity
from megabpdec_kernels.attention import VarlenMetadata
from megabpdec_kernels.attention.check import TOLERANCES
from megabpdec_kernels.cross_entropy import linear_cross_entropy
from megabpdec_kernels.fusion import fuse

COPY_BYTES = 1 << 28  # far more than any cache holds
BLOCK = 64  # queries


class AttentionJob(NamedTuple):
    """Packed attention inputs. A sequence's queries see the same prefix of its keys, or the part of it in a window."""

    query: Tensor  # [tokens, heads, head size], as are the next two
    key: Tensor
    value: Tensor
    lengths: list[int]
    visible: list[int]  # the number of keys that each sequence sees
    dropout: float
    radius: int | None = None  # of the window

    def is_near(self, query: Tensor, key: Tensor) -> Tensor:
        """Whether keys at these positions are in the window of queries at these."""
        assert self.radius is not None
        return (query - key).abs() <= self.radius

    def sequences(self) -> list[tuple[Tensor, Tensor, Tensor]]:
        """Each sequence's queries, with only the keys and values that they see."""
        parts = zip(*(tensor.split(self.lengths) for tensor in self[:3]), self.visible, strict=True)
        return [(query, key[:seen], value[:seen]) for query, key, value, seen in parts]


class AttentionCalls(NamedTuple):
    """The calls of one kernel that together compute a job."""

    attend: Callable[..., Tensor]
    inputs: list[list[Tensor]]  # the query, key and value of each call, and any relative tables
    repack: Callable[[list[Tensor]], Tensor] = torch.cat  # joins the calls' outputs in the job's layout


Prepare = Callable[[AttentionJob], AttentionCalls]  # arranges the inputs as one kernel prefers them, which is not timed


def bench_attention(workload: Workload) -> list[Row]:
    """Times a global encoder layer's attention beside PyTorch's SDPA and, on a GPU, FlashAttention, cuDNN and flex."""
    run, device = workload.run(), workload.device
    kernel, architecture = workload.kernel(run), run.architecture
    batch = build_batch(run, micro_batch_samples(run), Capacity()).to(device)
    packing = VarlenMetadata(
        batch.cu_seqlens, batch.cu_seqlens, batch.key_limits[0], batch.max_seqlen, batch.max_seqlen
    )
    lengths, visible = batch.cu_seqlens.diff().tolist(), batch.key_limits[0][batch.cu_seqlens[:-1]].tolist()
    qkv = torch.randn(sum(lengths), 3, architecture.heads, architecture.head_size, device=device)
    query, key, value = qkv.to(workload.dtype).unbind(1)

    def ours(job: AttentionJob) -> AttentionCalls:
        dropout = Dropout(DropoutSite("bench", job.dropout, 0), batch.max_seqlen, architecture.heads).to(device)
        attend = partial(kernel.attend, varlen=packing, seeds=dropout.seeds(batch.dropout_seeds))
        return AttentionCalls(attend, [[query, key, value]])

    preparers = {f"ours: {kernel.name}": ours, **PEERS, **(GPU_PEERS if device.type == "cuda" else {})}
    expected, rows = kernel.attend(query, key, value, packing, None), []
    for rate in sorted({0.0, run.config.model.dropout}):
        job = AttentionJob(query, key, value, lengths, visible, rate)
        build = partial(attention_work, job=job, expected=expected)
        sides = [Side(name, partial(build, prepare), prepare is ours) for name, prepare in preparers.items()]
        for row in compare(sides, workload.turns, device):
            if row["status"] == "ok":  # two matmuls forward and four backward, over the visible keys
                pairs = sum(queries * keys for queries, keys in zip(lengths, visible, strict=True))
                row["tflops"] = 12 * architecture.hidden * pairs / sum(lengths) * row["tokens_per_s"] / 1e12
            rows.append({"dropout": rate, **row})
    return rows


def attention_work(prepare: Prepare, job: AttentionJob, expected: Tensor | None) -> Work:
    """A side's forward and backward pass. Without dropout, its output must first match ours, if that is given."""
    attend, inputs, repack = prepare(job)
    inputs = [[tensor.detach().requires_grad_() for tensor in call] for call in inputs]
    outputs = [attend(*call).detach() for call in inputs]
    if expected is not None and not job.dropout:
        error = (repack(outputs) - expected).abs().max().item()
        require(error <= 2 * TOLERANCES[expected.dtype], f"its output differs from ours by {error:.2g}")
    leaves, gradients = [tensor for call in inputs for tensor in call], list(map(torch.randn_like, outputs))

    def work() -> float:
        torch.autograd.grad([attend(*call) for call in inputs], leaves, gradients)
        return len(job.query)

    return work


def dense_mask(job: AttentionJob, backend: SDPBackend | None = None) -> AttentionCalls:
    """One SDPA call on padded sequences, with an additive mask."""
    max_seqlen, device = max(job.lengths), job.query.device
    slots = torch.arange(max_seqlen, device=device)
    is_hidden = slots >= torch.tensor(job.visible, device=device)[:, None, None, None]
    if job.radius is not None:
        is_hidden = is_hidden | ~job.is_near(slots[:, None], slots)
    mask = job.query.new_zeros(len(job.lengths), 1, max_seqlen, max_seqlen).masked_fill(is_hidden, -torch.inf)
    return padded(job, _sdpa(job, backend, mask))


def by_shape(job: AttentionJob, backend: SDPBackend | None = None) -> AttentionCalls:
    """One SDPA call, with no mask, for the sequences of each shape. Full-length sequences have only two shapes."""
    sequences, groups = job.sequences(), defaultdict(list)
    for index, shape in enumerate(zip(job.lengths, job.visible, strict=True)):
        groups[shape].append(index)
    inputs = [
        [torch.stack([sequences[index][part] for index in group]).transpose(1, 2) for part in range(3)]
        for group in groups.values()
    ]

    def repack(outputs: list[Tensor]) -> Tensor:
        order = [index for group in groups.values() for index in group]
        grouped = [sequence for output in outputs for sequence in output.transpose(1, 2)]
        return torch.cat([grouped[position] for position in torch.tensor(order).argsort().tolist()])

    return AttentionCalls(_sdpa(job, backend), inputs, repack)


def in_blocks(job: AttentionJob) -> AttentionCalls:
    """One SDPA call in which each block of queries gets only the keys around it. Its work is linear in the length."""
    assert job.radius is not None
    radius, max_seqlen, device = job.radius, max(job.lengths), job.query.device
    span, filler = BLOCK + 2 * radius, -max_seqlen % BLOCK
    starts = torch.arange(0, max_seqlen, BLOCK, device=device)[:, None, None]
    offsets = torch.arange(span, device=device)
    queries, keys = starts + offsets[:BLOCK, None], starts - radius + offsets  # positions: [blocks, BLOCK, span]
    visible = torch.tensor(job.visible, device=device)[:, None, None, None]
    sees = (job.is_near(queries, keys) & (keys >= 0) & (keys < visible)).flatten(0, 1)[:, None]
    sdpa = _sdpa(job, None, job.query.new_zeros(sees.shape).masked_fill(~sees, -torch.inf))

    def cut(values: Tensor, margin: int) -> Tensor:
        """From [sequences, heads, tokens, size] to [sequences x blocks, heads, BLOCK + 2 margins, size]."""
        widened = F.pad(values.transpose(1, 2), (0, 0, 0, 0, margin, margin + filler))
        slots = (starts + offsets[: BLOCK + 2 * margin]).flatten()
        blocks = widened.index_select(1, slots) if margin else widened
        return blocks.reshape(len(sees), -1, *widened.shape[2:]).transpose(1, 2)

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        attended = sdpa(cut(query, 0), cut(key, radius), cut(value, radius)).transpose(1, 2)
        return attended.reshape(len(query), -1, *attended.shape[2:])[:, :max_seqlen].transpose(1, 2)

    return padded(job, attend)


def flash(job: AttentionJob) -> AttentionCalls:
    """FlashAttention, through the operator behind `varlen_attn`, since that function has no dropout."""
    cu_seqlens = [
        torch.tensor([0, *accumulate(counts)], dtype=torch.int32, device=job.query.device)
        for counts in (job.lengths, job.visible)
    ]
    settings = (*cu_seqlens, max(job.lengths), max(job.visible), job.dropout, False, False)  # not causal; no debug mask
    inputs = [torch.cat(parts) for parts in zip(*job.sequences(), strict=True)]
    forward = partial(
        torch.ops.aten._flash_attention_forward, window_size_left=job.radius, window_size_right=job.radius
    )
    return AttentionCalls(lambda *tensors: forward(*tensors, *settings)[0], [inputs])


def flex(job: AttentionJob) -> AttentionCalls:
    if job.dropout:
        raise Skip("it has no dropout")
    max_seqlen, visible = max(job.lengths), torch.tensor(job.visible, dtype=torch.int32, device=job.query.device)

    def sees(sequence: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        is_visible = key < visible[sequence]
        return is_visible if job.radius is None else is_visible & job.is_near(query, key)

    mask = create_block_mask(sees, len(visible), None, max_seqlen, max_seqlen, device=visible.device)
    compiled = torch.compile(flex_attention, dynamic=False)
    return padded(job, partial(compiled, block_mask=mask))


def _sdpa(job: AttentionJob, backend: SDPBackend | None, mask: Tensor | None = None) -> Callable[..., Tensor]:
    # cuDNN drops in sixteenths, and newer PyTorch refuses it any other rate.
    rate = round(job.dropout * 16) / 16 if backend == SDPBackend.CUDNN_ATTENTION else job.dropout

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        with nullcontext() if backend is None else sdpa_kernel(backend):
            return F.scaled_dot_product_attention(query, key, value, mask, rate)

    return attend


def padded(job: AttentionJob, attend: Callable[..., Tensor]) -> AttentionCalls:
    inputs = [pad_sequence(list(tensor.split(job.lengths)), batch_first=True).transpose(1, 2) for tensor in job[:3]]
    is_real = torch.arange(max(job.lengths)) < torch.tensor(job.lengths)[:, None]
    return AttentionCalls(attend, [inputs], lambda outputs: outputs[0].transpose(1, 2)[is_real])


PEERS: dict[str, Prepare] = {"sdpa (dense mask)": dense_mask, "sdpa (by shape)": by_shape}
GPU_PEERS: dict[str, Prepare] = {
    "flash (varlen)": flash,
    "cudnn (by shape)": partial(by_shape, backend=SDPBackend.CUDNN_ATTENTION),
    "cudnn (dense mask)": partial(dense_mask, backend=SDPBackend.CUDNN_ATTENTION),
    "flex": flex,
}


ACTIVATION_NAMES = {  # alone, and gated
    "gelu": ("GELU", "GeGLU"),
    "gelu_pytorch_tanh": ("GELU", "GeGLU"),
    "silu": ("SiLU", "SwiGLU"),
    "relu": ("ReLU", "ReGLU"),
}


class OpChain(NamedTuple):
    """Consecutive operations, as our model runs them and in plain PyTorch."""

    name: str
    ours: Callable[..., Tensor]
    plain: Callable[..., Tensor]
    shapes: Sequence[tuple[int, ...]]  # of its inputs
    min_elements_moved: int | None  # that the two passes must read or write; None if matmuls dominate
    weights: tuple[Tensor, ...] = ()


def bench_pointwise(workload: Workload) -> list[Row]:
    """Times the memory-bound chains of operations between the matmuls, as a share of the memory's bandwidth."""
    run, device, dtype = workload.run(), workload.device, workload.dtype
    is_compiled = workload.compiles(run)
    batch, rows = build_batch(run, micro_batch_samples(run)).to(device), []
    tokens, bandwidth = batch.counts["tokens"], memory_bandwidth(device)

    def chain_work(function: Callable[..., Tensor], chain: OpChain) -> Work:
        inputs = [torch.randn(shape, device=device).to(dtype).requires_grad_() for shape in chain.shapes]
        gradient = torch.randn_like(function(*inputs))

        def work() -> float:
            torch.autograd.grad(function(*inputs), [*inputs, *chain.weights], gradient)
            return tokens

        return work

    in_blocks = block_chains(run.architecture, batch, run.config.model.dropout, dtype)
    chains = [chain._replace(ours=fuse(chain.ours)) if is_compiled else chain for chain in in_blocks]
    for chain in [*chains, head_chain(run.architecture, batch, is_compiled)]:
        ours = Side("ours (compiled)" if is_compiled else "ours", partial(chain_work, chain.ours, chain), is_ours=True)
        for row in compare([ours, Side("plain", partial(chain_work, chain.plain, chain))], workload.turns, device):
            if row["status"] == "ok" and chain.min_elements_moved:
                rate = chain.min_elements_moved * dtype.itemsize * row["tokens_per_s"] / tokens
                row |= {"gb_per_s": rate / 1e9, "bandwidth_share": rate / bandwidth}
            rows.append({"chain": chain.name, **row})
    return rows


def memory_bandwidth(device: torch.device) -> float:
    """The bytes that a large copy reads and writes each second."""
    source, target = torch.ones(2, COPY_BYTES // 4, device=device)
    rounds = (time_work(lambda: 2 * target.copy_(source).nbytes, device, repeats=4) for _ in range(3))
    return max(moved / seconds for moved, seconds in rounds)


def block_chains(architecture: Architecture, batch: Batch, rate: float, dtype: torch.dtype) -> Iterator[OpChain]:
    tokens, hidden, mlp, device = len(batch.positions), architecture.hidden, architecture.mlp, batch.positions.device
    dropout = Dropout(DropoutSite("bench", rate, 0), hidden).to(device)
    norm = build_norm(architecture).to(device, dtype)
    weights = tuple(norm.parameters())
    plain_norm = partial(F.rms_norm if architecture.norm == "rms_norm" else F.layer_norm, eps=architecture.norm_eps)
    activation = partial(activate, activation=architecture.activation)
    activation_name, gated_name = ACTIVATION_NAMES[architecture.activation]
    head_size = architecture.head_size // 2 * 2  # a model without RoPE may have an odd one
    rope = RotaryEmbedding.build(batch.positions, head_size, architecture.rope_theta, dtype)
    cos, sin = rope.cos, rope.signed_sin[..., head_size // 2 :].repeat(1, 1, 2)

    def rotated(values: Tensor) -> Tensor:
        first, second = values.chunk(2, -1)
        return values * cos + torch.cat([-second, first], -1) * sin

    def biased(values: Tensor, bias: Tensor) -> Tensor:
        return activation(values + bias)

    def gated(values: Tensor) -> Tensor:
        wide, gate = values.chunk(2, -1)
        return activation(wide) * gate

    yield OpChain(
        f"bias + dropout + residual + {type(norm).__name__}",
        lambda values, bias, residual: norm(residual + dropout(values + bias, batch.dropout_seeds)),
        lambda values, bias, residual: plain_norm(residual + F.dropout(values + bias, rate), [hidden], *weights),
        [(tokens, hidden), (hidden,), (tokens, hidden)],
        8 * tokens * hidden,
        weights,
    )
    yield OpChain(f"bias + {activation_name}", biased, biased, [(tokens, mlp), (mlp,)], 5 * tokens * mlp)
    yield OpChain(gated_name, gated, gated, [(tokens, 2 * mlp)], 8 * tokens * mlp)
    heads = [(tokens, architecture.heads, head_size)]
    yield OpChain("rotary", lambda values: rope.apply(values), rotated, heads, 4 * tokens * hidden)


def head_chain(architecture: Architecture, batch: Batch, is_compiled: bool) -> OpChain:
    labels, hidden, words = batch.labels.long(), architecture.output_width, architecture.vocab_size
    counted = labels != NO_LABEL
    return OpChain(
        "linear + cross-entropy",
        lambda values, weight, bias: linear_cross_entropy(values, weight, bias, labels, counted, is_compiled).total,
        lambda *inputs: F.cross_entropy(F.linear(*inputs).float(), labels, ignore_index=NO_LABEL, reduction="sum"),
        [(len(labels), hidden), (words, hidden), (words,)],
        None,
    )
