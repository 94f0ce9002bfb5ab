import csv
import gzip
import io
import json

import pytest

from megabpdec.errors import UserError
from megabpdec.finetune.settings import DataSettings
from megabpdec.finetune.tasks import TASKS, fixed_subset, read_splits
from megabpdec.finetune.tasks.skipping import check_bad_examples, usable
from megabpdec.finetune.tasks.split_files import find_files

ROWS = [["Café; crème", "1"], ['He said "no", twice', "0"], ["plain", "1"]]


@pytest.fixture
def read(tmp_path):
    def read(content, name="dev.csv", task="classify", labelled=True, **settings):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        data = DataSettings(**settings)
        examples = TASKS[task].read(tmp_path / name, data, labelled)
        check_bad_examples({"dev": examples}, data)
        return [[*example.texts, example.label] for example in usable(examples)]

    return read


def saved(rows=ROWS, header=("text", "label"), **dialect):
    file = io.StringIO()
    csv.writer(file, **dialect).writerows([header, *rows])
    return file.getvalue()


SAME = {
    "clean.csv": saved(),
    "bom.csv": saved().encode("utf-8-sig"),
    "semicolons.csv": "sep=;\r\n" + saved(delimiter=";"),
    "old-mac.csv": saved(lineterminator="\r"),
    "all-quoted.tsv": saved(delimiter="\t", quoting=csv.QUOTE_ALL),
    "unicode-text.txt": saved(delimiter="\t").encode("utf-16"),
    "literal.tsv": saved(delimiter="\t", quoting=csv.QUOTE_NONE, quotechar=None),
    "title.csv": "Reviews,\r\nlabel,checked twice\r\n,\r\n" + saved(header=(" Text", "LABEL ")) + ",\r\n,\r\n",
    "empty-columns.csv": saved([["", *row, "", ""] for row in ROWS], ("", "text", "label", "", "")),
    "spaces.csv": saved([[f" {text} ", f"{label}\xa0"] for text, label in ROWS]),
    "two-ids.csv": saved([["7", *row, "7"] for row in ROWS], ("id", "text", "label", "id")),
    "joined.csv": saved(ROWS[:1]) + "\ufeff" + saved(ROWS[1:]),
    "packed.csv.gz": gzip.compress(saved().encode()),
    "lines.jsonl": "\n\n".join(json.dumps({"label": int(label), "text": text}) for text, label in ROWS),
    "array.json": json.dumps([{"text": text, "label": label} for text, label in ROWS], indent=1),
}


@pytest.mark.parametrize("name", SAME)
def test_a_file_as_it_is_really_saved_reads_as_the_clean_one(read, name):
    assert read(SAME[name], name) == ROWS


@pytest.mark.parametrize("task", ["classify", "sst2"])
@pytest.mark.parametrize("later", ["plain", 'closed"', 'a "word" inside'])
def test_an_unclosed_quote_in_tsv_changes_no_row(read, task, later):
    rows = [['"It opens', "1"], ["between", "0"], [later, "1"]]
    content = "sentence\tlabel\n" + "".join("\t".join(row) + "\n" for row in rows)
    if (task, later) == ("classify", 'closed"'):  # also what a spreadsheet writes for one cell of three lines
        with pytest.raises(UserError, match=r"line 2: .*data\.quotes=literal"):
            read(content, "dev.tsv", task)
        assert read(content, "dev.tsv", task, quotes="literal") == rows
    else:
        assert read(content, "dev.tsv", task) == rows


def test_ignored_columns_are_named(read, monkeypatch):
    notes = []
    monkeypatch.setattr("megabpdec.finetune.tasks.tables.log.info", lambda text, *values: notes.append(text % values))
    read("question,sentence,label\na,b,1\n")
    assert notes[0].endswith("data.text is 'sentence', data.label is 'label'. Ignored: 'question'.")


def test_a_test_file_needs_only_its_texts(read):
    assert read('text\n"a, b"\nc\n', labelled=False) == [["a, b", None], ["c", None]]


def test_a_spreadsheets_cell_may_hold_lines(read):
    rows = [["two\nlines", "1"], ["one", "0"]]
    assert read(saved(rows, delimiter="\t"), "dev.tsv") == read(saved(rows)) == rows


@pytest.mark.parametrize(
    ("task", "cells", "settings", "labels"),
    [
        ("classify", ["TRUE", "1,0", "１", "1.10", "e\u0301", "nan"], {}, ["TRUE", "1,0", "１", "1.10", "é", "nan"]),
        ("regress", ["1,5", "n.a.", "2,5"], {"skip_bad": True}, [1.5, 2.5]),
        ("multilabel", ['["caf\\u00e9", "a \\"b\\""]', "['a]', \"it's\"]"], {}, [{"café", 'a "b"'}, {"a]", "it's"}]),
        ("regress", ["1,5", "2", "−0,250"], {}, [1.5, 2, -0.25]),
        ("regress", ["1.5", "2e-1", "1.250"], {}, [1.5, 0.2, 1.25]),
        ("regress", ["1.234", "1.234,5"], {"decimal": "comma"}, [1234, 1234.5]),
        ("regress", ["1,234", "1,234.5"], {"decimal": "point"}, [1234, 1234.5]),
        ("multilabel", ["a, b", "", "b", "['a', 'c']", "[]"], {}, [{"a", "b"}, set(), {"b"}, {"a", "c"}, set()]),
        ("multilabel", ["['a' 'b']", "{'a', 'b'}", "('a', 'b')", "a\nb"], {}, [{"a", "b"}] * 4),
        ("multilabel", ["[ 8 20]", "['a, b']", "set()"], {}, [{"8", "20"}, {"a, b"}, set()]),
        ("multilabel", ["a, b|c"], {"label_separator": "|"}, [{"a, b", "c"}]),
    ],
)
def test_what_cells_mean(read, task, cells, settings, labels):
    rows = read(saved([["text", cell] for cell in cells], delimiter=";"), task=task, **settings)
    assert [label for _, label in rows] == labels


@pytest.mark.parametrize(
    ("task", "name", "content", "message"),
    [
        ("classify", "a.csv", saved().encode("cp1252"), "line 2: .*data.encoding=cp1252"),
        ("classify", "a.csv", "review,label\na,1\n", "line 1: .*'text'; found: 'review', 'label'.*data.text="),
        ("classify", "a.csv", "text,label,label\na,1,0\n", "several columns are named 'label'"),
        ("classify", "a.csv", "text,label\na,1\nb, c,0\n", "line 3: the row has 3 fields where the header has 2"),
        ("classify", "a.csv", 'text,label\n"a,1\nb,0\n', "line 2: invalid CSV.*unclosed quote"),
        ("classify", "a.csv", "text,label\na,1\nb,\n", "line 3: it has no label"),
        ("regress", "a.csv", "text,label\na,1\nb,2\nTotal,3\n", "line 4: it is a row of totals"),
        ("classify", "a.csv", "text,text_pair,label\na,,1\n", "line 2: it has no text"),
        ("classify", "a.csv", "text,label\n ,1\n", "line 2: it has no text"),
        ("classify", "a.csv", "text,label\n#NAME?,1\n", "line 2: a spreadsheet took the text for a formula"),
        ("classify", "a.csv", b"PK\x03\x04" + bytes(60), "(?i)zip"),
        ("classify", "a.tsv", 'text\tlabel\n"a, b"\t1\n', "line 2: the quotes .*data.quotes=csv"),
        (
            "classify",
            "a.jsonl",
            '{"text": "a", "label": 1}\n{"text": "b',
            "line 2: the line is not one whole JSON value",
        ),
        ("classify", "a.jsonl", '{"text": "\\ud800", "label": 1}', "line 1: .*surrogate"),
        ("classify", "a.jsonl", '{"text": "a", "label": ["x"]}', "use the task multilabel"),
        ("multilabel", "a.jsonl", '{"text": "a", "label": [0, 1, 0]}', "not a 0 or 1 for each"),
        ("multilabel", "a.jsonl", '{"text": "a", "label": [true, false, true]}', "not a 0 or 1 for each"),
        ("multilabel", "a.csv", "text,label\na,x|y\nb,x;y\n", "line 2.*data.label_separator"),
        ("regress", "a.csv", "text;label\na;1.234\nb;950\n", "line 2: 1.234 may be decimals or thousands"),
        ("regress", "a.csv", 'text,label\na,"1,234"\n', "line 2: 1,234 may be decimals or thousands"),
        ("regress", "a.csv", "text,label\na,nan\n", "line 2: .*not a plain number"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_what_is_wrong_or_unclear_is_named(read, task, name, content, message):
    with pytest.raises(UserError, match=message):
        read(content, name, task)


@pytest.mark.parametrize("task", ["classify", "regress"])
@pytest.mark.parametrize("text", ["#N/A", "sum", "Total", "NA", "null", "text"])
def test_no_text_is_taken_for_something_else(read, task, text):
    rows = read(saved([["a", "1"], ["b", "0"], [text, "1"]]), task=task)
    assert [row[0] for row in rows] == ["a", "b", text]


def test_a_json_number_has_no_decimal_comma(read):
    assert read('{"text": "a", "label": 1.234}', "a.jsonl", "regress", decimal="comma") == [["a", 1.234]]


def test_settings_choose_the_columns_and_the_encoding(read):
    content = "q,text,a,grade\nCafé?,no,Oui,A\n".encode("cp1252")
    assert read(content, text="q", pair="a", label="grade", encoding="cp1252") == [["Café?", "Oui", "A"]]


def test_glues_test_files_and_ragged_rows(read):
    assert read("index\tsentence\n0\tIt is.\n", "test.tsv", "cola", labelled=False) == [["It is.", None]]
    qqp = "id\tqid1\tqid2\tquestion1\tquestion2\tis_duplicate\n1\t1\t2\tcut\n2\t3\t4\ta\tb\t1\n"
    assert read(qqp, "train.tsv", "qqp") == [["a", "b", "1"]]


@pytest.mark.parametrize(
    ("task", "folder", "texts", "label", "sizes"),
    [
        ("cola", "CoLA", [3], 1, [1043]),
        ("sst2", "SST-2", [0], 1, [872]),
        ("mrpc", "MRPC", [3, 4], 0, [408]),
        ("stsb", "STS-B", [7, 8], 9, [1500]),
        ("qqp", "QQP", [3, 4], 5, [500]),
        ("mnli", "MNLI", [8, 9], -1, [1000, 1000]),
        ("qnli", "QNLI", [1, 2], 3, [5463]),
        ("rte", "RTE", [1, 2], 3, [277]),
        ("wnli", "WNLI", [1, 2], -1, [71]),
    ],
)
def test_glue_is_read_from_the_official_columns_with_its_quotes(shared_data, task, folder, texts, label, sizes):
    files = find_files(TASKS[task], shared_data / "glue" / folder, ["dev"])
    splits = read_splits(TASKS[task], files, DataSettings())
    assert list(map(len, splits.values())) == sizes
    for split, path in files.items():
        rows = [line.split("\t") for line in path.read_text("utf-8").rstrip("\n").split("\n")[task != "cola" :]]
        parse = float if task == "stsb" else str
        expected = [(tuple(row[column].strip() for column in texts), parse(row[label])) for row in rows]
        assert [(example.texts, example.label) for example in splits[split]] == expected


def test_wnut_has_its_published_sizes(shared_data):
    splits = read_splits(TASKS["ner"], find_files(TASKS["ner"], shared_data / "ner", ["train", "dev"]), DataSettings())
    starts = [sum(tag[0] == "B" for example in examples for tag in example.label) for examples in splits.values()]
    assert (list(map(len, splits.values())), starts) == ([3394, 1009], [1975, 836])


def test_two_files_for_one_split_or_none_are_refused(tmp_path):
    with pytest.raises(UserError, match="has no train file"):
        find_files(TASKS["classify"], tmp_path, ["train"])
    (tmp_path / "Train.csv").touch()
    (tmp_path / "train.tsv.gz").touch()
    with pytest.raises(UserError, match="could both be the train file"):
        find_files(TASKS["classify"], tmp_path, ["train"])


def test_a_fixed_subset_is_nested_and_from_all_over_the_file():
    few, more = fixed_subset(list(range(1000)), 20), fixed_subset(list(range(1000)), 200)
    assert len(few) == 20 and set(few) < set(more) and few[-1] > 500
