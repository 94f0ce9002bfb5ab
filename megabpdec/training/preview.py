"""Exactly what a step trains on, for a person to read."""

import logging
from itertools import groupby
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.text import Text
from tokenizers import decoders

from megabpdec.checkpoint.format import Checkpoint
from megabpdec.checkpoint.manager import CheckpointManager
from megabpdec.config import Config
from megabpdec.data.tokenizer import Tokenizer
from megabpdec.distributed.context import DistContext
from megabpdec.engine.out_of_memory import check_batch_can_fit
from megabpdec.errors import UserError
from megabpdec.objectives.batch import NO_LABEL, Capacity
from megabpdec.objectives.preview import Written, written_order
from megabpdec.training.resume import check_same_run, with_settings_of
from megabpdec.training.setup import Run, prepare

log = logging.getLogger(__name__)

STYLES = {"masked": "bold red", "replaced": "bold yellow", "kept": "bold green"}
PREDICTED = "green"
PAIRS = {0: "B follows A", 1: "B does not follow A"}
LEGENDS = {
    "masked": Text.assemble(
        "Masked targets are ",
        *(Text.assemble((kind, style), ", ") for kind, style in STYLES.items()),
        "and shown as inputs{labels | the layers that see them | what predicts them}.\n",
        "E is the encoder, 1 and up are decoder layers, and - is no layer. A fact that all share is given once.",
    ),
    "in turn": Text("Targets in any order are shown as input{label | its turn}. Each is predicted from earlier turns."),
    "continued": Text.assemble(
        "Each token that >> or << points to is ", ("predicted", PREDICTED), " from all behind it."
    ),
}


def run_to_preview(config: Config) -> Run:
    """The one in run.dir if `train` would resume it, since it may have begun under other defaults."""
    dist_ctx, history = DistContext(), CheckpointManager(Path(config.run.dir).expanduser())
    check_batch_can_fit(config, dist_ctx)
    if steps := history.steps():
        newest = Checkpoint(history.path(steps[0]))
        try:
            check_same_run(newest, run := prepare(with_settings_of(newest.record, config), dist_ctx, newest))
            return run
        except UserError:
            log.info("This shows a new run, since these settings wouldn't resume the one in %s.", config.run.dir)
    return prepare(config, dist_ctx)


def sequences_of(run: Run, step: int) -> list[Written]:
    return written_order(run.objective(run.corpus.rows(np.array(run.samples(step))), Capacity(), step))


def show(sequences: list[Written], tokenizer: Tokenizer) -> None:
    console = Console(highlight=False)
    labels = [label for sequence in sequences for label in (*sequence["labels"], *sequence.get("decoder_labels", ()))]
    console.print(f"{len(labels) - labels.count(NO_LABEL):,} of {len(labels):,} tokens are targets.")
    shown = [_rendered(sequence, tokenizer) for sequence in sequences]
    for form in dict.fromkeys(form for form, _ in shown):
        console.print(LEGENDS[form])
    for number, (sequence, (_, text)) in enumerate(zip(sequences, shown, strict=True), 1):
        facts = [f"sequence {number}", sequence.get("objective"), PAIRS.get(sequence.get("pair_label", NO_LABEL))]
        console.rule(Text(", ".join(filter(None, facts))), align="left")
        console.print(text)


def _rendered(sequence: Written, tokenizer: Tokenizer) -> tuple[str, Text]:
    def spelt(ids: list[int], style: str = "") -> Text:
        return Text(" ").join(_plain(token, tokenizer, style) for token in ids)

    ids, labels = sequence["input_ids"], sequence["labels"]
    if "decoder_labels" in sequence:
        return "continued", Text.assemble(spelt(ids), "\ndecoder >> ", spelt(sequence["decoder_labels"], PREDICTED))
    if "order" not in sequence:
        return "masked", _masked(sequence, tokenizer)
    given = labels.count(NO_LABEL)
    if labels[given - 1 : -1] == ids[given:] and sequence["order"] == sorted(sequence["order"]):
        return "continued", Text.assemble(spelt(ids[:given]), " >> ", spelt(ids[given:], PREDICTED))
    if labels[1:] == ids[:-1]:
        return "continued", Text.assemble(spelt(ids[:-1], PREDICTED), " << ", spelt(ids[-1:]))
    return "in turn", _in_turn(sequence, tokenizer)


def _in_turn(sequence: Written, tokenizer: Tokenizer) -> Text:
    targets = list(zip(sequence["labels"], sequence["prediction_sees"], strict=True))
    turns = sorted({sees for label, sees in targets if label != NO_LABEL})
    return Text(" ").join(
        _plain(token, tokenizer)
        if label == NO_LABEL
        else Text.assemble(
            _plain(token, tokenizer, PREDICTED), (f"{{{_spell(label, tokenizer)} | {turns.index(sees) + 1}}}", "cyan")
        )
        for token, (label, sees) in zip(sequence["input_ids"], targets, strict=True)
    )


def _masked(sequence: Written, tokenizer: Tokenizer) -> Text:
    """Neighbouring targets share one note, so that a masked word or span can be read whole."""
    parts = []
    labels = sequence["labels"]
    for are_targets, group in groupby(range(len(labels)), lambda place: labels[place] != NO_LABEL):
        places = list(group)
        inputs = Text(" ").join(_input(sequence, place, tokenizer) for place in places)
        parts.append(Text.assemble(inputs, (_note(sequence, places, tokenizer), "cyan")) if are_targets else inputs)
    return Text(" ").join(parts)


def _input(sequence: Written, place: int, tokenizer: Tokenizer) -> Text:
    token, label = sequence["input_ids"][place], sequence["labels"][place]
    if label == NO_LABEL:
        return _plain(token, tokenizer)
    kind = "masked" if token == tokenizer.id_of("mask_token") else "kept" if token == label else "replaced"
    return Text(_spell(token, tokenizer), STYLES[kind])


def _note(sequence: Written, places: list[int], tokenizer: Tokenizer) -> str:
    def seen_by(place: int) -> str:
        return "".join(str(level or "E") for level, visible in enumerate(sequence["visible"]) if visible[place]) or "-"

    def predictor(place: int) -> str:
        weight = sequence["from_decoder"][place]
        return {0: "encoder", 1: "decoder"}.get(weight, f"{weight:.0%} decoder")

    labels = [_spell(sequence["labels"][place], tokenizer) for place in places]
    facts = [list(map(fact, places)) for fact in (seen_by, predictor)]
    columns = [labels, *(values if len(set(values)) > 1 else values[:1] for values in facts)]
    return "{" + " | ".join(map(" ".join, columns)) + "}"


def _plain(token: int, tokenizer: Tokenizer, style: str = "") -> Text:
    return Text(_spell(token, tokenizer), f"{style} dim" if token in tokenizer.special_ids else style)


def _spell(token: int, tokenizer: Tokenizer) -> str:
    piece = tokenizer.backend.id_to_token(token) or f"<{token}>"
    decoder = tokenizer.backend.decoder
    # A byte-level piece is shown as its text, unless it is only part of a character.
    if isinstance(decoder, decoders.ByteLevel) and "\ufffd" not in (text := decoder.decode([piece])):
        piece = text.replace(" ", "\u2581")
    return piece if piece.isprintable() else repr(piece)[1:-1]
