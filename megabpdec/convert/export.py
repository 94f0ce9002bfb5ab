"""The `export` and `import` jobs: read a model, write it, read that back and compare the two."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from megabpdec.convert.adapt import with_own_tokenizer
from megabpdec.convert.hf.config import hf_class
from megabpdec.convert.hf.generative import Form, compare_generative, generative_form, write_generative
from megabpdec.convert.hf.model import write_decoder, write_hf
from megabpdec.convert.megatron.checkpoint import Grid, write_megatron
from megabpdec.convert.model_card import converted_card, encoder_card, encoder_notes, generative_card, generative_notes
from megabpdec.convert.pretrained import Pretrained, write_card
from megabpdec.convert.sources import open_model
from megabpdec.convert.verify import compare, measure_export
from megabpdec.data.tokenizer import load_tokenizer
from megabpdec.errors import UserError
from megabpdec.model.init import pair_shapes, shapes
from megabpdec.model.layers import DTYPES
from megabpdec.utils.files import atomic, require_vacant

log = logging.getLogger(__name__)


def export(
    source: Path,
    output: Path,
    step: int | None = None,
    with_decoder: bool = False,
    dtype: str = "fp32",
    as_encoder: bool = False,
) -> dict[str, Any]:
    model = _open_local(source, output, step)
    if with_decoder and not model.architecture.decoder_layers:
        raise UserError(f"{source} has no decoder. Leave out --with-decoder.")
    form = generative_form(model.checkpoint.record) if model.checkpoint and not as_encoder else None
    with atomic(output) as draft:
        facts = _to_generative(model, draft, form, DTYPES[dtype]) if form else _to_stock(model, draft, DTYPES[dtype])
        if with_decoder:
            write_decoder(model, draft, DTYPES[dtype])
    return {"output": str(output)} | facts


def export_megatron(source: Path, output: Path, step: int | None, grid: Grid, dtype: str = "fp32") -> dict[str, Any]:
    model = _open_local(source, output, step)
    if model.provenance.modules:
        log.warning("Megatron has no place for sentence-transformers' modules. The default --format keeps them.")
    pair = {name: tensor for name, tensor in model.carried.items() if name in pair_shapes(model.architecture)}
    model = replace(model, carried=pair, provenance=model.provenance.model_copy(update={"modules": {}}))
    with atomic(output) as draft:
        write_megatron(model, draft, grid, DTYPES[dtype])
        write_card(draft, converted_card(model, "megatron.core.models.bert.bert_model.BertModel"), model.provenance)
        return {"output": str(output)} | _checked(model, draft, DTYPES[dtype], "megatron.core's BertModel")


def import_model(
    source: str, output: Path, tokenizer: str | None = None, megatron_arguments: Sequence[str] = ()
) -> dict[str, Any]:
    require_vacant(output)
    model = open_model(source, megatron_arguments=megatron_arguments)
    if tokenizer:
        named = load_tokenizer(tokenizer)
        for assumption in named.assumptions:
            log.warning("%s", assumption)
        model = with_own_tokenizer(model, named, is_vouched_for=True)
    with atomic(output) as draft:
        return {"output": str(output)} | _to_stock(model, draft, torch.float32)


def _open_local(source: Path, output: Path, step: int | None) -> Pretrained:
    require_vacant(output)
    if not source.exists():
        raise UserError(f"{source} doesn't exist. For a model on the Hub, use `megabpdec import`.")
    return open_model(str(source), step)


def _to_stock(model: Pretrained, draft: Path, dtype: torch.dtype) -> dict[str, Any]:
    if not model.tokenizer:
        log.warning("%s has no tokenizer. `megabpdec import --tokenizer` adds one.", model.name)
    write_hf(model, draft, dtype)
    loaded_by = hf_class(model.architecture, model.has_head)
    facts = _checked(model, draft, dtype, loaded_by)
    if model.checkpoint and model.tokenizer:
        record = model.checkpoint.record
        measured = measure_export(draft, record, model.tokenizer)
        card = encoder_card(model, record, loaded_by, measured)
        facts |= measured.facts() if measured else {}
    else:
        card = converted_card(model, loaded_by)
    write_card(draft, card, model.provenance)
    return facts


def _to_generative(model: Pretrained, draft: Path, form: Form, dtype: torch.dtype) -> dict[str, Any]:
    assert model.checkpoint
    record, loaded_by = model.checkpoint.record, write_generative(model, draft, form, dtype)
    write_card(draft, generative_card(model, record, loaded_by, form), model.provenance)
    facts = {"step": record.progress.step, "class": loaded_by, **compare_generative(model, draft, form, dtype)}
    return facts | _note(generative_notes(record))


def _checked(model: Pretrained, draft: Path, dtype: torch.dtype, loaded_by: str) -> dict[str, Any]:
    carried = () if model.architecture.has_pair_head else sorted({name.split(".")[1] for name in model.carried})
    notes = encoder_notes(model.checkpoint.record) if model.checkpoint else []
    return {
        **({"step": model.checkpoint.record.progress.step} if model.checkpoint else {}),
        "class": loaded_by,
        "parameters": sum(shapes(model.architecture.encoder_only())[name].numel() for name in model.encoder_names()),
        **({"carried": ", ".join(carried)} if carried else {}),
        **compare(model, open_model(str(draft)), dtype),
        **_note(notes),
    }


def _note(notes: list[str]) -> dict[str, str]:
    return {"note": " ".join(notes)} if notes else {}
