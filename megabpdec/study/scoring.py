"""Scores one run of a study: exports its encoder, then scores that on each task and probes it.

The *probe* fits a new MLM head on the frozen encoder, and measures that head's loss and accuracy. The arms' own
pretraining losses can't be compared, since they come from different heads behind different decoders.
"""

import logging
import math
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megabpdec.checkpoint.manager import open_checkpoint
from megabpdec.config.schema import DataConfig
from megabpdec.convert.export import export
from megabpdec.data.blend import VALIDATION_SEED, BlendedDataset, build_training_dataset, build_validation_dataset
from megabpdec.data.tokenizer import Tokenizer, load_tokenizer
from megabpdec.distributed.context import DistContext
from megabpdec.errors import UserError
from megabpdec.finetune import t5
from megabpdec.finetune.labels import CLASS_HEADS
from megabpdec.finetune.models import Backbone
from megabpdec.finetune.results import (
    BEST_EPOCH_SINCE,
    FINETUNE_DEFAULTS_VERSION,
    VERSION_1_SEQ_LEN,
    is_from_damaged_encoder,
)
from megabpdec.finetune.tasks import TASKS
from megabpdec.finetune.tasks.classification import RegressionHead, SequenceHead
from megabpdec.finetune.tasks.ner import NERHead
from megabpdec.optim.lr_scheduler import linear_lr_factor
from megabpdec.scoring.stored import SCORES_FORMAT
from megabpdec.scoring.tasks import score_task
from megabpdec.study.spec import ProbeSettings
from megabpdec.study.study_dir import PROBE, ArmVariant, ProbePlan, StudyRun, read_plan

log = logging.getLogger(__name__)

PROBE_MASK_RATE = 0.15
PROBE_BATCH_SIZE = 256  # in targets
PROBE_WARMUP = 0.05
TOKENS_PER_FORWARD = 4096


def score_run(study_dir: Path, run_name: str) -> None:
    """Stores each score as soon as it is computed, and skips those that are stored already."""
    plan = read_plan(study_dir)
    runs = {run.name: run for run in plan.runs(study_dir)}
    if run_name not in runs:
        raise UserError(f"The study in {study_dir} has no run {run_name}. It has {', '.join(runs)}.")
    run = runs[run_name]
    if not run.is_trained:
        raise UserError(f"{run.folder} has not finished pretraining. Run the study's command again.")
    if isinstance(run.variant, ArmVariant) and not run.encoder_dir.exists():
        architecture = open_checkpoint(run.folder, run.variant.steps, DistContext()).metadata.architecture
        export(run.folder, run.encoder_dir, run.variant.steps, as_encoder=not t5.is_whole(architecture))
    for name in run.unscored:
        log.info("Scoring %s.", name)
        if name == PROBE and plan.probe:
            scores = probe(run.encoder_dir, plan.probe) | {"settings": plan.probe.settings.model_dump()}
        else:
            # Fine-tuning takes the run's seed, unless the task's overrides give seeds of their own.
            defaults = [f"run.seed={run.seed}", *_earlier_overrides(run, name)]
            scores = score_task(name, run.model, plan.tasks[name], defaults)
        SCORES_FORMAT.write(run.score_file(name), scores)


def _earlier_overrides(run: StudyRun, task_name: str) -> list[str]:
    """If the study has scores from earlier defaults of `finetune`, the overrides that keep new ones comparable."""
    if task_name not in TASKS:  # no earlier release had it
        return []
    runs = run.plan.runs(run.study_dir)
    stored = {other.encoder_dir: scores for other in runs if (scores := other.scores(task_name))}
    version = min((scores.get("defaults", 1) for scores in stored.values()), default=FINETUNE_DEFAULTS_VERSION)
    task, overrides = TASKS[task_name], ["train.keep_epoch=last"] if version < BEST_EPOCH_SINCE else []
    is_damaged = any(is_from_damaged_encoder(scores, encoder) for encoder, scores in stored.items())
    if is_damaged or (version == 1 and task.head in (RegressionHead, NERHead)):
        raise UserError(
            f"This study has scores from an earlier release, which trained {task_name} in another way. To score every "
            f"run alike, remove */seed-*/scores/{task_name}-* and */seed-*/encoder in {run.study_dir}, "
            "and run the study again."
        )
    if version < 3:
        overrides.append("data.max_lost=1")
        if issubclass(task.head, SequenceHead):
            overrides.append("data.placeholders=[]")
        if task.head in CLASS_HEADS:
            overrides.append("data.similar_labels=merge")
    if version > 1:
        return overrides
    max_positions = Backbone(run.model, run.model).max_positions
    return [*overrides, f"data.seq_len={min(task.seq_len or VERSION_1_SEQ_LEN, max_positions)}"]


class MaskedSamples(NamedTuple):
    ids: Tensor  # [samples, seq_len], with the mask token at every target
    is_token: Tensor  # False at padding
    is_target: Tensor
    labels: Tensor  # [targets]


class ProbeHead(nn.Module):
    """BERT's MLM head, tied to the encoder's frozen embeddings. Its bias starts at the labels' log frequencies."""

    def __init__(self, hidden: int, embeddings: Tensor, labels: Tensor) -> None:
        super().__init__()
        vocab_size, width = embeddings.shape  # narrower than `hidden` if they are factorised
        torch.manual_seed(0)
        self.embeddings = embeddings.detach()
        self.transform = nn.Sequential(nn.Linear(hidden, width), nn.GELU(), nn.LayerNorm(width)).to(embeddings.device)
        self.bias = nn.Parameter((labels.bincount(minlength=vocab_size) + 1.0).log())

    def forward(self, features: Tensor) -> Tensor:
        return F.linear(self.transform(features), self.embeddings, self.bias)


def probe(encoder_dir: Path, plan: ProbePlan) -> dict[str, Any]:
    """Fits the head twice, with mask tokens hidden from attention and not, since an arm is pretrained for only one."""
    tokenizer, device = load_tokenizer(str(encoder_dir)), DistContext().device
    train, valid = probe_samples(plan, tokenizer)
    encoder = Backbone(str(encoder_dir), str(encoder_dir)).load_encoder().eval().requires_grad_(False).to(device)
    scores: dict[str, Any] = {"targets": len(valid.labels)}
    for mode, hide_masks in (("hidden", True), ("attended", False)):
        head = ProbeHead(encoder.config.hidden_size, encoder.get_input_embeddings().weight, train.labels.to(device))
        fit_head(head, target_features(encoder, train, hide_masks), train.labels.to(device), plan.settings)
        loss, accuracy = evaluate_head(head, target_features(encoder, valid, hide_masks), valid.labels.to(device))
        if not math.isfinite(loss):
            raise UserError(f"The probe's loss on {encoder_dir} is {loss}. Lower probe.lr.")
        scores |= {f"loss_{mode}": loss, f"accuracy_{mode}": accuracy}
    return scores


def probe_samples(plan: ProbePlan, tokenizer: Tokenizer) -> tuple[MaskedSamples, MaskedSamples]:
    """The training and validation samples. They and their masks are the same for every arm and seed."""
    data, rng = DataConfig.model_validate(plan.data), np.random.default_rng(0)
    mask_id, pad_id = tokenizer.id_of("mask_token"), tokenizer.id_of("pad_token")

    def masked(dataset: BlendedDataset, max_samples: int) -> MaskedSamples:
        samples = dataset.read(np.arange(min(max_samples, dataset.size)))
        is_token = samples.positions >= 0
        is_ordinary = is_token & ~np.isin(samples.ids, list(tokenizer.special_ids))
        is_target = is_ordinary & (rng.random(samples.ids.shape) < PROBE_MASK_RATE)
        if not is_target.any():
            raise UserError("The probe's samples hold no masked token. Raise probe.rows and probe.valid_rows.")
        ids = np.where(is_target, mask_id, np.where(is_token, samples.ids, pad_id))
        arrays = (ids.astype(np.int64), is_token, is_target, samples.ids[is_target].astype(np.int64))
        return MaskedSamples(*map(torch.from_numpy, arrays))

    valid_data = build_validation_dataset(data, tokenizer)
    assert valid_data, "a probe is planned only if there is validation data"
    valid = masked(valid_data, plan.settings.valid_rows)
    return masked(build_training_dataset(data, tokenizer, VALIDATION_SEED), plan.settings.rows), valid


@torch.no_grad()
def target_features(encoder: Any, samples: MaskedSamples, hide_masks: bool) -> Tensor:
    """The encoder's output at each target. With `hide_masks`, no query attends to a mask token."""
    is_key = samples.is_token & ~samples.is_target if hide_masks else samples.is_token
    batch_size = max(1, TOKENS_PER_FORWARD // samples.ids.shape[1])
    tensors = (samples.ids, samples.is_token, is_key, samples.is_target)
    batches = zip(*(tensor.to(encoder.device).split(batch_size) for tensor in tensors), strict=True)
    return torch.cat([_last_states(encoder, ids, tokens, keys)[targets] for ids, tokens, keys, targets in batches])


def _last_states(encoder: Any, ids: Tensor, is_token: Tensor, is_key: Tensor) -> Tensor:
    if encoder.config.model_type != "deberta-v2":
        return encoder(ids, attention_mask=is_key.long()).last_hidden_state

    def hide_keys(_: nn.Module, inputs: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        return inputs[0], inputs[1] * is_key[:, None, None]

    with ExitStack() as hooks:  # DeBERTa's `attention_mask` would blank a hidden token as a query too
        for layer in encoder.encoder.layer:
            hooks.enter_context(layer.register_forward_pre_hook(hide_keys))
        return encoder(ids, attention_mask=is_token.long()).last_hidden_state


def fit_head(head: ProbeHead, features: Tensor, labels: Tensor, settings: ProbeSettings) -> None:
    optimizer, generator = torch.optim.Adam(head.parameters()), torch.Generator().manual_seed(0)
    epochs = (torch.randperm(len(labels), generator=generator) for _ in range(settings.epochs))
    batches = [batch for epoch in epochs for batch in epoch.split(PROBE_BATCH_SIZE)]
    for step, batch in enumerate(batches, 1):
        optimizer.param_groups[0]["lr"] = settings.lr * linear_lr_factor(step, len(batches), PROBE_WARMUP)
        optimizer.zero_grad()
        F.cross_entropy(head(features[batch]), labels[batch]).backward()
        optimizer.step()


@torch.no_grad()
def evaluate_head(head: ProbeHead, features: Tensor, labels: Tensor) -> tuple[float, float]:
    """Returns the mean loss, and the accuracy times 100."""
    loss = correct = 0.0
    for inputs, targets in zip(features.split(PROBE_BATCH_SIZE), labels.split(PROBE_BATCH_SIZE), strict=True):
        logits = head(inputs)
        loss += F.cross_entropy(logits, targets, reduction="sum").item()
        correct += (logits.argmax(-1) == targets).sum().item()
    return loss / len(labels), 100 * correct / len(labels)
