"""The encoder, and where it starts from."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from megabpdec.config.schema.fields import (
    MAX_LAYERS,
    MAX_LENGTH,
    MAX_WIDTH,
    BelowOne,
    Integer,
    Listed,
    PositiveInt,
    Section,
    require,
)

Family = Literal["bert", "megatron", "modern"]
Activation = Literal["gelu", "gelu_pytorch_tanh"]

# What `model.init_from` decides.
SHAPE_KEYS = ("family", "layers", "hidden", "heads", "mlp", "max_positions", "export_as")


class ModelConfig(Section):
    """Unset shapes come from `init_from`, or else take the defaults named here."""

    family: Family | None = None
    """`bert` (post-LN; the default), `megatron` (pre-LN) or `modern` (pre-LN, rotary, GeGLU, no biases)."""
    layers: Annotated[int, Field(ge=1, le=MAX_LAYERS), Integer] | None = None
    """Encoder blocks. Default 12."""
    hidden: Annotated[int, Field(ge=1, le=MAX_WIDTH), Integer] | None = None
    """The width. Default 768."""
    heads: PositiveInt | None = None
    """Attention heads. Default: one for each 64 of the width."""
    mlp: Annotated[int, Field(ge=1, le=4 * MAX_WIDTH), Integer] | None = None
    """The MLP's width. Default: 4 times `hidden`, or 1.5 times in the `modern` family."""
    max_positions: Annotated[int, Field(ge=1, le=MAX_LENGTH), Integer] | None = None
    """The positions that the model has room for. Default: 512 or `data.seq_len` if more. May exceed `init_from`'s."""
    export_as: Literal["bert", "roberta", "xlm-roberta", "megatron-bert", "modernbert"] | None = None
    """The `transformers` model type. It follows the family; `bert` can also be `roberta` or `xlm-roberta`."""
    dropout: BelowOne = 0.1
    """The rate at every site: embeddings, attention weights, and each sublayer's output."""
    kernels: Literal["auto", "triton", "torch"] = "auto"
    """`auto` is Triton on a GPU and C++ on a CPU, where `triton` runs in the interpreter. `torch` uses none of ours
    for attention, products or norms."""
    init_from: str | None = None
    """A Hugging Face name or folder, a Megatron checkpoint, or an earlier run. Sets the encoder's shape and weights."""
    new_tokenizer: bool = False
    """Move that model to the data's tokenizer. Shared tokens keep their rows, and others start from their pieces."""
    init_step: PositiveInt | None = None
    """Which kept step of that earlier run. By default its last."""
    init_with: Annotated[list[Literal["decoder", "optimizer", "data"]], Listed] = []
    """What else to take from that run: its `decoder`, its `optimizer` state, its place in the `data`."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        needs_source = bool(self.init_step or self.init_with or self.new_tokenizer)
        require(bool(self.init_from) or not needs_source, "model.init_step, init_with and new_tokenizer need init_from")
        return self
