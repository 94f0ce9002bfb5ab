"""The summary of a run that `train` prints before its first step. Each line is a topic and its text."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

from megabpdec.config import Config
from megabpdec.config.loading import as_override
from megabpdec.config.schema import BUDGET_SETTINGS, PROPERTY_SETTINGS
from megabpdec.config.units import Amount
from megabpdec.model.architecture import FREE_SETTINGS, Architecture
from megabpdec.model.detection import GENERATOR
from megabpdec.model.families import FAMILIES, NO_EXPORT, choose_hf_type
from megabpdec.model.init import in_decoder, in_extra_head, shapes
from megabpdec.training.run import Run
from megabpdec.utils.logging import counted

LONG_SETTINGS = ("data.train", "data.valid", "objective.mixture")  # too long for a phase's line


def describe_run(run: Run) -> Iterator[tuple[str, str]]:
    """The steps and data of all phases, and the model of the one that the run is in."""
    config, architecture, decoder, train = run.config, run.architecture, run.config.decoder, run.config.train
    yield "run", f"{config.run.dir}, {run.start.description}"
    sizes = {name: shape.numel() for name, shape in shapes(architecture).items() if not in_extra_head(name)}
    decoder_size = sum(size for name, size in sizes.items() if in_decoder(name))
    encoder_size, generator = sum(sizes.values()) - decoder_size, architecture.generator
    if generator:  # the tables that they share count for both
        exported = shapes(architecture.encoder_only()).items()
        encoder_size = sum(shape.numel() for name, shape in exported if not name.startswith("head."))
    yield "encoder", f"{architecture.family} family, {_shape(architecture)}, {encoder_size:,} parameters"
    yield from _describe_properties(architecture, config)
    if generator:
        size = sum(size for name, size in sizes.items() if name.startswith(GENERATOR)) - decoder_size
        sharing = f"shares its embeddings {'with the gradient stopped' if architecture.stops_gradient else 'plainly'}"
        yield "generator", f"{_shape(generator)}, {size:,} parameters, used only in pretraining. It {sharing}"
    if decoder.layers:
        use = "exported with the encoder" if decoder.rules.is_seq2seq else "used only in pretraining"
        use = "after the generator" if generator else use
        yield "decoder", f"{decoder.kind}, {counted(decoder.layers, 'layer')}, {decoder_size:,} parameters, {use}"
    terms = [config.objective.kind if name == "own" else name for name in run.objective.terms.names]
    weight = run.objective.terms.discriminator_weight
    yield "objective", f"rtd: the generator's loss + {weight:g} x the discriminator's" if weight else " + ".join(terms)
    if architecture.lm_heads[1:]:
        yield "LM heads", f"{architecture.lm_heads[0]}, which is exported, and {', '.join(architecture.lm_heads[1:])}"
    yield "dropout", f"{config.model.dropout:g}"
    if config.needs_handover:
        final, early = config.handover_steps, config.early_handover_steps
        when = [f"the last {counted(len(final), 'step')}"] if final else []
        when += [f"one step in every {early.step} from step {early.start:,}"] if early else []
        what = "the encoder is trained as it will be exported (no decoder, attending to every token) in"
        yield "hand-over", f"{what} {' and '.join(when)}" if when else "none"
    yield from describe_phases(run)
    if run.valid_data and train.validate_every:
        samples = counted(min(run.valid_data.size, train.validate_rows), "sample")
        every = train.validate_every
        yield "validation", f"{samples}, every {every if isinstance(every, Amount) else counted(every, 'step')}"
    else:
        yield "validation", "off" if run.valid_data else "none. To have it, set data.valid or data.split"


def _shape(architecture: Architecture) -> str:
    return f"{counted(architecture.layers, 'layer')}, hidden size {architecture.hidden}"


def describe_phases(run: Run) -> Iterator[tuple[str, str]]:
    """Each phase's steps, and how often it reads each of its datasets."""
    epochs = defaultdict[tuple[str, ...], float](float)  # by the content of a blend's entry
    for phase in run.each_phase():
        steps, batch, own = phase.plan.steps, phase.plan.batch, phase.plan.settings
        budget, values = own.config.train.budget, own.config.flat()
        text = f"steps {steps.start:,} to {steps[-1]:,}" + (f", for {budget}" if budget.unit != "steps" else "")
        stated = [
            as_override(name, values[name]) for name in own.stated if name not in (*BUDGET_SETTINGS, *LONG_SETTINGS)
        ]
        if phase.name:
            yield "phase", f"{phase.name}: {text}" + (f", with {' '.join(stated)}" if stated else "")
        elif budget.unit != "steps":
            yield "budget", text
        if batch.rampup_steps:
            rise = f"by {batch.increment:,} every {counted(batch.hold, 'step')}"
            yield "ramp-up", f"the batch grows from {batch.initial:,} to {batch.final:,} samples, {rise}"
        for name, share, dataset in phase.train_data.entries():
            now, key = phase.epochs(share, dataset.size), tuple(dataset.keys)
            size = f"{name} has {dataset.size:,} samples of up to {phase.config.data.seq_len:,} tokens"
            in_blend = f", as {100 * share:.{1 if share >= 0.001 else 5}f}% of the blend" if share < 1 else ""
            so_far = f" ({epochs[key] + now:.3g} with the earlier phases)" if epochs[key] else ""
            yield (
                "data",
                f"{size}. The {'phase' if phase.name else 'run'} reads it for {now:.3g} epochs{so_far}{in_blend}",
            )
            epochs[key] += now
        if abandoned := phase.train_data.order.abandoned:
            which = counted(len(abandoned), "dataset")
            yield "data", f"samples are cut differently from here on, so the unfinished shuffles of {which} end early"


def _describe_properties(architecture: Architecture, config: Config) -> Iterator[tuple[str, str]]:
    if architecture.has_rope or architecture.window:
        kinds = []
        for (radius, theta, *_), count in Counter(map(architecture.attention_spec, range(architecture.layers))).items():
            kind = "global" if radius is None else f"local, seeing {counted(radius, 'token')} on each side"
            kinds.append(f"{count} {kind}" + (f", with RoPE theta {theta:,.12g}" if theta else ""))
        yield "layers", "; ".join(kinds)
    family = FAMILIES[choose_hf_type(config.model)]
    names = [name for name in PROPERTY_SETTINGS if name not in FREE_SETTINGS]  # the other lines show those
    usual, values = replace(architecture, **{name: getattr(family, name) for name in names}), architecture.settings()
    unusual = [name for name in names if getattr(architecture, name) != getattr(usual, name)]
    if unusual:
        yield "properties", "the family's, except " + " ".join(as_override(name, values[name]) for name in unusual)
    yield "export", "none" if architecture.export_as == NO_EXPORT else f"as {architecture.export_as}, for transformers"
