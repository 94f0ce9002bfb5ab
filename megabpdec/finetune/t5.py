"""How T5 differs from the encoders: some of its `transformers` classes run a decoder, which a folder may not hold."""

import re
from typing import Any

from megabpdec.convert.hf.base import is_seq2seq
from megabpdec.model.architecture import Architecture

ENCODER_CLASS = "ForTextEncoding"  # `AutoModel` would have a decoder
CLASSES_WITH_DECODER = ("ForSequenceClassification", "ForQuestionAnswering")
DECODER_TENSOR = re.compile(r"(transformer\.)?decoder\.")


def is_t5(config: Any) -> bool:
    return config.model_type == "t5"


def has_decoder(config: Any) -> bool:
    """The configs of released encoders, such as Sentence-T5, still say `is_encoder_decoder`."""
    names = config.architectures or []
    is_encoder = any(name.endswith(("EncoderModel", "ForTokenClassification")) for name in names)
    return is_t5(config) and config.is_encoder_decoder and not is_encoder


def is_whole(architecture: Architecture) -> bool:
    """Whether a run trains a T5 with its decoder. Fine-tuning keeps that, as it does a released model's."""
    return architecture.export_as == "t5" and is_seq2seq(architecture)


def prepare_decoder(config: Any, pad_id: int, end_id: int) -> None:
    """The classifier reads the decoder's output at the token that ends a text. A bare encoder gets one new layer."""
    if not has_decoder(config):
        config.is_encoder_decoder, config.num_decoder_layers = True, 1
    if getattr(config, "decoder_start_token_id", None) is None:
        config.decoder_start_token_id = pad_id
    config.pad_token_id, config.eos_token_id = pad_id, end_id
