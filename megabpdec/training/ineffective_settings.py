"""Warning of settings that the user gave, but that the other settings leave without effect."""

import logging
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from megabpdec.config import Config
from megabpdec.config.loading import DEFAULTS
from megabpdec.config.names import split_phase
from megabpdec.config.phases import origin_of
from megabpdec.config.schema import SETTINGS_OF_KIND
from megabpdec.model.architecture import Architecture
from megabpdec.training.run import Run

log = logging.getLogger(__name__)


def warn_about_ineffective_phases(run: Run, given: Collection[str], earlier: Mapping[str, Any]) -> None:
    """Warns of a setting that has no effect in any phase that is to come. `earlier` are a resumed run's settings."""
    if not run.name:
        warn_about_ineffective_settings(run.config.with_given(given), run.architecture)
        return
    phases, values = run.each_phase()[run.index :], run.recipe.flat()
    for setting in (setting for setting in values if setting in given and values[setting] is not None):
        name = split_phase(setting)[1]
        holds_for = [phase for phase in phases if origin_of(name, phase.name, run.recipe) == setting]
        findings = [list(_findings(phase.config.with_given([name]), phase.architecture)) for phase in holds_for]
        if setting == name and not holds_for and values[setting] != earlier.get(setting):
            log.warning("%s has no effect, since %s replaces it.", name, origin_of(name, run.name, run.recipe))
        for finding in findings[0] if findings and all(findings) else ():
            log.warning("%s%s", setting.removesuffix(name), finding)


def warn_about_ineffective_settings(config: Config, architecture: Architecture) -> None:
    for finding in _findings(config, architecture):
        log.warning("%s", finding)


def _findings(config: Config, architecture: Architecture) -> Iterator[str]:
    """A default, or a value that turns something off, gets no warning."""
    values = config.flat()
    unwarned = {name for name in config.given if values[name] not in (DEFAULTS[name], 0, "none", None)}
    for names, reason in (*_ineffective_properties(config, architecture), *_ineffective_settings(config)):
        for name in filter(unwarned.__contains__, names.split()):
            yield f"{name} has no effect, since {reason}."
            unwarned.remove(name)
    if "model.layer_types" in unwarned and len(config.model.layer_types or ()) > architecture.layers:
        yield f"model.layer_types is longer than model.layers={architecture.layers}, so its end has no effect."


def _ineffective_properties(config: Config, architecture: Architecture) -> Iterator[tuple[str, str]]:
    """As `_ineffective_settings`. The reasons hold for the architecture, wherever its properties came from."""
    if not architecture.has_rope:
        yield "model.rope_theta model.local_rope_theta", "model.positions is not rope"
    if not architecture.relative_terms:
        yield "model.relative_bucketing model.relative_buckets model.relative_distance", "model.relative_terms is empty"
    if not architecture.content_terms:
        yield "model.relative_norm model.share_relative_projections", "model.relative_terms has neither c2p nor p2c"
    if not architecture.conv_kernel:
        yield "model.conv_activation", "model.conv_kernel is 0"
    if not architecture.window:
        if config.model.window:
            yield "model.window", "model.layer_types makes every layer global"
        elif "local" in (config.model.layer_types or ()):
            yield "model.layer_types", "there is no window. Set model.window"
        yield "model.local_rope_theta", "no layer is local"
    elif architecture.window // 2 >= config.data.seq_len - 1:
        yield "model.window", f"it spans all {config.data.seq_len:,} tokens of a sample. The export will still have it"
    if architecture.layer_types == ("local",) and config.model.local_rope_theta and not architecture.decoder_layers:
        yield "model.rope_theta", "no layer is global"
    if architecture.norm == "rms_norm":
        yield "model.norm_bias", "RMSNorm has no bias"
    if architecture.lm_head == "none":
        yield "model.lm_head_bias model.head_activation", "model.lm_head is none"
    if architecture.lm_head != "two_layer":
        yield "model.lm_head_size", "model.lm_head is not two_layer"
    if not architecture.layer_groups and config.model.layers_per_group != 1:
        yield "model.layers_per_group", "model.layer_groups is 0"


def _ineffective_settings(config: Config) -> Iterator[tuple[str, str]]:
    """Yields the names of some settings, and the reason why this run doesn't use them."""
    data, decoder, objective, train = config.data, config.decoder, config.objective, config.train
    if not data.split:
        yield "data.split_by", "data.split is not set"
    if data.format != "segment-pair":
        yield "data.short_share", "data.format is not segment-pair"
    if not data.has_validation:
        yield "train.validate_every", "there is no validation data. Set data.valid or data.split"

    if not decoder.layers:
        yield "decoder.kind decoder.mix decoder.mix_by", "decoder.layers is 0"
    if decoder.mix in (0, 1):
        yield "decoder.mix_by", f"decoder.mix is {decoder.mix:g}"
    if not objective.hides_keys:
        yield "objective.hide decoder.unmask", "this objective hides no keys"
    if not config.needs_handover:
        yield "objective.handover objective.handover_every", "every step trains the model as it will be exported"
    if not objective.handover:
        yield "objective.handover_every", "objective.handover is 0"
    # A kind of objective that has no unit at all gets the objective's own warning.
    units = {part.unit for part in objective.components.values() if "unit" in SETTINGS_OF_KIND.get(part.kind, ())}
    if units and not units & {"ngram", "window"}:
        yield "objective.ngram_words", "objective.unit is neither ngram nor window"
    if units and "span" not in units:
        yield "objective.span_words objective.span_p", "objective.unit is not span"

    if not objective.detects:
        names = " ".join(f"generator.{name}" for name, _ in config.generator)
        yield f"objective.discriminator_weight {names}", "objective.kind is not rtd"
    if not config.distill.teacher:
        yield "distill.weight distill.temperature", "distill.teacher is not set"
    if config.optimizer.schedule != "wsd":
        yield "optimizer.cooldown optimizer.cooldown_shape", "optimizer.schedule is not wsd"
    if config.optimizer.schedule == "constant":
        yield "optimizer.final_lr", "optimizer.schedule is constant"
    if not train.initial_batch:
        yield "train.batch_rampup train.batch_increment", "train.initial_batch is not set"
    if not config.checkpoint.keep_best:
        yield "checkpoint.best_metric", "checkpoint.keep_best is 0"
    if not config.score.tasks:
        yield "score.data score.at score.backlog score.threads score.gpu", "score.tasks is empty"
    if config.score.slurm is not None or not config.score.start:
        yield "score.threads score.gpu", "the scorer doesn't run beside training"
    if config.optimizer.name != "muon":
        yield "optimizer.muon_rms optimizer.muon_momentum optimizer.muon_iterations", "optimizer.name is not muon"
    if config.parallel.tensor == 1:
        yield "parallel.sequence", "parallel.tensor is 1"

    first_steps = {
        "data.skip": min((first for first, _ in data.skip), default=0),
        "train.profile": train.profile[0] if train.profile else 0,
        "checkpoint.milestones": min(config.checkpoint.milestones, default=0),
        "run.stop_step": config.run.stop_step or 0,
    }
    for name, step in first_steps.items():
        if step > train.steps:
            yield name, f"the run ends at step {train.steps:,}"
