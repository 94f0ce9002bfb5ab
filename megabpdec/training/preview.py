"""Exactly what a step trains on, for a person to read."""

from typing import Any

import numpy as np
from rich.console import Console
from rich.text import Text

from megabpdec.data.tokenizer import Tokenizer
from megabpdec.objectives.batch import NO_LABEL, Capacity
from megabpdec.training.run import Run

Sequence = dict[str, Any]

STYLES = {"masked": "bold red", "replaced": "bold yellow", "kept": "bold green"}


def sequences_of(run: Run, step: int) -> list[Sequence]:
    return run.objective(run.corpus.rows(np.array(run.samples(step))), Capacity()).written_order()


def show(sequences: list[Sequence], tokenizer: Tokenizer) -> None:
    console = Console(highlight=False)
    console.print(
        Text.assemble(
            "Targets are ",
            *(Text.assemble((kind, style), ", ") for kind, style in STYLES.items()),
            "and shown as input{label, the layers that see it, what predicts it}.\n",
            "E is the encoder, 1 and up are decoder layers, and - is no layer.",
        )
    )
    for number, sequence in enumerate(sequences, 1):
        console.rule(f"sequence {number}", align="left")
        console.print(Text(" ").join(_token(sequence, place, tokenizer) for place in range(len(sequence["labels"]))))


def _token(sequence: Sequence, place: int, tokenizer: Tokenizer) -> Text:
    def spell(token: int) -> str:
        piece = tokenizer.backend.id_to_token(token) or f"<{token}>"
        return piece if piece.isprintable() else repr(piece)[1:-1]

    token, label, weight = (sequence[field][place] for field in ("input_ids", "labels", "from_decoder"))
    if label == NO_LABEL:
        return Text(spell(token), "dim" if token in tokenizer.special_ids else "")
    kind = "masked" if token == tokenizer.id_of("mask_token") else "kept" if token == label else "replaced"
    seen_by = "".join(str(level or "E") for level, visible in enumerate(sequence["visible"]) if visible[place])
    predictor = {0: "encoder", 1: "decoder"}.get(weight, f"{weight:.0%} decoder")
    return Text.assemble((spell(token), STYLES[kind]), (f"{{{spell(label)} {seen_by or '-'} {predictor}}}", "cyan"))
