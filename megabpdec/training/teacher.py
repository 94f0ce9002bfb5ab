"""Distillation's teacher: opening and checking `distill.teacher`, and loading it on the ranks that compute the loss."""

import hashlib
import logging
import math
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megabpdec.checkpoint.format import CheckpointMetadata
from megabpdec.checkpoint.manager import is_checkpoint
from megabpdec.config import Config
from megabpdec.convert.adapt import VOCAB_TENSORS, with_added_tokens, with_original_tokenizer
from megabpdec.convert.pretrained import Pretrained
from megabpdec.convert.sources import open_model
from megabpdec.data.tokenizer import Tokenizer
from megabpdec.distributed.context import DistContext
from megabpdec.distributed.parallel_dims import ParallelDims, teacher_shards
from megabpdec.distributed.tensor_parallel import Sharding, apply_tensor_parallel, take_shard, tensor_shardings
from megabpdec.engine.hardware import choose_kernel
from megabpdec.errors import UserError
from megabpdec.model.architecture import Architecture
from megabpdec.model.families import Properties
from megabpdec.model.init import parameter_count, shapes
from megabpdec.model.layers import DTYPES
from megabpdec.model.model import Model
from megabpdec.model.teacher import Teacher
from megabpdec_kernels.attention.torch_attention import torch_attention

log = logging.getLogger(__name__)

LOGIT_BIAS = "head.vocabulary.bias"
# With the weights and each layer's attention, these decide what a teacher predicts. Changing them changes fingerprints.
FINGERPRINTED = ("heads", "norm", "pre_norm", "norm_eps", "activation", "activation_in_head", "position_offset")
# These count only where they differ from BERT's, so that the fingerprints in stored runs hold.
FINGERPRINTED_IF_SET = (
    "scale_attention",
    "scale_logits",
    "conv_activation",
    "relative_terms",
    "relative_bucketing",
    "relative_buckets",
    "relative_distance",
)


@dataclass(frozen=True)
class TeacherSource:
    """A teacher that suits the run. Its weights stay in their files until `attach`."""

    model: Pretrained
    tokens: int  # the size of the tokenizer's vocabulary. Either model may have padding rows after those
    architecture: Architecture  # as it runs: without a decoder, with a logit bias, and with the student's rows

    def read(self, name: str) -> Tensor:
        """Padding rows are no tokens, so the teacher gives them no probability."""
        if name not in VOCAB_TENSORS:
            return self.model.read(name)
        padding = self.architecture.vocab_size - self.tokens
        if name != LOGIT_BIAS:
            return F.pad(self.model.read(name)[: self.tokens], (0, 0, 0, padding))
        bias = self.model.read(name) if self.model.architecture.logit_bias else torch.zeros(self.tokens)
        return F.pad(bias[: self.tokens], (0, padding), value=-math.inf)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of what the teacher computes, which is the same at any path and in any format."""
        architecture = self.architecture
        attention = [architecture.attention_spec(layer)[:2] for layer in range(architecture.layers)]
        properties = [getattr(architecture, name) for name in FINGERPRINTED]
        for name in FINGERPRINTED_IF_SET:
            if getattr(architecture, name) != getattr(Properties, name):
                properties.append((name, getattr(architecture, name)))
        digest = hashlib.sha256(repr([attention, *properties]).encode())
        for name in sorted(shapes(architecture)):
            digest.update(self.read(name).contiguous().numpy().data)
        return digest.hexdigest()[:16]

    def attach(self, student: Model, config: Config, dims: ParallelDims, precision: str) -> str:
        """Loads the teacher if this rank's part of `student` has the head. Returns a line for the log.

        Every rank must call this, once the student has been sharded and compiled.
        """
        with dims.dist_ctx.sync_errors():
            _ = self.fingerprint  # checkpoints need it after the files have been released
            if student.head:
                student.teacher = self._load(config, dims, precision, student.is_compiled)
        if self.model.checkpoint:
            self.model.checkpoint.release()
        size = f"{self.architecture.family} family, {parameter_count(self.architecture):,} parameters"
        loss = f"KL weight {config.distill.weight:g}, temperature {config.distill.temperature:g}"
        return f"{self.model.name}, {size}, {loss}"

    def _load(self, config: Config, dims: ParallelDims, precision: str, is_compiled: bool) -> Teacher:
        architecture, device, tp = self.architecture, dims.dist_ctx.device, dims.tensor
        features = bool(architecture.window), architecture.relative_terms
        kernel = choose_kernel(config.model.kernels, device, architecture.head_size, precision, 0, *features)
        model = Model(architecture, kernel.attend)
        if teacher_shards(architecture, tp.size) == tp.size:
            shardings, vocabulary = tensor_shardings(model), slice(None)
            apply_tensor_parallel(model, tp, sequence_parallel=False)  # which would save only activations
        else:
            rows = Sharding(0).indices(architecture.vocab_size, tp)
            shardings, vocabulary = {}, slice(int(rows[0]), int(rows[-1]) + 1)
        weights = {}
        for name in model.full_shapes:
            shard = take_shard(self.read(name), shardings.get(name), tp)
            weights[name] = nn.Parameter(shard.to(device, DTYPES[precision], copy=True))
        model.assign(weights)
        model.to(device).eval().requires_grad_(False)
        if is_compiled and kernel.attend is not torch_attention:
            model.apply_compile()
        return Teacher(model, config.distill, vocabulary)


def open_teacher(
    config: Config, tokenizer: Tokenizer, student: Architecture, dist_ctx: DistContext
) -> TeacherSource | None:
    """Opens and checks `distill.teacher`, if it is set. Every rank must call this."""
    if not config.distill.teacher:
        return None
    model = _with_tokenizer(_open(config, dist_ctx), tokenizer, is_confirmed=bool(config.data.tokenizer))
    return TeacherSource(model, tokenizer.vocab_size, _as_it_runs(model, student))


def with_teacher(student: Architecture, config: Config) -> Architecture:
    """For the planner, which needs only the teacher's shape."""
    if not config.distill.teacher:
        return student
    return replace(student, teacher=_as_it_runs(_open(config, DistContext()), student))


def teacher_change(before: CheckpointMetadata, teacher: TeacherSource | None) -> str | None:
    """Why a run can't resume with this teacher, as an entry in a list of changed settings."""
    earlier = before.config.distill.teacher
    if not before.teacher:
        return "distill.teacher (the run has none)" if teacher else None
    if not teacher:
        return f"distill.teacher (it was {earlier})"
    if teacher.fingerprint != before.teacher:
        return f"distill.teacher ({teacher.model.name} has other weights or settings than {earlier} had)"
    return None


def _as_it_runs(model: Pretrained, student: Architecture) -> Architecture:
    return replace(model.architecture.encoder_only(), vocab_size=student.vocab_size, logit_bias=True)


def _open(config: Config, dist_ctx: DistContext) -> Pretrained:
    _check_objective(config)
    path, seq_len = Path(str(config.distill.teacher)).expanduser(), config.data.seq_len
    setting = f"distill.teacher={config.distill.teacher}"
    with dist_ctx.one_rank_per_node_first():
        try:
            model = open_model(str(path))
        except UserError as error:
            raise UserError(f"distill.teacher can't be used. {error}") from None
    if not model.has_head:
        raise UserError(f"{setting} has no masked-LM head, so it predicts no tokens. Use a model that has one.")
    if model.checkpoint:
        _check_run(model.checkpoint.metadata, setting, None if is_checkpoint(path) else model.checkpoint.path)
    if seq_len > model.architecture.max_positions:
        raise UserError(
            f"data.seq_len={seq_len} is more than the {model.architecture.max_positions} positions of {setting}. "
            "Lower data.seq_len, or use a teacher for longer inputs."
        )
    if seq_len > model.trained_length:
        log.warning(
            "%s was trained on %d tokens at a time, and data.seq_len is %d.", setting, model.trained_length, seq_len
        )
    return model


def _check_objective(config: Config) -> None:
    distilled = {name: each for name, each in config.objective.components.items() if each.distill}
    if not distilled:
        raise UserError(
            "Every objective has distill=false, so nothing learns from the teacher. Set distill.teacher=null."
        )
    for name, settings in distilled.items():
        if settings.kind != "mlm":
            in_mixture = f"Give objective.mixture's `{name}` the setting `distill: false`"
            raise UserError(
                f"distill.teacher is a masked LM, which reads the whole input. For objective.kind={settings.kind} that "
                f"can show it the labels. {in_mixture if config.objective.mixture else 'Set distill.teacher=null'}."
            )


def _check_run(metadata: CheckpointMetadata, setting: str, newest: Path | None) -> None:
    """`newest` is the run's newest checkpoint, unless the user has named a checkpoint."""
    config, step = metadata.config, metadata.progress.step
    if not any(component.kind == "mlm" for component in config.objective.components.values()):
        raise UserError(f"{setting} wasn't trained as a masked LM. Use a run with objective.kind=mlm.")
    if newest and step < config.train.steps:
        raise UserError(
            f"{setting} is unfinished, at step {step} of {config.train.steps}, so its weights may still change. "
            f"Let it finish, or export it, or name a checkpoint that it will keep, such as {newest}."
        )
    if not metadata.is_handed_over:
        log.warning("%s has had no hand-over, so it may predict poorly with no decoder and no hidden keys.", setting)


def _with_tokenizer(model: Pretrained, tokenizer: Tokenizer, is_confirmed: bool) -> Pretrained:
    own = model.tokenizer
    if own and (
        own.fingerprint != tokenizer.fingerprint or own.roles.get("mask_token") != tokenizer.roles.get("mask_token")
    ):
        raise UserError(
            f"distill.teacher={model.name} has another tokenizer than this run's {tokenizer.name}: their vocabularies "
            f"or mask tokens differ. Preprocess the text with --tokenizer {own.name}, or use another teacher."
        )
    if own and own.rules != tokenizer.rules:
        log.warning("distill.teacher=%s has this run's vocabulary, but splits some text differently.", model.name)
    return with_original_tokenizer(with_added_tokens(model), tokenizer, is_confirmed)
