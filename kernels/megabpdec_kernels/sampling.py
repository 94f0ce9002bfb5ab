"""Counter-based sampling from a softmax, by the Gumbel-max trick.

As in dropout, a row has a seed, each column has one, and their product is the random number. So a sample doesn't depend
on how rows are batched or columns are sharded. Rounding changes it only if two candidates almost tie, where an inverse
CDF would be moved by the rounding of every earlier column.
"""

import torch
from torch import Tensor


def best_candidates(logits: Tensor, row_seeds: Tensor, column_seeds: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's highest score with noise, and its column. Over all columns, that column is a sample from the softmax.

    Columns past those that have seeds are padding.
    """
    dtype = torch.promote_types(logits.dtype, torch.float32)
    # The product is odd, so never 0. The winners are the draws near 0, where floats are finest.
    uniform = (row_seeds[:, None] * column_seeds).abs_().to(dtype).mul_(2.0**-31)
    exponential = uniform.neg_().log1p_().neg_()
    scores, columns = exponential.log_().neg_().add_(logits[:, : len(column_seeds)]).max(1)
    return scores, columns
