"""Writing a Hugging Face folder: as an encoder, a causal LM or an encoder-decoder."""

import logging
import re
from dataclasses import replace
from itertools import filterfalse
from pathlib import Path
from typing import Literal

import tokenizers
import torch
from torch import Tensor

from megabpdec.checkpoint.format import write_tensors
from megabpdec.config.schema import ObjectiveConfig
from megabpdec.convert.hf.classes import NEEDS_VERSION_5
from megabpdec.convert.hf.config import to_hf_config
from megabpdec.convert.hf.fit import hf_class_of
from megabpdec.convert.hf.names import hf_names, part_sizes, with_bias_copy
from megabpdec.convert.hf.sentence_modules import write_modules
from megabpdec.convert.pretrained import Pretrained
from megabpdec.data.hf_folder import HFConfig
from megabpdec.data.tokenizer import Tokenizer
from megabpdec.data.tokenizer_saving import input_names
from megabpdec.model.architecture import Architecture
from megabpdec.model.init import in_decoder, in_extra_head, shapes
from megabpdec.utils.files import write_json

log = logging.getLogger(__name__)

GenerativeTask = Literal["CausalLM", "Seq2SeqLM"]  # as in AutoModelForCausalLM


def write_hf(model: Pretrained, folder: Path, dtype: torch.dtype) -> str:
    """Writes the encoder with its heads and its tokenizer. Returns the name of the class that loads them."""
    architecture, hf_class = model.architecture, hf_class_of(model.architecture)
    class_name = hf_class.class_name(architecture, model.has_head)
    folder.mkdir()
    if model.tokenizer:
        inputs = input_names(architecture.token_types > 1)
        model.tokenizer.save(folder, model_max_length=model.trained_length, model_input_names=inputs)
    length = None if model.tokenizer else model.trained_length  # a tokenizer's config states it
    extra = {"most_padding": model.max_vocab_padding, "trained_length": length}
    config = to_hf_config(architecture, model.tokenizer, model.dropout, model.provenance.hf_settings, **extra)
    _write_config(config | {"architectures": [class_name]}, folder, dtype)

    passthrough = [name for name in model.passthrough if hf_class.has_tensor(name)]
    names = {name: hf_names(name, architecture) for name in [*model.encoder_names(), *passthrough]}
    if not model.has_head:
        names = {name: list(map(hf_class.bare_name, theirs)) for name, theirs in names.items()}
    write_tensors(with_bias_copy(_state_dict(model, names, dtype), architecture), folder / "model.safetensors")
    write_modules(model, folder, dtype)
    return class_name


def write_decoder(model: Pretrained, folder: Path, dtype: torch.dtype) -> None:
    """Writes the pretraining decoder, which no `transformers` class loads, beside the encoder."""
    assert model.checkpoint
    names = {name: hf_names(name, model.architecture) for name in model.checkpoint.metadata.writers if in_decoder(name)}
    write_tensors(_state_dict(model, names, dtype), folder / "decoder.safetensors")


def generative_task(architecture: Architecture, objective: ObjectiveConfig, is_seq2seq: bool) -> GenerativeTask | None:
    """How `transformers` can generate text with a run's model, or None if no class computes what the run did."""
    hf_class = hf_class_of(architecture)
    if is_seq2seq:
        return "Seq2SeqLM" if hf_class.has_cross_attention else None
    is_left_to_right = all(
        component.kind == "cm3" or (component.kind == "causal" and component.direction == "forward")
        for component in objective.components.values()
    )
    return "CausalLM" if is_left_to_right and hf_class.causal_class else None


def write_generative(model: Pretrained, folder: Path, task: GenerativeTask, dtype: torch.dtype) -> str:
    """Writes a model that can `generate`. Returns the name of the class that loads it."""
    assert model.tokenizer
    config, tensors = _causal_lm(model, dtype) if task == "CausalLM" else _encoder_decoder(model, dtype)
    tokenizer = _prompt_tokenizer(model.tokenizer) if task == "CausalLM" else model.tokenizer
    ends = {"bos_token": tokenizer.roles["cls_token"], "eos_token": tokenizer.roles["sep_token"]}  # as in config.json
    tokenizer.save(folder, model_max_length=model.trained_length, model_input_names=input_names(False), **ends)
    _write_config(config, folder, dtype)
    write_tensors(tensors, folder / "model.safetensors")
    return config["architectures"][0]


def _write_config(config: HFConfig, folder: Path, dtype: torch.dtype) -> None:
    if NEEDS_VERSION_5 in config.values():
        log.warning("This model needs transformers 5: version 4 can't express its local layers, and fails to load it.")
    config = config | {"dtype": str(dtype).removeprefix("torch.")}
    write_json(folder / "config.json", dict(sorted(config.items())))


def _causal_lm(model: Pretrained, dtype: torch.dtype) -> tuple[HFConfig, dict[str, Tensor]]:
    hf_class = hf_class_of(model.architecture)
    config = to_hf_config(model.architecture, model.tokenizer, model.dropout)
    config |= {"architectures": [hf_class.causal_class], **hf_class.causal_config(model.architecture)}
    names = {name: hf_names(name, model.architecture, is_causal=True) for name in model.encoder_names()}
    return config, with_bias_copy(_state_dict(model, names, dtype), model.architecture)


def _encoder_decoder(model: Pretrained, dtype: torch.dtype) -> tuple[HFConfig, dict[str, Tensor]]:
    """An EncoderDecoderModel holds two complete models, so each gets a copy of the embeddings that ours share."""
    architecture, hf_class = model.architecture, hf_class_of(model.architecture)
    encoder = to_hf_config(architecture, model.tokenizer, model.dropout)
    decoder = encoder | {"architectures": [hf_class.causal_class], **hf_class.causal_config(architecture)}
    decoder |= {hf_class.keys["layers"]: architecture.decoder_layers, "add_cross_attention": True}
    config = {
        "architectures": ["EncoderDecoderModel"],
        "model_type": "encoder-decoder",
        "is_encoder_decoder": True,
        "encoder": encoder,
        "decoder": decoder,
        "decoder_start_token_id": encoder["bos_token_id"],
        **{key: encoder[key] for key in ("pad_token_id", "eos_token_id")},
    }

    encoder_names, decoder_names = {}, {}
    for name in filterfalse(in_extra_head, shapes(architecture)):
        theirs = hf_names(re.sub(r"^decoder\.", "encoder.", name), architecture)
        if name.startswith(("embeddings.", "encoder.")):
            encoder_names[name] = [f"encoder.{hf_class.bare_name(key)}" for key in theirs]
        if name.startswith(("embeddings.", "decoder.", "head.")):
            decoder_names[name] = [f"decoder.{key}" for key in theirs]
    tensors = _state_dict(model, encoder_names, dtype) | _state_dict(model, decoder_names, dtype)
    # Nothing reads the encoder's pooler, but loading would warn if it were missing.
    tensors["encoder.pooler.dense.weight"] = torch.zeros(architecture.hidden, architecture.hidden, dtype=dtype)
    tensors["encoder.pooler.dense.bias"] = torch.zeros(architecture.hidden, dtype=dtype)
    return config, with_bias_copy(tensors, architecture, prefix="decoder.")


def _prompt_tokenizer(tokenizer: Tokenizer) -> Tokenizer:
    """A copy that adds no closing [SEP], which would tell a causal LM that the text is over."""
    backend, cls = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str()), tokenizer.roles["cls_token"]
    special_tokens = [(cls, tokenizer.id_of("cls_token"))]
    backend.post_processor = tokenizers.processors.TemplateProcessing([cls, "$A"], [cls, "$A", "$B"], special_tokens)
    return replace(tokenizer, backend=backend)


def _state_dict(model: Pretrained, names: dict[str, list[str]], dtype: torch.dtype) -> dict[str, Tensor]:
    """The model's tensors under their new `names`. One with several names, such as QKV, is cut into parts."""
    tensors: dict[str, Tensor] = {}
    for name, theirs in names.items():
        whole = model.passthrough[name] if name in model.passthrough else model.read(name)
        parts = whole.split_with_sizes(part_sizes(name, len(whole), len(theirs), model.architecture))
        tensors |= {key: part.to(dtype, copy=True) for key, part in zip(theirs, parts, strict=True)}
    return tensors
