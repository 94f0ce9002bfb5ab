"""From a checkpoint to a folder that stock `transformers` loads."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import Tensor

from megabpdec.checkpoint.format import Checkpoint, write_tensors
from megabpdec.checkpoint.history import open_checkpoint
from megabpdec.convert.card import model_card
from megabpdec.convert.measure import measure_export
from megabpdec.convert.names import stock_names
from megabpdec.convert.stock_config import CLASSES, to_stock
from megabpdec.errors import UserError
from megabpdec.files import atomic, require_vacant, write_json
from megabpdec.model.weights import in_decoder, shapes
from megabpdec.parallel.world import World


def export(source: Path, output: Path, step: int | None = None, with_decoder: bool = False) -> dict[str, Any]:
    require_vacant(output)
    checkpoint = open_checkpoint(source, step, World())
    record, tokenizer = checkpoint.record, checkpoint.tokenizer()
    architecture = record.architecture
    if with_decoder and not architecture.decoder_layers:
        raise UserError(f"{source} was trained with no decoder. Leave out --with-decoder.")
    encoder = {name: shape for name, shape in shapes(architecture).items() if not in_decoder(name)}
    has_segments = not architecture.is_modern and architecture.token_types > 1

    with atomic(output) as draft:
        tokenizer.save(
            draft,
            model_max_length=architecture.max_positions,
            model_input_names=["input_ids", *["token_type_ids"] * has_segments, "attention_mask"],
        )
        write_json(draft / "config.json", to_stock(architecture, tokenizer, record.config.model.dropout))
        _write_renamed(checkpoint, encoder, draft / "model.safetensors")
        if with_decoder:
            _write_renamed(checkpoint, filter(in_decoder, shapes(architecture)), draft / "decoder.safetensors")
        measured = measure_export(draft, record, tokenizer)
        (draft / "README.md").write_text(model_card(record, measured), encoding="utf-8")

    return {
        "output": str(output),
        "step": record.progress.step,
        "class": CLASSES[architecture.export_as],
        "parameters": sum(shape.numel() for shape in encoder.values()),
        **(measured.facts() if measured else {}),
    }


def _write_renamed(checkpoint: Checkpoint, names: Iterable[str], path: Path) -> None:
    tensors: dict[str, Tensor] = {}
    for name in names:
        theirs = stock_names(name, checkpoint.record.architecture)
        parts = checkpoint.read(name).chunk(len(theirs))
        tensors |= {key: part.clone() for key, part in zip(theirs, parts, strict=True)}
    write_tensors(tensors, path)
