"""Setting a run up.

`prepare` resolves a config into a `Run`: the tokenizer, the data, the architecture and the initial state. It needs no
GPU. `set_up_rank` then builds one rank's model and optimizer.
"""

import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from megabpdec import __version__
from megabpdec.checkpoint.format import Checkpoint, CheckpointMetadata, Progress, Provenance
from megabpdec.checkpoint.manager import is_checkpoint
from megabpdec.config import Config
from megabpdec.config.loading import DEFAULTS, as_override, choose
from megabpdec.config.schema import PROPERTY_SETTINGS, SHAPE_SETTINGS, is_custom
from megabpdec.convert.adapt import adapted, choose_tokenizer
from megabpdec.convert.hf.fit import check_exportable
from megabpdec.convert.pretrained import Pretrained
from megabpdec.convert.sources import open_init_from
from megabpdec.data import blend
from megabpdec.data.blend import BlendedDataset
from megabpdec.data.tokenizer import Tokenizer
from megabpdec.distributed.context import DistContext
from megabpdec.distributed.parallel_dims import build_mesh
from megabpdec.engine.engine import Engine
from megabpdec.engine.hardware import AttentionKernel, choose_compilation
from megabpdec.errors import UserError
from megabpdec.model.architecture import FREE_SETTINGS, Architecture, continued_encoder, new_encoder
from megabpdec.model.decoders import choose_decoder_kind, for_pretraining
from megabpdec.model.families import FAMILIES, NO_EXPORT, choose_hf_type
from megabpdec.model.flops import flops_per_token
from megabpdec.model.init import in_decoder, in_extra_head, random_weights, shapes
from megabpdec.model.layers import DTYPES
from megabpdec.model.model import Model
from megabpdec.objectives.batch import Capacity
from megabpdec.objectives.builder import Objective, warn_about_unused_settings
from megabpdec.objectives.registry import ObjectiveSpec
from megabpdec.optim.build import OPTIMIZERS
from megabpdec.training.dataloader import ALIGNMENT, MicroBatchSampler, samples_of_step
from megabpdec.training.initial_state import InitialState, continued_state, resumed_state
from megabpdec.training.out_of_memory import choose_micro_batch, for_memory_estimate
from megabpdec.training.teacher import TeacherSource, open_teacher
from megabpdec.utils.resources import keep_freed_memory

log = logging.getLogger(__name__)

TRIAL_SAMPLES = 32
REQUIRED = "???"  # in a preset, stands for a value that only the user can give


@dataclass(frozen=True)
class Run:
    config: Config  # with absolute paths, and with every derived size filled in
    architecture: Architecture
    tokenizer: Tokenizer
    train_data: BlendedDataset
    objective: Objective
    valid_data: BlendedDataset | None
    valid_objective: Objective
    start: InitialState
    provenance: Provenance
    teacher: TeacherSource | None = None

    def samples(self, step: int) -> range:
        config = self.config
        return samples_of_step(step, config.train.global_batch, config.data.skip, self.start.progress.first_sample)

    def epochs(self, share: float, dataset_size: int) -> float:
        return share * self.config.train.steps * self.config.train.global_batch / dataset_size

    def checkpoint_metadata(self, progress: Progress) -> CheckpointMetadata:
        return CheckpointMetadata(
            release=__version__,
            progress=progress,
            architecture=self.architecture,
            config=self.config,
            data=self.train_data.identity,
            tokenizer=self.tokenizer.fingerprint,
            valid_data=self.valid_data.identity if self.valid_data else [],
            source=self.provenance,
            teacher=self.teacher.fingerprint if self.teacher else None,
        )


def prepare(config: Config, dist_ctx: DistContext, resumed: Checkpoint | None = None) -> Run:
    check_names(config)
    config = _with_absolute_paths(config, resumed.metadata.config.model.init_from if resumed else None)

    # The model to start from. A resumed run reads its own checkpoint, and no longer needs `model.init_from`.
    source = Pretrained.from_checkpoint(resumed) if resumed else open_init_from(config.model, dist_ctx)
    if resumed and config.data.tokenizer:
        tokenizer = blend.load_data_tokenizer(config.data, resumed.tokenizer)
    elif resumed:
        tokenizer = resumed.tokenizer
    else:
        tokenizer = choose_tokenizer(config, source)
    for assumption in tokenizer.assumptions:
        log.warning("%s", assumption)
    if source and not resumed:
        check_finished(source.checkpoint, config)
        earlier = source.checkpoint.metadata.config.data if source.checkpoint else None
        if earlier and earlier.split and "data.split_by" not in config.given:  # keep its validation documents
            config = config.updated("data", split_by=earlier.split_by)
        source = adapted(source, tokenizer, config)
    if source:
        config = with_inherited_dropout(config, source.dropout)

    architecture = _architecture(config, tokenizer, source, resumed)
    teacher = open_teacher(config, tokenizer, architecture, dist_ctx)
    architecture = replace(architecture, teacher=teacher.architecture if teacher else None)
    # Properties stay as they were given, so that in a copy of the resolved config they still follow the family.
    sizes = {name: getattr(architecture, name) for name in SHAPE_SETTINGS if name not in PROPERTY_SETTINGS}
    config = config.updated("model", **sizes)
    config = config.updated("decoder", unmask=config.decoder.shares)

    # The objective comes before the data, so that a bad one is refused before a large index is built.
    spec = replace(ObjectiveSpec.of(config), has_windows=bool(architecture.window))
    packing, objective = spec.packing(), _training_objective(spec, config, tokenizer, config.run.seed)
    warn_about_unused_settings(config.objective)
    with dist_ctx.one_rank_per_node_first():
        train_data = blend.build_training_dataset(config.data, tokenizer, config.run.seed, packing)
        valid_data = blend.build_validation_dataset(config.data, tokenizer, packing)

    # Trying the user's custom code here shows most of its faults before the run has a folder.
    if any(is_custom(component.kind) for component in config.objective.components.values()):
        objective(train_data.read(np.arange(min(config.train.global_batch, TRIAL_SAMPLES))), Capacity())
    if is_custom(config.decoder.kind):
        shapes(architecture)

    if source is None:
        start = InitialState("starting from random weights", random_weights(architecture, config.run.seed))
    elif resumed:
        start = resumed_state(source, resumed, architecture)
    else:
        start = continued_state(source, config, architecture, train_data)
    provenance = resumed.metadata.source if resumed else source.provenance if source else Provenance()
    if start.progress.phase_seed:
        seed = (config.run.seed + start.progress.phase_seed) % blend.VALIDATION_SEED
        train_data, objective = train_data.with_seed(seed), _training_objective(spec, config, tokenizer, seed)
    valid_objective = Objective.for_validation(spec, tokenizer)
    return Run(
        config, architecture, tokenizer, train_data, objective, valid_data, valid_objective, start, provenance, teacher
    )


def _architecture(
    config: Config, tokenizer: Tokenizer, source: Pretrained | None, resumed: Checkpoint | None
) -> Architecture:
    model, seq_len = config.model, config.data.seq_len
    if source and model.init_from:
        encoder = continued_encoder(model, seq_len, source.architecture)
    else:
        encoder = new_encoder(model, seq_len, tokenizer.vocab_size, tokenizer.id_of("pad_token"))
    architecture = for_pretraining(encoder, model, config.decoder, config.objective)
    if resumed:
        saved = resumed.metadata.architecture
        return replace(architecture.with_constants_of(saved), export_as=model.export_as or saved.export_as)
    return check_exportable(architecture, class_is_given=model.export_as is not None)


def with_inherited_dropout(config: Config, rate: float) -> Config:
    """A run that continues a model takes `rate` as its dropout, unless the user or a preset has chosen one."""
    is_chosen = "model.dropout" in config.given or config.model.dropout != DEFAULTS["model.dropout"]
    return config.updated("model", dropout=rate) if config.model.init_from and not is_chosen else config


def check_names(config: Config) -> None:
    """Refuses a missing `model.init_from`, and a family, decoder kind or optimizer that doesn't exist."""
    if config.model.init_from == REQUIRED:
        raise UserError("This preset continues a model. Name one, as in model.init_from=answerdotai/ModernBERT-base.")
    choose_hf_type(config.model)
    choose_decoder_kind(config.decoder.kind)
    choose(OPTIMIZERS, config.optimizer.name, "optimizer.name")


def _training_objective(spec: ObjectiveSpec, config: Config, tokenizer: Tokenizer, seed: int) -> Objective:
    train = config.train
    return Objective(spec, tokenizer, seed, train.global_batch, train.steps, config.hands_over_at)


def _with_absolute_paths(config: Config, stored_init_from: str | None) -> Config:
    def absolute_if_local(name: str | None) -> str | None:
        return str(Path(name).expanduser().resolve()) if name and Path(name).expanduser().exists() else name

    data, init_from = config.data, config.model.init_from
    config = config.updated(
        "data",
        train=blend.with_absolute_paths(blend.training_blend(data), "data.train"),
        valid=blend.with_absolute_paths(data.valid, "data.valid") if data.valid else None,
        tokenizer=absolute_if_local(data.tokenizer),
    )
    config = config.updated("distill", teacher=absolute_if_local(config.distill.teacher))
    # The model that a resumed run began from may since have been removed, or moved along with the working folder.
    is_as_before = init_from and stored_init_from and stored_init_from.endswith(str("/" / Path(init_from).expanduser()))
    return config.updated("model", init_from=stored_init_from if is_as_before else absolute_if_local(init_from))


def check_finished(source: Checkpoint | None, config: Config) -> None:
    """If `model.init_from` names a run and no step, that run must have ended."""
    if not source or config.model.init_step or is_checkpoint(Path(str(config.model.init_from))):
        return
    step, earlier = source.metadata.progress.step, source.metadata.config
    if step >= earlier.train.steps:
        return
    fact = f"model.init_from={config.model.init_from} is unfinished, at step {step} of {earlier.train.steps}"
    if step != earlier.run.stop_step:
        raise UserError(f"{fact}. Let it finish, or set model.init_step={step} to start from there.")
    log.warning("%s, where its run.stop_step ended it. This run starts from there.", fact)


def set_up_rank(
    run: Run, dist_ctx: DistContext, precision: str, kernel: AttentionKernel
) -> tuple[Engine, MicroBatchSampler, dict[str, str | None]]:
    """Returns the model and optimizer in an engine, this rank's sampler, and a line for the log on each choice made."""
    config, start, device = run.config, run.start, dist_ctx.device
    with dist_ctx.sync_errors():
        compilation = choose_compilation(config.train.compile, config.parallel.zero, device, kernel)
        for_memory = for_memory_estimate(config, kernel.attend)
        micro_batch = choose_micro_batch(for_memory, run.architecture, dist_ctx, precision)
    dims = build_mesh(dist_ctx, config.parallel)
    # Pipelines and compiled code need fixed shapes, and a GPU's allocator likes them. A CPU only loses by padding.
    fixed_shapes = dims.pipeline.size > 1 or compilation.is_on or device.type == "cuda"
    batch_size, multiple = config.train.global_batch, ALIGNMENT * dims.tensor.size
    sampler = MicroBatchSampler.evenly(
        batch_size, dims.data.index, dims.data.size, micro_batch.size, multiple=multiple, fixed_shapes=fixed_shapes
    )

    model = Model(run.architecture, kernel.attend, config.model.dropout, config.run.seed, config.train.recompute)
    layer_flops = flops_per_token(run.architecture, ObjectiveSpec.of(config))
    num_micro_batches = sampler.num_micro_batches(batch_size)
    engine = Engine(model, layer_flops, dims, config.parallel, config.optimizer, DTYPES[precision], num_micro_batches)
    with dist_ctx.sync_errors():
        engine.load_weights(start.weights)
        engine.load_optimizer_state(start.optimizer_state, start.progress.updates, start.progress.loss_scaler)
    if start.checkpoint:
        start.checkpoint.release()
    if compilation.is_on:
        model.apply_compile()
    teacher = run.teacher.attach(model, config, dims, precision) if run.teacher else None
    if device.type == "cpu" and dist_ctx.world_size == 1:  # ranks that share a machine need each other's freed memory
        keep_freed_memory()

    grid = f"{dims.data.size} data x {dims.tensor.size} tensor x {dims.pipeline.size} pipeline"
    parallel = f"{dist_ctx.world_size} ranks = {grid}, with ZeRO stage {config.parallel.zero}"
    stages = " | ".join(f"{layers[0]} to {layers[-1]}" for layers in engine.stages)
    optimizer = f"{engine.optimizer_title}, offloaded to the CPU" if config.parallel.offload else engine.optimizer_title
    cpu = f"CPU, threads per rank: {torch.get_num_threads()}"
    choices = {
        "teacher": teacher,
        "batch size": f"{_counted(batch_size, 'sample')} per step: micro-batch size {sampler.micro_batch:,}, "
        f"gradient accumulation steps {num_micro_batches:,}, data-parallel ranks {dims.data.size:,}",
        "memory": micro_batch.reason,
        "optimizer": f"{optimizer}, {_counted(config.train.steps, 'step')}, peak learning rate {config.optimizer.lr:g}",
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else cpu,
        "parallel": parallel if dist_ctx.world_size > 1 else None,
        "stages": stages if dims.pipeline.size > 1 else None,
        "precision": precision,
        "attention": kernel.name + ("" if kernel.error is None else " kernel, checked against PyTorch on this device"),
        "tiles": kernel.tiles,
        "compiler": compilation.name,
    }
    return engine, sampler, choices


def describe_run(run: Run) -> Iterator[tuple[str, str]]:
    """The first lines of a run's log, each as a topic and its text."""
    config, architecture, decoder, train = run.config, run.architecture, run.config.decoder, run.config.train
    yield "run", f"{config.run.dir}, {run.start.description}"
    sizes = {name: shape.numel() for name, shape in shapes(architecture).items() if not in_extra_head(name)}
    decoder_size = sum(size for name, size in sizes.items() if in_decoder(name))
    shape = f"{_counted(architecture.layers, 'layer')}, hidden size {architecture.hidden}"
    yield "encoder", f"{architecture.family} family, {shape}, {sum(sizes.values()) - decoder_size:,} parameters"
    yield from _describe_properties(architecture, config)
    if decoder.layers:
        use = "exported with the encoder" if decoder.rules.is_seq2seq else "used only in pretraining"
        yield "decoder", f"{decoder.kind}, {_counted(decoder.layers, 'layer')}, {decoder_size:,} parameters, {use}"
    terms = [config.objective.kind if name == "own" else name for name in run.objective.terms.names]
    yield "objective", " + ".join(terms)
    if architecture.lm_heads[1:]:
        yield "LM heads", f"{architecture.lm_heads[0]}, which is exported, and {', '.join(architecture.lm_heads[1:])}"
    yield "dropout", f"{config.model.dropout:g}"
    if config.needs_handover:
        final, early = config.handover_steps, config.early_handover_steps
        when = [f"the last {_counted(len(final), 'step')}"] if final else []
        when += [f"one step in every {early.step} from step {early.start:,}"] if early else []
        what = "the encoder is trained as it will be exported (no decoder, attending to every token) in"
        yield "hand-over", f"{what} {' and '.join(when)}" if when else "none"
    for name, share, dataset in run.train_data.entries():
        size = f"{name} has {dataset.size:,} samples of up to {config.data.seq_len:,} tokens"
        in_blend = f", as {share:.1%} of the blend" if share < 1 else ""
        yield "data", f"{size}. The run reads it for {run.epochs(share, dataset.size):.3g} epochs{in_blend}"
    if run.valid_data and train.validate_every:
        samples = _counted(min(run.valid_data.size, train.validate_rows), "sample")
        yield "validation", f"{samples}, every {_counted(train.validate_every, 'step')}"
    else:
        yield "validation", "off" if run.valid_data else "none. To have it, set data.valid or data.split"


def _describe_properties(architecture: Architecture, config: Config) -> Iterator[tuple[str, str]]:
    if architecture.has_rope or architecture.window:
        kinds = []
        for (radius, theta), count in Counter(map(architecture.attention_spec, range(architecture.layers))).items():
            kind = "global" if radius is None else f"local, seeing {_counted(radius, 'token')} on each side"
            kinds.append(f"{count} {kind}" + (f", with RoPE theta {theta:,.12g}" if theta else ""))
        yield "layers", "; ".join(kinds)
    family = FAMILIES[choose_hf_type(config.model)]
    names = [name for name in PROPERTY_SETTINGS if name not in FREE_SETTINGS]  # the other lines show those
    usual, values = replace(architecture, **{name: getattr(family, name) for name in names}), architecture.settings()
    unusual = [name for name in names if getattr(architecture, name) != getattr(usual, name)]
    if unusual:
        yield "properties", "the family's, except " + " ".join(as_override(name, values[name]) for name in unusual)
    yield "export", "none" if architecture.export_as == NO_EXPORT else f"as {architecture.export_as}, for transformers"


def _counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"
