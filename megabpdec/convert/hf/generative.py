"""Runs that write text, as the stock `transformers` classes that can `generate`."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import tokenizers
import torch
from torch import Tensor

from megabpdec.api import TrainedModel
from megabpdec.checkpoint.format import CheckpointMetadata, write_tensors
from megabpdec.convert.hf.config import to_hf_config
from megabpdec.convert.hf.model import MODERN_CAUSAL, TABLES, renamed, translate
from megabpdec.convert.pretrained import Pretrained
from megabpdec.convert.verify import LONGEST, MOST_SCORED, largest_difference, load_in_transformers
from megabpdec.data.tokenizer import Tokenizer, input_names
from megabpdec.model.init import pair_shapes, shapes
from megabpdec.objectives.batch import NO_LABEL
from megabpdec.objectives.custom import Example
from megabpdec.utils.files import write_json

Form = Literal["CausalLM", "Seq2SeqLM"]  # as in AutoModelFor...

CAUSAL_CLASSES = {
    "bert": "BertLMHeadModel",
    "roberta": "RobertaForCausalLM",
    "xlm-roberta": "XLMRobertaForCausalLM",
    "megatron-bert": "MegatronBertForCausalLM",
    "modernbert": "ModernBertDecoderForCausalLM",
}


def generative_form(record: CheckpointMetadata) -> Form | None:
    """None if no stock class computes what this run does."""
    if record.architecture.decoder_kind == "cross":
        # ModernBERT's classes have no cross-attention, and MegatronBert's fails unless both texts have one length.
        return "Seq2SeqLM" if record.architecture.family == "bert" else None
    members = record.config.objective.members.values()
    reads_forward = all(m.kind == "cm3" or (m.kind, m.direction) == ("causal", "forward") for m in members)
    return "CausalLM" if reads_forward else None


def write_generative(model: Pretrained, folder: Path, form: Form, dtype: torch.dtype) -> str:
    """Returns the stock class."""
    assert model.tokenizer
    is_causal, name = form == "CausalLM", {"dtype": str(dtype).removeprefix("torch.")}
    settings, tensors = (_causal if is_causal else _encoder_decoder)(model, dtype)
    tokenizer = _for_prompts(model.tokenizer) if is_causal else model.tokenizer
    ends = {"bos_token": tokenizer.roles["cls_token"], "eos_token": tokenizer.roles["sep_token"]}  # as in config.json
    tokenizer.save(folder, model_max_length=model.trained_length, model_input_names=input_names(False), **ends)
    write_json(folder / "config.json", settings | name)
    write_tensors(tensors, folder / "model.safetensors")
    return settings["architectures"][0]


@torch.no_grad()
def compare_generative(model: Pretrained, folder: Path, form: Form, dtype: torch.dtype) -> dict[str, Any]:
    assert model.checkpoint and model.tokenizer
    ours, stock = TrainedModel(model.checkpoint), load_in_transformers(folder, form)
    ordinary = torch.tensor(sorted(set(range(model.tokenizer.vocab_size)) - model.tokenizer.special_ids))
    length = min(LONGEST, model.architecture.max_positions)
    ids = ordinary[torch.randint(len(ordinary), (length,), generator=torch.Generator().manual_seed(0))]
    if form == "CausalLM":
        is_scored = torch.arange(length) % max(1, length // MOST_SCORED) == 0
        example = Example(ids, ids.where(is_scored, NO_LABEL), torch.arange(length))
        expected, found = ours.logits(example, from_decoder=False), stock(ids[None]).logits[0, is_scored]
    else:
        written = ids.flip(0)[:MOST_SCORED]
        read = torch.cat([torch.tensor([model.tokenizer.id_of("cls_token")]), written[:-1]])
        expected, found = ours.logits(Example(ids, written)), stock(ids[None], decoder_input_ids=read[None]).logits[0]
    return {
        "compared": "the source in megabpdec, the result in transformers",
        "largest_logit_difference": largest_difference(model.name, "logit", expected, found, dtype),
    }


def _causal(model: Pretrained, dtype: torch.dtype) -> tuple[dict[str, Any], dict[str, Tensor]]:
    architecture = model.architecture
    table = MODERN_CAUSAL if architecture.is_modern else TABLES[architecture.export_as]
    settings = to_hf_config(architecture, model.tokenizer, model.dropout)
    settings |= {"model_type": "modernbert-decoder"} if architecture.is_modern else {"is_decoder": True}
    settings["architectures"] = [CAUSAL_CLASSES[architecture.export_as]]
    return settings, renamed(model, {name: translate(name, table) for name in model.encoder_names()}, dtype)


def _encoder_decoder(model: Pretrained, dtype: torch.dtype) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Each half is a stock model of its own, with a copy of the embeddings that ours share."""
    architecture, table = model.architecture, TABLES[model.architecture.export_as]
    encoder = to_hf_config(architecture, model.tokenizer, model.dropout)
    decoder = encoder | {"architectures": [CAUSAL_CLASSES[architecture.export_as]], "is_decoder": True}
    settings = {
        "architectures": ["EncoderDecoderModel"],
        "model_type": "encoder-decoder",
        "is_encoder_decoder": True,
        "encoder": encoder,
        "decoder": decoder | {"num_hidden_layers": architecture.decoder_layers, "add_cross_attention": True},
        "decoder_start_token_id": encoder["bos_token_id"],
        **{key: encoder[key] for key in ("pad_token_id", "eos_token_id")},
    }

    names: dict[str, list[str]] = {}
    copies: dict[str, list[str]] = {}
    for name in shapes(architecture):
        theirs = translate(re.sub(r"^decoder\.", "encoder.", name), table)
        if name.startswith(("embeddings.", "decoder.", "head.")):
            copies[name] = [f"decoder.{key}" for key in theirs]
        if name.startswith(("embeddings.", "encoder.")):
            names[name] = [f"encoder.{key.partition('.')[2]}" for key in theirs]
    # Nothing reads the stock encoder's pooler, but loading would warn if it were missing.
    pooler = {
        f"encoder.pooler.dense.{kind}": torch.zeros(pair_shapes(architecture)[f"pair.pooler.{kind}"], dtype=dtype)
        for kind in ("weight", "bias")
    }
    return settings, renamed(model, names, dtype) | renamed(model, copies, dtype) | pooler


def _for_prompts(tokenizer: Tokenizer) -> Tokenizer:
    """Without the closing [SEP], which would tell the model that the text is over."""
    backend, opening = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str()), tokenizer.roles["cls_token"]
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        [opening, "$A"], [opening, "$A", "$B"], [(opening, tokenizer.id_of("cls_token"))]
    )
    return replace(tokenizer, backend=backend)
