"""Exactly what a step trains on, for a person to read."""

from itertools import groupby
from typing import Any

import numpy as np
from rich.console import Console
from rich.text import Text
from tokenizers import decoders

from megabpdec.data.tokenizer import Tokenizer
from megabpdec.objectives.batch import NO_LABEL, Capacity
from megabpdec.training.run import Run

Sequence = dict[str, Any]

STYLES = {"masked": "bold red", "replaced": "bold yellow", "kept": "bold green"}


def sequences_of(run: Run, step: int) -> list[Sequence]:
    return run.objective(run.corpus.rows(np.array(run.samples(step))), Capacity(), step).written_order()


def show(sequences: list[Sequence], tokenizer: Tokenizer) -> None:
    console = Console(highlight=False)
    labels = [label for sequence in sequences for label in sequence["labels"]]
    targets = len(labels) - labels.count(NO_LABEL)
    console.print(
        Text.assemble(
            f"{targets:,} of {len(labels):,} tokens are targets. They are ",
            *(Text.assemble((kind, style), ", ") for kind, style in STYLES.items()),
            "and shown as inputs{labels | the layers that see them | what predicts them}.\n",
            "E is the encoder, 1 and up are decoder layers, and - is no layer. A fact that all share is given once.",
        )
    )
    for number, sequence in enumerate(sequences, 1):
        console.rule(f"sequence {number}", align="left")
        console.print(_text(sequence, tokenizer))


def _text(sequence: Sequence, tokenizer: Tokenizer) -> Text:
    """Neighbouring targets share one note, so that a masked word or span can be read whole."""
    parts = []
    labels = sequence["labels"]
    for are_targets, group in groupby(range(len(labels)), lambda place: labels[place] != NO_LABEL):
        places = list(group)
        inputs = Text(" ").join(_input(sequence, place, tokenizer) for place in places)
        parts.append(Text.assemble(inputs, (_note(sequence, places, tokenizer), "cyan")) if are_targets else inputs)
    return Text(" ").join(parts)


def _input(sequence: Sequence, place: int, tokenizer: Tokenizer) -> Text:
    token, label = sequence["input_ids"][place], sequence["labels"][place]
    if label == NO_LABEL:
        return Text(_spell(token, tokenizer), "dim" if token in tokenizer.special_ids else "")
    kind = "masked" if token == tokenizer.id_of("mask_token") else "kept" if token == label else "replaced"
    return Text(_spell(token, tokenizer), STYLES[kind])


def _note(sequence: Sequence, places: list[int], tokenizer: Tokenizer) -> str:
    def seen_by(place: int) -> str:
        return "".join(str(level or "E") for level, visible in enumerate(sequence["visible"]) if visible[place]) or "-"

    def predictor(place: int) -> str:
        weight = sequence["from_decoder"][place]
        return {0: "encoder", 1: "decoder"}.get(weight, f"{weight:.0%} decoder")

    labels = [_spell(sequence["labels"][place], tokenizer) for place in places]
    facts = [list(map(fact, places)) for fact in (seen_by, predictor)]
    columns = [labels, *(values if len(set(values)) > 1 else values[:1] for values in facts)]
    return "{" + " | ".join(map(" ".join, columns)) + "}"


def _spell(token: int, tokenizer: Tokenizer) -> str:
    piece = tokenizer.backend.id_to_token(token) or f"<{token}>"
    decoder = tokenizer.backend.decoder
    # A byte-level piece is shown as its text, unless it is only part of a character.
    if isinstance(decoder, decoders.ByteLevel) and "\ufffd" not in (text := decoder.decode([piece])):
        piece = text.replace(" ", "\u2581")
    return piece if piece.isprintable() else repr(piece)[1:-1]
