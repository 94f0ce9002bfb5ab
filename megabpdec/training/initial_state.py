"""What a job starts from: its own checkpoint if it resumes, or what a later phase takes over from another model."""

import logging
from dataclasses import dataclass, field

from torch import Tensor

from megabpdec.checkpoint.format import Checkpoint, CheckpointMetadata, Progress
from megabpdec.config import Config
from megabpdec.config.loading import choose
from megabpdec.convert.pretrained import Pretrained
from megabpdec.data.blend import BlendedDataset
from megabpdec.errors import UserError
from megabpdec.model.architecture import Architecture
from megabpdec.model.decoders import decoder_of
from megabpdec.model.init import (
    Weights,
    in_decoder,
    in_extra_head,
    random_weights,
    shapes,
    with_fresh_decoder,
    with_heads_of,
)
from megabpdec.model.layers import name_hash
from megabpdec.objectives.registry import ObjectiveSpec
from megabpdec.optim.build import OPTIMIZERS
from megabpdec.training.dataloader import samples_of_step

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


def resumed_state(source: Pretrained, checkpoint: Checkpoint, architecture: Architecture) -> InitialState:
    _check_custom_decoder(source, architecture)
    state = _optimizer_state(source, checkpoint.metadata.config.optimizer.name, architecture)
    progress = checkpoint.metadata.progress
    return InitialState(f"resuming {source.name}", source.read, progress, state, _passthrough(source, architecture))


def continued_state(
    source: Pretrained, config: Config, architecture: Architecture, train_data: BlendedDataset
) -> InitialState:
    """The encoder of `model.init_from`, and whatever else `model.init_with` asks for."""
    if not source.has_head:
        log.warning("%s has no masked-LM head, so the head starts from random weights.", source.name)
    _hint_at_higher_theta(source, config, architecture)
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


def _hint_at_higher_theta(source: Pretrained, config: Config, architecture: Architecture) -> None:
    theta, seq_len = architecture.rope_theta, config.data.seq_len
    is_kept = architecture.has_rope and theta == source.architecture.rope_theta
    is_high_enough = theta >= LONG_THETA and seq_len <= LONG_LENGTH
    if is_kept and seq_len > source.trained_length and not is_high_enough:
        log.warning(
            "%s was trained on %s tokens at a time, and this run trains on %s with the same RoPE theta, %s. Longer "
            "inputs usually need a higher model.rope_theta: ModernBERT raised it from 10,000 to %s for %s tokens.",
            source.name,
            *(f"{number:,.0f}" for number in (source.trained_length, seq_len, theta, LONG_THETA, LONG_LENGTH)),
        )


def _continued_weights(source: Pretrained, architecture: Architecture, seed: int, with_decoder: bool) -> Weights:
    fresh, taken = random_weights(architecture, seed), set(source.encoder_names())
    taken.update(filter(in_extra_head, source.checkpoint.metadata.writers if source.checkpoint else ()))
    if with_decoder:
        taken.update(filter(in_decoder, shapes(architecture)))

    def read(name: str) -> Tensor:
        if name in taken:
            return source.read(name)
        return source.passthrough[name] if name in source.passthrough else fresh(name)

    weights = read if with_decoder else with_fresh_decoder(read, architecture, seed)
    return with_heads_of(weights, _with_usable_heads(source), architecture)


def _with_usable_heads(source: Pretrained) -> Architecture:
    """Only the exported head is adapted to another tokenizer. The others then start as copies of it."""
    saved, tokenizer = source.checkpoint, source.tokenizer
    is_same = saved and tokenizer and saved.tokenizer.fingerprint == tokenizer.fingerprint
    return source.architecture if is_same else source.architecture.encoder_only()


def _optimizer_state(source: Pretrained, optimizer: str, architecture: Architecture) -> dict[str, Weights]:
    names = choose(OPTIMIZERS, optimizer, "optimizer.name").state_names(shapes(architecture))
    if missing := [name for name in names if name not in source.optimizer_state]:
        raise UserError(
            f"optimizer.name={optimizer} needs the state `{missing[0]}`, which {source.name} doesn't have. To start "
            "from its weights alone, give it as model.init_from, without `optimizer` in model.init_with."
        )
    earlier = _with_usable_heads(source)
    return {name: with_heads_of(source.optimizer_state[name], earlier, architecture) for name in names}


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
