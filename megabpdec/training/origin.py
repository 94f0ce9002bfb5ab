"""Where a run's state comes from: random weights, another model, or its own checkpoint."""

import logging
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor

from megabpdec.checkpoint.format import Checkpoint, Progress, Record
from megabpdec.checkpoint.history import is_checkpoint
from megabpdec.config import Config
from megabpdec.convert.pretrained import Pretrained
from megabpdec.data.corpus import Corpus
from megabpdec.errors import UserError
from megabpdec.model.architecture import Architecture
from megabpdec.model.seeds import name_hash
from megabpdec.model.weights import Weights, in_decoder, random_weights, shapes, with_fresh_decoder
from megabpdec.objectives.sizes import reading_of
from megabpdec.training.schedule import samples_of

log = logging.getLogger(__name__)

ORDER_OF_ROWS = ("data.seq_len", "data.format", "data.short_share", "run.seed")


@dataclass(frozen=True)
class Start:
    description: str
    weights: Weights
    progress: Progress = field(default_factory=Progress)
    moments: dict[str, Weights] = field(default_factory=dict)
    carried: dict[str, Tensor] = field(default_factory=dict)  # never trained, and saved with every checkpoint
    checkpoint: Checkpoint | None = None  # that they are read from, if it is held until they have been


def resumed_start(own: Pretrained, progress: Progress, architecture: Architecture) -> Start:
    _check_own_decoder(own, architecture)
    return Start(f"resuming {own.name}", own.read, progress, own.moments, _untrained(own, architecture))


def _check_own_decoder(source: Pretrained, architecture: Architecture) -> None:
    """Its code can have changed since it was saved, which no setting shows."""
    if not (source.checkpoint and source.architecture.decoder_kind == architecture.decoder_kind == "own"):
        return
    saved = {name: source.read(name).shape for name in source.checkpoint.record.writers if ".own." in name}
    built = {name: shape for name, shape in shapes(architecture).items() if ".own." in name}
    same_depth = source.architecture.decoder_layers == architecture.decoder_layers  # or the settings are refused
    if same_depth and (changed := sorted(name for name, _ in saved.items() ^ built.items())):
        raise UserError(
            f"The decoder's code has changed since {source.name} was saved: {changed[0]} is new, gone or of another "
            "shape. Restore the code, or start a new run.dir with model.init_from, which keeps the encoder."
        )


def _untrained(source: Pretrained, architecture: Architecture) -> dict[str, Tensor]:
    trained = shapes(architecture)
    return {name: tensor for name, tensor in source.carried.items() if name not in trained}


def first_start(config: Config, architecture: Architecture, corpus: Corpus, source: Pretrained | None) -> Start:
    fresh = random_weights(architecture, config.run.seed)
    if source is None:
        return Start("random weights", fresh)
    if not source.has_head:
        log.warning("%s has no masked-LM head, so the head starts from random weights.", source.name)
    wanted, carried = config.model.init_with, _untrained(source, architecture)
    trained = {*source.encoder_names(), *(filter(in_decoder, shapes(architecture)) if "decoder" in wanted else ())}

    def weights(name: str) -> Tensor:
        return source.read(name) if name in trained else source.carried[name] if name in source.carried else fresh(name)

    read = weights if "decoder" in wanted else with_fresh_decoder(weights, architecture, config.run.seed)
    if not source.checkpoint:  # which may still be the export of a run on these rows
        return Start(f"the encoder of {source.name}", read, Progress(phase_seed=_phase_seed(source)), carried=carried)

    record, progress, moments = source.checkpoint.record, Progress(), {}
    theirs, ours = record.config.decoder, config.decoder
    if "decoder" in wanted and (theirs.layers, theirs.kind) != (ours.layers, ours.kind):
        raise UserError(
            f"model.init_with asks for the decoder of {source.name}, which has {theirs.layers} layers of the kind "
            f"{theirs.kind}, but decoder.layers is {ours.layers} and decoder.kind is {ours.kind}."
        )
    if "decoder" in wanted:
        _check_own_decoder(source, architecture)
    if "optimizer" in wanted:
        if architecture.decoder_layers and "decoder" not in wanted:
            raise UserError("A new decoder has no optimizer state. Add `decoder` to model.init_with.")
        if architecture.has_pair_head and not record.architecture.has_pair_head:
            raise UserError("A new pair head has no optimizer state. Remove `optimizer` from model.init_with.")
        moments = source.moments
        progress.updates, progress.loss_scaler = record.progress.updates, record.progress.loss_scaler
    if not (changed := _changes_to_the_order(record, config, corpus)):
        progress.first_sample = samples_of(record.config, record.progress.first_sample, record.progress.step).stop
        progress.phase_seed, wanted = record.progress.phase_seed, [*dict.fromkeys([*wanted, "data"])]
    elif "data" in wanted:
        raise UserError(
            f"The place in the data can't carry over from {source.name}, because {' and '.join(changed)} changed. "
            "Remove `data` from model.init_with."
        )
    else:
        progress.phase_seed = _phase_seed(source)
    description = f"the {', '.join(['encoder', *wanted])} of {source.name}"
    return Start(description, read, progress, moments, carried, source.checkpoint)


def _changes_to_the_order(earlier: Record, config: Config, corpus: Corpus) -> list[str]:
    before, now = earlier.config.flat(), config.flat()
    changed = [key for key in ORDER_OF_ROWS if before[key] != now[key]]
    if reading_of(earlier.config)[:2] != reading_of(config)[:2]:
        changed.append("the room that the objective keeps in a row")
    return changed if corpus.matches(earlier.data) else [*changed, "data.train"]


def _phase_seed(source: Pretrained) -> int:
    """Of its weights, so that no phase in a chain has the order and the masks of one before it."""
    return name_hash(str(source.read("encoder.0.mlp.up.weight")[0].tolist()))


def with_split_of(source: Pretrained, config: Config) -> Config:
    """A later phase holds out the documents that the earlier one did, whatever the default has become."""
    earlier = source.checkpoint.record.config.data if source.checkpoint else None
    if not earlier or not earlier.split or "data.split_by" in config.given:
        return config
    return config.updated("data", split_by=earlier.split_by)


def check_finished(source: Checkpoint | None, config: Config) -> None:
    """A run's folder stands for its end. A step or a checkpoint that is named is taken as it is."""
    if not source or config.model.init_step or is_checkpoint(Path(str(config.model.init_from))):
        return
    step, earlier = source.record.progress.step, source.record.config
    if step >= earlier.train.steps:
        return
    fact = f"model.init_from={config.model.init_from} is unfinished, at step {step} of {earlier.train.steps}"
    if step != earlier.run.stop_step:
        raise UserError(f"{fact}. Let it finish, or set model.init_step={step} to start from there.")
    log.warning("%s, where its run.stop_step ended it. This run starts from there.", fact)
