"""Compares an attention with the reference, forward and backward, without touching torch's random state."""

from collections.abc import Callable, Sequence
from itertools import accumulate, product
from typing import NamedTuple

import torch
from torch import Tensor

from megabpdec_kernels.attention.reference import Attend, RelativeTerms, VarlenMetadata, reference_attention
from megabpdec_kernels.attention.window import with_window
from megabpdec_kernels.dropout import DropoutSeeds

# Several times the error that rounding gives. TF32 in place of fp32 would be off by about 1e-3.
TOLERANCES = {torch.float64: 1e-12, torch.float32: 2e-5, torch.float16: 5e-3, torch.bfloat16: 4e-2}
RESULTS = ("output", "query gradient", "key gradient", "value gradient")
TABLES = {"bias": "bias", "c2p": "keys", "p2c": "queries"}  # each relative term's field in `RelativeTerms`


class KernelMismatch(RuntimeError):
    """A kernel's results differ from its reference's by more than rounding explains."""


class Visibility(NamedTuple):
    """One sequence of a test case: its number of keys, and how many of them each query sees."""

    keys: int
    limits: Sequence[int]  # one for each query


class Case(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    varlen: VarlenMetadata
    seeds: DropoutSeeds | None
    grad_out: Tensor
    softmax_scale: float | None = None
    relative: RelativeTerms | None = None

    @property
    def tables(self) -> dict[str, Tensor]:
        """The relative tables that it has, by term."""
        tables = {term: getattr(self.relative, field, None) for term, field in TABLES.items()}
        return {term: table for term, table in tables.items() if table is not None}

    def with_tensors(self, convert: Callable[[Tensor], Tensor]) -> "Case":
        """Converts the tensors that get gradients."""
        tables = {TABLES[term]: convert(table) for term, table in self.tables.items()}
        relative = self.relative and self.relative._replace(**tables)
        query, key, value = map(convert, self[:3])
        return self._replace(query=query, key=key, value=value, relative=relative)


AWKWARD = (
    Visibility(261, [199] * 133),  # several tiles each way, and a whole tile of keys that no query sees
    Visibility(1, [1]),
    Visibility(5, []),
    Visibility(0, [0, 0]),
    Visibility(150, range(151)),  # causal, from a query that sees nothing
)
EVEN = (Visibility(70, [66] * 70),) * 2  # the Triton kernels find their tiles another way when lengths are alike
RADIUS = 37  # narrow enough for these sequences to have tiles that are skipped
REACH = 88  # of the relative buckets. Some distances are longer


def check_attention(
    attend: Attend,
    head_size: int,
    dtype: torch.dtype,
    device: torch.device,
    dropout: float,
    windows: bool = False,
    terms: Sequence[str] = (),
) -> float:
    """Returns the largest error on two small batches, or raises `KernelMismatch`.

    With `windows`, the batches are also run with a sliding window. They have the relative terms that `terms` names.
    """
    cases = product((AWKWARD, EVEN), (None, RADIUS) if windows else (None,))
    return max(
        check_case(attend, make_case(batch, head_size, dtype, device, dropout, radius=radius, terms=terms))
        for batch, radius in cases
    )


def check_case(attend: Attend, case: Case) -> float:
    query, seeds = case.query, case.seeds
    exact = run_case(reference_attention, case.with_tensors(Tensor.double)._replace(grad_out=case.grad_out.double()))
    names = *RESULTS, *(f"{term} table's gradient" for term in case.tables)
    unit = seeds.scale if seeds else 1.0  # dropout enlarges what it keeps, and its rounding with it
    errors = {
        name: _error(actual, expected, unit if name in RESULTS else unit + _largest_rms(expected))
        for name, actual, expected in zip(names, run_case(attend, case), exact, strict=True)
    }
    name, error = max(errors.items(), key=lambda item: item[1])
    tolerance = TOLERANCES[query.dtype]
    if error > tolerance:
        setting = f"{query.dtype} on {query.device}, head size {query.shape[2]}"
        if case.varlen.window:
            setting += ", sliding window"
        if case.relative:
            setting += f", relative terms {' + '.join(case.tables)}"
        raise KernelMismatch(
            f"attention's {name} is off by {error:.2g}, where rounding explains {tolerance:.2g} "
            f"({setting}, dropout {seeds.rate if seeds else 0})"
        )
    return error


def run_case(attend: Attend, case: Case) -> tuple[Tensor, ...]:
    """Returns the tensors that `RESULTS` names, and then the gradients of `case.tables`."""
    case = case.with_tensors(lambda tensor: tensor.detach().requires_grad_())
    with torch.enable_grad(), torch.autocast(case.query.device.type, enabled=False):
        out = attend(case.query, case.key, case.value, case.varlen, case.seeds, case.softmax_scale, case.relative)
        return out.detach(), *torch.autograd.grad(out, [*case[:3], *case.tables.values()], case.grad_out)


def make_case(
    sequences: Sequence[Visibility],
    head_size: int,
    dtype: torch.dtype,
    device: torch.device,
    dropout: float,
    heads: int = 2,
    radius: int | None = None,
    terms: Sequence[str] = (),
    reach: int = REACH,
) -> Case:
    """Random inputs, as strided views of one fused tensor, which is how a model holds them."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device, dtype)

    def odd_seeds(*shape: int) -> Tensor:
        return torch.randint(-(2**31), 2**31, shape, generator=generator, device="cpu").to(device, torch.int32) | 1

    def integers(values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=device)

    query_counts = [len(sequence.limits) for sequence in sequences]
    key_counts = [sequence.keys for sequence in sequences]
    queries, keys = sum(query_counts), sum(key_counts)
    varlen = VarlenMetadata(
        integers([0, *accumulate(query_counts)]),
        integers([0, *accumulate(key_counts)]),
        integers([limit for sequence in sequences for limit in sequence.limits]),
        max(query_counts),
        max(key_counts),
    )
    query, key, value = normal(max(queries, keys), 3, heads, head_size).unbind(1)
    grad_out = normal(queries, heads, head_size)
    seeds = DropoutSeeds(dropout, odd_seeds(queries), odd_seeds(heads, varlen.max_seqlen_k)) if dropout else None
    case = Case(query[:queries], key[:keys], value[:keys], varlen, seeds, grad_out)
    if radius is None and not terms:
        return case
    by_sequence = [_positions(sequence, generator) for sequence in sequences]
    query_positions, key_positions = (torch.cat(parts).to(device) for parts in zip(*by_sequence, strict=True))
    if radius is not None:
        case = case._replace(varlen=with_window(varlen, query_positions, key_positions, radius))
    if not terms:
        return case
    buckets = _buckets(reach)
    rows = max(buckets) + 1, heads
    tables = {TABLES[term]: normal(*rows) if term == "bias" else normal(*rows, head_size) for term in terms}
    relative = RelativeTerms(query_positions.int(), key_positions.int(), integers(buckets), **tables)
    return case._replace(softmax_scale=(3 * head_size) ** -0.5, relative=relative)


def _buckets(reach: int) -> list[int]:
    """Like DeBERTa's: one for each distance up to a quarter of the reach, then one for every three. 512 gives 512."""
    exact = reach // 4
    offsets = [max(distance - exact, 0) // 3 + min(distance, exact) for distance in range(reach + 1)]
    below = [offsets[-1] - offset for offset in reversed(offsets)]
    return below + [min(offsets[-1] + offset, 2 * offsets[-1] - 1) for offset in offsets[1:]]


def _positions(sequence: Visibility, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """The written positions of the queries and of the keys. The queries are the sequence's last tokens.

    Under a single limit, the tokens past it come from random places, as BPDec's hidden tokens do.
    """
    queries = len(sequence.limits)
    length = max(queries, sequence.keys)
    in_order = sequence.limits[0] if len(set(sequence.limits)) == 1 else length
    positions = torch.randperm(length, generator=generator, device="cpu")
    positions[:in_order] = positions[:in_order].sort().values
    return positions[length - queries :], positions[: sequence.keys]


def _largest_rms(gradient: Tensor) -> float:
    """Of any bucket. A table's gradient sums many pairs, so its rounding follows this, however small one element is."""
    return gradient.flatten(1).square().mean(1).max().sqrt().item()


def _error(actual: Tensor, expected: Tensor, unit: float) -> float:
    """Absolute for values below `unit`, and relative for larger ones."""
    errors = (actual.double() - expected).abs() / (unit + expected.abs())
    return errors.nan_to_num(nan=torch.inf, posinf=torch.inf).max().item() if errors.numel() else 0.0
