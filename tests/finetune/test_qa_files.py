"""The layouts of SQuAD-like files, and the offsets that annotation tools write."""

import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from megabpdec.errors import UserError
from megabpdec.finetune.job import finetune
from megabpdec.finetune.settings import DataSettings
from megabpdec.finetune.tasks.squad import read_squad

PASSAGE = "The mill opened in 1900."
QUESTIONS = [
    {"id": "a", "question": "When?", "answers": [{"text": "1900", "answer_start": 19}]},
    {"id": "b", "question": "Why?", "answers": []},
]
FLAT = [
    {"id": "a", "context": PASSAGE, "question": "When?", "answers": {"text": ["1900"], "answer_start": [19]}},
    {"id": "b", "context": PASSAGE, "question": "Why?", "answers": {"text": [], "answer_start": []}},
]
PARAGRAPH = {"context": PASSAGE, "qas": QUESTIONS}


def lines(*records):
    return "\n".join(map(json.dumps, records))


def parquet(records):
    saved = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(records), saved)
    return saved.getvalue()


@pytest.fixture
def read(tmp_path):
    def examples_of(content, name="a.json", labelled=True, allows_no_answer=True):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(read_squad(tmp_path / name, DataSettings(), labelled, allows_no_answer))

    return examples_of


LAYOUTS = {
    "nested.json": json.dumps({"version": "2", "data": [{"title": "Mill", "paragraphs": [PARAGRAPH]}]}, indent=1),
    "articles.jsonl": lines({"paragraphs": [PARAGRAPH]}),
    "paragraphs.json": json.dumps([PARAGRAPH]),
    "lines.json": lines(*FLAT),
    "array.json": json.dumps(FLAT),
    "data.json": json.dumps({"data": FLAT}),
    "lists.jsonl": lines(*(question | {"context": PASSAGE} for question in QUESTIONS)),
    "flat.parquet": parquet(FLAT),
    "nested.parquet": parquet([{"paragraphs": [PARAGRAPH]}]),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_gives_the_same_questions(read, name, caplog):
    assert [example[:3] for example in read(LAYOUTS[name], name)] == [
        ("a", ("When?", PASSAGE), [("1900", 19)]),
        ("b", ("Why?", PASSAGE), []),
    ]
    assert "WARNING" not in caplog.text


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"answers": {"text": "1900", "answer_start": "19"}}, [("1900", 19)]),
        ({"answer": "1900", "answer_start": 19.0}, [("1900", 19)]),
        ({"answers": ["1900", "mill"]}, [("1900", 19), ("mill", 4)]),
        ({"answers": [{"text": "", "answer_start": -1}]}, []),
        ({"answers": ["l", "e"], "answer_start": [7, 11]}, [("l", 7), ("e", 11)]),
        ({"answers": None}, []),
        ({"answers": [{"text": "mill", "answer_start": 4}], "is_impossible": True}, []),
    ],
)
def test_answers_in_other_shapes(read, keys, expected):
    assert read(lines({"context": PASSAGE, "question": "When?"} | keys))[0].label == expected


def test_every_question_gets_an_id_of_its_own(read, caplog):
    records = [FLAT[0] | {"id": id} for id in (7, "7", "7#2", None, 2**70, 7)]
    assert [example.id for example in read(lines(*records))] == ["7", "7#3", "7#2", "3", str(2**70), "7#4"]
    assert "2 questions repeat an id" in caplog.text


def with_answer(passage, text, start):
    return {"context": passage, "question": "Who?", "answers": [{"text": text, "answer_start": start}]}


@pytest.mark.parametrize(
    ("before", "start"),
    [
        ("a dog and a ", 500),
        ("a dog and a ", -1),
        ("🙂🙂🙂 cat ", 11),  # UTF-16
        ("旧磨坊位于青石河北岸cat旧", 36),  # bytes
        ("a\nb\nc\ncat ", 13),  # counted with CRLF
        ("a\r\nb\r\nc\r\ncat ", 10),  # counted with LF
        ("cat and then a ", 17),  # two leading spaces were stripped
    ],
)
def test_a_wrong_offset_is_moved_to_the_answer(read, caplog, before, start):
    [example] = read(lines(with_answer(before + "cat.", "cat", start)))
    assert example.label == [("cat", len(before))]
    assert "answer_start of 1 answers" in caplog.text


def test_an_answer_with_other_spaces_takes_the_passages_spelling(read):
    [example] = read(lines(with_answer("At the café\r\nRoyal", " café Royal", 6)))
    assert example.label == [("café\r\nRoyal", 7)]


@pytest.mark.parametrize(
    ("record", "problem"),
    [
        (with_answer("cat or cat", "cat", 3), "2 times, but not at its answer_start, 3"),
        (with_answer("cat or cat", "cat", None), "it has no answer_start"),
        (with_answer("a dog", "cat", 2), "'cat' is not in the passage"),
        (with_answer("a \ud83d cat", "cat", 4), "surrogate"),
        (with_answer("in 1900", 1900, 3), "should be a string"),
        (FLAT[0] | {"answers": {"text": ["1900"], "answer_start": [19, 4]}}, "1 texts and 2 values"),
        (FLAT[1], "use the task squad2"),
        ({"passage": "a", "question": "b"}, "no 'context'; found: 'passage', 'question'"),
        (7, "JSON object"),
    ],
)
def test_a_bad_question_spoils_no_other(read, record, problem):
    good, bad = read(lines(FLAT[0], record), allows_no_answer=False)
    assert good.label == [("1900", 19)] and problem in bad.problem and "line 2, question" in bad.location


def test_answers_under_another_key_are_not_taken_for_none(read):
    content = lines({"context": PASSAGE, "question": "When?", "output": "1900"})
    with pytest.raises(UserError, match=r"no question has 'answers'; found: .*'output'"):
        read(content)
    assert read(content, labelled=False)[0].is_usable


def test_an_english_passage_is_scored_by_words_whatever_the_questions_script(small_model, tmp_path):
    record = {"context": "the class", "question": "这是什么东西", "answers": ["the class"]}
    (tmp_path / "train.json").write_text(lines(record))
    (tmp_path / "dev.json").write_text(lines(record | {"answers": ["class"]}))
    settings = ["train.steps=10", "optimizer.lr=0.01", "data.max_lost=1"]
    assert finetune("squad", small_model(), tmp_path, tmp_path / "model", settings).scores["exact_match"] == 100
    assert json.loads((tmp_path / "model.predictions/dev.json").read_bytes()) == {"0": "the class"}


def test_chinese_is_scored_by_character_and_a_skipped_question_keeps_its_id(small_model, tmp_path):
    """The toy tokenizer gives each Chinese character the same token, so the model learns the answer's position."""
    passage = "旧磨坊位于青石河北岸"
    (tmp_path / "train.json").write_text(lines(with_answer(passage, "青石河北岸", 5)))
    (tmp_path / "dev.json").write_text(lines(with_answer(passage, "南岸", 8), with_answer(passage, "青石河北", 5)))
    settings = ["train.steps=20", "optimizer.lr=0.01", "data.skip_bad=true", "data.max_lost=1"]
    result = finetune("squad2", small_model(), tmp_path, tmp_path / "model", settings)
    assert (result.scores["f1"], result.scores["best_f1"]) == pytest.approx((800 / 9, 800 / 9))
    assert json.loads((tmp_path / "model.predictions/dev.json").read_bytes()) == {"0": "", "1": "青石河北岸"}
    assert list(json.loads((tmp_path / "model.predictions/dev.null_odds.json").read_bytes())) == ["0", "1"]
