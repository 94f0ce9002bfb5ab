"""Reading and writing a Hugging Face folder: as an encoder, a causal LM or an encoder-decoder."""

import logging
import re
from dataclasses import replace
from pathlib import Path
from typing import Literal

import tokenizers
import torch
from torch import Tensor

from megabpdec.checkpoint.format import write_tensors
from megabpdec.config.schema import ObjectiveConfig
from megabpdec.convert.hf.classes import HF_CLASSES, HFConfig, from_hf_config, hf_class_of, hf_names, to_hf_config
from megabpdec.convert.hf.files import download, has_tokenizer, list_tensors
from megabpdec.convert.hf.sentence_modules import read_modules, write_modules
from megabpdec.convert.pretrained import EXTRA_CONFIG_KEY, LazyTensor, Pretrained, cannot_reproduce, read_provenance
from megabpdec.data.tokenizer import Tokenizer, input_names, load_tokenizer
from megabpdec.errors import UserError
from megabpdec.model.architecture import Architecture
from megabpdec.model.init import in_decoder, pair_shapes, shapes
from megabpdec.model.model import WORD_EMBEDDINGS
from megabpdec.utils.files import read_json, write_json

log = logging.getLogger(__name__)

GenerativeTask = Literal["CausalLM", "Seq2SeqLM"]  # as in AutoModelForCausalLM
BUFFERS = ("embeddings.position_ids", "embeddings.token_type_ids")  # older files hold these, and they aren't weights


def read_hf(name: str) -> Pretrained:
    """Opens a folder, or a model on the Hub."""
    folder = Path(name) if Path(name).is_dir() else download(name)
    config = read_json(folder / "config.json")
    architecture = from_hf_config(config, name)
    hf_class = hf_class_of(architecture)
    stored = {_bare_name(key): tensor for key, tensor in list_tensors(folder).items()}
    tied_copy = stored.pop(f"{hf_class.tied_output_layer}.weight", None)
    output_bias = stored.pop(f"{hf_class.tied_output_layer}.bias", None)
    if output_bias:  # the head may hold a second copy; if the two differ, `transformers` uses this one
        stored[hf_names("head.vocabulary.bias", architecture)[0]] = output_bias
    stored_names = _match_tensors(stored, architecture, config, name)

    def read(ours: str) -> Tensor:
        return torch.cat([stored[key].read().float() for key in stored_names[ours]])

    if tied_copy and not torch.equal(tied_copy.read().float(), read(WORD_EMBEDDINGS)):
        raise cannot_reproduce(name, "its output matrix differs from its word embeddings, and ours are tied")
    unused = sorted(set(stored).difference(BUFFERS, *stored_names.values()))
    if unused:
        more = f" and {len(unused) - 4} more" if len(unused) > 4 else ""
        log.warning("These tensors of %s are not used: %s%s.", name, ", ".join(unused[:4]), more)
    modules, module_tensors = read_modules(folder, name)
    return Pretrained(
        name,
        architecture,
        read,
        passthrough={ours: read(ours) for ours in pair_shapes(architecture) if ours in stored_names} | module_tensors,
        tokenizer=load_tokenizer(name) if has_tokenizer(folder) else None,
        dropout=config.get(hf_class.dropout_setting, 0.1),
        has_head=any(ours.startswith("head.") for ours in stored_names),
        max_vocab_padding=config.get(EXTRA_CONFIG_KEY, {}).get("most_padding", 0),
        hf_folder=folder,
        provenance=read_provenance(folder, architecture.max_positions).model_copy(update={"modules": modules}),
    )


def _match_tensors(
    stored: dict[str, LazyTensor], architecture: Architecture, config: HFConfig, name: str
) -> dict[str, list[str]]:
    """For each of our tensors that the files hold, its names in `stored`. Only the heads may be missing."""
    hf_class = hf_class_of(architecture)
    optional = {ours: shape for ours, shape in pair_shapes(architecture).items() if hf_class.has_tensor(ours)}
    wanted = shapes(architecture) | optional
    names = {ours: [_bare_name(theirs) for theirs in hf_names(ours, architecture)] for ours in wanted}
    found = {ours: keys for ours, keys in names.items() if all(key in stored for key in keys)}
    has_head = any(ours.startswith("head.") for ours in found)

    for ours, (rows, *other_sizes) in wanted.items():
        expected = (rows // len(names[ours]), *other_sizes)
        for key in found.get(ours, ()):
            if stored[key].shape != expected:
                wrong_sizes = set(expected) - set(stored[key].shape)
                blamed = ", ".join(setting for setting in hf_class.size_limits() if config.get(setting) in wrong_sizes)
                hint = f" Check {blamed}." if blamed else ""
                raise UserError(f"In {name}, {key} is {stored[key].shape}, but config.json implies {expected}.{hint}")
        if ours not in found and ours not in optional and (has_head or not ours.startswith("head.")):
            missing = next(theirs for theirs in hf_names(ours, architecture) if _bare_name(theirs) not in stored)
            layer = ours.split(".")[:2]
            lacks_layer = ours.startswith("encoder.") and not any(other.split(".")[:2] == layer for other in found)
            hint = f" Its config.json has {hf_class.size_settings['layers']}={architecture.layers}."
            raise UserError(f"{name} lacks the tensor {missing}.{hint if lacks_layer else ''}")
    return found


def write_hf(model: Pretrained, folder: Path, dtype: torch.dtype) -> str:
    """Writes the encoder with its heads and its tokenizer. Returns the name of the class that loads them."""
    architecture, hf_class = model.architecture, hf_class_of(model.architecture)
    class_name = hf_class.class_name(architecture, model.has_head)
    folder.mkdir()
    if model.tokenizer:
        inputs = input_names(architecture.family_spec.has_token_types and architecture.token_types > 1)
        model.tokenizer.save(folder, model_max_length=model.trained_length, model_input_names=inputs)
    length = None if model.tokenizer else model.trained_length  # a tokenizer's config states it
    extra = {"most_padding": model.max_vocab_padding, "trained_length": length}
    config = to_hf_config(architecture, model.tokenizer, model.dropout, **extra)
    config |= {"architectures": [class_name], "dtype": str(dtype).removeprefix("torch.")}
    write_json(folder / "config.json", model.provenance.classifier | config)

    passthrough = [name for name in model.passthrough if hf_class.has_tensor(name)]
    names = {name: hf_names(name, architecture) for name in [*model.encoder_names(), *passthrough]}
    if not model.has_head:
        names = {name: list(map(_bare_name, theirs)) for name, theirs in names.items()}
    write_tensors(_state_dict(model, names, dtype), folder / "model.safetensors")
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
    write_json(folder / "config.json", config | {"dtype": str(dtype).removeprefix("torch.")})
    write_tensors(tensors, folder / "model.safetensors")
    return config["architectures"][0]


def _causal_lm(model: Pretrained, dtype: torch.dtype) -> tuple[HFConfig, dict[str, Tensor]]:
    hf_class = hf_class_of(model.architecture)
    config = to_hf_config(model.architecture, model.tokenizer, model.dropout)
    config |= {"architectures": [hf_class.causal_class], **hf_class.causal_settings}
    names = {name: hf_names(name, model.architecture, is_causal=True) for name in model.encoder_names()}
    return config, _state_dict(model, names, dtype)


def _encoder_decoder(model: Pretrained, dtype: torch.dtype) -> tuple[HFConfig, dict[str, Tensor]]:
    """An EncoderDecoderModel holds two complete models, so each gets a copy of the embeddings that ours share."""
    architecture, hf_class = model.architecture, hf_class_of(model.architecture)
    encoder = to_hf_config(architecture, model.tokenizer, model.dropout)
    decoder = encoder | {"architectures": [hf_class.causal_class], **hf_class.causal_settings}
    decoder |= {hf_class.size_settings["layers"]: architecture.decoder_layers, "add_cross_attention": True}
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
    for name in shapes(architecture):
        theirs = hf_names(re.sub(r"^decoder\.", "encoder.", name), architecture)
        if name.startswith(("embeddings.", "encoder.")):
            encoder_names[name] = [f"encoder.{_bare_name(key)}" for key in theirs]
        if name.startswith(("embeddings.", "decoder.", "head.")):
            decoder_names[name] = [f"decoder.{key}" for key in theirs]
    tensors = _state_dict(model, encoder_names, dtype) | _state_dict(model, decoder_names, dtype)
    # Nothing reads the encoder's pooler, but loading would warn if it were missing.
    tensors["encoder.pooler.dense.weight"] = torch.zeros(architecture.hidden, architecture.hidden, dtype=dtype)
    tensors["encoder.pooler.dense.bias"] = torch.zeros(architecture.hidden, dtype=dtype)
    return config, tensors


def _prompt_tokenizer(tokenizer: Tokenizer) -> Tokenizer:
    """A copy that adds no closing [SEP], which would tell a causal LM that the text is over."""
    backend, cls = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str()), tokenizer.roles["cls_token"]
    special_tokens = [(cls, tokenizer.id_of("cls_token"))]
    backend.post_processor = tokenizers.processors.TemplateProcessing([cls, "$A"], [cls, "$A", "$B"], special_tokens)
    return replace(tokenizer, backend=backend)


def _state_dict(model: Pretrained, names: dict[str, list[str]], dtype: torch.dtype) -> dict[str, Tensor]:
    """The model's tensors under their new `names`. One with several names, such as QKV, is cut into equal parts."""
    tensors: dict[str, Tensor] = {}
    for name, theirs in names.items():
        parts = (model.passthrough[name] if name in model.passthrough else model.read(name)).chunk(len(theirs))
        tensors |= {key: part.to(dtype, copy=True) for key, part in zip(theirs, parts, strict=True)}
    return tensors


def _bare_name(key: str) -> str:
    """A tensor's name as a bare encoder has it today: no `bert.` prefix, and no `gamma` or `beta` for a norm."""
    prefix, _, rest = key.partition(".")
    if any(prefix == hf_class.base_model_prefix for hf_class in HF_CLASSES.values()):
        key = rest
    return re.sub(r"\.gamma$", ".weight", re.sub(r"\.beta$", ".bias", key))
