"""What follows the encoder in pretraining."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from megabpdec.config.schema.fields import MAX_LAYERS, Integer, Listed, Section, Share, kind_or_own, require

DecoderKind = Literal["bpdec", "emd", "cross", "own"]
ALWAYS_READ = ("emd", "cross")  # the head has nothing else to read


class DecoderConfig(Section):
    kind: Annotated[str, kind_or_own("decoder.kind", "bpdec", "emd", "cross")] = "bpdec"
    """`bpdec`, DeBERTa's `emd`, `cross` for an encoder-decoder, or a layer of your own as `module:name`."""
    layers: Annotated[int, Field(ge=0, le=MAX_LAYERS), Integer] = 2
    """Decoder blocks, or the passes of `emd`. 0 trains the encoder alone."""
    unmask: Annotated[list[Share], Listed] | None = None
    """The share of hidden tokens that each layer sees. Default: 0.5 in the first half of the layers, then 1."""
    mix: Share = 0.8
    """The chance that a target is predicted from the decoder's output and not the encoder's. 1 for `emd`, `cross`."""
    mix_by: Literal["token", "sequence", "blend"] = "token"
    """Draw that for each target or each sequence, or take the weighted average."""

    @property
    def shares(self) -> list[float]:
        """One for each layer that has key limits of its own."""
        layers = 0 if self.kind in ALWAYS_READ else self.layers
        return self.unmask or [0.5 if layer < layers // 2 else 1.0 for layer in range(layers)]

    @model_validator(mode="before")
    @classmethod
    def _defaults_of_the_kind(cls, given: Any) -> Any:
        return {"mix": 1} | given if isinstance(given, dict) and given.get("kind") in ALWAYS_READ else given

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.kind in ALWAYS_READ:
            require(not self.unmask, f"decoder.kind={self.kind} reveals nothing. Remove decoder.unmask")
            require(self.mix == 1, f"decoder.kind={self.kind} predicts every target. Remove decoder.mix")
            require(self.layers > 0, f"decoder.kind={self.kind} needs decoder.layers of at least 1")
        elif self.unmask is not None:
            require(
                len(self.unmask) == self.layers,
                f"decoder.unmask has {len(self.unmask)} shares but decoder.layers is {self.layers}: give one for each",
            )
        return self
