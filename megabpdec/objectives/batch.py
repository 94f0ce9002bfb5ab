"""`Batch`: one micro-batch, in the one form that every objective produces and every model reads.

Sequences are packed back to back, with `cu_seqlens` marking their borders as in FlashAttention. There is no attention
mask. Instead each sequence is sorted by when its tokens become visible, so every query attends to the first n keys
of its sequence. That n is the query's *key limit*.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

NO_LABEL = -100
DISCRIMINATOR = "discriminator"  # the name of its term of the loss


class Capacity(NamedTuple):
    """The size to which a batch's tokens and targets are padded."""

    samples: int = 0  # pad to the size of this many full samples, so that shapes never change; 0 adds no such padding
    multiple: int = 1  # then round up to a multiple of this


class LossTerms(NamedTuple):
    """The terms of the loss: each objective of a mixture, then the pair task (NSP or SOP) or the discriminator."""

    objectives: tuple[str, ...]
    pair: str | None = None
    distilled: tuple[str, ...] = ()  # the objectives that also learn from a teacher
    discriminator_weight: float = 0  # 0 unless the objective is replaced-token detection

    @property
    def names(self) -> list[str]:
        last = DISCRIMINATOR if self.discriminator_weight else self.pair
        return [*self.objectives, last] if last else list(self.objectives)

    def factors(self, counts: dict[str, float]) -> dict[str, float]:
        """The factor on each term's loss sum, given the `Batch.counts` of a whole step.

        A term is the mean over its targets. An objective is weighted by its share of the step's samples, so that
        one which is too rare to be in every step still gets its share over the run.
        """
        samples = max(1, sum(counts[f"samples/{name}"] for name in self.objectives))
        weights = dict.fromkeys(self.names, self.discriminator_weight or 1.0)
        for name in self.objectives:
            weights[name] = counts[f"samples/{name}"] / samples
        return {name: weight / max(1, counts[f"targets/{name}"]) for name, weight in weights.items()}


class TargetGroup(NamedTuple):
    """The targets of a mixture that have one LM head, and that all learn from the teacher or all don't."""

    head: int  # an index into `Architecture.lm_heads`
    is_distilled: bool


@dataclass  # not frozen, which would make building one several times slower
class Batch:
    """Packed sequences, followed by padding. A *target* is a token at which the model predicts a label."""

    terms: LossTerms
    # Counts without padding, as Python ints so that reading them never waits for the GPU: `tokens` (of the dataset),
    # `inputs` (tokens that the model reads), `targets`, `masks` (targets that are `masked`), `targets/<term>` and
    # `samples/<objective>`.
    counts: dict[str, int]
    max_seqlen: int  # an upper bound on the length of a sequence

    # One value for each token.
    input_ids: Tensor
    positions: Tensor  # position ids: where the token stood in its sequence before sorting
    token_types: Tensor
    dropout_seeds: Tensor  # from which the token's dropout masks are hashed
    key_limits: Tensor  # [levels, tokens]: key limits in the encoder (level 0), then in each decoder layer that unmasks

    # One value for each target.
    target_indices: Tensor  # the target's index among the tokens
    target_key_limits: Tensor  # the target's key limit in the last decoder layer
    labels: Tensor  # NO_LABEL for padding, and for the [CLS] of a sentence pair
    from_decoder: Tensor  # 1 to predict from the decoder's output, 0 from the encoder's, or a weight between
    masked: Tensor  # True where the input is the mask token; for ordered objectives, where the label is ordinary text

    # Cumulative sequence lengths, [sequences + 1]. Padding forms sequences whose key limits are 0.
    cu_seqlens: Tensor
    target_cu_seqlens: Tensor

    # Only if some tokens are queries but not keys (XLNet's query stream).
    key_indices: Tensor | None = None  # indices of the tokens that are keys
    key_cu_seqlens: Tensor | None = None

    # Only if the decoder has inputs (an encoder-decoder): one for each target. `target_indices` is then unused.
    target_ids: Tensor | None = None
    target_positions: Tensor | None = None
    target_dropout_seeds: Tensor | None = None

    # Only if the loss has several terms.
    pair_labels: Tensor | None = None  # for each target: the NSP or SOP label at a pair's [CLS], else NO_LABEL
    target_terms: Tensor | None = None  # for each target of a mixture: its objective, as an index into `terms`
    term_weights: Tensor | None = None  # for each term; set by the engine once the step's counts are known

    # Only if the targets form several groups. Otherwise the exported head predicts them all.
    group_sizes: dict[TargetGroup, int] | None = None  # with padding
    group_indices: Tensor | None = None  # the indices of each group's targets in turn. Padding is -1

    # Only in distillation: the distilled sequences in written order, with no hidden keys. Its `target_indices` are
    # those of this batch's targets or, if there are groups, of the distilled groups' targets.
    for_teacher: "Batch | None" = None
    # Only if a generator has hidden keys: likewise, the sequences as its discriminator reads them.
    for_discriminator: "Batch | None" = None

    hands_over: bool = False  # True in a hand-over step: no key is hidden, and the head reads only the encoder
    step: int = 0  # seeds the dropout that belongs to no sample

    def to(self, device: torch.device) -> Self:
        return self._map_tensors(lambda tensor: tensor.to(device, non_blocking=True))

    def pin_memory(self) -> Self:
        """A copy in page-locked memory, from which `to` copies asynchronously."""
        return self._map_tensors(Tensor.pin_memory)

    def _map_tensors(self, change: Callable[[Tensor], Tensor]) -> Self:
        changed: dict[str, Any] = {name: change(value) for name, value in vars(self).items() if torch.is_tensor(value)}
        changed |= {name: value._map_tensors(change) for name, value in vars(self).items() if isinstance(value, Batch)}
        return replace(self, **changed)
