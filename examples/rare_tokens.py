"""A custom objective: objective.kind=rare_tokens:mask_rare_tokens"""

import numpy as np

from megabpdec import Example


def mask_rare_tokens(ids, generator, tokenizer):
    """Masks 15% of the tokens on average. A higher id is a rarer piece, and is more likely to be chosen."""
    weights = np.where(np.isin(ids, list(tokenizer.special_ids)), 0, ids)
    chances = 0.15 * np.count_nonzero(weights) * weights / max(1, weights.sum())
    is_target = generator.random(len(ids)) < chances
    return Example(np.where(is_target, tokenizer.id_of("mask_token"), ids), np.where(is_target, ids, -100))
