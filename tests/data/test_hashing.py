"""A dataset is known by all of its content, and PREFIX.json is trusted only for the files that it was written for."""

import hashlib
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from megabpdec.config.schema import DataConfig
from megabpdec.data import indexed_dataset
from megabpdec.data.blend import build_training_dataset, recorded_tokenizer
from megabpdec.data.indexed_dataset import open_dataset
from megabpdec.errors import UserError
from megabpdec.preprocess.merge import find_parts, merge
from megabpdec.preprocess.writer import write_dataset
from tests.data.test_packing import write_by_hand

VERSION_1 = Path(__file__).parents[1] / "stored/version-1"
TEXT = 10 + np.arange(1_200_000).reshape(12, 1, -1) % 401
EDITED = TEXT.copy()
EDITED[0, 0, 17_000:17_036] = 7  # between two blocks of the sample


@pytest.fixture
def blend(tmp_path, monkeypatch, tokenizer):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return lambda name, **settings: build_training_dataset(DataConfig(train=name, **settings), tokenizer, 0)


@pytest.fixture
def hashed(monkeypatch):
    """Where each span of a .bin file that is read for its hash starts."""
    starts, hash_blocks = [], indexed_dataset.DatasetFile._hash_blocks

    def counted(file, span):
        starts.extend([span.start] if file.path.suffix == ".bin" else [])
        return hash_blocks(file, span)

    monkeypatch.setattr(indexed_dataset.DatasetFile, "_hash_blocks", counted)
    return starts


def copy(source, target, suffixes=(".bin", ".idx", ".json"), how=shutil.copyfile):
    for suffix in suffixes:
        how(f"{source}{suffix}", f"{target}{suffix}")


@pytest.mark.parametrize("writer", ["ours", "merge", "another tool"])
def test_36_changed_words_make_another_dataset(blend, tokenizer, writer):
    def built(text):
        if writer == "another tool":
            write_by_hand(Path("data"), text.tolist())
        else:
            write_dataset(Path("part" if writer == "merge" else "data"), text.tolist(), tokenizer)
        if writer == "merge":
            merge(find_parts([Path("part")], Path("data")), Path("data"), overwrite=True)
        return blend("data")

    before, edited, restored = built(TEXT), built(EDITED), built(TEXT)
    assert edited.identity != before.identity == restored.identity
    assert edited.sampled_identity == before.sampled_identity
    assert restored.matches(before.identity) and not edited.matches(before.identity)


def test_only_copies_with_new_times_are_hashed_again_and_only_once(blend, tokenizer, hashed):
    write_dataset(Path("data"), TEXT.tolist(), tokenizer)
    copy("data", "kept", how=shutil.copy2)
    identity = blend("data").identity
    assert blend("kept").identity == identity and hashed == []

    copy("data", "copy")
    os.utime("copy.bin", ns=(1, 1))
    with ThreadPoolExecutor(3) as ranks:
        assert [*ranks.map(lambda _: blend("copy").identity, range(4))] == [identity] * 4
    assert recorded_tokenizer(DataConfig(train="copy")) == tokenizer.name and hashed == [0]

    copy("data", "bare", (".bin", ".idx"))
    assert blend("bare", cache="chosen").identity == blend("bare", cache="chosen").identity == identity
    assert hashed == [0, 0] and len(list(Path("chosen").iterdir())) == 1


def test_the_hash_is_the_documented_one_and_an_interrupted_job_keeps_its_progress(blend, hashed, monkeypatch):
    monkeypatch.setattr(indexed_dataset, "HASH_BLOCK", 300_000)
    monkeypatch.setattr(indexed_dataset, "HASH_SPAN", 900_000)
    file = write_by_hand(Path("data"), TEXT.tolist()).files[0]
    data = file.path.read_bytes()
    blocks = b"".join(hashlib.sha256(data[start : start + 300_000]).digest() for start in range(0, len(data), 300_000))
    assert file.hash(None, "spans") == hashlib.sha256(blocks).hexdigest() and hashed == [0, 900_000, 1_800_000]
    next(Path("spans").iterdir()).unlink()
    assert file.hash(None, "spans") == file.describe()["hash"] and len(hashed) == 3 + 1 + 1

    os.utime(file.path, ns=(1, 1))
    with pytest.raises(UserError, match="changed while it was being read"):
        file.describe()


@pytest.mark.parametrize(
    ("text", "other"),
    [(TEXT, EDITED), (TEXT[:2, :, :9], TEXT[:2, :, 1:10]), (TEXT[:2, :, :9], TEXT[:2, :, :9].reshape(1, 2, 9))],
    ids=["36 words", "small", "only the index"],
)
def test_stale_metadata_is_refused(blend, tokenizer, text, other):
    write_dataset(Path("data"), text.tolist(), tokenizer)
    identity = blend("data").identity
    write_by_hand(Path("data"), other.tolist())
    for use in (
        blend,
        lambda name: recorded_tokenizer(DataConfig(train=name)),
        lambda name: find_parts([Path(name)], Path()),
    ):
        with pytest.raises(UserError, match=r"data\.json was written for other \.bin and \.idx files"):
            use("data")
    Path("data.json").unlink()
    assert blend("data").identity != identity


def test_version_1_is_judged_by_its_counts_and_has_its_old_identity(blend):
    copy(VERSION_1 / "data", "data")
    dataset = open_dataset("data")
    record = json.loads(next(VERSION_1.glob("run/checkpoints/*/checkpoint.json")).read_text())
    assert dataset.metadata["tokenizer"]["vocab_size"] == 56
    Path("data.json").rename("aside")
    old = blend("data", split=record["config"]["data"]["split"], split_by="end")
    assert old.sampled_identity == record["data"] != old.identity and old.matches(record["data"])

    Path("aside").rename("data.json")
    write_by_hand(Path("data"), [[[10, 11]]])
    with pytest.raises(UserError, match="written for other"):
        recorded_tokenizer(DataConfig(train="data"))
