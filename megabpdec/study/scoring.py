"""How well a fresh MLM head can read masked tokens from a frozen, exported encoder.

Pretraining losses come from different heads, behind different decoders. Here every arm gets the same new head,
text and masks.

What follows pretraining: the export, and then every score from the exported files alone.
"""

import logging
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megabpdec.config.schema import DataConfig
from megabpdec.convert.export import export
from megabpdec.convert.verify import load_in_transformers
from megabpdec.data.blend import VALIDATION_SEED, BlendedDataset, training_corpus, validation_corpus
from megabpdec.data.tokenizer import Tokenizer, load_tokenizer
from megabpdec.distributed.context import DistContext
from megabpdec.errors import UserError
from megabpdec.finetune.job import finetune
from megabpdec.finetune.models import Backbone
from megabpdec.finetune.results import LENGTH_IN_VERSION_1
from megabpdec.finetune.tasks.classification import Numbers
from megabpdec.finetune.tasks.ner import Entities
from megabpdec.finetune.tasks.registry import find_task
from megabpdec.optim.lr_scheduler import rate_share
from megabpdec.study.record import PROBE, SCORES_FORMAT, ProbePlan, StudyRun, read_record
from megabpdec.study.spec import ProbeSettings

log = logging.getLogger(__name__)


RATE = 0.15
TOKENS_AT_ONCE = 4096
TARGETS_A_STEP = 256
WARMUP = 0.05


class Masked(NamedTuple):
    ids: Tensor  # [rows, length], with the mask token at every target
    is_token: Tensor
    is_target: Tensor
    labels: Tensor  # [targets]


def probe(folder: Path, plan: ProbePlan) -> dict[str, Any]:
    tokenizer, device = load_tokenizer(str(folder)), DistContext().device
    fitted_on, scored_on = masked_text(plan, tokenizer)
    encoder = load_in_transformers(folder).base_model.requires_grad_(False).to(device)
    facts: dict[str, Any] = {"targets": len(scored_on.labels)}
    for name, hides in (("hidden", True), ("attended", False)):
        head = Head(encoder.get_input_embeddings().weight, fitted_on.labels.to(device))
        fit(head, features(encoder, fitted_on, hides), fitted_on.labels.to(device), plan.settings)
        loss, accuracy = judge(head, features(encoder, scored_on, hides), scored_on.labels.to(device))
        if not math.isfinite(loss):
            raise UserError(f"The probe's loss on {folder} is {loss}. Lower probe.lr.")
        facts |= {f"loss_{name}": loss, f"accuracy_{name}": accuracy}
    return facts


def masked_text(plan: ProbePlan, tokenizer: Tokenizer) -> tuple[Masked, Masked]:
    """Training rows and held-out rows, the same for every arm and seed."""
    data = DataConfig.model_validate(plan.data)
    held_out = validation_corpus(data, tokenizer)
    assert held_out, "a probe is planned only with held-out text"
    draws = np.random.default_rng(0)

    def masked(corpus: BlendedDataset, most_rows: int) -> Masked:
        rows = corpus.rows(np.arange(min(most_rows, corpus.size)))
        is_token = rows.positions >= 0
        is_target = is_token & ~np.isin(rows.ids, list(tokenizer.special_ids)) & (draws.random(rows.ids.shape) < RATE)
        if not is_target.any():
            raise UserError("The probe's rows hold no masked token. Raise probe.rows and probe.valid_rows.")
        ids = np.where(
            is_target, tokenizer.id_of("mask_token"), np.where(is_token, rows.ids, tokenizer.id_of("pad_token"))
        )
        tensors = (ids.astype(np.int64), is_token, is_target, rows.ids[is_target].astype(np.int64))
        return Masked(*map(torch.from_numpy, tensors))

    scored_on = masked(held_out, plan.settings.valid_rows)
    return masked(training_corpus(data, tokenizer, VALIDATION_SEED), plan.settings.rows), scored_on


@torch.no_grad()
def features(encoder: Any, text: Masked, hides: bool) -> Tensor:
    """The encoder's output at each target. With `hides`, no query attends to a mask token."""
    is_key = text.is_token & ~text.is_target if hides else text.is_token
    rows = max(1, TOKENS_AT_ONCE // text.ids.shape[1])
    parts = (whole.to(encoder.device).split(rows) for whole in (text.ids, is_key.long(), text.is_target))
    return torch.cat(
        [
            encoder(input_ids=ids, attention_mask=keys).last_hidden_state[is_target]
            for ids, keys, is_target in zip(*parts, strict=True)
        ]
    )


class Head(nn.Module):
    """BERT's, over the encoder's frozen embeddings. It starts from the frequencies of `labels`."""

    def __init__(self, embeddings: Tensor, labels: Tensor) -> None:
        super().__init__()
        vocabulary, hidden = embeddings.shape
        torch.manual_seed(0)
        self.embeddings = embeddings.detach()
        self.transform = nn.Sequential(nn.Linear(hidden, hidden), nn.GELU(), nn.LayerNorm(hidden)).to(embeddings.device)
        self.bias = nn.Parameter((labels.bincount(minlength=vocabulary) + 1.0).log())

    def forward(self, features: Tensor) -> Tensor:
        return F.linear(self.transform(features), self.embeddings, self.bias)


def fit(head: Head, features: Tensor, labels: Tensor, settings: ProbeSettings) -> None:
    optimizer, order = torch.optim.Adam(head.parameters()), torch.Generator().manual_seed(0)
    epochs = (torch.randperm(len(labels), generator=order) for _ in range(settings.epochs))
    steps = [chosen for epoch in epochs for chosen in epoch.split(TARGETS_A_STEP)]
    for step, chosen in enumerate(steps, 1):
        optimizer.param_groups[0]["lr"] = settings.lr * rate_share(step, len(steps), WARMUP)
        optimizer.zero_grad()
        F.cross_entropy(head(features[chosen]), labels[chosen]).backward()
        optimizer.step()


@torch.no_grad()
def judge(head: Head, features: Tensor, labels: Tensor) -> tuple[float, float]:
    """The mean loss, and the accuracy times 100."""
    loss = hits = 0.0
    for inputs, wanted in zip(features.split(TARGETS_A_STEP), labels.split(TARGETS_A_STEP), strict=True):
        logits = head(inputs)
        loss += F.cross_entropy(logits, wanted, reduction="sum").item()
        hits += (logits.argmax(-1) == wanted).sum().item()
    return loss / len(labels), 100 * hits / len(labels)


DEFAULTS = 2  # the version of `finetune`'s defaults. Scores of version 1 don't state it


def score_run(study: Path, name: str) -> None:
    """Each score is stored as it is found, and none is found twice."""
    record = read_record(study)
    runs = {run.name: run for run in record.runs(study)}
    if (run := runs.get(name)) is None:
        raise UserError(f"The study in {study} has no run {name}. It has {', '.join(runs)}.")
    if not run.is_trained:
        raise UserError(f"{run.folder} has not finished pretraining. Run the study's command again.")
    if not run.encoder.exists():
        export(run.folder, run.encoder, run.variant.steps, as_encoder=True)
    for measure in run.unscored:
        log.info("Scoring %s.", measure)
        if measure == PROBE and record.probe:
            facts = probe(run.encoder, record.probe) | {"settings": record.probe.settings.model_dump()}
        else:
            task = record.tasks[measure]
            # So the seeds differ in fine-tuning too, unless the study lists seeds of its own for that.
            overrides = [f"run.seed={run.seed}", *_as_begun(run, measure), *task.overrides]
            facts = finetune(measure, str(run.encoder), Path(task.data), None, overrides).facts()
            facts |= {"settings": overrides, "defaults": DEFAULTS}
        SCORES_FORMAT.write(run.score_file(measure), facts)


def _as_begun(run: StudyRun, name: str) -> list[str]:
    """The settings that keep a new score comparable with those that the study has from older defaults."""
    if all("defaults" in scores for other in run.record.runs(run.study) if (scores := other.scores(name))):
        return []
    task = find_task(name)
    if task.head in (Numbers, Entities):
        raise UserError(
            f"An earlier release, which trained {name} in another way, found this study's scores for it. To score "
            f"every run alike, remove */seed-*/scores/{name}-* and */seed-*/encoder in {run.study}, and run it again."
        )
    positions = Backbone(str(run.encoder), str(run.encoder)).positions
    return [f"data.seq_len={min(task.seq_len or LENGTH_IN_VERSION_1, positions)}"]
