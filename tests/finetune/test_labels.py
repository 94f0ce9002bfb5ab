"""What the labels of a table mean: which are distinct, which are respellings, and which are placeholders."""

import csv
import json
import unicodedata
from pathlib import Path

import pyarrow.ipc
import pyarrow.parquet
import pytest

from megabpdec.errors import UserError
from megabpdec.finetune.job import evaluate, finetune
from megabpdec.finetune.labels import read_for_training
from megabpdec.finetune.settings import load_settings
from megabpdec.finetune.tasks import TASKS
from megabpdec.finetune.tasks.split_files import find_files

CODES = ["042", "0042", "305", "305.0", "305.00", "305.1", "428.0"]


def save(path, labels, column="text"):
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerows([(column, "label"), *(("the", label) for label in labels)])
        else:
            file.writelines(json.dumps({column: "the", "label": label}) + "\n" for label in labels)


def read_folder(folder, task="classify", *overrides):
    files = find_files(TASKS[task], folder, ["train", "dev", "test"])
    return read_for_training(TASKS[task], files, load_settings(overrides, {}))


@pytest.fixture
def read(tmp_path):
    """Returns the model's labels, and those of the train and dev examples."""

    def read(train, dev=None, *overrides, suffix=".csv", task="classify"):
        save(tmp_path / f"train{suffix}", train, "sentence")
        save(tmp_path / f"dev{suffix}", dev or train, "sentence")
        head, splits, _ = read_folder(tmp_path, task, *overrides)
        return head.output_labels, *([example.label for example in examples] for examples in splits.values())

    return read


@pytest.fixture
def warnings(monkeypatch):
    messages = []
    monkeypatch.setattr("logging.Logger.warning", lambda _, text, *values, **__: messages.append(text % values))
    return messages


@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
@pytest.mark.parametrize(
    "labels",
    [
        CODES,
        ["250", "250.0", "250.00"],
        ["m²", "m2", "ﬁ", "fi", "Ⅳ", "IV"],
        ["nan", "eng", "NA", "null", "None"],
        ["007", "7", "1.1", "1.10", "1e3", "1000"],
        ["9007199254740992", "9007199254740993"],
        ["428.0", "401.9"],
        ["428.0", "V58"],
        ["-100", "0", "100"],
        ["--", "-", "0", "+", "++"],
        ["a\tb", "a b", "a\nb"],
        ["-1", "1"],
        ["-1", "+1"],
        ["-1", "0", "1"],
        ["-2", "-1", "0", "1", "2"],
        ["-", "+"],
        ["-", "spam"],
        ["?", ",", ".", "...", "O"],
    ],
    ids=" ".join,
)
def test_distinct_labels_stay_as_written(read, labels, suffix):
    assert read(labels, suffix=suffix) == (sorted(labels), labels, labels)


def test_json_strings_are_never_respelt_and_json_numbers_go_by_value(read):
    assert read(["1.0", "2.0"], suffix=".jsonl")[0] == ["1.0", "2.0"]
    assert read([1.0, 1, 0.0, 2**70], suffix=".jsonl")[1] == ["1", "1", "0", str(2**70)]
    assert read([True, False], suffix=".jsonl")[1] == ["true", "false"]


@pytest.mark.parametrize(
    ("original", "respelt"),
    [
        (["0", "1"], ["0.0", "1.0"]),
        (["-1", "1"], ["-1,00", "1,00"]),
        (["1", "2"], ["1.00E+00", "2.00E+00"]),
        (["true", "false"], ["TRUE", "FALSE"]),
        (["true", "false"], ["True", "False"]),
        (["true", "half-true", "false"], ["TRUE", "half-true", "FALSE"]),
        (["0", "1"], ["0.000", "1.000"]),
        (["1", "1.5", "2"], ["1.0", "1.5", "2.0"]),
        (["0", "1", "other"], ["0.00", "1.00", "other"]),
        (["café", "a b"], [unicodedata.normalize("NFD", "café "), "a\xa0b"]),
    ],
)
def test_respelling_either_file_changes_nothing(read, original, respelt):
    assert read(original, respelt) == read(respelt, original) == read(respelt) == (sorted(original), original, original)


def test_a_file_whose_numbers_a_spreadsheet_rewrote_matches_the_other(read):
    assert read(["042", "1.10", "428.0"], ["42", "1,1", "428"])[2] == ["042", "1.10", "428.0"]
    assert read(["true", "half-true"], ["TRUE", "half-true"])[2] == ["true", "half-true"]


@pytest.mark.parametrize(
    ("train", "dev"),
    [
        (["250", "305", "305.0"], ["250.0"]),
        (["250", "305"], ["250.0", "305"]),
        (["3.1", "3.9"], ["3.10", "3.9"]),
        (["42", "7"], ["042", "42"]),
        (["m²", "kg"], ["m2"]),
        ("01", ["-1", "1"]),
    ],
)
def test_a_label_that_may_be_another_is_not_matched(read, train, dev):
    with pytest.raises(UserError, match=rf"dev.csv line 2: the label '{dev[0]}' is not among"):
        read(train, dev)


@pytest.mark.parametrize(("labels", "merged"), [(["Am", "AM", "Am", "C"], "Am"), (["1", "1.0", "1", "0"], "1")])
def test_labels_that_may_be_a_slip_need_a_setting(read, labels, merged):
    with pytest.raises(UserError, match=r"line \d.*similar_labels=merge.*similar_labels=distinct"):
        read(labels)
    assert read(labels, None, "data.similar_labels=distinct")[1:] == (labels, labels)
    assert read(labels, None, "data.similar_labels=merge")[1:] == ([merged] * 3 + labels[3:],) * 2


@pytest.mark.parametrize(
    ("classes", "placeholder"),
    [
        *(("ab", placeholder) for placeholder in ("-", "—", "?", "???", "-1", "Unlabeled")),
        ("012", "-1"),
        ("01", "-100"),
        ("123", "-999"),
        (["-1", "1"], "-100"),
        (["0.0", "1.0", "2.0"], "-1.0"),
    ],
)
def test_a_placeholder_is_not_a_class(read, warnings, classes, placeholder):
    labels = [label.removesuffix(".0") for label in classes]
    assert read([placeholder, *[*classes] * 4]) == (labels, [None, *labels * 4], [None, *labels * 4])
    assert any(f"'{placeholder}'" in text and "train.csv line 2" in text for text in warnings)


def test_placeholders_in_the_other_tasks(read):
    assert read(["-1", "-1", *"012"], "012")[1] == [None, None, *"012"]
    assert read(["0", "1"], ["-1", "0", "1"])[2] == [None, "0", "1"]
    assert read(["-1", "0", "1"], task="sst2")[1] == [None, "0", "1"]
    assert read(["a|b", "?", ""], task="multilabel")[:2] == (["a", "b"], [{"a", "b"}, None, set()])
    assert read(["?", "-1", "0", "1"], task="regress")[1] == [None, -1, 0, 1]
    assert read(list(range(-1, 9)), task="regress")[1] == list(range(-1, 9))


@pytest.mark.parametrize(
    ("task", "train", "dev"),
    [
        ("classify", ["-1", *"01" * 4], None),
        ("classify", ["-1", "0", "1"] * 4, "01" * 6),
        ("classify", ["-1", *"012"] * 2, None),
        ("classify", ["-1", "spam", "ham"] * 2, None),
        ("regress", ["-1", *"12345"], None),
        ("regress", ["-999", "-2", "0", "3"], None),
    ],
)
def test_a_label_that_may_be_a_placeholder_needs_a_setting(read, task, train, dev):
    with pytest.raises(UserError, match=rf"train.csv line 2: .*data.placeholders={train[0]}.*placeholders=\[\]"):
        read(train, dev, task=task)
    assert read(train, dev, f"data.placeholders={train[0]}", task=task)[1][0] is None
    assert read(train, dev, "data.placeholders=[]", task=task)[1][0] in (train[0], float(train[0]))


def test_a_regression_label_is_judged_beside_the_training_labels(read, warnings):
    assert read(list(range(-3, 7)), [-1, 3, 4, 5, 6], task="regress")[2] == [-1, 3, 4, 5, 6] and not warnings
    assert read("012", [-1, 0], task="regress")[2] == [-1, 0] and "'-1' (" in warnings[0]
    with pytest.raises(UserError, match=r"dev.csv line 2: the label '-1'.*lies apart"):
        read("12345", [-1, 5], task="regress")


@pytest.mark.parametrize(("task", "train", "dummy"), [("regress", "12", "0"), ("multilabel", "ab", "")])
def test_one_label_throughout_gets_a_warning(read, warnings, task, train, dummy):
    read(train, [dummy] * 2, task=task)
    assert "dummy label" in warnings[-1]


def test_lists_without_quotes_are_split_into_whole_labels(read):
    cells = ["[machine learning, ai]", "[np.int64(1), np.int64(2)]", "[1 2]", "[1,2]"]
    assert read(cells, task="multilabel")[1] == [{"machine learning", "ai"}, *[{"1", "2"}] * 3]


@pytest.mark.parametrize("labels", [["NaN", "a", "b"], ["#N/A", "a", "b"], ["NA", "0", "1"], ["nan", "0.0", "1.0"]])
def test_a_missing_value_is_a_bad_example(read, labels):
    with pytest.raises(UserError, match=r"train.csv line 2: the label .* is a missing value"):
        read(labels)


def test_all_bad_rows_are_listed_at_once_and_can_be_skipped(backbone, tmp_path):
    (tmp_path / "train.csv").write_text("text,label\nthe,a\n,a\nof,b\nis,\nto,a,b\n")
    (tmp_path / "dev.jsonl").write_text('{"text": "the", "label": "c"}\n{"text": \n{"text": "of", "label": "b"}\n')
    with pytest.raises(UserError) as error:
        finetune("classify", backbone, tmp_path, tmp_path / "model")
    summary, *listed, advice = str(error.value).splitlines()
    assert "5 bad examples (3 of 5 in train, 2 of 3 in dev)" in summary and "data.skip_bad=true" in advice
    places = ["train.csv line 3", "train.csv line 5", "train.csv line 6", "dev.jsonl line 1", "dev.jsonl line 2"]
    assert [line.strip().partition(":")[0] for line in listed] == [f"{tmp_path}/{place}" for place in places]

    finetune("classify", backbone, tmp_path, tmp_path / "model", ["data.skip_bad=true", "train.steps=1"])
    assert json.loads((tmp_path / "model/finetune.json").read_text())["skipped"] == {"train": 3, "dev": 2}
    scores = evaluate("classify", str(tmp_path / "model"), tmp_path, None, ["data.skip_bad=true"])
    assert (scores["examples"], scores["skipped"]) == (1, 2)


def test_a_long_list_of_bad_rows_is_cut_short(read):
    with pytest.raises(UserError, match=r"line 21: it has no label.\n.*and 30 more in dev"):
        read("ab", [""] * 50 + ["a"])


def test_codes_are_saved_as_written(backbone, tmp_path):
    save(tmp_path / "train.jsonl", CODES)
    save(tmp_path / "dev.jsonl", [*CODES, -1])
    result = finetune("classify", backbone, tmp_path, tmp_path / "model", ["train.steps=1"])
    assert list(json.loads((tmp_path / "model/config.json").read_text())["id2label"].values()) == sorted(CODES)
    scores = evaluate("classify", str(tmp_path / "model"), tmp_path, None)
    assert (scores["examples"], scores["accuracy"]) == (7, pytest.approx(100 / 7)) == (7, result.score)


def test_a_model_from_before_labels_were_kept_distinct_scores_its_files(small_model, tmp_path):
    model = small_model("ForSequenceClassification", id2label=dict(enumerate(["305", "m2", "true"])))
    stored = {"task": "classify", "model": "base", "settings": {}, "trials": []}
    Path(model, "finetune.json").write_text(json.dumps({"format": "megabpdec-finetune", "version": 2} | stored))
    save(tmp_path / "dev.csv", ["305", "305.0", "m²", "m2", "TRUE", "true"])
    assert evaluate("classify", model, tmp_path, None)["accuracy"] == pytest.approx(100 / 3)


def test_a_model_from_before_placeholders_and_lost_text_scores_every_example(small_model, tmp_path):
    model = small_model("ForSequenceClassification", num_labels=1)
    stored = {"task": "regress", "model": "base", "settings": {}, "trials": []}
    Path(model, "finetune.json").write_text(json.dumps({"format": "megabpdec-finetune", "version": 2} | stored))
    (tmp_path / "dev.csv").write_text("text,label\nthe,-1\nthe,1\nthe,2\nनमस्ते,3\n", encoding="utf-8")
    assert evaluate("regress", model, tmp_path, None)["examples"] == 4


@pytest.mark.parametrize(("label", "message"), [("-1", "only placeholders"), ("0.0", "dummy label")])
def test_a_test_file_without_real_labels_is_not_scored(small_model, tmp_path, label, message):
    save(tmp_path / "test.csv", [label] * 3)
    with pytest.raises(UserError, match=message):
        evaluate("classify", small_model("ForSequenceClassification"), tmp_path / "test.csv", None)


def test_hugging_faces_files_are_read_with_their_class_names(tmp_path):
    features = {"label": {"_type": "ClassLabel", "names": ["positive", "negative"]}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    table = pyarrow.table({"sentence": ["a", "b", "c"], "label": [0, 1, -1]}, metadata=metadata)
    (tmp_path / "data").mkdir()
    pyarrow.parquet.write_table(table, tmp_path / "data/train-00000-of-00001.parquet")
    with pyarrow.ipc.new_stream(tmp_path / "validation.arrow", table.schema) as file:
        file.write(table)
    for task, labels in (("classify", ["positive", "negative", None]), ("sst2", ["1", "0", None])):
        splits = read_folder(tmp_path, task).splits
        assert [[example.label for example in examples] for examples in splits.values()] == [labels] * 2


def test_a_split_is_read_from_all_its_shards(backbone, tmp_path):
    for split in ("train", "validation"):
        for shard, labels in enumerate(["ab", "cba"]):
            table = pyarrow.table({"text": ["the"] * len(labels), "label": list(labels)})
            pyarrow.parquet.write_table(table, tmp_path / f"{split}-0000{shard}-of-00002-f{shard}.parquet")
    assert [example.label for example in read_folder(tmp_path).splits["train"]] == list("abcba")
    finetune("classify", backbone, tmp_path, tmp_path / "model", ["train.steps=1"])
    rows = (tmp_path / "model.predictions/dev.tsv").read_text().splitlines()[1:]
    assert [row.split()[0] for row in rows] == list("01234")

    (tmp_path / "train-00001-of-00002-f1.parquet").unlink()
    with pytest.raises(UserError, match="should be 2 shards, and is 1"):
        read_folder(tmp_path)


def test_a_workbook_is_refused_by_name(tmp_path):
    (tmp_path / "train.xlsx").touch()
    with pytest.raises(UserError, match=r"train\.xlsx is in a format that is not read"):
        read_folder(tmp_path)


def test_text_that_the_tokenizer_destroys_stops_the_job(backbone, tmp_path):
    save(tmp_path / "train.csv", "ab")
    (tmp_path / "dev.csv").write_text("text,label\nनमस्ते,a\n", encoding="utf-8")
    with pytest.raises(UserError, match=r"(?s)dev\.csv.*data\.max_lost"):
        finetune("classify", backbone, tmp_path, None)


def test_settings_that_do_nothing_say_so(small_model, tmp_path, warnings):
    save(tmp_path / "dev.csv", "ab")
    model = small_model("ForSequenceClassification", id2label=dict(enumerate("ab")))
    evaluate("classify", model, tmp_path, None, ["data.stride=4", "optimizer.lr=0.1", "data.seq_len=16"])
    assert [text.split()[0] for text in warnings if "no effect" in text] == ["data.stride", "optimizer.lr"]
