"""Relative positions: the buckets of distances, and the tables that attention looks up by bucket.

The kernels add the terms to the scores (`RelativeTerms`). All layers of the encoder share one set of tables, and all
layers of a decoder share another.
"""

import math
from functools import cache

import torch
from torch import Tensor, nn

from megabpdec import _native
from megabpdec.model.architecture import Architecture
from megabpdec.model.layers import Dropout, DropoutSite, Linear, build_norm, name_hash


def _t5_buckets(distances: Tensor, buckets: int, max_distance: int, is_causal: bool) -> Tensor:
    """Half of a side's buckets hold one distance each. The others widen logarithmically up to `max_distance`."""
    per_side = buckets if is_causal else buckets // 2
    exact = per_side // 2
    lengths = distances.clamp(min=0) if is_causal else distances.abs()
    steps = (lengths.clamp(min=exact).float() / exact).log() / math.log(max_distance / exact) * (per_side - exact)
    on_side = torch.where(lengths < exact, lengths, (exact + steps.long()).clamp(max=per_side - 1))
    return on_side if is_causal else on_side + per_side * (distances < 0)


def _deberta_buckets(distances: Tensor, buckets: int, max_distance: int) -> Tensor:
    """Each side has `buckets` rows, and the middle row is distance 0. Without buckets, each distance has a row."""
    lengths, per_side, exact = distances.abs(), buckets or max_distance, buckets // 2
    if buckets:
        steps = (lengths.clamp(min=exact) / exact).log() / torch.tensor((max_distance - 1) / exact).log() * (exact - 1)
        lengths = torch.where(lengths <= exact, lengths, exact + steps.ceil().long())
    return (per_side + lengths * distances.sign()).clamp(0, 2 * per_side - 1)


@cache
def distance_buckets(architecture: Architecture, is_causal: bool) -> Tensor:
    """`RelativeTerms.buckets`. Logarithms are taken in fp32, to round at a bucket's edge as `transformers` does."""
    buckets, max_distance = architecture.relative_buckets, architecture.relative_distance
    longest = max(max_distance, architecture.max_positions)
    with torch.device("cpu"):
        distances = torch.arange(-longest, longest + 1)
        if architecture.relative_bucketing == "t5":
            found = _t5_buckets(distances, buckets, max_distance, is_causal)
        else:
            found = _deberta_buckets(distances, buckets, max_distance)
    differs = torch.where(distances < 0, found != found[0], found != found[-1])
    reach = min(longest, int((distances.abs() * differs).max()) + 1)  # beyond it, each side has one bucket
    return found[longest - reach : longest + reach + 1].int()


class Table(nn.Module):
    """A weight that is used whole."""

    def __init__(self, rows: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(rows, width))

    def forward(self) -> Tensor:
        return self.weight.clone()  # ZeRO 3 frees the weight itself when this call returns


class RelativeEmbeddings(nn.Module):
    """DeBERTa's vector for each bucket, from which a layer projects the buckets' queries and keys."""

    row_seeds: Tensor

    def __init__(self, architecture: Architecture, site: DropoutSite) -> None:
        super().__init__()
        self.table = Table(architecture.relative_rows, architecture.hidden)
        self.norm = build_norm(architecture, present=architecture.relative_norm)
        self.dropout = Dropout(site, architecture.hidden)
        seeds = _native.site_seeds(site.seed, name_hash((site / "rows").name), 1, architecture.relative_rows)
        self.register_buffer("row_seeds", torch.from_numpy(seeds), persistent=False)

    def forward(self, step_seed: Tensor) -> Tensor:
        """The table belongs to no sample, so a whole step has one dropout mask, however it is split among ranks."""
        return self.dropout(self.norm(self.table()), self.row_seeds * step_seed)


class RelativePositions(nn.Module):
    """One layer's tables. `query` and `key` exist only if the buckets don't use the tokens' projections."""

    buckets: Tensor

    def __init__(self, architecture: Architecture, site: DropoutSite, is_causal: bool) -> None:
        super().__init__()
        self.terms, self.shares_projections = architecture.relative_terms, architecture.share_relative_projections
        self.register_buffer("buckets", distance_buckets(architecture, is_causal), persistent=False)
        self.head_bias = Table(architecture.relative_rows, architecture.heads) if "bias" in self.terms else None
        self.embeddings = RelativeEmbeddings(architecture, site) if architecture.content_terms else None

        def projection(term: str) -> Linear | None:
            if self.shares_projections or term not in self.terms:
                return None
            return Linear(architecture.hidden, architecture.attention_width, architecture.attention_bias)

        self.query, self.key = projection("p2c"), projection("c2p")
