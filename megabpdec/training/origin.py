"""Where a run's state comes from: random weights, another model, or its own checkpoint."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from torch import Tensor

from megabpdec.checkpoint.format import Checkpoint, Progress
from megabpdec.checkpoint.history import is_ours, open_checkpoint
from megabpdec.config import Config
from megabpdec.convert.stock_model import StockModel
from megabpdec.data.corpus import Corpus
from megabpdec.errors import UserError
from megabpdec.model.architecture import Architecture
from megabpdec.model.weights import Weights, random_weights, with_fresh_decoder
from megabpdec.parallel.optimizer import MOMENTS
from megabpdec.parallel.world import World
from megabpdec.training.schedule import samples_of

Source = Checkpoint | StockModel


@dataclass(frozen=True)
class Start:
    description: str
    weights: Weights
    progress: Progress = field(default_factory=Progress)
    moments: dict[str, Weights] = field(default_factory=dict)
    carried: dict[str, Tensor] = field(default_factory=dict)  # never trained, and saved with every checkpoint


def open_source(config: Config, world: World) -> Source | None:
    model = config.model
    if not model.init_from:
        return None
    if is_ours(Path(model.init_from)):
        return open_checkpoint(Path(model.init_from), model.init_step, world, "optimizer" in model.init_with)
    if model.init_step or model.init_with:
        raise UserError(f"model.init_step and model.init_with need one of our runs, and {model.init_from} isn't one.")
    with world.one_rank_per_node_first():
        return StockModel(model.init_from, config.run.seed)


def resumed_start(checkpoint: Checkpoint) -> Start:
    return Start(f"resuming {checkpoint.path}", checkpoint.read, checkpoint.record.progress, _moments(checkpoint))


def first_start(config: Config, architecture: Architecture, corpus: Corpus, source: Source | None) -> Start:
    if source is None:
        return Start("random weights", random_weights(architecture, config.run.seed))
    weights = with_fresh_decoder(source.read, architecture, config.run.seed)
    if isinstance(source, StockModel):
        return Start(f"the encoder of {source.name}", weights)

    record, wanted = source.record, config.model.init_with
    progress, moments = Progress(), {}
    if "decoder" in wanted:
        if architecture.decoder_layers != record.architecture.decoder_layers:
            raise UserError(
                f"model.init_with asks for the decoder of {source.path}, which has "
                f"{record.architecture.decoder_layers} layers, but decoder.layers is {architecture.decoder_layers}."
            )
        weights = source.read
    if "optimizer" in wanted:
        if architecture.decoder_layers and "decoder" not in wanted:
            raise UserError("A new decoder has no optimizer state. Add `decoder` to model.init_with.")
        moments = _moments(source)
        progress.updates, progress.loss_scaler = record.progress.updates, record.progress.loss_scaler
    if "data" in wanted:
        before, now = record.config.flat(), config.flat()
        changed = [key for key in ("data.seq_len", "data.format", "run.seed") if before[key] != now[key]]
        if record.data != corpus.identity:
            changed.append("data.train")
        if changed:
            raise UserError(
                f"The place in the data can't carry over from {source.path}, because {' and '.join(changed)} changed. "
                "Remove `data` from model.init_with."
            )
        progress.first_sample = samples_of(record.config, record.progress.first_sample, record.progress.step).stop
    return Start(f"the {', '.join(['encoder', *wanted])} of {source.path}", weights, progress, moments)


def _moments(checkpoint: Checkpoint) -> dict[str, Weights]:
    return {moment: partial(checkpoint.read, kind=moment) for moment in MOMENTS}
