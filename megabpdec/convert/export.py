"""The `export` and `import` jobs: read a model, write it, read that back and compare the two."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from megabpdec.convert.adapt import with_own_tokenizer
from megabpdec.convert.card import model_card
from megabpdec.convert.check import compare
from megabpdec.convert.measure import measure_export
from megabpdec.convert.megatron.writing import Grid, write_megatron
from megabpdec.convert.pretrained import Pretrained
from megabpdec.convert.sources import open_model
from megabpdec.convert.stock_config import CLASSES
from megabpdec.convert.stock_model import write_stock
from megabpdec.data.tokenizer import load_tokenizer
from megabpdec.errors import UserError
from megabpdec.files import atomic, require_vacant
from megabpdec.model.weights import shapes

log = logging.getLogger(__name__)

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def export(
    source: Path, output: Path, step: int | None = None, with_decoder: bool = False, dtype: str = "fp32"
) -> dict[str, Any]:
    model = _open_local(source, output, step)
    if with_decoder and not model.architecture.decoder_layers:
        raise UserError(f"{source} has no decoder. Leave out --with-decoder.")
    return _to_stock(model, output, DTYPES[dtype], with_decoder)


def export_megatron(source: Path, output: Path, step: int | None, grid: Grid, dtype: str = "fp32") -> dict[str, Any]:
    model = _open_local(source, output, step)
    with atomic(output) as draft:
        write_megatron(model, draft, grid, DTYPES[dtype])
        return _checked(model, draft, output, DTYPES[dtype], "megatron.core's BertModel")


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
    return _to_stock(model, output, torch.float32, with_decoder=False)


def _open_local(source: Path, output: Path, step: int | None) -> Pretrained:
    require_vacant(output)
    if not source.exists():
        raise UserError(f"{source} doesn't exist. For a model on the Hub, use `megabpdec import`.")
    return open_model(str(source), step)


def _to_stock(model: Pretrained, output: Path, dtype: torch.dtype, with_decoder: bool) -> dict[str, Any]:
    if not model.tokenizer:
        log.warning("%s has no tokenizer. `megabpdec import --tokenizer` adds one.", model.name)
    with atomic(output) as draft:
        write_stock(model, draft, dtype, with_decoder)
        facts = _checked(model, draft, output, dtype, CLASSES[model.architecture.export_as])
        if model.checkpoint and model.tokenizer:
            measured = measure_export(draft, model.checkpoint.record, model.tokenizer)
            (draft / "README.md").write_text(model_card(model.checkpoint.record, measured), encoding="utf-8")
            facts |= measured.facts() if measured else {}
    return facts


def _checked(model: Pretrained, draft: Path, output: Path, dtype: torch.dtype, loaded_by: str) -> dict[str, Any]:
    return {
        "output": str(output),
        **({"step": model.checkpoint.record.progress.step} if model.checkpoint else {}),
        "class": loaded_by,
        "parameters": sum(shapes(model.architecture)[name].numel() for name in model.encoder_names()),
        **({"carried": ", ".join(sorted({name.split(".")[1] for name in model.carried}))} if model.carried else {}),
        **compare(model, open_model(str(draft)), dtype),
    }
