"""Running a conversion's source and its result on the same input.

The exported model's own loss, measured by stock `transformers` from the exported files.
"""

import logging
from collections.abc import Callable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megabpdec.checkpoint.format import CheckpointMetadata
from megabpdec.convert.pretrained import Pretrained
from megabpdec.data.blend import VALIDATION_SEED, BlendedDataset, require_held_out, training_corpus, validation_corpus
from megabpdec.data.tokenizer import Tokenizer
from megabpdec.errors import UserError
from megabpdec.model.init import parameter_count, random_weights, shapes
from megabpdec.model.model import Model
from megabpdec.objectives.batch import NO_LABEL, Batch, Capacity, LossTerms
from megabpdec.objectives.builder import Objective
from megabpdec.objectives.preview import Written, written_order
from megabpdec.objectives.registry import packing_spec
from megabpdec.utils.files import read_json
from megabpdec_kernels.attention.torch_attention import torch_attention

log = logging.getLogger(__name__)


LONGEST = 512
MOST_SCORED = 32  # tokens whose logits are compared
FP32_TOLERANCE = 2e-3  # of the largest output; leaves room for the two forms of GELU

Outputs = dict[str, Tensor]


def compare(source: Pretrained, result: Pretrained, dtype: torch.dtype) -> dict[str, Any]:
    """Our model runs the source, and `transformers` whichever of the two it can load. Refuses a faulty result."""
    ids, types = _probe(source)
    expected = (_stock_outputs if source.stock_folder else _own_outputs)(source, ids, types)
    runners = [_stock_outputs] * bool(result.stock_folder)
    runners += [_own_outputs] * bool(source.stock_folder or not runners)
    results = [run(result, ids, types) for run in runners]

    largest = {}
    for kind, values in expected.items():
        unpadded = torch.stack([outputs[kind][:, : values.shape[1]] for outputs in results])
        largest[kind] = largest_difference(source.name, kind, values, unpadded, dtype)

    def name(run: Callable[..., Outputs]) -> str:
        return "transformers" if run is _stock_outputs else "megabpdec"

    source_runner = "transformers" if source.stock_folder else "megabpdec"
    return {
        "compared": f"the source in {source_runner}, the result in {' and '.join(map(name, runners))}",
        **{f"largest_{kind}_difference": value for kind, value in largest.items()},
    }


def largest_difference(source: str, kind: str, expected: Tensor, found: Tensor, dtype: torch.dtype) -> float:
    largest = (found - expected).abs().max()
    if not expected.isfinite().all():
        raise UserError(f"The outputs of {source} aren't finite. Convert an earlier checkpoint.")
    if not largest.isfinite():
        raise UserError(f"The weights of {source} overflow {dtype}. Choose --dtype bf16 or fp32.")
    if dtype == torch.float32 and largest > FP32_TOLERANCE * expected.abs().max():
        raise UserError(
            f"Converted, {source} gives {kind} outputs that differ by {largest:.3g}, so nothing was "
            "written. It must use something that its settings don't show, or this is our bug."
        )
    return float(f"{largest:.2g}")


def load_in_transformers(folder: Path, form: str = "MaskedLM") -> Any:
    """In fp32, with none of the folder's code, and without a report of the heads that this class doesn't use."""
    import transformers
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        config = transformers.AutoConfig.for_model(**read_json(folder / "config.json") | {"return_dict": True})
        options = {"dtype": torch.float32, "attn_implementation": "eager", "trust_remote_code": False}
        return getattr(transformers, f"AutoModelFor{form}").from_pretrained(folder, config=config, **options).eval()
    finally:
        logging.set_verbosity(verbosity)


def stock_head(stock: Any) -> nn.Module:
    """So that logits are computed only where they are wanted."""
    return nn.Sequential(*(module for module in stock.children() if module is not stock.base_model))


def _probe(model: Pretrained) -> tuple[Tensor, Tensor]:
    """Random ids and token types."""
    architecture, generator = model.architecture, torch.Generator().manual_seed(0)
    length = min(LONGEST, architecture.max_positions)
    ids = torch.randint(architecture.vocab_size, (length,), generator=generator)
    is_padding = ids == architecture.position_offset - 1  # to which RoBERTa gives no position
    ids[is_padding] = architecture.position_offset % architecture.vocab_size
    return ids, torch.randint(architecture.token_types, (length,), generator=generator)


def _outputs(model: Pretrained, hidden: Tensor, head: Callable[[Tensor], Tensor]) -> Outputs:
    scored = hidden[:: max(1, len(hidden) // MOST_SCORED)]
    size = model.architecture.vocab_size  # its folder may still have padding rows
    return {"encoder": hidden} | ({"logit": head(scored)[:, :size]} if model.has_head else {})


@torch.no_grad()
def _stock_outputs(model: Pretrained, ids: Tensor, types: Tensor) -> Outputs:
    assert model.stock_folder
    stock = load_in_transformers(model.stock_folder)
    inputs = {} if model.architecture.is_modern else {"token_type_ids": types[None]}
    return _outputs(model, stock.base_model(ids[None], **inputs).last_hidden_state[0], stock_head(stock))


@torch.no_grad()
def _own_outputs(model: Pretrained, ids: Tensor, types: Tensor) -> Outputs:
    architecture, names = model.architecture.encoder_only(), model.encoder_names()
    fresh = random_weights(architecture, seed=0)
    network = Model(architecture, torch_attention).eval()
    network.assign(
        {name: nn.Parameter((model.read if name in names else fresh)(name)) for name in shapes(architecture)}
    )
    assert network.head
    return _outputs(model, network.advance(_one_sequence(ids, types)).hidden, network.head.logits)


def _one_sequence(ids: Tensor, types: Tensor) -> Batch:
    """Every token sees every other, and is a target."""
    length = len(ids)
    rows, ends = torch.arange(length), torch.tensor([0, length], dtype=torch.int32)
    limits = torch.full((length,), length, dtype=torch.int32)
    return Batch(
        input_ids=ids,
        positions=rows,
        token_types=types,
        dropout_keys=torch.ones_like(limits),
        limits=limits[None],
        target_rows=rows,
        target_limits=limits,
        labels=ids,
        from_decoder=torch.zeros(length),
        masked=torch.zeros(length, dtype=torch.bool),
        offsets=ends,
        target_offsets=ends,
        max_length=length,
        terms=LossTerms(()),
        counts={},
    )


PARAMETER_TOKENS = 2e11  # about ten seconds on a laptop, whatever the model's size
LEAST_TOKENS, MOST_TOKENS = 2048, 32768
TOKENS_AT_ONCE, TARGETS_AT_ONCE = 1024, 128


class Scores(NamedTuple):
    loss: float
    mask_loss: float
    mask_accuracy: float


class Measured(NamedTuple):
    is_held_out: bool
    targets: int
    attended: Scores  # with the attention mask that a tokenizer gives
    hidden: Scores  # with attention_mask=0 at mask tokens

    def facts(self) -> dict[str, Any]:
        return {
            "measured_on": "validation data" if self.is_held_out else "training data",
            "loss_with_masks_attended": round(self.attended.loss, 4),
            "loss_with_masks_hidden": round(self.hidden.loss, 4),
        }


def measure_export(folder: Path, record: CheckpointMetadata, tokenizer: Tokenizer) -> Measured | None:
    config = record.config
    if not config.objective.is_masked_lm:
        return None
    parameters = parameter_count(record.architecture.encoder_only())
    affordable = max(1, int(np.clip(PARAMETER_TOKENS / parameters, LEAST_TOKENS, MOST_TOKENS) / config.data.seq_len))
    try:
        corpus, is_held_out = _recorded_corpus(record, tokenizer)
        rows = corpus.rows(np.arange(min(config.train.validate_rows, corpus.size, affordable)))
    except (UserError, OSError) as error:
        log.warning("The model card will have no loss, because the run's data can't be read: %s", error)
        return None
    batch = Objective.held_out(config, tokenizer)(rows, Capacity())
    if not batch.counts["masks"]:
        log.warning("The model card will have no loss, because the objective masked nothing.")
        return None

    model = load_in_transformers(folder)
    sequences, mask_id = written_order(batch), tokenizer.id_of("mask_token")
    attended, hidden = (_score(model, sequences, mask_id, hide) for hide in (False, True))
    return Measured(is_held_out, batch.counts["targets"], attended, hidden)


def _recorded_corpus(record: CheckpointMetadata, tokenizer: Tokenizer) -> tuple[BlendedDataset, bool]:
    """The run's held-out text, or else its training text, and whether it is the former."""
    data, reading = record.config.data, packing_spec(record.config)
    held_out = validation_corpus(data, tokenizer, reading)
    if held_out and record.valid_data is not None:
        corpus, stored = held_out, record.valid_data
    else:  # version 1 recorded only the training text, and let data.valid be a part of it
        corpus, stored = training_corpus(data, tokenizer, VALIDATION_SEED, reading), record.data
        require_held_out(corpus, held_out)
    if not corpus.matches(stored):
        raise UserError("other data is now where it was.")
    return held_out or corpus, held_out is not None


@torch.no_grad()
def _score(model: Any, sequences: list[Written], mask_id: int, hide: bool) -> Scores:
    head, columns = stock_head(model), []
    for group in _batches(sequences):
        ids, types, labels = (
            torch.tensor([s[key] for s in group]) for key in ("input_ids", "token_type_ids", "labels")
        )
        is_mask, is_target = ids == mask_id, labels != NO_LABEL
        inputs = {"input_ids": ids, "attention_mask": (~(is_mask & hide)).long()}
        if getattr(model.config, "type_vocab_size", 0) > 1:
            inputs["token_type_ids"] = types
        hidden = model.base_model(**inputs).last_hidden_state
        parts = (column[is_target].split(TARGETS_AT_ONCE) for column in (hidden, labels, is_mask))
        for states, answers, masked in zip(*parts, strict=True):
            logits = head(states)
            columns.append((F.cross_entropy(logits, answers, reduction="none"), logits.argmax(-1) == answers, masked))
    losses, hits, is_mask = (torch.cat(column) for column in zip(*columns, strict=True))
    return Scores(losses.mean().item(), losses[is_mask].mean().item(), hits[is_mask].float().mean().item())


def _batches(sequences: list[Written]) -> Iterator[list[Written]]:
    """Each of one length, so that nothing is padded."""
    for length, alike in groupby(sorted(sequences, key=lambda s: len(s["labels"])), lambda s: len(s["labels"])):
        group, size = list(alike), max(1, TOKENS_AT_ONCE // length)
        yield from (group[start : start + size] for start in range(0, len(group), size))
