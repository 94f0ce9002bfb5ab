"""`megabpdec preview`: show exactly what a step trains on. Colour only highlights; the words say everything."""

import logging
from collections.abc import Collection, Iterator
from pathlib import Path

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text
from tokenizers import decoders

from megabpdec.checkpoint.format import Checkpoint
from megabpdec.checkpoint.manager import CheckpointManager
from megabpdec.config import Config
from megabpdec.config.phases import phases_of
from megabpdec.data.tokenizer import Tokenizer
from megabpdec.distributed.context import DistContext
from megabpdec.errors import UserError
from megabpdec.objectives.batch import NO_LABEL, Capacity
from megabpdec.objectives.preview import SequenceDict, unpack_sequences
from megabpdec.training.out_of_memory import check_batch_can_fit
from megabpdec.training.resume import check_same_run, with_sticky_settings
from megabpdec.training.run import Run
from megabpdec.training.setup import prepare
from megabpdec.utils.logging import table_lines

log = logging.getLogger(__name__)

PASSAGE_TOKENS = 64  # a long sequence is shown in passages, so that each table stays next to its text
PAIR_LABELS = {0: "the second segment follows the first", 1: "the second segment does not follow the first"}


def run_to_preview(config: Config) -> Run:
    """The run in `run.dir` if `train` would resume it, since it may have begun under other defaults. Else a new run."""
    dist_ctx, checkpoints = DistContext(), CheckpointManager(Path(config.run.dir).expanduser())
    for phase in phases_of(config):
        check_batch_can_fit(phase.config, dist_ctx)
    steps = checkpoints.steps()
    if steps:
        newest = Checkpoint(checkpoints.path(steps[0]))
        try:
            run = prepare(with_sticky_settings(newest.metadata, config), dist_ctx, newest)
            check_same_run(newest, run)
            return run
        except UserError:
            log.info("This shows a new run, since these settings wouldn't resume the one in %s.", config.run.dir)
    return prepare(config, dist_ctx)


def sequences_of(run: Run, step: int) -> list[SequenceDict]:
    """The sequences of a step's global batch, as `preview --json` prints them."""
    run = run.in_phase(run.timeline.phase_at(step))
    return unpack_sequences(run.objective(run.train_data.read(run.samples(step)), Capacity(), step))


def show(sequences: list[SequenceDict], tokenizer: Tokenizer) -> None:
    console = Console(highlight=False, soft_wrap=True)
    console.print(f"{_count_targets(sequences)}, which the model must predict.")
    for number, sequence in enumerate(sequences, 1):
        objective = f" ({sequence['objective']})" if sequence.get("objective") else ""
        console.print(Text(f"\n=== Sequence {number}{objective}: {_count_targets([sequence])}", "bold"))
        if sequence.get("pair_label") in PAIR_LABELS:
            console.print(f"Pair label: {PAIR_LABELS[sequence['pair_label']]}.")
        console.print(Text("\n").join(_SequenceView(sequence, tokenizer, console.width).lines()))


def _count_targets(sequences: list[SequenceDict]) -> str:
    labels = [label for sequence in sequences for label in sequence["labels"] + sequence.get("decoder_labels", [])]
    return f"{len(labels) - labels.count(NO_LABEL):,} of {len(labels):,} tokens are targets"


class _SequenceView:
    """One sequence as lines of text. These are rich's `Text`, so nothing in a user's data is read as markup."""

    def __init__(self, sequence: SequenceDict, tokenizer: Tokenizer, width: int) -> None:
        self.sequence, self.tokenizer, self.width = sequence, tokenizer, width
        self.ids, self.labels = sequence["input_ids"], sequence["labels"]

    def lines(self) -> Iterator[Text]:
        ids, labels, order = self.ids, self.labels, self.sequence.get("order")
        given = labels.count(NO_LABEL)
        if "decoder_labels" in self.sequence:
            yield from self._section("The encoder reads:", ids, 0)
            yield from self._section("The decoder predicts, from left to right:", self.sequence["decoder_labels"], 0)
        elif order and order == sorted(order) and labels[given - 1 : -1] == ids[given:]:
            yield from self._section("The model reads:", ids[:given], 0)
            yield from self._section("It then predicts each token from all those to its left:", ids[given:], given)
        elif order and labels[1:] == ids[:-1]:
            yield from self._section("The model reads:", ids[-1:], len(ids) - 1)
            yield from self._section("It then predicts each token from all those to its right:", ids[:-1], 0)
        else:
            yield from self._passages()

    def _section(self, heading: str, ids: list[int], first_position: int) -> Iterator[Text]:
        yield Text(f"\n{heading}")
        yield from self._text(ids, first_position)

    def _passages(self) -> Iterator[Text]:
        """The input, with a table of targets after each passage."""
        if "order" in self.sequence:
            columns, describe = ["order of prediction", "predicted from"], self._ordered_cells
        else:
            columns, describe = ["visible to", "predicted from"], self._masked_cells
        for start in range(0, len(self.ids), PASSAGE_TOKENS):
            end = min(start + PASSAGE_TOKENS, len(self.ids))
            targets = [position for position in range(start, end) if self.labels[position] != NO_LABEL]
            yield Text()
            yield from self._text(self.ids[start:end], start, targets)
            if targets:
                rows = [[at, self._input(at), self._spell(self.labels[at]), *describe(at)] for at in targets]
                yield Text("\n" + "\n".join(table_lines(["target at", "input", "label", *columns], rows)))

    def _text(self, ids: list[int], first_position: int, highlighted: Collection[int] = ()) -> Iterator[Text]:
        """Tokens wrapped to the terminal's width. Each line starts with the position of its first token."""
        yield Text("position  tokens", "dim")
        line = Text()
        for position, token in enumerate(ids, first_position):
            piece = self._spell(token)
            if line and line.cell_len + 1 + cell_len(piece) > self.width:
                yield line
                line = Text()
            if not line:
                line.append(f"{position:8} ", "dim")
            line.append(" ").append(piece, "bold red" if position in highlighted else None)
        yield line

    def _input(self, position: int) -> str:
        token = self.ids[position]
        if token == self.tokenizer.id_of("mask_token"):
            return "masked"
        if "order" in self.sequence:
            is_seen = self.sequence["order"][position] < self.sequence["prediction_sees"][position]
            return self._spell(token) if is_seen else "hidden"
        return "unchanged" if token == self.labels[position] else f"replaced by {self._spell(token)}"

    def _masked_cells(self, position: int) -> list[str]:
        """Which layers can attend to the target's input token, and whose output the prediction is made from."""
        encoder, *decoder = (visible[position] for visible in self.sequence["visible"])
        numbers = [str(number) for number, is_visible in enumerate(decoder, 1) if is_visible]
        layers = ["encoder"] if encoder else []
        if numbers:
            layers.append(f"decoder layer{'s' if len(numbers) > 1 else ''} {', '.join(numbers)}")
        visible_to = "all layers" if encoder and all(decoder) else " and ".join(layers) or "no layer"
        weight = self.sequence["from_decoder"][position]
        source = {0: "encoder", 1: "decoder"}.get(weight, f"{weight:.0%} decoder, {1 - weight:.0%} encoder")
        return [visible_to, source]

    def _ordered_cells(self, position: int) -> list[str]:
        """When the target is predicted, and how many tokens that prediction can attend to."""
        sees = self.sequence["prediction_sees"]
        turns = sorted({count for count, label in zip(sees, self.labels, strict=True) if label != NO_LABEL})
        return [f"{turns.index(sees[position]) + 1} of {len(turns)}", f"{sees[position]} of {len(sees)} tokens"]

    def _spell(self, token: int) -> str:
        piece = self.tokenizer.backend.id_to_token(token) or f"<{token}>"
        decoder = self.tokenizer.backend.decoder
        if isinstance(decoder, decoders.ByteLevel):
            text = decoder.decode([piece])
            if "\ufffd" not in text:  # otherwise the piece is only a part of a character
                piece = text.replace(" ", "\u2581")
        return piece if piece.isprintable() else repr(piece)[1:-1]  # so that no escape code reaches the terminal
