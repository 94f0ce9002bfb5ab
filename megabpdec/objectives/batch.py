"""The one description of a micro-batch. Models and kernels never ask which objective made it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

NO_LABEL = -100


class Capacity(NamedTuple):
    """A batch is filled to the size of `rows` full rows (0: no more than it needs), then to a multiple."""

    rows: int = 0
    multiple: int = 1


class LossTerms(NamedTuple):
    """The parts of the loss: each objective, then any pair task. Each is a mean over its own targets in the step."""

    objectives: tuple[str, ...]
    pair: str | None = None

    @property
    def names(self) -> list[str]:
        return [*self.objectives, *filter(None, [self.pair])]

    def factors(self, counts: dict[str, float]) -> dict[str, float]:
        """What turns each term's sum into its part of the loss.

        An objective weighs as its rows in this step do, so one that is too rare for every step keeps its share.
        """
        rows = max(1, sum(counts[f"rows/{name}"] for name in self.objectives))
        weights = dict.fromkeys(self.names, 1.0) | {name: counts[f"rows/{name}"] / rows for name in self.objectives}
        return {name: weight / max(1, counts[f"targets/{name}"]) for name, weight in weights.items()}


@dataclass  # not frozen, which would make building one several times slower
class Batch:
    """Sequences back to back, each in the order in which its tokens become visible, and then filler."""

    terms: LossTerms
    # On the host, so that reading them never waits: `tokens` of text, `inputs` made of them, `targets`, `masks`,
    # `targets/<name>` for each term and `rows/<name>` for each objective. None of them counts filler.
    counts: dict[str, int]
    max_length: int

    # One for each token.
    input_ids: Tensor
    positions: Tensor  # where the token was written in its sequence
    token_types: Tensor
    dropout_keys: Tensor
    limits: Tensor  # [levels, tokens]: the keys it sees in the encoder, then in each decoder layer that unmasks
    # One for each target.
    target_rows: Tensor  # its index among the tokens
    target_limits: Tensor  # the keys it sees in the last decoder layer
    labels: Tensor  # NO_LABEL for filler, and for a pair's [CLS]
    from_decoder: Tensor  # the decoder's weight in the mix
    masked: Tensor  # whether it is a test of reading: under a mask token, or ordinary text that is yet to come
    # One for each sequence, and the end. Filler makes sequences whose limits are 0.
    offsets: Tensor
    target_offsets: Tensor

    # If some tokens only ask: the index of each that is a key, and the offsets among those.
    key_rows: Tensor | None = None
    key_offsets: Tensor | None = None
    # If the decoder has inputs of its own, one for each target. It then has no `target_rows`.
    target_ids: Tensor | None = None
    target_positions: Tensor | None = None
    target_dropout_keys: Tensor | None = None
    # If there are several terms.
    pair_labels: Tensor | None = None  # for each target; NO_LABEL but at a pair's [CLS]
    target_terms: Tensor | None = None  # for each target of a mixture, the index of its objective
    term_weights: Tensor | None = None  # for each term, once the step's counts are known

    hands_over: bool = False  # the head reads the encoder alone, even where it otherwise never does

    def to(self, device: torch.device) -> Self:
        return self._with_each_tensor(lambda tensor: tensor.to(device, non_blocking=True))

    def pinned(self) -> Self:
        """In page-locked memory, from which `to` copies without holding up the host."""
        return self._with_each_tensor(Tensor.pin_memory)

    def _with_each_tensor(self, change: Callable[[Tensor], Tensor]) -> Self:
        changed: dict[str, Any] = {name: change(value) for name, value in vars(self).items() if torch.is_tensor(value)}
        return replace(self, **changed)
