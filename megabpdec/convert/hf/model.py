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

from megabpdec.checkpoint.format import Checkpoint, write_tensors
from megabpdec.config.schema import ObjectiveConfig
from megabpdec.convert.hf.base import DECODER_START
from megabpdec.convert.hf.classes import NEEDS_VERSION_5
from megabpdec.convert.hf.config import to_hf_config
from megabpdec.convert.hf.extra_heads import DETECTOR_FILE, LM_HEAD_FILE, detector_of, discriminator_class_of
from megabpdec.convert.hf.fit import hf_class_of
from megabpdec.convert.hf.names import hf_names, part_sizes, with_bias_copy
from megabpdec.convert.hf.sentence_modules import write_modules
from megabpdec.convert.pretrained import Pretrained
from megabpdec.data.hf_folder import HFConfig
from megabpdec.data.tokenizer import Tokenizer
from megabpdec.data.tokenizer_saving import input_names
from megabpdec.model.architecture import Architecture
from megabpdec.model.detection import GENERATOR
from megabpdec.model.init import in_decoder, in_extra_head, shapes
from megabpdec.utils.files import read_json, write_json

log = logging.getLogger(__name__)

GenerativeTask = Literal["CausalLM", "Seq2SeqLM"]  # as in AutoModelForCausalLM
ENDS = {"bos_token": "cls_token", "eos_token": "sep_token"}  # a generative tokenizer's names for our roles
GENERATION_CONFIG = "generation_config.json"


def write_hf(model: Pretrained, folder: Path, dtype: torch.dtype) -> str:
    """Writes the encoder with its heads and its tokenizer. Returns the name of the class that loads them."""
    architecture, hf_class = model.architecture, hf_class_of(model.architecture)
    lm_head = [name for name in model.encoder_names() if name.startswith("head.")]
    detector, discriminator_class = list(detector_of(model)), discriminator_class_of(model)
    holds_lm_head = model.has_head and hf_class.has_masked_lm
    class_name = discriminator_class or hf_class.class_name(architecture, model.has_head)
    folder.mkdir()
    if model.tokenizer:
        inputs = input_names(architecture.token_types > 1)
        model.tokenizer.save(folder, model_max_length=model.trained_length, model_input_names=inputs)
    length = None if model.tokenizer else model.trained_length  # a tokenizer's config states it
    extra = {"most_padding": model.max_vocab_padding, "trained_length": length}
    config = to_hf_config(architecture, model.tokenizer, model.dropout, model.provenance.hf_settings, **extra)
    _write_config(config | {"architectures": [class_name]}, folder, dtype)

    held = [name for name in model.encoder_names() if holds_lm_head or name not in lm_head]
    held += [name for name in model.passthrough if name.startswith("pair.") and hf_class.has_tensor(name)]
    names = {name: hf_names(name, architecture) for name in held + (detector if discriminator_class else [])}
    if not (holds_lm_head or discriminator_class):
        names = {name: list(map(hf_class.bare_name, theirs)) for name, theirs in names.items()}
    write_tensors(with_bias_copy(_state_dict(model, names, dtype), architecture), folder / "model.safetensors")
    if model.has_head and not holds_lm_head:
        write_tensors(_state_dict(model, {name: [name] for name in lm_head}, dtype), folder / LM_HEAD_FILE)
    if detector and not discriminator_class:
        write_tensors(_state_dict(model, {name: [name] for name in detector}, dtype), folder / DETECTOR_FILE)
    write_modules(model, folder, dtype)
    return class_name


def write_decoder(model: Pretrained, checkpoint: Checkpoint, folder: Path, dtype: torch.dtype) -> None:
    """Writes the pretraining decoder, which no `transformers` class loads, beside its encoder or its generator."""
    stored = (name.removeprefix(GENERATOR) for name in checkpoint.metadata.writers if in_decoder(name))
    bare_name = hf_class_of(model.architecture).bare_name
    names = {name: list(map(bare_name, hf_names(name, model.architecture))) for name in stored}
    write_tensors(_state_dict(model, names, dtype), folder / "decoder.safetensors")


def generative_task(architecture: Architecture, objective: ObjectiveConfig, is_seq2seq: bool) -> GenerativeTask | None:
    """How `transformers` can generate text with a run's model, or None if no class computes what the run did."""
    hf_class = hf_class_of(architecture)
    if is_seq2seq:
        return "Seq2SeqLM" if hf_class.has_cross_attention or hf_class.seq2seq_class else None
    is_left_to_right = all(
        component.kind == "cm3" or (component.kind == "causal" and component.direction == "forward")
        for component in objective.components.values()
    )
    return "CausalLM" if is_left_to_right and hf_class.causal_class else None


def write_generative(model: Pretrained, folder: Path, task: GenerativeTask, dtype: torch.dtype) -> str:
    """Writes a model that can `generate`. Returns the name of the class that loads it."""
    seq2seq = _whole_seq2seq if hf_class_of(model.architecture).seq2seq_class else _encoder_decoder
    config, tensors = (_causal_lm if task == "CausalLM" else seq2seq)(model, dtype)
    folder.mkdir(exist_ok=True)
    if model.tokenizer:
        tokenizer = _prompt_tokenizer(model.tokenizer) if task == "CausalLM" else model.tokenizer
        ends = {end: tokenizer.roles[role] for end, role in ENDS.items() if role in tokenizer.roles}
        tokenizer.save(folder, model_max_length=model.trained_length, model_input_names=input_names(False), **ends)
    if model.hf_folder and (found := model.hf_folder.find(GENERATION_CONFIG)):
        model.hf_folder.fetch(found)
        write_json(folder / GENERATION_CONFIG, read_json(found[0]))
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


def _whole_seq2seq(model: Pretrained, dtype: torch.dtype) -> tuple[HFConfig, dict[str, Tensor]]:
    architecture, hf_class = model.architecture, hf_class_of(model.architecture)
    config = to_hf_config(architecture, model.tokenizer, model.dropout, model.provenance.hf_settings)
    config |= {"architectures": [hf_class.seq2seq_class], "is_encoder_decoder": True, "use_cache": True}
    config["decoder_layers"] = architecture.decoder_layers  # or `generate` sizes its cache by the encoder's depth
    if model.checkpoint and model.tokenizer:
        config[DECODER_START] = model.tokenizer.start_id
    config.setdefault(DECODER_START, config["pad_token_id"])
    exported = filterfalse(in_extra_head, shapes(architecture))
    names = {name: list(map(hf_class.bare_name, hf_names(name, architecture))) for name in exported}
    return config, _state_dict(model, names, dtype)


def _encoder_decoder(model: Pretrained, dtype: torch.dtype) -> tuple[HFConfig, dict[str, Tensor]]:
    """An EncoderDecoderModel holds two complete models, so each gets a copy of the embeddings that ours share."""
    architecture, hf_class = model.architecture, hf_class_of(model.architecture)
    encoder = to_hf_config(architecture, model.tokenizer, model.dropout)
    decoder = encoder | {"architectures": [hf_class.causal_class], **hf_class.causal_config(architecture)}
    decoder |= {hf_class.keys["layers"]: architecture.decoder_layers, "add_cross_attention": True}
    assert model.tokenizer
    config = {
        "architectures": ["EncoderDecoderModel"],
        "model_type": "encoder-decoder",
        "is_encoder_decoder": True,
        "encoder": encoder,
        "decoder": decoder,
        DECODER_START: model.tokenizer.start_id,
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
    backend = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
    start = [tokenizer.roles["cls_token"]] if "cls_token" in tokenizer.roles else []
    ids = [(token, tokenizer.start_id) for token in start]
    backend.post_processor = tokenizers.processors.TemplateProcessing([*start, "$A"], [*start, "$A", "$B"], ids)
    return replace(tokenizer, backend=backend)


def _state_dict(model: Pretrained, names: dict[str, list[str]], dtype: torch.dtype) -> dict[str, Tensor]:
    """The model's tensors under their new `names`. One with several names, such as QKV, is cut into parts."""
    tensors: dict[str, Tensor] = {}
    for name, theirs in names.items():
        whole = model.passthrough[name] if name in model.passthrough else model.read(name)
        parts = whole.split_with_sizes(part_sizes(name, len(whole), len(theirs), model.architecture))
        tensors |= {key: part.to(dtype, copy=True) for key, part in zip(theirs, parts, strict=True)}
    return tensors
