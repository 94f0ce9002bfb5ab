"""Setting a run up.

`prepare` resolves a config into a `Run`: the tokenizer, the initial state, and each phase's data, architecture and
steps. It needs no GPU. `set_up_rank` then builds one rank's model and optimizer.
"""

import logging
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from megabpdec.checkpoint.format import Checkpoint, CheckpointMetadata, Provenance
from megabpdec.checkpoint.manager import is_checkpoint, is_run_or_checkpoint
from megabpdec.config import Config
from megabpdec.config.loading import DEFAULTS, choose
from megabpdec.config.phases import PhaseConfig, in_phase, phases_of
from megabpdec.config.schema import PROPERTY_SETTINGS, SHAPE_SETTINGS, is_custom
from megabpdec.convert.adapt import adapted, choose_tokenizer, with_inherited_decoder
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
from megabpdec.model.architecture import Architecture
from megabpdec.model.decoders import choose_decoder_kind
from megabpdec.model.detection import build_model
from megabpdec.model.families import choose_hf_type
from megabpdec.model.flops import flops_per_token
from megabpdec.model.init import random_weights, shapes
from megabpdec.model.layers import DTYPES
from megabpdec.objectives.batch import Capacity
from megabpdec.objectives.builder import Objective, warn_about_unused_settings
from megabpdec.objectives.registry import ObjectiveSpec
from megabpdec.optim.build import OPTIMIZERS
from megabpdec.training.architectures import architectures_of
from megabpdec.training.budget import lay_out
from megabpdec.training.dataloader import ALIGNMENT, MicroBatchSampler
from megabpdec.training.generator import with_generator
from megabpdec.training.initial_state import InitialState, continued_state, next_phase_state, resumed_state
from megabpdec.training.out_of_memory import choose_micro_batch, for_memory_estimate
from megabpdec.training.run import Phase, Run
from megabpdec.training.teacher import open_teacher
from megabpdec.training.timeline import Timeline
from megabpdec.utils.logging import counted
from megabpdec.utils.resources import keep_freed_memory

log = logging.getLogger(__name__)

TRIAL_SAMPLES = 32
REQUIRED = "???"  # in a preset, stands for a value that only the user can give


def prepare(config: Config, dist_ctx: DistContext, resumed: Checkpoint | None = None) -> Run:
    """Opens and checks every phase. Returns the run in the phase of its next step."""
    check_names(config)
    stored = resumed.metadata if resumed else None
    config = _with_absolute_paths(config, stored.config.model.init_from if stored else None)
    config, source, tokenizer = _open_model(config, dist_ctx, resumed)
    architectures = architectures_of(phases_of(config), tokenizer, source, resumed)
    # Properties stay as they were given, so that in a copy of the resolved config they still follow the family.
    recipe = config.updated("model", **_sizes(architectures[0]))
    if not recipe.phases:
        recipe = recipe.updated("decoder", unmask=recipe.decoder.shares)
    settings = phases_of(recipe)
    opened = [_open_data(*each, tokenizer, dist_ctx) for each in zip(settings, architectures, strict=True)]

    if source is None:
        start = InitialState("starting from random weights", random_weights(architectures[0], config.run.seed))
    elif resumed:
        start = resumed_state(source, resumed, architectures[resumed.metadata.phase_index])
    else:
        start = continued_state(source, settings[0].config, architectures[0], opened[0].train_data)
    progress = start.progress
    seed = (config.run.seed + progress.phase_seed) % blend.VALIDATION_SEED
    datasets = [each.train_data.with_seed(seed) for each in opened]
    begun = stored.phases if stored else []
    with dist_ctx.one_rank_per_node_first():
        timeline, datasets = lay_out(settings, datasets, start.origin, progress.first_sample, begun, progress.step)

    present = stored.phase_index if stored else 0
    phases = []
    for index, (architecture, data, ordered) in enumerate(zip(architectures, opened, datasets, strict=True)):
        phase = _build_phase(timeline, index, architecture, data._replace(train_data=ordered), tokenizer, seed)
        phases.append(
            _with_teacher(phase, tokenizer, dist_ctx) if index >= present else phase
        )  # older ones may be gone
    run = Run(
        **vars(phases[present]),
        recipe=recipe,
        phases=phases,
        index=present,
        timeline=timeline,
        tokenizer=tokenizer,
        start=start,
        provenance=stored.source if stored else source.provenance if source else Provenance(),
    )
    return next_phase(run, resumed) if resumed and timeline.phase_at(progress.step + 1) > present else run


def _build_phase(
    timeline: Timeline, index: int, architecture: Architecture, data: "_PhaseData", tokenizer: Tokenizer, seed: int
) -> Phase:
    config = timeline.config_in_steps(index).updated("model", **_sizes(architecture))
    config = config.updated("decoder", unmask=config.decoder.shares)
    span, batch_size = timeline.masking_spans[index], config.train.global_batch
    return Phase(
        name=timeline.phases[index].settings.name,
        config=config,
        architecture=architecture,
        train_data=data.train_data,
        objective=Objective(data.spec, tokenizer, seed, batch_size, len(span), config.hands_over_at, span.start),
        valid_data=data.valid_data,
        valid_objective=Objective.for_validation(data.spec, tokenizer),
        teacher=None,
    )


def _with_teacher(phase: Phase, tokenizer: Tokenizer, dist_ctx: DistContext) -> Phase:
    with in_phase(phase.name):
        teacher = open_teacher(phase.config, tokenizer, phase.architecture, dist_ctx)
    architecture = replace(phase.architecture, teacher=teacher.architecture if teacher else None)
    return replace(phase, architecture=architecture, teacher=teacher)


def next_phase(run: Run, checkpoint: Checkpoint) -> Run:
    """The run at the start of its next phase, given the last checkpoint of this one."""
    run = run.in_phase(run.index + 1)
    return replace(run, start=next_phase_state(checkpoint, run.config, run.architecture))


def _open_model(
    config: Config, dist_ctx: DistContext, resumed: Checkpoint | None
) -> tuple[Config, Pretrained | None, Tokenizer]:
    """The model to start from, if any, the run's tokenizer, and the config with what it inherits from that model."""
    phases = phases_of(config)
    first = phases[0].config
    if resumed:  # a resumed run reads its own checkpoint, and no longer needs `model.init_from`
        check_same_phases(resumed.metadata, phases, config.run.dir)
        source: Pretrained | None = Pretrained.from_checkpoint(resumed)
        tokenizer = (
            blend.load_data_tokenizer(first.data, resumed.tokenizer) if first.data.tokenizer else resumed.tokenizer
        )
    else:
        model = first.model
        if config.run.start_phase and is_run_or_checkpoint(Path(str(model.init_from))):
            model = model.model_copy(update={"init_with": ["optimizer"]})  # so that those files are verified too
        source = open_init_from(model, dist_ctx)
        tokenizer = choose_tokenizer(first, source)
    for assumption in tokenizer.assumptions:
        log.warning("%s", assumption)
    if source and not resumed:
        check_finished(source.checkpoint, config)
        earlier = source.checkpoint.metadata.config.data if source.checkpoint else None
        if earlier and earlier.split and "data.split_by" not in config.given:  # keep its validation documents
            config = config.updated("data", split_by=earlier.split_by)
        source = adapted(with_generator(source, first, dist_ctx), tokenizer, first)
    if source:
        config = with_inherited_dropout(config, resumed.metadata.recipe.model.dropout if resumed else source.dropout)
        config = with_inherited_decoder(
            config, source.architecture, resumed.metadata.recipe.decoder.layers if resumed else None
        )
    return config, source, tokenizer


def check_same_phases(before: CheckpointMetadata, phases: Sequence[PhaseConfig], folder: str) -> None:
    """Those that have begun must still come first. A run that had none may gain some."""
    begun, names = [record.name for record in before.phases if record.name], [phase.name for phase in phases]
    if begun != names[: len(begun)]:
        raise UserError(
            f"The run in {folder} has begun the phases {', '.join(begun)}, and the config no longer starts with those. "
            "Restore them to resume, or choose another run.dir."
        )


class _PhaseData(NamedTuple):
    spec: ObjectiveSpec
    train_data: BlendedDataset
    valid_data: BlendedDataset | None


def _open_data(
    phase: PhaseConfig, architecture: Architecture, tokenizer: Tokenizer, dist_ctx: DistContext
) -> _PhaseData:
    config = phase.config
    with in_phase(phase.name):
        # The objective comes before the data, so that a bad one is refused before a large index is built.
        spec = replace(ObjectiveSpec.of(config), has_windows=bool(architecture.window))
        packing, objective = spec.packing(), Objective(spec, tokenizer, config.run.seed, config.train.global_batch, 1)
        if not phase.name or any(name.startswith("objective.") for name in phase.stated):
            warn_about_unused_settings(config.objective)
        with dist_ctx.one_rank_per_node_first():
            train_data = blend.build_training_dataset(config.data, tokenizer, config.run.seed, packing)
            valid_data = blend.build_validation_dataset(config.data, tokenizer, packing)

        # Trying the user's custom code here shows most of its faults before the run has a folder.
        if any(is_custom(component.kind) for component in config.objective.components.values()):
            objective(train_data.read(np.arange(min(config.train.global_batch, TRIAL_SAMPLES))), Capacity())
        if is_custom(config.decoder.kind):
            shapes(architecture)
    return _PhaseData(spec, train_data, valid_data)


def _sizes(architecture: Architecture) -> dict[str, Any]:
    return {name: getattr(architecture, name) for name in SHAPE_SETTINGS if name not in PROPERTY_SETTINGS}


def with_inherited_dropout(config: Config, rate: float) -> Config:
    """A run that continues a model takes `rate` as its dropout, unless the user or a preset has chosen one."""
    is_chosen = "model.dropout" in config.given or config.model.dropout != DEFAULTS["model.dropout"]
    return config.updated("model", dropout=rate) if config.model.init_from and not is_chosen else config


def check_names(config: Config) -> None:
    """Refuses a missing `model.init_from`, and a family, decoder kind or optimizer that doesn't exist."""
    if config.model.init_from == REQUIRED:
        raise UserError("This preset continues a model. Name one, as in model.init_from=answerdotai/ModernBERT-base.")
    choose_hf_type(config.model)
    for phase in phases_of(config):
        with in_phase(phase.name):
            choose_decoder_kind(phase.config.decoder.kind)
    choose(OPTIMIZERS, config.optimizer.name, "optimizer.name")


def _with_absolute_paths(config: Config, stored_init_from: str | None) -> Config:
    def absolute_if_local(name: str | None) -> str | None:
        return str(Path(name).expanduser().resolve()) if name and Path(name).expanduser().exists() else name

    def absolute(setting: str, value: Any) -> Any:
        if setting in ("data.train", "data.valid") and value:
            return blend.with_absolute_paths(value, setting)
        if setting == "score.data":
            return [absolute("data.path", each) for each in value]
        if setting == "score.tasks":
            return {task: {name: absolute(name, each) for name, each in own.items()} for task, own in value.items()}
        if setting == "data.path":  # a task's. It may be gone, which mustn't look like a change to a resumed run
            return os.path.abspath(Path(str(value)).expanduser())  # noqa: PTH100
        return absolute_if_local(value) if setting in ("data.tokenizer", "distill.teacher") else value

    def in_section(section: str, settings: Iterable[tuple[str, Any]]) -> dict[str, Any]:
        return {name: absolute(f"{section}.{name}", value) for name, value in settings}

    for phase in phases_of(config):
        with in_phase(phase.name):
            blend.training_blend(phase.config.data)  # which must be set
    for section in ("data", "distill", "score"):
        config = config.updated(section, **in_section(section, getattr(config, section))).with_given(config.given)
    phases = {
        name: {section: in_section(section, settings.items()) for section, settings in phase.items()}
        for name, phase in config.phases.items()
    }
    config, init_from = config.model_copy(update={"phases": phases}), config.model.init_from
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

    model = build_model(run.architecture, kernel.attend, config.model.dropout, config.run.seed, config.train.recompute)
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
        "batch size": f"{counted(batch_size, 'sample')} per step: micro-batch size {sampler.micro_batch:,}, "
        f"gradient accumulation steps {num_micro_batches:,}, data-parallel ranks {dims.data.size:,}",
        "memory": micro_batch.reason,
        "optimizer": f"{optimizer}, {counted(len(run.plan.steps), 'step')}, peak learning rate {config.optimizer.lr:g}",
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else cpu,
        "parallel": parallel if dist_ctx.world_size > 1 else None,
        "stages": stages if dims.pipeline.size > 1 else None,
        "precision": precision,
        "attention": kernel.name + ("" if kernel.error is None else " kernel, checked against PyTorch on this device"),
        "tiles": kernel.tiles,
        "compiler": compilation.name,
    }
    return engine, sampler, choices
