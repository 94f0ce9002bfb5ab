"""A config, resolved into the things that it names. Whatever can be refused is refused here, before step 1."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from megabpdec import __version__
from megabpdec.checkpoint.format import Checkpoint, Progress, Record
from megabpdec.checkpoint.provenance import Provenance
from megabpdec.config import Config
from megabpdec.config.schema import SHAPE_KEYS, is_own
from megabpdec.convert.adapt import with_new_tokenizer, with_own_tokenizer, with_positions
from megabpdec.convert.pretrained import Pretrained
from megabpdec.convert.sources import open_source
from megabpdec.data.blend import with_absolute_paths
from megabpdec.data.corpus import (
    VALIDATION_SEED,
    Corpus,
    recorded_tokenizer,
    training_blend,
    training_corpus,
    validation_corpus,
)
from megabpdec.data.rows import Cutter
from megabpdec.data.tokenizer import ROLES, Tokenizer, load_tokenizer
from megabpdec.errors import UserError
from megabpdec.model.architecture import Architecture, continued_architecture, new_architecture
from megabpdec.model.weights import shapes
from megabpdec.objectives.batch import Capacity
from megabpdec.objectives.objective import Objective, warn_of_idle_keys
from megabpdec.objectives.sizes import reading_of
from megabpdec.parallel.world import World
from megabpdec.training.origin import Start, check_finished, first_start, resumed_start, with_split_of
from megabpdec.training.schedule import samples_of

log = logging.getLogger(__name__)

TRIAL_ROWS = 32
REQUIRED = "???"  # in a preset, for a value that only the user can give


@dataclass(frozen=True)
class Run:
    config: Config  # with absolute paths, and with every size that follows from others filled in
    architecture: Architecture
    tokenizer: Tokenizer
    corpus: Corpus
    objective: Objective
    held_out: Corpus | None
    held_out_objective: Objective
    start: Start
    source: Provenance

    def samples(self, step: int) -> range:
        return samples_of(self.config, self.start.progress.first_sample, step)

    def record(self, progress: Progress) -> Record:
        return Record(
            release=__version__,
            progress=progress,
            architecture=self.architecture,
            config=self.config,
            data=self.corpus.identity,
            tokenizer=self.tokenizer.fingerprint,
            valid_data=self.held_out.identity if self.held_out else [],
            source=self.source,
        )


def prepare(config: Config, world: World, resumed: Checkpoint | None = None) -> Run:
    if config.model.init_from == REQUIRED:
        raise UserError("This preset continues a model. Name one, as in model.init_from=google-bert/bert-base-uncased.")
    config = _with_absolute_paths(config, resumed.record.config.model.init_from if resumed else None)
    # A resumed run no longer needs what it began from.
    source = Pretrained.of(resumed) if resumed else open_source(config, world)
    tokenizer = _tokenizer(config, None if config.model.new_tokenizer and not resumed else source)
    for assumption in tokenizer.assumptions:
        log.warning("%s", assumption)
    if source and not resumed:
        check_finished(source.checkpoint, config)
        config, source = with_split_of(source, config), _adapted(source, tokenizer, config)
    if source and config.model.init_from:
        architecture = continued_architecture(config, source.architecture, config.model.init_from)
    else:
        architecture = new_architecture(config, tokenizer.vocab_size, tokenizer.id_of("pad_token"))
    if resumed:
        architecture = architecture.with_constants_of(resumed.record.architecture)
    config = config.updated("model", **{key: getattr(architecture, key) for key in SHAPE_KEYS})
    config = config.updated("decoder", unmask=config.decoder.shares)
    reading, objective = reading_of(config), Objective(config, tokenizer)  # refused before an index is built
    warn_of_idle_keys(config)
    with world.one_rank_per_node_first():
        corpus = training_corpus(config.data, tokenizer, config.run.seed, reading)
        held_out = validation_corpus(config.data, tokenizer, reading)
    # A user's own code shows most of its faults here, before the run has a folder.
    if any(is_own(member.kind) for member in config.objective.members.values()):
        objective(corpus.rows(np.arange(config.train.global_batch)[:TRIAL_ROWS]), Capacity())
    if architecture.own_decoder:
        shapes(architecture)
    if source and resumed:
        start = resumed_start(source, resumed.record.progress, architecture)
    else:
        start = first_start(config, architecture, corpus, source)
    if start.progress.phase_seed:
        seed = (config.run.seed + start.progress.phase_seed) % VALIDATION_SEED
        corpus = replace(corpus, cutter=Cutter(config.data, tokenizer, reading, seed))
        objective = Objective(config.updated("run", seed=seed), tokenizer)
    provenance = resumed.record.source if resumed else source.provenance if source else Provenance()
    held_out_objective = Objective.held_out(config, tokenizer)
    return Run(config, architecture, tokenizer, corpus, objective, held_out, held_out_objective, start, provenance)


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


def _tokenizer(config: Config, source: Pretrained | None) -> Tokenizer:
    if config.data.tokenizer:
        return load_tokenizer(config.data.tokenizer)
    return source.tokenizer if source and source.tokenizer else load_tokenizer(recorded_tokenizer(config.data))


def tokenizer_difference(before: Tokenizer, now: Tokenizer) -> str | None:
    """The fingerprint covers how text becomes ids, but not which ids are special."""
    if before.fingerprint != now.fingerprint:
        return f"its fingerprint was {before.fingerprint}, now {now.fingerprint}"
    for role in ROLES:
        if before.roles.get(role) != now.roles.get(role):
            return f"its {role} was {before.roles.get(role)}, now {now.roles.get(role)}"
    changed = sorted(before.special_ids ^ now.special_ids)
    return f"whether {now.backend.id_to_token(changed[0])} is a special token has changed" if changed else None


def _adapted(source: Pretrained, tokenizer: Tokenizer, config: Config) -> Pretrained:
    if config.model.new_tokenizer:
        source = with_new_tokenizer(source, tokenizer)
    else:
        own, source = (
            source.tokenizer,
            with_own_tokenizer(source, tokenizer, is_vouched_for=bool(config.data.tokenizer)),
        )
        if own and own.roles.get("mask_token") != tokenizer.roles.get("mask_token"):
            raise UserError(
                f"{source.name} was trained with the mask token {own.roles.get('mask_token')}, and data.tokenizer has "
                f"{tokenizer.roles.get('mask_token')}. Leave out data.tokenizer."
            )
    wanted = config.model.max_positions or (config.data.seq_len if source.architecture.is_modern else 0)
    positions = max(wanted, source.architecture.max_positions)
    return with_positions(source, positions, source.architecture.position_offset)
