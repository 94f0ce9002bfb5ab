"""A table's predictions, as programs and spreadsheets read them."""

import csv

import openpyxl
import pytest

from megabpdec.finetune.job import finetune
from megabpdec.finetune.settings import FinetuneSettings
from megabpdec.finetune.tasks.base import TaskExample
from megabpdec.finetune.tasks.classification import ClassificationHead, MultiLabelHead, RegressionHead


def read_tsv(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file, delimiter="\t"))


@pytest.fixture
def predicted(backbone, tmp_path):
    """The rows of a split's predictions, with "x" for any prediction."""

    def predicted(split, content, *overrides, task="classify"):
        for name in ("train", "dev"):
            (tmp_path / f"{name}.csv").write_text("sentence,label\nthe,0\nof,1\n")
        (tmp_path / f"{split}.csv").write_text(content)
        finetune(task, backbone, tmp_path, tmp_path / "model", ["train.steps=1", *overrides])
        header, *rows = read_tsv(tmp_path / f"model.predictions/{split}.tsv")
        return [header, *([index, prediction and "x", *rest] for index, prediction, *rest in rows)]

    return predicted


def test_every_row_keeps_its_place_and_its_id(predicted):
    content = 'Title\nid,text\n007,"the\nof"\n,\n=3,\n\n9,is,to\n4,and\n,\n'
    assert predicted("test", content, "data.skip_bad=true") == [
        ["index", "prediction", "id"],
        ["0", "x", "007"],
        ["1", "", ""],
        ["2", "", "'=3"],
        ["3", "", ""],
        ["4", "x", "4"],
    ]


def test_only_the_test_file_needs_the_chosen_ids(predicted):
    assert predicted("test", "key,text\n17,the\n", "data.id=key")[1:] == [["0", "x", "17"]]


def test_an_empty_line_is_a_row_in_a_single_column(predicted):
    assert predicted("test", "text\nthe\n\nof\n\n")[1:] == [["0", "x"], ["1", ""], ["2", "x"]]


def test_a_subset_has_its_rows_own_indices(predicted):
    rows = predicted("dev", "id,text,label\n,,\n" + "".join(f"{n},the,1\n" for n in range(1, 20)), "data.dev_rows=3")
    assert len(rows) == 4 and all(index == given_id for index, _, given_id in rows[1:])


def test_a_glue_submission_has_two_columns(predicted, tmp_path):
    assert predicted("test", "index,sentence\n0,the\n", task="sst2") == [["index", "prediction"], ["0", "x"]]
    assert not list(tmp_path.glob("*/*.xlsx"))


LABELS = ["=1+1", "+A1", "-x", "@SUM(A1)", "-1", "+1", "007", "250.0", "1-2", "é東", 'a "b"', "a\tb\nc"]


@pytest.mark.parametrize(
    ("head", "predictions", "in_tsv", "in_workbook"),
    [
        (ClassificationHead, LABELS, [f"'{label}" for label in LABELS[:4]] + LABELS[4:], LABELS),
        (RegressionHead, [-1.5, -2e-07], ["-1.5", "-2e-07"], [-1.5, -2e-07]),
        (MultiLabelHead, [{"b", "a"}, {"a|b"}, set()], ["a|b", '["a|b"]', ""], ["a|b", '["a|b"]', None]),
    ],
)
def test_a_spreadsheet_runs_no_cell_and_the_workbook_is_exact(tmp_path, head, predictions, in_tsv, in_workbook):
    examples = [TaskExample(str(index), ("=text",), None, given_id="007") for index in range(len(predictions))]
    head([], FinetuneSettings()).write_predictions(tmp_path / "test.tsv", examples, predictions)
    assert [cell for _, cell, _ in read_tsv(tmp_path / "test.tsv")] == ["prediction", *in_tsv]
    rows = list(openpyxl.load_workbook(tmp_path / "test.xlsx").active)
    assert [row[1].value for row in rows] == ["prediction", *in_workbook]
    assert rows[1][2].value == "007"
    assert all(cell.data_type != "f" for row in rows for cell in row)


def test_a_workbook_is_never_cut_short(tmp_path):
    head = ClassificationHead(["007"], FinetuneSettings())
    head.write_predictions(tmp_path / "test.tsv", [TaskExample("0", ("a",), None)], ["a" * 40_000])
    assert [path.name for path in tmp_path.iterdir()] == ["test.tsv"]
