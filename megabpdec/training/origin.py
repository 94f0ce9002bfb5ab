"""Where a run's state comes from: random weights, another model, or its own checkpoint."""

import logging
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor

from megabpdec.checkpoint.format import Progress
from megabpdec.checkpoint.history import is_ours, open_checkpoint
from megabpdec.config import Config
from megabpdec.convert.pretrained import Pretrained
from megabpdec.convert.sources import open_model
from megabpdec.data.corpus import Corpus
from megabpdec.errors import UserError
from megabpdec.model.architecture import Architecture
from megabpdec.model.weights import Weights, random_weights, with_fresh_decoder
from megabpdec.parallel.world import World
from megabpdec.training.schedule import samples_of

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Start:
    description: str
    weights: Weights
    progress: Progress = field(default_factory=Progress)
    moments: dict[str, Weights] = field(default_factory=dict)
    carried: dict[str, Tensor] = field(default_factory=dict)  # never trained, and saved with every checkpoint


def open_source(config: Config, world: World) -> Pretrained | None:
    model = config.model
    if not model.init_from:
        return None
    if is_ours(Path(model.init_from)):
        with_optimizer = "optimizer" in model.init_with
        return Pretrained.of(open_checkpoint(Path(model.init_from), model.init_step, world, with_optimizer))
    if model.init_step or model.init_with:
        raise UserError(f"model.init_step and model.init_with need one of our runs, and {model.init_from} isn't one.")
    with world.one_rank_per_node_first():
        return open_model(model.init_from)


def resumed_start(own: Pretrained, progress: Progress) -> Start:
    return Start(f"resuming {own.name}", own.read, progress, own.moments, own.carried)


def first_start(config: Config, architecture: Architecture, corpus: Corpus, source: Pretrained | None) -> Start:
    fresh = random_weights(architecture, config.run.seed)
    if source is None:
        return Start("random weights", fresh)
    if not source.has_head:
        log.warning("%s has no masked-LM head, so the head starts from random weights.", source.name)
    trained = set(source.encoder_names())
    weights = with_fresh_decoder(
        lambda name: source.read(name) if name in trained else fresh(name), architecture, config.run.seed
    )
    if not source.checkpoint:
        return Start(f"the encoder of {source.name}", weights, carried=source.carried)

    record, wanted = source.checkpoint.record, config.model.init_with
    progress, moments = Progress(), {}
    if "decoder" in wanted:
        if architecture.decoder_layers != record.architecture.decoder_layers:
            raise UserError(
                f"model.init_with asks for the decoder of {source.name}, which has "
                f"{record.architecture.decoder_layers} layers, but decoder.layers is {architecture.decoder_layers}."
            )
        weights = source.read
    if "optimizer" in wanted:
        if architecture.decoder_layers and "decoder" not in wanted:
            raise UserError("A new decoder has no optimizer state. Add `decoder` to model.init_with.")
        moments = source.moments
        progress.updates, progress.loss_scaler = record.progress.updates, record.progress.loss_scaler
    if "data" in wanted:
        before, now = record.config.flat(), config.flat()
        changed = [key for key in ("data.seq_len", "data.format", "run.seed") if before[key] != now[key]]
        if record.data != corpus.identity:
            changed.append("data.train")
        if changed:
            raise UserError(
                f"The place in the data can't carry over from {source.name}, because {' and '.join(changed)} changed. "
                "Remove `data` from model.init_with."
            )
        progress.first_sample = samples_of(record.config, record.progress.first_sample, record.progress.step).stop
    return Start(f"the {', '.join(['encoder', *wanted])} of {source.name}", weights, progress, moments, source.carried)
