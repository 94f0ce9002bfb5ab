"""What a job starts from: its own checkpoint if it resumes, or what it takes over from another model or phase."""

import logging
from dataclasses import dataclass, field

import torch
from torch import Tensor

from megabpdec.checkpoint.format import Checkpoint, CheckpointMetadata, Progress
from megabpdec.config import Config
from megabpdec.config.loading import choose
from megabpdec.convert.adapt import with_positions
from megabpdec.convert.hf.base import is_seq2seq
from megabpdec.convert.hf.extra_heads import detector_of
from megabpdec.convert.pretrained import Pretrained
from megabpdec.data.blend import BlendedDataset
from megabpdec.data.order import Position
from megabpdec.errors import UserError
from megabpdec.model.architecture import Architecture
from megabpdec.model.decoders import decoder_of
from megabpdec.model.detection import DETECTOR, generator_seed
from megabpdec.model.init import (
    Weights,
    in_decoder,
    in_extra_head,
    pair_shapes,
    random_weights,
    shapes,
    with_fresh_decoder,
    with_heads_of,
    with_shared_tables,
)
from megabpdec.model.layers import name_hash
from megabpdec.objectives.registry import ObjectiveSpec
from megabpdec.optim.build import OPTIMIZERS
from megabpdec.training.generator import check_tables_agree, new_generator

log = logging.getLogger(__name__)

LONG_THETA, LONG_LENGTH = 160_000, 8192  # ModernBERT's


@dataclass(frozen=True)
class InitialState:
    """What a job starts from: random weights, another model, or the run's own checkpoint. Tensors are read lazily."""

    description: str
    weights: Weights
    progress: Progress = field(default_factory=Progress)
    optimizer_state: dict[str, Weights] = field(default_factory=dict)
    passthrough: dict[str, Tensor] = field(default_factory=dict)  # never trained, and saved with every checkpoint
    checkpoint: Checkpoint | None = None  # another run's, which is protected from removal until it has been read
    origin: Position = field(default_factory=Position)  # in the data, before step 1


def resumed_state(source: Pretrained, checkpoint: Checkpoint, architecture: Architecture) -> InitialState:
    _check_custom_decoder(source, architecture)
    state = _optimizer_state(source, checkpoint.metadata.config.optimizer.name, architecture)
    progress, origin = checkpoint.metadata.progress, checkpoint.metadata.origin
    passthrough = _passthrough(source, architecture)
    return InitialState(f"resuming {source.name}", source.read, progress, state, passthrough, origin=origin)


def next_phase_state(checkpoint: Checkpoint, config: Config, architecture: Architecture) -> InitialState:
    """Everything in the last checkpoint of a phase, for the next phase, which has this config and architecture."""
    source, metadata = Pretrained.from_checkpoint(checkpoint), checkpoint.metadata
    source = with_positions(source, architecture.max_positions, architecture.position_offset)
    weights, optimizer_state = _carried_over(source, config, architecture)
    progress, passthrough = metadata.progress.model_copy(update={"best": []}), _passthrough(source, architecture)
    description = f"resuming {source.name}"
    return InitialState(description, weights, progress, optimizer_state, passthrough, checkpoint, metadata.origin)


def has_same_decoder(earlier: Config, config: Config) -> bool:
    return (earlier.decoder.kind, earlier.decoder.layers) == (config.decoder.kind, config.decoder.layers)


def _carried_over(source: Pretrained, config: Config, architecture: Architecture) -> tuple[Weights, dict[str, Weights]]:
    """The weights and their optimizer state. Another decoder, or a new pair head, starts afresh with a zero state."""
    assert source.checkpoint
    keeps_decoder = has_same_decoder(source.checkpoint.metadata.config, config)
    if keeps_decoder:
        _check_custom_decoder(source, architecture)
    new = set() if keeps_decoder else set(filter(in_decoder, shapes(architecture)))
    new |= set() if source.architecture.has_pair_head else pair_shapes(architecture).keys()

    def or_zeros(read: Weights) -> Weights:
        return lambda name: torch.zeros(shapes(architecture)[name]) if name in new else read(name)

    state = _optimizer_state(source, config.optimizer.name, architecture)
    weights = _continued_weights(source, architecture, config.run.seed, keeps_decoder)
    return weights, {name: or_zeros(read) for name, read in state.items()}


def continued_state(
    source: Pretrained, config: Config, architecture: Architecture, train_data: BlendedDataset
) -> InitialState:
    """The encoder of `model.init_from`, and what `model.init_with` asks for. A branch takes what a phase would.

    An encoder-decoder that is continued as one always keeps its decoder.
    """
    wanted, passthrough = config.model.init_with, _passthrough(source, architecture)
    is_whole = is_seq2seq(architecture) and is_seq2seq(source.architecture)
    if is_whole:
        wanted = [*dict.fromkeys(["decoder", *wanted])]
    elif is_seq2seq(architecture):
        log.warning("%s is only an encoder, so the decoder starts from random weights.", source.name)
    if architecture.generator and not detector_of(source):
        log.info("%s has no head that detects replaced tokens, so that starts from random weights.", source.name)
    elif not (source.has_head or architecture.generator or is_whole):
        has_weights = any(name.startswith("head.") and not in_decoder(name) for name in shapes(architecture))
        start = "the head starts from random weights" if has_weights else "the loss starts high"
        log.warning("%s has no masked-LM head, so %s.", source.name, start)
    hint_at_higher_theta(source.name, source.architecture, source.trained_length, config, architecture)
    weights = _continued_weights(source, architecture, config.run.seed, with_decoder="decoder" in wanted)
    if not source.checkpoint:  # it may still be the export of a run on these samples, so it gets a phase seed
        description = f"starting from the {', '.join(['encoder', *wanted])} of {source.name}"
        return InitialState(description, weights, Progress(phase_seed=_phase_seed(source)), passthrough=passthrough)

    earlier, progress, optimizer_state = source.checkpoint.metadata, Progress(), dict[str, Weights]()
    is_branch = config.run.start_phase is not None
    if is_branch:
        weights, optimizer_state = _carried_over(source, config, architecture)
        progress.updates, progress.loss_scaler = earlier.progress.updates, earlier.progress.loss_scaler
        wanted = ["decoder", "optimizer", "data"] if has_same_decoder(earlier.config, config) else ["optimizer", "data"]
    elif "decoder" in wanted:
        theirs, ours = earlier.config.decoder, config.decoder
        if not has_same_decoder(earlier.config, config):
            raise UserError(
                f"model.init_with asks for the decoder of {source.name}, which has {theirs.layers} layers of the kind "
                f"{theirs.kind}, but decoder.layers is {ours.layers} and decoder.kind is {ours.kind}."
            )
        _check_custom_decoder(source, architecture)
        _check_same_networks(source.checkpoint, architecture)
    if "optimizer" in wanted and not is_branch:
        if config.decoder.layers and "decoder" not in wanted:
            raise UserError("A new decoder has no optimizer state. Add `decoder` to model.init_with.")
        if architecture.has_pair_head and not earlier.architecture.has_pair_head:
            raise UserError("A new pair head has no optimizer state. Remove `optimizer` from model.init_with.")
        optimizer_state = _optimizer_state(source, config.optimizer.name, architecture)
        progress.updates, progress.loss_scaler = earlier.progress.updates, earlier.progress.loss_scaler

    # With the same order of samples, or if it is asked to, this run continues where that one stopped.
    changed, origin = _changes_to_sample_order(earlier, config, train_data), Position()
    if not changed or "data" in wanted:
        origin = _position(earlier, changed, source.name)
        progress.first_sample, progress.phase_seed = origin.sample, earlier.progress.phase_seed
        origin = origin if origin.places else Position()
        wanted = [*dict.fromkeys([*wanted, "data"])]
    else:
        progress.phase_seed = _phase_seed(source)
    description = f"starting from the {', '.join(['encoder', *wanted])} of {source.name}"
    return InitialState(description, weights, progress, optimizer_state, passthrough, source.checkpoint, origin)


def _position(earlier: CheckpointMetadata, changed: list[str], name: str) -> Position:
    """Where that run stopped in the data. Up to format version 3, only the number of its next sample is known."""
    obstacles = [setting for setting in changed if setting in ("run.seed", "data.split") or not earlier.position]
    if obstacles:
        raise UserError(
            f"The place in the data can't carry over from {name}, because {' and '.join(obstacles)} changed. "
            "Restore that, or leave out run.start_phase and the `data` in model.init_with."
        )
    config, progress = earlier.config, earlier.progress
    steps = progress.step + sum(last - first + 1 for first, last in config.data.skip if first <= progress.step)
    return earlier.position or Position(sample=progress.first_sample + steps * config.train.global_batch)


def hint_at_higher_theta(
    name: str, before: Architecture, length: int, config: Config, architecture: Architecture
) -> None:
    """`name` is the model or the phase that comes before `config`, and `length` is what it trains on."""
    theta, seq_len = architecture.rope_theta, config.data.seq_len
    is_kept = architecture.has_rope and theta == before.rope_theta
    is_high_enough = theta >= LONG_THETA and seq_len <= LONG_LENGTH
    if is_kept and seq_len > length and not is_high_enough:
        log.warning(
            "%s is trained on %s tokens at a time, and then on %s with the same RoPE theta, %s. Longer "
            "inputs usually need a higher model.rope_theta: ModernBERT raised it from 10,000 to %s for %s tokens.",
            name,
            *(f"{number:,.0f}" for number in (length, seq_len, theta, LONG_THETA, LONG_LENGTH)),
        )


def _continued_weights(source: Pretrained, architecture: Architecture, seed: int, with_decoder: bool) -> Weights:
    fresh, taken = random_weights(architecture, seed), set(source.encoder_names())
    taken.update(filter(in_extra_head, source.checkpoint.metadata.writers if source.checkpoint else ()))
    if with_decoder:
        taken.update(filter(in_decoder, shapes(architecture)))
    if with_decoder and is_seq2seq(architecture):  # its head is no masked-LM head
        taken.update(shapes(architecture.encoder_only()))

    def read(name: str) -> Tensor:
        if name in taken:
            return source.read(name)
        return source.passthrough[name] if name in source.passthrough else fresh(name)

    if architecture.generator:
        if source.architecture.generator:
            check_tables_agree(source, architecture)
            generator = _continued_weights(
                source.generator(), architecture.generator, generator_seed(seed), with_decoder
            )
        else:
            generator = new_generator(source, architecture.generator, seed)
        return with_shared_tables(read, generator, architecture)
    weights = read if with_decoder else with_fresh_decoder(read, architecture, seed)
    return with_heads_of(weights, _with_usable_heads(source), architecture)


def _with_usable_heads(source: Pretrained) -> Architecture:
    """Only the exported head is adapted to another tokenizer. The others then start as copies of it."""
    saved, tokenizer = source.checkpoint, source.tokenizer
    is_same = saved and tokenizer and saved.tokenizer.fingerprint == tokenizer.fingerprint
    return source.architecture if is_same else source.architecture.encoder_only()


def _optimizer_state(source: Pretrained, optimizer: str, architecture: Architecture) -> dict[str, Weights]:
    assert source.checkpoint
    _check_same_networks(source.checkpoint, architecture)
    spec, weights = choose(OPTIMIZERS, optimizer, "optimizer.name"), shapes(architecture)
    names, earlier = spec.state_names(weights), OPTIMIZERS[source.checkpoint.metadata.config.optimizer.name]
    if missing := [name for name in names if name not in source.optimizer_state] + spec.lacks(earlier, weights):
        raise UserError(
            f"optimizer.name={optimizer} needs the state `{missing[0]}`, which {source.name} doesn't have. To start "
            "from its weights alone, give it as model.init_from, without `optimizer` in model.init_with."
        )
    with_heads = _with_usable_heads(source)
    return {name: with_heads_of(source.optimizer_state[name], with_heads, architecture) for name in names}


def _passthrough(source: Pretrained, architecture: Architecture) -> dict[str, Tensor]:
    """A detector is never carried: another objective trains the encoder away from it."""
    trained = shapes(architecture)
    return {
        name: each for name, each in source.passthrough.items() if not (name in trained or name.startswith(DETECTOR))
    }


def _check_same_networks(checkpoint: Checkpoint, architecture: Architecture) -> None:
    def describe(each: Architecture) -> str:
        sharing = "gdes" if each.stops_gradient else "plain"
        return f"a generator with generator.sharing={sharing}" if each.generator else "no generator"

    before, now = describe(checkpoint.metadata.architecture), describe(architecture)
    if before != now:
        raise UserError(
            f"{checkpoint.path} has {before}, and this run has {now}. Restore that, or start a new run.dir with only "
            "model.init_from, which keeps the encoder."
        )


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
        is_split_alike = all(before[name] == now[name] for name in ("data.split", "data.split_by"))
        changed.append("data.train" if is_split_alike else "data.split")
    return changed


def _phase_seed(source: Pretrained) -> int:
    """A hash of the source's weights, so that no phase in a chain repeats an earlier one's order and masks."""
    return name_hash(str(source.read("encoder.0.mlp.up.weight")[0].tolist()))
