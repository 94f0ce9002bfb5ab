"""Which files of a folder, a glob or a Hugging Face dataset are read, each only once."""

import gzip
from pathlib import Path

import pytest

from megabpdec.errors import UserError
from tests.preprocess.test_containers import PAGES, columnar, json_lines, saved, write, zipped

HELD_OUT = ["Held out."]
DATASETS = {
    "save_to_disk": saved("train", PAGES)
    | saved("validation", HELD_OUT)
    | {"dataset_dict.json": '{"splits": ["validation", "train"]}'},
    "hub": {
        "README.md": "# A card",
        "LICENSE": "A licence",
        "data/train-00000-of-00001.parquet": columnar(PAGES, "parquet"),
        "data/test-00000-of-00001.parquet": columnar(HELD_OUT, "parquet"),
    },
    "hub with a script": {
        "README.md": "---\nlicense: mit\n---\n",
        "pages.py": "import datasets",
        "scripts/clean.py": "import re",
        "logo.png": b"\x89PNG",
        "en/train/0.jsonl": json_lines(PAGES),
        "en/dev/0.jsonl": json_lines(HELD_OUT),
    },
    "cache": {
        "dataset_info.json": "{}",
        "pages-train.arrow": columnar(PAGES),
        "pages-validation.arrow": columnar(HELD_OUT),
        "cache-3f.arrow": columnar(PAGES),
    },
}


@pytest.mark.parametrize("layout", DATASETS)
@pytest.mark.parametrize("argument", ["test/pages", "test", "test/**"])
def test_a_hugging_face_dataset_gives_its_training_rows_once(layout, argument, read):
    write(DATASETS[layout], "test/pages")
    assert read(argument) == PAGES
    assert "test/pages is a Hugging Face dataset, and its validation and test files are left out" in read.warnings


def test_a_file_that_a_saved_dataset_does_not_list_gets_a_warning(read):
    write(saved("pages", PAGES))
    assert read("pages") == PAGES
    assert not read.warnings
    write({"pages/more.txt": "a"})
    assert read("pages") == PAGES
    assert "doesn't list are left out: pages/more.txt" in read.warnings


def test_only_a_readmes_front_matter_makes_it_a_dataset_card(read):
    write({"README.md": "---\ntitle: A\n---\nlicense: MIT", "test.txt": "a"}, "texts")
    assert read("texts") == ["---", "title: A", "---", "license: MIT", "a"]


def test_a_dataset_in_the_hubs_cache_is_read_through_its_snapshot(read):
    write({"refs/main": "3f", "blobs/1": "---\nlicense: mit\n---\n", "blobs/2": "id,text\n1,a\n"}, "cached")
    Path("cached/snapshots/3f").mkdir(parents=True)
    Path("cached/snapshots/3f/README.md").symlink_to("../../blobs/1")
    Path("cached/snapshots/3f/train.csv").symlink_to("../../blobs/2")
    assert read("cached") == ["a"]
    assert not read.warnings
    Path("cached/snapshots/4a").mkdir()
    with pytest.raises(UserError, match="cached holds 2 revisions"):
        read("cached")


def test_a_glob_that_reaches_into_a_dataset_gets_warnings(read):
    write(DATASETS["save_to_disk"], "pages")
    read("pages/*/*.arrow")
    assert "beside them: pages/train/cache-3f.arrow" in read.warnings
    assert "read too: pages/validation/a.arrow" in read.warnings


def test_a_held_out_split_is_read_by_its_name(read):
    write(DATASETS["save_to_disk"], "pages")
    assert read("pages/validation") == HELD_OUT
    Path("pages/train/a.arrow").unlink()
    with pytest.raises(UserError, match=r"pages/train/a\.arrow is missing"):
        read("pages", skip_bad=True)


@pytest.mark.parametrize("argument", ["texts", "texts.zip"])
def test_held_out_files_of_any_other_folder_are_read_with_a_warning(argument, read):
    files = {"README.md": "a", "wiki.train.raw": "b", "wiki.valid.raw": "c"}
    write(files, "texts")
    write({"texts.zip": zipped(files)})
    assert read(argument) == ["a", "b", "c"]
    assert "look held out are read too" in read.warnings and "wiki.valid.raw" in read.warnings


@pytest.mark.parametrize("argument", ["test", "test.zip"])
def test_titles_are_not_taken_for_splits(argument, read):
    files = {"Strength_training.txt": "a", "Turing_test.txt": "b"}
    write(files, "test")
    write({"test.zip": zipped(files)})
    assert read(argument) == ["a", "b"]
    assert not read.warnings


def test_a_file_that_is_named_twice_is_read_once(read):
    write({"texts/a.txt": "a", "texts/b.txt": "b", "texts/copy.txt": "a"})
    Path("texts/c.txt").symlink_to("a.txt")
    Path("texts/d.txt").hardlink_to("texts/b.txt")
    Path("texts/loop").symlink_to(".")
    assert read("texts/b.txt", "texts", "texts/../texts/*.txt") == ["b", "a", "a"]
    assert "is read once: texts/b.txt, texts/c.txt, texts/d.txt, texts/../texts/a.txt and 4 more" in read.warnings
    assert "texts/loop links to a folder that holds it" in read.warnings
    Path("texts/e.txt").symlink_to("gone")
    with pytest.raises(UserError, match=r"texts/e\.txt is a link to a file that doesn't exist"):
        read("texts")


def test_a_file_beside_its_compressed_copy_gets_a_warning(read):
    write({"texts/a.txt": "a", "texts/a.txt.gz": gzip.compress(b"a")})
    assert read("texts") == ["a", "a"]
    assert "may repeat the text of those beside them: texts/a.txt.gz" in read.warnings
