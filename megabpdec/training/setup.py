"""Setting a run up.

`prepare` resolves a config into a `Run`: the tokenizer, the data, the architecture and the initial state. It needs no
GPU. `set_up_rank` then builds one rank's model and optimizer.
"""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from megabpdec import __version__
from megabpdec.checkpoint.format import Checkpoint, CheckpointMetadata, Progress, Provenance
from megabpdec.checkpoint.manager import is_checkpoint
from megabpdec.config import Config
from megabpdec.config.loading import choose
from megabpdec.config.schema import PROPERTY_SETTINGS, SHAPE_SETTINGS, is_custom
from megabpdec.convert.adapt import adapted, choose_tokenizer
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
from megabpdec.model.architecture import Architecture, continued_encoder, new_encoder
from megabpdec.model.decoders import choose_decoder_kind, decoder_of, for_pretraining
from megabpdec.model.families import choose_hf_type
from megabpdec.model.flops import flops_per_token
from megabpdec.model.init import Weights, in_decoder, random_weights, shapes, with_fresh_decoder
from megabpdec.model.layers import DTYPES, name_hash
from megabpdec.model.model import Model
from megabpdec.objectives.batch import Capacity
from megabpdec.objectives.builder import Objective, warn_about_unused_settings
from megabpdec.objectives.registry import ObjectiveSpec
from megabpdec.optim.build import OPTIMIZERS
from megabpdec.training.dataloader import ALIGNMENT, MicroBatchSampler, samples_of_step
from megabpdec.training.out_of_memory import choose_micro_batch
from megabpdec.utils.resources import keep_freed_memory
from megabpdec_kernels.attention.torch_attention import torch_attention

log = logging.getLogger(__name__)

TRIAL_SAMPLES = 32
REQUIRED = "???"  # in a preset, stands for a value that only the user can give


@dataclass(frozen=True)
class InitialState:
    """What a job starts from: random weights, another model, or the run's own checkpoint. Tensors are read lazily."""

    description: str
    weights: Weights
    progress: Progress = field(default_factory=Progress)
    optimizer_state: dict[str, Weights] = field(default_factory=dict)
    passthrough: dict[str, Tensor] = field(default_factory=dict)  # never trained, and saved with every checkpoint
    checkpoint: Checkpoint | None = None  # another run's, which is protected from removal until it has been read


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
        )


def prepare(config: Config, dist_ctx: DistContext, resumed: Checkpoint | None = None) -> Run:
    check_names(config)
    if config.model.init_from == REQUIRED:
        raise UserError("This preset continues a model. Name one, as in model.init_from=google-bert/bert-base-uncased.")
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

    architecture = _architecture(config, tokenizer, source, resumed)
    # Properties stay as they were given, so that in a copy of the resolved config they still follow the family.
    sizes = {name: getattr(architecture, name) for name in SHAPE_SETTINGS if name not in PROPERTY_SETTINGS}
    config = config.updated("model", **sizes)
    config = config.updated("decoder", unmask=config.decoder.shares)

    # The objective comes before the data, so that a bad one is refused before a large index is built.
    spec = ObjectiveSpec.of(config)
    packing, objective = spec.packing(), _training_objective(config, tokenizer, config.run.seed)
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
        start = _resumed_state(source, resumed, architecture)
    else:
        start = _continued_state(source, config, architecture, train_data)
    provenance = resumed.metadata.source if resumed else source.provenance if source else Provenance()
    if start.progress.phase_seed:
        seed = (config.run.seed + start.progress.phase_seed) % blend.VALIDATION_SEED
        train_data, objective = train_data.with_seed(seed), _training_objective(config, tokenizer, seed)
    valid_objective = Objective.for_validation(spec, tokenizer)
    return Run(config, architecture, tokenizer, train_data, objective, valid_data, valid_objective, start, provenance)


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
    if architecture.window and any(part.kind == "permutation" for part in config.objective.components.values()):
        raise UserError(
            f"The permutation objective can't be trained with a sliding window, and this model has one of "
            f"{architecture.window} tokens. Set model.window=0, or choose another objective."
        )
    return architecture


def check_names(config: Config) -> None:
    """Refuses a family, decoder kind or optimizer that doesn't exist. The schema lies below their tables, and can't."""
    choose_hf_type(config.model)
    choose_decoder_kind(config.decoder.kind)
    choose(OPTIMIZERS, config.optimizer.name, "optimizer.name")


def _training_objective(config: Config, tokenizer: Tokenizer, seed: int) -> Objective:
    train = config.train
    return Objective(ObjectiveSpec.of(config), tokenizer, seed, train.global_batch, train.steps, config.hands_over_at)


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


def _resumed_state(source: Pretrained, checkpoint: Checkpoint, architecture: Architecture) -> InitialState:
    _check_custom_decoder(source, architecture)
    state = _optimizer_state(source, checkpoint.metadata.config.optimizer.name, architecture)
    progress = checkpoint.metadata.progress
    return InitialState(f"resuming {source.name}", source.read, progress, state, _passthrough(source, architecture))


def _continued_state(
    source: Pretrained, config: Config, architecture: Architecture, train_data: BlendedDataset
) -> InitialState:
    """The encoder of `model.init_from`, and whatever else `model.init_with` asks for."""
    if not source.has_head:
        log.warning("%s has no masked-LM head, so the head starts from random weights.", source.name)
    wanted, passthrough = config.model.init_with, _passthrough(source, architecture)
    weights = _continued_weights(source, architecture, config.run.seed, with_decoder="decoder" in wanted)
    if not source.checkpoint:  # it may still be the export of a run on these samples, so it gets a phase seed
        progress = Progress(phase_seed=_phase_seed(source))
        return InitialState(f"starting from the encoder of {source.name}", weights, progress, passthrough=passthrough)

    earlier, progress, optimizer_state = source.checkpoint.metadata, Progress(), {}
    if "decoder" in wanted:
        theirs, ours = earlier.config.decoder, config.decoder
        if (theirs.layers, theirs.kind) != (ours.layers, ours.kind):
            raise UserError(
                f"model.init_with asks for the decoder of {source.name}, which has {theirs.layers} layers of the kind "
                f"{theirs.kind}, but decoder.layers is {ours.layers} and decoder.kind is {ours.kind}."
            )
        _check_custom_decoder(source, architecture)
    if "optimizer" in wanted:
        if architecture.decoder_layers and "decoder" not in wanted:
            raise UserError("A new decoder has no optimizer state. Add `decoder` to model.init_with.")
        if architecture.has_pair_head and not earlier.architecture.has_pair_head:
            raise UserError("A new pair head has no optimizer state. Remove `optimizer` from model.init_with.")
        optimizer_state = _optimizer_state(source, config.optimizer.name, architecture)
        progress.updates, progress.loss_scaler = earlier.progress.updates, earlier.progress.loss_scaler

    # With the same order of samples, this phase continues where that one stopped. Otherwise it reshuffles.
    changed = _changes_to_sample_order(earlier, config, train_data)
    if not changed:
        before, reached = earlier.config, earlier.progress
        last_batch = samples_of_step(reached.step, before.train.global_batch, before.data.skip, reached.first_sample)
        progress.first_sample, progress.phase_seed = last_batch.stop, reached.phase_seed
        wanted = [*dict.fromkeys([*wanted, "data"])]
    elif "data" in wanted:
        raise UserError(
            f"The place in the data can't carry over from {source.name}, because {' and '.join(changed)} changed. "
            "Remove `data` from model.init_with."
        )
    else:
        progress.phase_seed = _phase_seed(source)
    description = f"starting from the {', '.join(['encoder', *wanted])} of {source.name}"
    return InitialState(description, weights, progress, optimizer_state, passthrough, source.checkpoint)


def _continued_weights(source: Pretrained, architecture: Architecture, seed: int, with_decoder: bool) -> Weights:
    fresh, taken = random_weights(architecture, seed), set(source.encoder_names())
    if with_decoder:
        taken.update(filter(in_decoder, shapes(architecture)))

    def read(name: str) -> Tensor:
        if name in taken:
            return source.read(name)
        return source.passthrough[name] if name in source.passthrough else fresh(name)

    return read if with_decoder else with_fresh_decoder(read, architecture, seed)


def _optimizer_state(source: Pretrained, optimizer: str, architecture: Architecture) -> dict[str, Weights]:
    names = choose(OPTIMIZERS, optimizer, "optimizer.name").state_names(shapes(architecture))
    if missing := [name for name in names if name not in source.optimizer_state]:
        raise UserError(
            f"optimizer.name={optimizer} needs the state `{missing[0]}`, which {source.name} doesn't have. To start "
            "from its weights alone, give it as model.init_from, without `optimizer` in model.init_with."
        )
    return {name: source.optimizer_state[name] for name in names}


def _passthrough(source: Pretrained, architecture: Architecture) -> dict[str, Tensor]:
    trained = shapes(architecture)
    return {name: tensor for name, tensor in source.passthrough.items() if name not in trained}


def _check_custom_decoder(source: Pretrained, architecture: Architecture) -> None:
    """A custom decoder's code can have changed since it was saved, which no setting shows."""
    if not (source.checkpoint and decoder_of(source.architecture).is_custom and decoder_of(architecture).is_custom):
        return
    saved = {name: source.read(name).shape for name in source.checkpoint.metadata.writers if ".own." in name}
    built = {name: shape for name, shape in shapes(architecture).items() if ".own." in name}
    changed = sorted(name for name, _ in saved.items() ^ built.items())
    if changed and source.architecture.decoder_layers == architecture.decoder_layers:  # else a setting is refused
        raise UserError(
            f"The decoder's code has changed since {source.name} was saved: {changed[0]} is new, gone or of another "
            "shape. Restore the code, or start a new run.dir with model.init_from, which keeps the encoder."
        )


def _changes_to_sample_order(earlier: CheckpointMetadata, config: Config, train_data: BlendedDataset) -> list[str]:
    before, now, rules = earlier.config.flat(), config.flat(), config.change_rules()
    changed = [name for name, rule in rules.items() if rule.reorders_samples and before[name] != now[name]]
    old, new = ObjectiveSpec.of(earlier.config).packing(), ObjectiveSpec.of(config).packing()
    if (old.reserved, old.reserved_per_document) != (new.reserved, new.reserved_per_document):
        changed.append("the number of tokens that the objective reserves in a sample")
    if not train_data.matches(earlier.data):
        changed.append("data.train")
    return changed


def _phase_seed(source: Pretrained) -> int:
    """A hash of the source's weights, so that no phase in a chain repeats an earlier one's order and masks."""
    return name_hash(str(source.read("encoder.0.mlp.up.weight")[0].tolist()))


def set_up_rank(
    run: Run, dist_ctx: DistContext, precision: str, kernel: AttentionKernel
) -> tuple[Engine, MicroBatchSampler, dict[str, str | None]]:
    """Returns the model and optimizer in an engine, this rank's sampler, and a line for the log on each choice made."""
    config, start, device = run.config, run.start, dist_ctx.device
    with dist_ctx.sync_errors():
        compilation = choose_compilation(config.train.compile, config.parallel.zero, device, kernel)
        # PyTorch's attention needs more memory, and may be in use although it wasn't asked for.
        for_memory = config.updated("model", kernels="torch") if kernel.attend is torch_attention else config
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
    if device.type == "cpu" and dist_ctx.world_size == 1:  # ranks that share a machine need each other's freed memory
        keep_freed_memory()

    grid = f"{dims.data.size} data x {dims.tensor.size} tensor x {dims.pipeline.size} pipeline"
    parallel = f"{dist_ctx.world_size} ranks = {grid}, with ZeRO stage {config.parallel.zero}"
    stages = " | ".join(f"{layers[0]} to {layers[-1]}" for layers in engine.stages)
    optimizer = f"{engine.optimizer_title}, offloaded to the CPU" if config.parallel.offload else engine.optimizer_title
    cpu = f"CPU, threads per rank: {torch.get_num_threads()}"
    choices = {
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
    sizes = {name: shape.numel() for name, shape in shapes(architecture).items()}
    decoder_size = sum(size for name, size in sizes.items() if in_decoder(name))
    shape = f"{_counted(architecture.layers, 'layer')}, hidden size {architecture.hidden}"
    yield "encoder", f"{architecture.family} family, {shape}, {sum(sizes.values()) - decoder_size:,} parameters"
    if decoder.layers:
        use = "exported with the encoder" if decoder.rules.is_seq2seq else "used only in pretraining"
        yield "decoder", f"{decoder.kind}, {_counted(decoder.layers, 'layer')}, {decoder_size:,} parameters, {use}"
    terms = [config.objective.kind if name == "own" else name for name in run.objective.terms.names]
    yield "objective", " + ".join(terms)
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


def _counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"
