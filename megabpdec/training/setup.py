"""Where a run's state comes from: random weights, another model, or its own checkpoint.

A config, resolved into the things that it names. Whatever can be refused is refused here, before step 1.
"""

import logging
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from torch import Tensor

from megabpdec import __version__
from megabpdec.checkpoint.format import Checkpoint, CheckpointMetadata, Progress, Provenance
from megabpdec.checkpoint.manager import is_checkpoint
from megabpdec.config import Config
from megabpdec.config.loading import choose
from megabpdec.config.schema import SHAPE_KEYS, is_own
from megabpdec.convert.adapt import with_new_tokenizer, with_own_tokenizer, with_positions
from megabpdec.convert.pretrained import Pretrained
from megabpdec.convert.sources import open_source
from megabpdec.data.blend import (
    VALIDATION_SEED,
    BlendedDataset,
    recorded_tokenizer,
    training_blend,
    training_corpus,
    validation_corpus,
    with_absolute_paths,
)
from megabpdec.data.packing import Packer
from megabpdec.data.tokenizer import ROLES, Tokenizer, load_tokenizer
from megabpdec.distributed.context import DistContext
from megabpdec.errors import UserError
from megabpdec.model.architecture import FAMILY_OF, Architecture, continued_architecture, new_architecture
from megabpdec.model.init import Weights, in_decoder, random_weights, shapes, with_fresh_decoder
from megabpdec.model.layers import name_hash
from megabpdec.objectives.batch import Capacity
from megabpdec.objectives.builder import Objective, warn_of_idle_keys
from megabpdec.objectives.registry import packing_spec
from megabpdec.optim.lr_scheduler import samples_of

log = logging.getLogger(__name__)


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


def first_start(config: Config, architecture: Architecture, corpus: BlendedDataset, source: Pretrained | None) -> Start:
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


def _changes_to_the_order(earlier: CheckpointMetadata, config: Config, corpus: BlendedDataset) -> list[str]:
    before, now = earlier.config.flat(), config.flat()
    changed = [key for key, rule in Config.change_rules().items() if rule.reorders_samples and before[key] != now[key]]
    if packing_spec(earlier.config)[:2] != packing_spec(config)[:2]:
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


TRIAL_ROWS = 32
REQUIRED = "???"  # in a preset, for a value that only the user can give


@dataclass(frozen=True)
class Run:
    config: Config  # with absolute paths, and with every size that follows from others filled in
    architecture: Architecture
    tokenizer: Tokenizer
    corpus: BlendedDataset
    objective: Objective
    held_out: BlendedDataset | None
    held_out_objective: Objective
    start: Start
    source: Provenance

    def samples(self, step: int) -> range:
        return samples_of(self.config, self.start.progress.first_sample, step)

    def record(self, progress: Progress) -> CheckpointMetadata:
        return CheckpointMetadata(
            release=__version__,
            progress=progress,
            architecture=self.architecture,
            config=self.config,
            data=self.corpus.identity,
            tokenizer=self.tokenizer.fingerprint,
            valid_data=self.held_out.identity if self.held_out else [],
            source=self.source,
        )


def check_names(config: Config) -> None:
    """Refuses a variant that no table has. The schema can't, since the tables are in packages above it."""
    if config.model.family is not None:
        choose(dict.fromkeys(FAMILY_OF.values()), config.model.family, "model.family")
    if config.model.export_as is not None:
        choose(FAMILY_OF, config.model.export_as, "model.export_as")
    if not is_own(config.decoder.kind):
        choose(dict.fromkeys(["bpdec", "emd", "cross"]), config.decoder.kind, "decoder.kind")
    choose(dict.fromkeys(["adamw", "lamb"]), config.optimizer.name, "optimizer.name")


def prepare(config: Config, dist_ctx: DistContext, resumed: Checkpoint | None = None) -> Run:
    check_names(config)
    if config.model.init_from == REQUIRED:
        raise UserError("This preset continues a model. Name one, as in model.init_from=google-bert/bert-base-uncased.")
    config = _with_absolute_paths(config, resumed.record.config.model.init_from if resumed else None)
    # A resumed run no longer needs what it began from.
    source = Pretrained.of(resumed) if resumed else open_source(config, dist_ctx)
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
    reading, objective = packing_spec(config), Objective(config, tokenizer)  # refused before an index is built
    warn_of_idle_keys(config)
    with dist_ctx.one_rank_per_node_first():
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
        corpus = replace(corpus, packer=Packer(config.data, tokenizer, reading, seed))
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
