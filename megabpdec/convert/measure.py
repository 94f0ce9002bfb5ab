"""The exported model's own loss, measured by stock `transformers` from the exported files."""

import logging
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from megabpdec.checkpoint.format import Record
from megabpdec.convert.check import load_in_transformers
from megabpdec.data.corpus import VALIDATION_SEED, Corpus, training_corpus, validation_corpus
from megabpdec.data.tokenizer import Tokenizer
from megabpdec.errors import UserError
from megabpdec.model.weights import parameter_count
from megabpdec.objectives.batch import NO_LABEL, Capacity
from megabpdec.objectives.objective import Objective
from megabpdec.objectives.sizes import reading_of
from megabpdec.objectives.written import written_order

log = logging.getLogger(__name__)

PARAMETER_TOKENS = 5e11  # about half a minute on a laptop, whatever the model's size
LEAST_TOKENS = 2048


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
    affordable = max(1, int(max(LEAST_TOKENS, PARAMETER_TOKENS / parameters) / config.data.seq_len))
    try:
        held_out = validation_corpus(config.data, tokenizer, reading_of(config))
        corpus = held_out or _training_corpus(record, tokenizer)
        if held_out and not config.data.valid:  # it is a part of the training files
            _training_corpus(record, tokenizer)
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
    return Measured(held_out is not None, batch.counts["targets"], attended, hidden)


def _training_corpus(record: Record, tokenizer: Tokenizer) -> Corpus:
    corpus = training_corpus(record.config.data, tokenizer, VALIDATION_SEED, reading_of(record.config))
    if corpus.identity != record.data:
        raise UserError("other data is now where it was.")
    return corpus


@torch.no_grad()
def _score(model: Any, sequences: list[dict[str, Any]], mask_id: int, hide: bool) -> Scores:
    columns = []
    for sequence in sequences:
        ids, labels = torch.tensor(sequence["input_ids"]), torch.tensor(sequence["labels"])
        is_mask, is_target = ids == mask_id, labels != NO_LABEL
        inputs = {"input_ids": ids[None], "attention_mask": (~(is_mask & hide)).long()[None]}
        if getattr(model.config, "type_vocab_size", 0) > 1:
            inputs["token_type_ids"] = torch.tensor([sequence["token_type_ids"]])
        logits = model(**inputs).logits[0, is_target]
        losses = F.cross_entropy(logits, labels[is_target], reduction="none")
        columns.append((losses, logits.argmax(-1) == labels[is_target], is_mask[is_target]))
    losses, hits, is_mask = (torch.cat(column) for column in zip(*columns, strict=True))
    return Scores(losses.mean().item(), losses[is_mask].mean().item(), hits[is_mask].float().mean().item())
