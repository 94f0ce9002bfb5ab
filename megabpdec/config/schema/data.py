"""What a run reads."""

from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    model_validator,
)

from megabpdec.config.schema.fields import MAX_LENGTH, Integer, Listed, Section, Share, StepRange, require

Blend = str | list[str] | dict[str, str | float]


class DataConfig(Section):
    train: Blend | None = None
    """A dataset's prefix, a glob or list of prefixes (weighted by size), or a blend: `30 a 70 b`, `{a: 30, b: 70}`."""
    valid: Blend | None = None
    """Held-out datasets, in the same forms. None of them may be in `data.train`."""
    split: Annotated[list[NonNegativeFloat], Field(min_length=2, max_length=3), Listed] | None = None
    """Shares of each source's documents for training, validation and a part never read, such as `949,50,1`."""
    split_by: Literal["spread", "end"] = "spread"
    """Hold out documents from all over each source, or those at its end, as Megatron-LM does."""
    tokenizer: str | None = None
    """A folder or a Hugging Face name. By default, that of `model.init_from` or the one the dataset records."""
    seq_len: Annotated[int, Field(ge=3, le=MAX_LENGTH), Integer] = 512
    """Tokens in a row, special ones included."""
    format: Literal["full-sentences", "doc-sentences", "segment-pair", "sentence-pair"] = "full-sentences"
    """A row is one sequence, or holds one for each document, each pair of segments or each pair of sentences."""
    short_share: Share = 0.1
    """The share of documents whose segment pairs aim at a random length, so that short inputs are seen too."""
    skip: Annotated[list[StepRange], Listed] = []
    """Ranges of steps, such as `1200-1300`. The first step of each jumps over that many steps' data."""
    cache: str | None = None
    """The folder for large datasets' row indices and hashes. By default `megabpdec` in the user's cache folder."""

    @property
    def has_held_out(self) -> bool:
        return bool(self.valid or (self.split and self.split[1] > 0))

    @property
    def has_pairs(self) -> bool:
        return self.format.endswith("-pair")

    @model_validator(mode="after")
    def _check(self) -> Self:
        require(not (self.split and self.valid), "set data.valid or data.split, not both")
        require(not self.split or self.split[0] > 0, "data.split leaves nothing to train on")
        require(all(first <= last for first, last in self.skip), "each range in data.skip must run forwards")
        return self
