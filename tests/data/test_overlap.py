"""Validation text is never in the training data."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from megabpdec.config.schema import DataConfig
from megabpdec.data import overlap
from megabpdec.data.blend import build_training_dataset, build_validation_dataset, check_validation_overlap
from megabpdec.errors import UserError
from megabpdec.preprocess.merge import find_parts, merge
from tests.data.test_packing import write_by_hand
from tests.data.test_pairs import TOKENIZER


def documents(seed, count, length=None):
    random = np.random.default_rng(seed)
    return [random.integers(10, 500, (2, length or random.integers(1, 30))).tolist() for _ in range(count)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("overlap")
    (folder / "g").mkdir()
    train, valid, even = documents(0, 300), documents(1, 40), documents(2, 300, length=5)
    contents = {
        "g/train": train,
        "g/valid": valid,
        "other": documents(3, 500),
        "head": train[:50],
        "last": train[-1:],
        "sample": train[::-7],
        "unsplit": [[first + second] for first, second in valid],
        "half-1": train + valid[:20],
        "half-2": valid[20:] + even,
        "licensed": train[:12] + valid,
        "alike": [[[token + 1 for token in sentence] for sentence in document] for document in valid],
        "editions": [[[mark, *first[1:]], second] for mark in (7, 8) for first, second in valid] + valid,
        "even": even,
        "even-head": even[100:150],
        "even-other": documents(4, 50, length=5),
    }
    for name, content in contents.items():
        write_by_hand(folder / name, content)
    write_by_hand(folder / "wide", valid, "<i4", code=4)
    for suffix in (".bin", ".idx"):
        shutil.copy(folder / f"g/valid{suffix}", folder / f"copy{suffix}")
        (folder / f"link{suffix}").symlink_to(folder / f"g/valid{suffix}")
    merged = folder / "merged"
    merge(find_parts([folder / "g/train", folder / "g/valid", folder / "other"], merged), merged)
    return folder


@pytest.fixture
def check(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setattr(overlap, "BLOCK", 137)

    def check(train, valid=None):
        config = DataConfig(train=train, valid=valid, split=None if valid else [9, 1], cache=str(tmp_path))
        validation = build_validation_dataset(config, TOKENIZER)
        check_validation_overlap(build_training_dataset(config, TOKENIZER, 0), validation)
        return validation.size

    return check


@pytest.mark.parametrize(
    ("train", "valid", "message"),
    [
        ("g/*", "g/valid", "g/valid is also in data.train"),
        ("g/*", "copy", "copy has the text of .*g/valid,"),
        ("g/*", "other link", "link has the text of .*g/valid,"),
        ("g/*", "wide", "wide has"),
        ("g/*", "unsplit", "unsplit has"),
        ("merged", "g/valid", "valid has the text of .*merged,"),
        ("g/valid even", "merged", "merged has the text of .*g/valid,"),
        ("g/train", "head", "head has"),
        ("g/train", "last", "last has"),
        ("g/train", "sample", "sample has"),
        ("half-*", "g/valid", "valid has the text of .*half-"),
        ("editions", "g/valid", "valid has the text of .*editions,"),
        ("even", "even-head", "even-head has"),
    ],
)
def test_validation_text_inside_the_training_data_is_refused(check, train, valid, message):
    with pytest.raises(UserError, match=f"data.valid is not held out: .*{message}"):
        check(train, valid)


@pytest.mark.parametrize(
    ("train", "valid"),
    [("g/train other", "g/valid"), ("g/train", "licensed"), ("g/*", "alike"), ("even", "even-other")],
)
def test_other_text_passes_though_it_has_the_same_lengths_or_some_boilerplate(check, train, valid):
    assert check(train, valid) > 0


def test_a_split_of_shards_beside_their_merged_dataset_is_refused(check):
    assert check("g/* copy other") > 0
    with pytest.raises(UserError, match=r"g/train again in .*merged, so what data.split holds out"):
        check("g/* merged")


def test_large_data_is_searched_once(check, tmp_path, monkeypatch):
    monkeypatch.setattr(overlap, "CACHE_FROM_BYTES", 0)
    for _ in range(2):
        assert check("g/train", "g/valid") > 0
        with pytest.raises(UserError, match="not held out"):
            check("merged", "g/valid")
        monkeypatch.setattr(overlap, "_search", None)
    assert len(list(Path(tmp_path).glob("overlap-*.npy"))) == 4
