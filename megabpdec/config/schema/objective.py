"""What is predicted, and by which decoder."""

from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveFloat,
    model_validator,
)

from megabpdec.config.schema.fields import Listed, Section, Share, require, require_steps_or_share

Words = Annotated[int, Field(ge=1, le=1000)]


class DecoderConfig(Section):
    kind: Literal["bpdec"] = "bpdec"
    """Self-attention blocks after the encoder, used only in pretraining."""
    layers: NonNegativeInt = 2
    """Decoder blocks. 0 trains the encoder alone."""
    unmask: Annotated[list[Share], Listed] | None = None
    """The share of hidden tokens that each layer sees. Default: 0.5 in the first half of the layers, then 1."""
    mix: Share = 0.8
    """The chance that a target is predicted from the decoder's output instead of the encoder's."""
    mix_by: Literal["token", "sequence", "blend"] = "token"
    """Draw that for each target or each sequence, or take the weighted average."""

    @property
    def shares(self) -> list[float]:
        default = [0.5 if layer < self.layers // 2 else 1.0 for layer in range(self.layers)]
        return default if self.unmask is None else self.unmask

    @model_validator(mode="after")
    def _check(self) -> Self:
        require(
            len(self.shares) == self.layers,
            f"decoder.unmask has {len(self.shares)} shares but decoder.layers is {self.layers}: give one for each",
        )
        return self


class ObjectiveConfig(Section):
    kind: Literal["mlm"] = "mlm"
    """Masked language modelling."""
    rate: Share = 0.15
    """The share of ordinary tokens that are targets. Validation always uses it."""
    initial_rate: Share | None = None
    """The rate at step 1, from which it moves in a straight line to `objective.rate`. Default: it never changes."""
    rate_steps: PositiveFloat | None = None
    """The step at which it gets there, or a share of the run below 1. Default: the last step."""
    static_copies: Annotated[int, Field(ge=0, le=1 << 16)] = 0
    """Fixed maskings of each row, which epochs take in turn. BERT has 10. With 0, masks are new every time."""
    mask_share: Share = 0.8
    """The share of targets replaced by the mask token."""
    random_share: Share = 0.1
    """The share replaced by a random ordinary token. The rest stay as they are."""
    hide: Literal["targets", "mask", "none"] = "targets"
    """Keys the encoder can't see: every target, only mask tokens, or none, as in stock BERT."""
    unit: Literal["token", "word", "ngram", "span"] = "token"
    """What is masked together: a token, a whole word, ALBERT's n-gram of words or SpanBERT's span."""
    ngram_words: Words = 3
    """The longest n-gram. n words are drawn with a chance in proportion to 1/n."""
    span_words: Words = 10
    """The longest span drawn, in words."""
    span_p: Share = 0.2
    """The parameter of a span's geometric length. A smaller one makes longer spans."""
    pair: Literal["none"] = "none"
    """The sentence-level task."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        total = self.mask_share + self.random_share
        require(total <= 1 + 1e-9, "objective.mask_share and objective.random_share add up to more than 1")
        if self.rate_steps:
            require(self.initial_rate is not None, "objective.rate_steps needs an objective.initial_rate to start from")
            require_steps_or_share(self.rate_steps, "objective.rate_steps")
        return self
