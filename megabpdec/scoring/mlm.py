"""The masked-LM loss of a model on the user's text.

A document's targets depend only on its number and its tokens, so models that share a tokenizer get the same ones.
"""

import math
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from megabpdec.convert.adapt import with_added_tokens
from megabpdec.convert.hf.model import write_hf
from megabpdec.convert.hf.reading import read_hf
from megabpdec.convert.pretrained import Pretrained
from megabpdec.convert.verify import TARGETS_PER_CHUNK, hf_logits, load_in_transformers
from megabpdec.distributed.context import DistContext
from megabpdec.errors import UserError
from megabpdec.finetune.models import Backbone
from megabpdec.finetune.results import Assessment
from megabpdec.finetune.settings import FinetuneSettings
from megabpdec.finetune.trainer import ModelRunner
from megabpdec.objectives.batch import NO_LABEL
from megabpdec.preprocess import ReadOptions
from megabpdec.preprocess.corpus import Corpus
from megabpdec.preprocess.sentences import bounded_pieces
from megabpdec.utils.jackknife import FOLDS, jackknife
from megabpdec.utils.logging import ProgressBar

MASK_RATE = 0.15
DEFAULT_SEQ_LEN = 128  # nearly every encoder has been trained at it, so all get the same context
PASSAGE_CHARACTERS = 1000  # the folds are made of passages, since a corpus may be one long document
SAMPLES_AT_ONCE = 512
# The corpus reader's messages name the options of `preprocess`.
SETTING_OF_OPTION = {
    "pass --skip-bad": "set data.skip_bad=true",
    "--json-key": "data.text=NAME",
    "--encoding ": "data.encoding=",
}
COLUMNS = ("bytes", "tokens", "targets", "loss", "correct")  # of the sums, which have a row for each fold


class MaskedSample(NamedTuple):
    ids: np.ndarray
    labels: np.ndarray
    folds: np.ndarray  # of each target


def documents_of(corpus: Corpus, limit: int | None, skipped: Counter[str]) -> Iterator[str]:
    """The first `limit` documents. `skipped` counts the other records among them."""
    documents = (each for part in corpus.chunks() for each in part.chunk.documents(corpus.options, skipped))
    try:
        for document in islice(documents, limit):
            yield document if isinstance(document, str) else " ".join(document)
    except UserError as error:
        message = str(error)
        for option, setting in SETTING_OF_OPTION.items():
            message = message.replace(option, setting)
        raise UserError(message) from None


def read_options(settings: FinetuneSettings) -> ReadOptions:
    data = settings.data
    return ReadOptions(key=data.text or ReadOptions.key, encoding=data.encoding, skip_bad=data.skip_bad)


def open_masked_lm(backbone: Backbone) -> Pretrained:
    is_discriminator = "ElectraForPreTraining" in (backbone.config.architectures or [])
    if has_masked_lm_class(backbone.config.model_type) and not is_discriminator:
        model = with_added_tokens(read_hf(backbone.folder.name))
        if model.has_head:
            return model
    raise UserError(
        f"{backbone.name} has no masked-LM head, so it has no such loss. Nor has any T5, or a discriminator of "
        "replaced tokens. Choose another model, or another task than mlm."
    )


def has_masked_lm_class(model_type: str) -> bool:
    return model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES


def load_masked_lm(backbone: Backbone) -> Any:
    """By way of an import, so that a model scores the same as a run that starts from it and learns nothing."""
    with tempfile.TemporaryDirectory(prefix="megabpdec-", ignore_cleanup_errors=True) as temporary:
        write_hf(open_masked_lm(backbone), Path(temporary, "model"), torch.float32)
        return load_in_transformers(Path(temporary, "model"))


def assess_mlm(
    backbone: Backbone, documents: Iterable[str], count: int, settings: FinetuneSettings, dist_ctx: DistContext
) -> Assessment:
    """`count` is the number of documents. Every rank calls this, and takes a share of them."""
    sums = np.zeros((FOLDS, len(COLUMNS)))
    with dist_ctx.sync_errors(), ProgressBar("Scoring", count, "documents", visible=dist_ctx.is_main) as progress:
        seq_len = backbone.input_builder(settings.data, DEFAULT_SEQ_LEN).seq_len
        runner = ModelRunner(load_masked_lm(backbone), settings, backbone.tokenizer.id_of("pad_token"), dist_ctx)

        def samples() -> Iterator[MaskedSample]:
            passages_before = 0
            for number, document in enumerate(documents):
                passages = list(bounded_pieces(document, PASSAGE_CHARACTERS))
                if number % dist_ctx.world_size == dist_ctx.rank:
                    folds = (passages_before + np.arange(len(passages))) % FOLDS
                    yield from _masked_samples(backbone, passages, folds, number, seq_len, sums)
                passages_before += len(passages)
                progress.update(number + 1)

        remaining = samples()
        while some := list(islice(remaining, SAMPLES_AT_ONCE)):
            _add_losses(runner, some, sums)

    sums = np.sum(dist_ctx.all_gather_object(sums), axis=0)
    with dist_ctx.sync_errors():
        totals = dict(zip(COLUMNS, sums.sum(axis=0).tolist(), strict=True))
        if not totals["targets"]:
            raise UserError("The text is too short: none of its tokens was masked. Give more text.")
        if not math.isfinite(totals["loss"]):
            raise UserError(f"The loss of {backbone.name} is not finite. Set train.precision=fp32, or check the model.")
    scores = _scores(sums)
    counts = {"examples": count, "tokens": int(totals["tokens"]), "targets": int(totals["targets"])}
    filled = int(np.count_nonzero(sums[:, COLUMNS.index("bytes")]))
    left_out = partial(jackknife, filled, lambda fold: _scores(np.delete(sums, fold, axis=0))["bits_per_byte"])
    return Assessment(scores["bits_per_byte"], scores, counts, left_out)


def _scores(sums: np.ndarray) -> dict[str, float]:
    """Bits per byte take every token to cost what the masked ones do on average."""
    size, tokens, targets, loss, correct = sums.sum(axis=0).tolist()
    mean = loss / max(1, targets)
    return {
        "loss": mean,
        "bits_per_byte": mean * tokens / size / math.log(2),
        "accuracy": 100 * correct / max(1, targets),
    }


def _masked_samples(
    backbone: Backbone, passages: list[str], folds: np.ndarray, number: int, seq_len: int, sums: np.ndarray
) -> Iterator[MaskedSample]:
    """Cuts one document into samples, and adds its bytes and tokens to `sums`."""
    tokenizer = backbone.tokenizer
    encoded = tokenizer.encode(passages[:1]) + tokenizer.encode(passages[1:], continued=True)
    np.add.at(sums[:, :2], folds, [(len(text.encode()), len(ids)) for text, ids in zip(passages, encoded, strict=True)])
    ids, folds = np.concatenate([np.array(each, np.int64) for each in encoded]), folds.repeat(list(map(len, encoded)))
    # An unknown token is easy to predict, and says nothing of the text.
    is_target = (np.random.default_rng([0, number]).random(len(ids)) < MASK_RATE) & (ids != tokenizer.unknown_id)
    masked, labels = np.where(is_target, tokenizer.id_of("mask_token"), ids), np.where(is_target, ids, NO_LABEL)

    frame = backbone.backend.encode("a")
    inside = np.flatnonzero(np.logical_not(frame.special_tokens_mask))
    before, after = np.array(frame.ids[: inside[0]], np.int64), np.array(frame.ids[inside[-1] + 1 :], np.int64)
    length = seq_len - len(before) - len(after)
    for part in (slice(start, start + length) for start in range(0, len(ids), length)):
        if is_target[part].any():
            framed_labels = np.pad(labels[part], (len(before), len(after)), constant_values=NO_LABEL)
            yield MaskedSample(
                np.concatenate([before, masked[part], after]), framed_labels, folds[part][is_target[part]]
            )


@torch.no_grad()
def _add_losses(runner: ModelRunner, samples: list[MaskedSample], sums: np.ndarray) -> None:
    model: Any = runner.model.to(runner.device).eval()
    for group in runner.micro_batches([len(sample.ids) for sample in samples], range(len(samples))):
        batch = [samples[index] for index in group]
        labels = runner.pad((sample.labels for sample in batch), NO_LABEL)
        is_target, results = labels != NO_LABEL, []
        with runner.autocast():
            states = model.base_model(**runner.model_inputs(sample.ids for sample in batch)).last_hidden_state
            at_targets = (values[is_target].split(TARGETS_PER_CHUNK) for values in (states, labels))
            for features, answers in zip(*at_targets, strict=True):
                logits = hf_logits(model, features).float()
                losses, is_correct = F.cross_entropy(logits, answers, reduction="none"), logits.argmax(-1) == answers
                results.append(torch.stack([torch.ones_like(losses), losses, is_correct], dim=1))
        np.add.at(sums[:, 2:], np.concatenate([sample.folds for sample in batch]), torch.cat(results).cpu().numpy())
