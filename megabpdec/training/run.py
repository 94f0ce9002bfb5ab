"""A config, resolved into the things that it names. Whatever can be refused is refused here, before step 1."""

import logging
from dataclasses import dataclass
from pathlib import Path

from megabpdec.checkpoint.format import Checkpoint, Progress, Record
from megabpdec.config import Config
from megabpdec.config.schema import SHAPE_KEYS
from megabpdec.convert.stock_model import StockModel
from megabpdec.data.blend import with_absolute_paths
from megabpdec.data.corpus import (
    VALIDATION_SEED,
    Corpus,
    recorded_tokenizer,
    training_blend,
    training_corpus,
    validation_corpus,
)
from megabpdec.data.tokenizer import Tokenizer, load_tokenizer
from megabpdec.errors import UserError
from megabpdec.model.architecture import Architecture, continued_architecture, new_architecture
from megabpdec.objectives.mlm import MaskedLM
from megabpdec.parallel.world import World
from megabpdec.training.origin import Source, Start, first_start, open_source, resumed_start
from megabpdec.training.schedule import samples_of

log = logging.getLogger(__name__)

MOST_PADDING = 128  # rows that other tools add to a vocabulary


@dataclass(frozen=True)
class Run:
    config: Config  # with absolute paths, and with every size that follows from others filled in
    architecture: Architecture
    tokenizer: Tokenizer
    corpus: Corpus
    objective: MaskedLM
    held_out: Corpus | None
    held_out_objective: MaskedLM
    start: Start

    def samples(self, step: int) -> range:
        return samples_of(self.config, self.start.progress.first_sample, step)

    def record(self, progress: Progress) -> Record:
        return Record(
            progress=progress,
            architecture=self.architecture,
            config=self.config,
            data=self.corpus.identity,
            tokenizer=self.tokenizer.fingerprint,
        )


def prepare(config: Config, world: World, resumed: Checkpoint | None = None) -> Run:
    config = _with_absolute_paths(config, resumed.record.config.model.init_from if resumed else None)
    source = resumed or open_source(config, world)  # a resumed run no longer needs what it began from
    tokenizer = _tokenizer(config, source, is_resumed=resumed is not None)
    for assumption in tokenizer.assumptions:
        log.warning("%s", assumption)
    architecture = _architecture(config, source, tokenizer)
    config = config.updated("model", **{key: getattr(architecture, key) for key in SHAPE_KEYS})
    config = config.updated("decoder", unmask=config.decoder.shares)
    with world.one_rank_per_node_first():
        corpus = training_corpus(config.data, tokenizer, config.run.seed)
        held_out = validation_corpus(config.data, tokenizer)
    return Run(
        config,
        architecture,
        tokenizer,
        corpus,
        MaskedLM(config.objective, config.decoder, tokenizer, config.run.seed),
        held_out,
        MaskedLM(config.objective, config.decoder, tokenizer, VALIDATION_SEED),
        resumed_start(resumed) if resumed else first_start(config, architecture, corpus, source),
    )


def _with_absolute_paths(config: Config, began_from: str | None) -> Config:
    def if_local(name: str | None) -> str | None:
        return str(path.resolve()) if name and (path := Path(name).expanduser()).exists() else name

    data = config.data
    config = config.updated(
        "data",
        train=with_absolute_paths(training_blend(data), "data.train"),
        valid=with_absolute_paths(data.valid, "data.valid") if data.valid else None,
        tokenizer=if_local(data.tokenizer),
    )
    source = config.model.init_from
    # What a resumed run began from may since have been removed, or moved along with the working folder.
    is_as_before = source and began_from and began_from.endswith(str("/" / Path(source).expanduser()))
    return config.updated("model", init_from=began_from if is_as_before else if_local(source))


def _tokenizer(config: Config, source: Source | None, is_resumed: bool) -> Tokenizer:
    inherited = source.tokenizer() if source else None
    if not config.data.tokenizer:
        return inherited or load_tokenizer(recorded_tokenizer(config.data))
    tokenizer = load_tokenizer(config.data.tokenizer)
    if inherited and not is_resumed and inherited.fingerprint != tokenizer.fingerprint:
        raise UserError(
            f"{config.model.init_from} has another tokenizer (fingerprint {inherited.fingerprint}) than "
            f"{tokenizer.name} ({tokenizer.fingerprint}). Preprocess the text with --tokenizer {inherited.name}, "
            "and leave data.tokenizer unset."
        )
    return tokenizer


def _architecture(config: Config, source: Source | None, tokenizer: Tokenizer) -> Architecture:
    name = config.model.init_from
    if not name or source is None:
        return new_architecture(config, tokenizer.vocab_size, tokenizer.id_of("pad_token"))
    inherited = source.record.architecture if isinstance(source, Checkpoint) else source.architecture
    if tokenizer.vocab_size > inherited.vocab_size:
        raise UserError(
            f"{name} has a vocabulary of {inherited.vocab_size:,}, but the tokenizer {tokenizer.name} has "
            f"{tokenizer.vocab_size:,}. Use the model's own tokenizer."
        )
    if inherited.position_offset not in (0, tokenizer.id_of("pad_token") + 1):
        raise UserError(
            f"{name} counts positions from the pad id {inherited.position_offset - 1}, but the tokenizer "
            f"{tokenizer.name} pads with {tokenizer.id_of('pad_token')}. Use the model's own tokenizer."
        )
    if isinstance(source, StockModel) and not source.has_tokenizer:
        doubt = f"{name} has no tokenizer, so nothing shows that {tokenizer.name} is the one it was trained with"
        if inherited.vocab_size - tokenizer.vocab_size >= MOST_PADDING and not config.data.tokenizer:
            sizes = f"{inherited.vocab_size:,} and {tokenizer.vocab_size:,}"
            raise UserError(f"{doubt}, and their sizes are {sizes}. If it is, say so by setting data.tokenizer.")
        log.warning("%s.", doubt)
    return continued_architecture(config, inherited, name)
