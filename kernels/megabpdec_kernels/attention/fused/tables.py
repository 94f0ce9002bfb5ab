"""The matmuls around the attention kernels: from relative tables to each token's terms, and back for the gradients.

Nothing here outlives a call. The backward pass computes the terms again.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from megabpdec_kernels.attention.operator import AttentionInputs


class TokenTerms(NamedTuple):
    """Each token's scaled product with every row of a table, as [tokens, heads, buckets]."""

    of_queries: Tensor | None = None  # content-to-position
    of_keys: Tensor | None = None  # position-to-content


class BucketSums(NamedTuple):
    """The gradients of the queries' or the keys' scores, summed by bucket in fixed point."""

    units: Tensor | None = None  # fp32 [tokens, heads, 1]
    sums: Tensor | None = None  # int32 [tokens, heads, buckets]


def token_terms(inputs: AttentionInputs) -> TokenTerms:
    def products(tokens: Tensor, table: Tensor | None) -> Tensor | None:
        if table is None:
            return None
        terms = tokens.new_empty(*tokens.shape[:2], len(table))
        _by_head(terms).baddbmm_(_by_head(tokens), _by_head(table).mT, beta=0, alpha=inputs.softmax_scale)
        return terms

    if (relative := inputs.relative) is None:
        return TokenTerms()
    return TokenTerms(products(inputs.query, relative.keys), products(inputs.key, relative.queries))


def empty_sums(inputs: AttentionInputs) -> tuple[BucketSums, BucketSums]:
    """For the queries and for the keys, where a table needs them."""
    if (relative := inputs.relative) is None:
        return BucketSums(), BucketSums()

    def zeros(tokens: Tensor) -> BucketSums:
        units = tokens.new_empty(*tokens.shape[:2], 1, dtype=torch.float32)
        return BucketSums(units, tokens.new_zeros(*tokens.shape[:2], len(relative.tables[0]), dtype=torch.int32))

    return (
        BucketSums() if relative.bias is None and relative.keys is None else zeros(inputs.query),
        BucketSums() if relative.queries is None else zeros(inputs.key),
    )


def table_gradients(
    inputs: AttentionInputs, terms: TokenTerms, sums: tuple[BucketSums, BucketSums], d_query: Tensor, d_key: Tensor
) -> list[Tensor]:
    """Returns the tables' gradients, and adds the terms' share to `d_query` and `d_key`. It overwrites `terms`."""
    if (relative := inputs.relative) is None:
        return []
    gradients = []
    if relative.bias is not None:
        gradients.append(_to_float(sums[0]).sum(0).T.to(relative.bias.dtype).contiguous())
    sides = zip((relative.keys, relative.queries), inputs[:2], (d_query, d_key), terms, sums, strict=True)
    for table, tokens, d_tokens, buffer, side_sums in sides:
        if table is not None:
            d_terms, d_table = _by_head(_to_float(side_sums, buffer)), table.new_empty(table.shape)
            _by_head(d_tokens).baddbmm_(d_terms, _by_head(table), alpha=inputs.softmax_scale)
            _by_head(d_table).baddbmm_(d_terms.mT, _by_head(tokens), beta=0, alpha=inputs.softmax_scale)
            gradients.append(d_table)
    return gradients


def _to_float(fixed: BucketSums, out: Tensor | None = None) -> Tensor:
    assert fixed.sums is not None and fixed.units is not None
    return torch.mul(fixed.sums, fixed.units, out=out)


def _by_head(tensor: Tensor) -> Tensor:
    return tensor.transpose(0, 1)
