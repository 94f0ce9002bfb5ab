"""One text of 21 MB, under a cap on memory and time."""

import json
import resource
from functools import partial

import pytest

from tests.jobs import command, rare

pytestmark = pytest.mark.slow

SENTENCE = "the class of this objectification is in a representation with internationalization for reconsideration "
TIMES = 21_000_000 // len(SENTENCE)
ANY_TEXT = "data.max_lost=1"  # the small model knows few of these words

capped = partial(command, before=partial(resource.setrlimit, resource.RLIMIT_DATA, (2 << 30, 2 << 30)), timeout=60)


def test_a_huge_text_is_classified(backbone, tmp_path):
    for name in ("train.csv", "dev.csv"):
        (tmp_path / name).write_text(f"text,label\n{SENTENCE * TIMES},a\nthe,b\n")
    outcome = capped(
        "finetune", "classify", "--model", backbone, "--data", tmp_path, "--output", tmp_path / "model", ANY_TEXT
    )
    assert "1 of 2 examples are cut" in outcome.check().stderr


@pytest.mark.parametrize("task", ["squad", rare("ner")])
def test_a_huge_text_is_read_whole_in_windows(small_model, tmp_path, task):
    words = SENTENCE.split() * TIMES
    question = {"id": "q", "question": "the", "answers": [{"text": "class", "answer_start": 4}]}
    passage = {"data": [{"paragraphs": [{"context": " ".join(words), "qas": [question]}]}]}
    tagged = {"tokens": words, "tags": ["B-x" if word == "class" else "O" for word in words]}
    for name in ("train.json", "dev.json"):
        (tmp_path / name).write_text(json.dumps(passage if task == "squad" else tagged))
    model = small_model(max_position_embeddings=128)
    arguments = ["--model", model, "--data", tmp_path, "--output", tmp_path / "model", "train.steps=1", ANY_TEXT]
    capped("finetune", task, *arguments, timeout=600).check()
    [written] = (path.read_text() for path in (tmp_path / "model.predictions").iterdir())
    assert json.loads(written)["q"] in SENTENCE * 4 if task == "squad" else written.split()[::2] == words
