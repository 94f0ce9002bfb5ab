from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers

from megabpdec.data.indexed_dataset import DatasetFile, open_dataset
from megabpdec.data.tokenizer import Tokenizer
from megabpdec.errors import UserError
from megabpdec.preprocess import merge, writer
from megabpdec.preprocess.writer import Block, DatasetWriter, write_dataset
from tests.data.test_hashing import copy
from tests.datasets import ids_of


@pytest.mark.parametrize(
    "count", [pytest.param(1, marks=pytest.mark.slow), 3, pytest.param(11, marks=pytest.mark.slow)]
)
def test_merged_shards_are_the_whole(count, corpus, passages, preprocess, run, files_of, small_chunks, monkeypatch):
    pq.write_table(pa.table({"text": passages}), corpus / "e.parquet", compression="none", use_dictionary=False)
    whole = preprocess(corpus, output="whole")
    shares = [preprocess(corpus, "--shard", f"{i}/{count}")["tokens"] for i in range(count)]
    assert count == 1 or max(shares) < 0.6 * whole["tokens"]
    for module in (merge, writer):
        monkeypatch.setattr(module, "BLOCK", 1000)
    run("merge", "out", "--output", "out")
    run("merge", *sorted(Path().glob("out-*"), reverse=True), "--output", "listed")
    assert files_of("out") == files_of("listed") == files_of("whole")


def test_shards_may_be_empty_and_run_again_but_not_be_missing_or_mixed(preprocess, run, read_back):
    Path("in.txt").write_text("the only document")
    preprocess("in.txt", "--shard", "0/3")
    preprocess("in.txt", "--shard", "1/3", "--split-sentences")
    with pytest.raises(UserError, match=r"has 3 shards.*: 1, 2"):
        run("merge", "out", "--output", "all")
    assert "already finished" in preprocess("in.txt", "--shard", "0/3")["notes"]
    preprocess("in.txt", "--shard", "1/3", "--overwrite")
    preprocess("in.txt", "--shard", "2/3")
    run("merge", "out", "--output", "all")
    assert read_back("all") == ["the only document"]

    preprocess("in.txt", "--shard", "0/1")
    with pytest.raises(UserError, match="more than one set of shards"):
        run("merge", "out", "--output", "twice")
    with pytest.raises(UserError, match="from 0 to N - 1"):
        preprocess("in.txt", "--shard", "3/3")


def test_different_tokenizers_are_refused_by_name(preprocess, run, tokenizer_folders):
    Path("in.txt").write_text("text")
    preprocess("in.txt", output="a")
    preprocess("in.txt", output="b", tokenizer=tokenizer_folders / "wordpiece")
    with pytest.raises(UserError, match=r"a was made with .*bpe .* b with .*wordpiece"):
        run("merge", "a", "b", "--output", "out")


def test_other_tools_datasets_merge_into_the_wider_type(run, shared_data):
    prefixes = [
        shared_data / "megatron" / name for name in ("wiki200_uint16_text_sentence", "ag_news_prompt_inputs_document")
    ]
    assert run("merge", *prefixes, "--output", "out")["documents"] == 300
    first, second, merged = map(open_dataset, [*prefixes, "out"])
    assert np.array_equal(merged.tokens, np.concatenate([first.tokens, second.tokens]))
    assert np.array_equal(ids_of(merged, merged.boundaries[250]), ids_of(second, 50))


@pytest.mark.parametrize(("learned", "dtype"), [(65_497, "uint16"), (65_535, "int32")])
def test_added_tokens_at_the_edge_of_16_bits(learned, dtype, preprocess, run):
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(learned)}, "w0"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend.add_tokens(["first", "second"])
    Tokenizer("wide", backend, {}).save(Path("wide"))
    Path("in.txt").write_text(f"w{learned - 1} first second")
    preprocess("in.txt", tokenizer="wide", output="a")
    copy("a", "b")
    run("merge", "a", "b", "--output", "out")
    tokens = open_dataset("out").tokens
    assert (tokens.dtype, tokens.tolist()) == (dtype, [learned - 1, learned, learned + 1] * 2)


def write_sparse(prefix):
    """Three sequences of 2 GiB of zeros that take no disk, then one of 65,535 and 65,536."""
    with (
        writer.temporary_folder(prefix) as folder,
        DatasetWriter(Path(folder), np.dtype("int32"), sizes=(3 << 31, 0, 0)) as sparse,
    ):
        sparse.append(Block(np.array([65_535, 65_536]), np.array([1 << 29] * 3 + [2]), np.array([3, 1])))
        sparse.publish(prefix, {})


def test_offsets_past_2_and_4_gib_also_after_a_merge(run, monkeypatch):
    monkeypatch.setattr(DatasetFile, "_hash_blocks", lambda *_: np.zeros(32, np.uint8))  # spares reading 24 GiB
    write_sparse(Path("a"))
    write_sparse(Path("b"))
    assert ids_of(open_dataset("a"), 3).tolist() == [65_535, 65_536]

    append = DatasetWriter.append

    def append_holes(self, block):  # spares the disk 12 GiB
        if len(block.tokens) == merge.BLOCK and not block.tokens[-2:].any():
            self.files[0].truncate(self.sync()[0] + block.tokens.nbytes)
            block = block._replace(tokens=block.tokens[:0])
        append(self, block)

    monkeypatch.setattr(DatasetWriter, "append", append_holes)
    monkeypatch.setattr(merge, "BLOCK", 1 << 29)
    run("merge", "a", "b", "--output", "out")
    merged = open_dataset("out")
    assert merged.pointers.tolist() == [
        (i << 31) + extra for i, extra in zip([0, 1, 2, 3, 3, 4, 5, 6], [0] * 4 + [8] * 4, strict=True)
    ]
    assert ids_of(merged, 3).tolist() == ids_of(merged, 7).tolist() == [65_535, 65_536]


def test_write_dataset(bpe, tmp_path):
    write_dataset(tmp_path / "out", [[[5, 6], [7]], [[8, 9, 10]]], bpe)
    dataset = open_dataset(tmp_path / "out")
    assert [ids_of(dataset, i).tolist() for i in range(3)] == [[5, 6], [7], [8, 9, 10]]
    assert dataset.boundaries.tolist() == [0, 2, 3]
    assert dataset.metadata["tokenizer"]["fingerprint"] == bpe.fingerprint


def test_a_chunk_on_a_border_goes_to_exactly_one_shard(preprocess, read_back):
    for name in "abc":
        Path(f"{name}.txt").write_text(name)
    for number, name in enumerate("abc"):
        assert read_back(preprocess("*.txt", "--shard", f"{number}/3")["dataset"]) == [name]
