from megabpdec.training.preview import show
from tests.objectives.samples import MASK, vocabulary
from tests.objectives.test_words import tokenizer_of


def test_neighbouring_targets_share_a_note(capsys):
    sequence = {
        "input_ids": [2, MASK, 20, 12, 14, 3],
        "labels": [-100, 10, 11, -100, 14, -100],
        "from_decoder": [0, 1, 1, 0, 0, 0],
        "visible": [[1, 0, 0, 1, 0, 1], [1, 1, 0, 1, 0, 1], [1, 1, 1, 1, 0, 1]],
    }
    show([sequence], vocabulary())
    shown = capsys.readouterr().out
    assert shown.startswith("3 of 6 tokens are targets")
    assert shown.endswith("[CLS] [MASK] 20{10 ##11 | 12 2 | decoder} 12 14{14 | - | encoder} [SEP]\n")


def test_byte_level_pieces_are_shown_as_text(capsys):
    tokenizer = tokenizer_of("bpe")
    (ids,) = tokenizer.encode(["the Köln\n"])
    show([{"input_ids": ids, "labels": [-100] * len(ids)}], tokenizer)
    assert capsys.readouterr().out.splitlines()[-1].replace(" ", "") == "the\u2581Köln\\n"
