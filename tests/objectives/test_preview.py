import re

import pytest
from tokenizers import models

from megabpdec.training.preview import sequences_of, show
from tests.objectives.cases import CASES, prepared
from tests.objectives.samples import MASK, vocabulary
from tests.objectives.test_words import tokenizer_of, with_pieces

MASKED = {
    "input_ids": [2, MASK, 20, 12, 14, 16, 3],
    "labels": [-100, 10, 11, -100, 14, 16, -100],
    "from_decoder": [0, 1, 1, 0, 0, 0.8, 0],
    "visible": [[1, 0, 0, 1, 0, 1, 1], [1, 1, 0, 1, 0, 1, 1], [1, 1, 1, 1, 0, 1, 1]],
}


@pytest.fixture
def shown(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")

    def shown(sequences, tokenizer):
        show(sequences, tokenizer)
        return capsys.readouterr().out

    return shown


def table_rows(text):
    return [[cell.strip() for cell in line[1:-1].split(" | ")] for line in text.splitlines() if line.startswith("| ")]


def test_a_masked_sequence_reads_without_a_legend(shown):
    text = shown([MASKED], vocabulary())
    assert text.startswith("4 of 7 tokens are targets")
    assert "position  tokens\n       0  [CLS] [MASK] 20 12 14 16 [SEP]\n" in text
    assert table_rows(text) == [
        ["target at", "input", "label", "visible to", "predicted from"],
        ["1", "masked", "10", "decoder layers 1, 2", "decoder"],
        ["2", "replaced by 20", "##11", "decoder layer 2", "decoder"],
        ["4", "unchanged", "14", "no layer", "encoder"],
        ["5", "unchanged", "16", "all layers", "80% decoder, 20% encoder"],
    ]


def test_a_permutation_shows_its_order_and_hides_each_target_from_its_prediction(shown):
    ordered = {"order": [1, 3, 0, 2], "prediction_sees": [0, 3, 0, 2]}
    text = shown([{"input_ids": [2, 10, 12, 14], "labels": [-100, 10, -100, 14], **ordered}], vocabulary())
    assert table_rows(text)[1:] == [
        ["1", "hidden", "10", "2 of 2", "3 of 4 tokens"],
        ["3", "hidden", "14", "1 of 2", "2 of 4 tokens"],
    ]


def test_a_long_sequence_keeps_each_table_near_its_text_and_every_position_right(shown, gapped):
    run = prepared(gapped, "data.seq_len=512 model.max_positions=512 data.format=full-sentences")
    sequence = sequences_of(run, 1)[0]
    lines = shown([sequence], run.tokenizer).splitlines()
    assert len(sequence["input_ids"]) > 400 and max(map(len, lines)) <= 100
    tokens, targets = [], []
    for line in lines:
        if re.match(r" +\d+  ", line):
            position, *pieces = line.split()
            assert int(position) == len(tokens)
            tokens += pieces
        elif re.match(r"\| \d", line):
            targets.append(int(line.split()[1]))
            assert 0 < len(tokens) - targets[-1] <= 64
    assert tokens == list(map(run.tokenizer.backend.id_to_token, sequence["input_ids"]))
    assert targets == [position for position, label in enumerate(sequence["labels"]) if label != -100]


@pytest.mark.parametrize(
    ("case", "patterns"),
    [
        ("nsp", ["Pair label: the second segment follows", "segment does not follow", r"\| masked"]),
        ("permutation", ["order of prediction", r"\| hidden"]),
        ("two-way", [r"reads:\n.*\n +0  \[CLS\]\n\n.*to its left", r"reads:\n.*\n +\d+  \[SEP\]\n\n.*to its right"]),
        ("span", [r"\[SEP\]\n\n.*to its left:\n.*\n +\d+  <extra_id_0>"]),
        (
            "ul2",
            [r"decoder predicts.*\n.*\n +0  <extra_id_0>", r"\(prefix\)", r"encoder reads:\n.*\n +0  <extra_id_11>"],
        ),
        ("mixture", [r"\(cm3\)", r"\(permutation\)", "visible to", "order of prediction", "to its left"]),
    ],
)
def test_each_objective_has_its_form(shown, gapped, case, patterns):
    run = prepared(gapped, CASES[case])
    text = shown(sequences_of(run, 1), run.tokenizer)
    assert [pattern for pattern in patterns if not re.search(pattern, text)] == []


def test_markup_and_escape_codes_in_the_data_stay_text(shown):
    tokenizer = with_pieces(models.WordLevel, ["[/bold]", "\x1b[2J", ":smile:"])
    text = shown(
        [{"input_ids": [0, 1, 2], "labels": [1, 2, 0], "from_decoder": [0] * 3, "visible": [[1] * 3]}], tokenizer
    )
    assert "\x1b" not in text and [text.count(piece) for piece in ("[/bold]", r"\x1b[2J", ":smile:")] == [3, 3, 3]


def test_byte_level_pieces_are_shown_as_text(shown):
    tokenizer = tokenizer_of("bpe")
    (ids,) = tokenizer.encode(["the Köln\n"])
    text = shown([{"input_ids": ids, "labels": [-100] * len(ids)}], tokenizer)
    assert text.splitlines()[-1].replace(" ", "") == "0the\u2581Köln\\n"
