"""The exported model's own loss, measured by stock `transformers` from the exported files."""

import logging
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from megabpdec.checkpoint.format import Record
from megabpdec.convert.check import load_in_transformers, stock_head
from megabpdec.data.corpus import VALIDATION_SEED, Corpus, require_held_out, training_corpus, validation_corpus
from megabpdec.data.tokenizer import Tokenizer
from megabpdec.errors import UserError
from megabpdec.model.weights import parameter_count
from megabpdec.objectives.batch import NO_LABEL, Capacity
from megabpdec.objectives.objective import Objective
from megabpdec.objectives.sizes import reading_of
from megabpdec.objectives.written import Written, written_order

log = logging.getLogger(__name__)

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


def measure_export(folder: Path, record: Record, tokenizer: Tokenizer) -> Measured | None:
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


def _recorded_corpus(record: Record, tokenizer: Tokenizer) -> tuple[Corpus, bool]:
    """The run's held-out text, or else its training text, and whether it is the former."""
    data, reading = record.config.data, reading_of(record.config)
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
