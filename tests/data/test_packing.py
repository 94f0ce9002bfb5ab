import os
import struct
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megabpdec.config.schema import DataConfig
from megabpdec.data import packing
from megabpdec.data.blend import BlendedDataset, build_training_dataset
from megabpdec.data.indexed_dataset import DatasetFile, open_dataset
from megabpdec.data.order import EVERYTHING
from megabpdec.data.packing import PackedDataset, Packer, PackingSpec
from megabpdec.errors import UserError


def write_by_hand(prefix, documents, dtype="<u2", code=8):
    """Megatron's layout, without our writer."""
    sentences = [sentence for document in documents for sentence in document]
    prefix.with_suffix(".bin").write_bytes(np.array([i for s in sentences for i in s], dtype).tobytes())
    write_index(prefix, list(map(len, sentences)), np.cumsum([0, *map(len, documents)]), np.dtype(dtype).itemsize, code)
    return open_dataset(prefix)


def write_index(prefix, lengths, boundaries, width=2, code=8):
    header = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, code, len(lengths), len(boundaries))
    pointers = (np.cumsum(lengths, dtype="<i8") - lengths) * width
    arrays = [np.array(lengths, "<i4"), pointers, np.array(boundaries, "<i8")]
    prefix.with_suffix(".idx").write_bytes(header + b"".join(array.tobytes() for array in arrays))


def read_samples(source, packer, indices):
    """In stored order, where `BlendedDataset.read` would shuffle."""
    blend = BlendedDataset([source], [1], ["data"], [], [], packer)
    whole = np.repeat(EVERYTHING, len(indices), axis=0)
    vars(blend)["_sampler"] = SimpleNamespace(locate=lambda numbers: (0 * numbers, numbers, 0 * numbers, whole))
    return blend.read(indices)[:2]


def every_sample(dataset, tokenizer, **settings):
    packer = Packer(DataConfig(**settings), tokenizer, PackingSpec(), seed=0)
    source = PackedDataset(dataset, range(dataset.documents), packer)
    ids, positions = read_samples(source, packer, np.arange(len(source)))
    return [sample[used >= 0].tolist() for sample, used in zip(ids, positions, strict=True)], positions


def packed_plainly(documents, length, separate, cls, sep):
    samples = []
    for document in documents:
        is_open = False
        for sentence in document:
            for index, token in enumerate(sentence):
                opening = [] if is_open else cls * separate
                needed = len(sentence) if index == 0 and len(sentence) <= length - 1 - len(cls) else 1
                if not samples or len(samples[-1]) + len(opening) + needed + (not is_open) > length:
                    samples.append([*cls, token, sep])
                elif is_open:
                    samples[-1].insert(-1, token)
                else:
                    samples[-1] += [*opening, token, sep]
                is_open = True
    return samples


@given(
    shape=st.lists(st.lists(st.integers(0, 14), max_size=4), min_size=1, max_size=6).filter(lambda s: any(map(any, s))),
    length=st.integers(3, 16),
    separate=st.booleans(),
    has_cls=st.booleans(),
    dtype=st.sampled_from([("<u2", 8), ("<i4", 4), ("<i8", 5), ("<i2", 3)]),
)
def test_samples_match_a_plain_packer(tmp_path_factory, tokenizer, shape, length, separate, has_cls, dtype):
    ids, cls, sep = count(10), [tokenizer.id_of("cls_token")] * has_cls, tokenizer.id_of("sep_token")
    if not has_cls:
        tokenizer = replace(
            tokenizer, roles={role: each for role, each in tokenizer.roles.items() if role != "cls_token"}
        )
    documents = [[[next(ids) for _ in range(size)] for size in document] for document in shape]
    dataset = write_by_hand(tmp_path_factory.mktemp("samples") / "data", documents, *dtype)
    form = "doc-sentences" if separate else "full-sentences"
    samples, positions = every_sample(dataset, tokenizer, seq_len=length, format=form)
    assert samples == packed_plainly(documents, length, separate, cls, sep)
    for sample, written in zip(samples, positions, strict=True):
        assert [True, *(separate and token == sep for token in sample[:-1])] == (written[: len(sample)] == 0).tolist()


def test_special_tokens_that_are_already_in_the_data_are_not_doubled(tmp_path, tokenizer):
    cls, sep = tokenizer.id_of("cls_token"), tokenizer.id_of("sep_token")
    dataset = write_by_hand(tmp_path / "data", [[[cls, 10, 11, sep]], [[sep]], [[12, sep], [13, sep]]])
    assert every_sample(dataset, tokenizer, seq_len=32)[0] == [[cls, 10, 11, sep, 12, 13, sep]]


def test_fairseq_files_give_samples(tmp_path, tokenizer):
    cls, sep = tokenizer.id_of("cls_token"), tokenizer.id_of("sep_token")
    lines = [[10, 11, sep], [12, sep], [sep], [13, sep]]
    (tmp_path / "data.bin").write_bytes(np.concatenate(lines).astype("<u2").tobytes())
    index = struct.pack("<9sQBQ4i4q", b"MMIDIDX\0\0", 1, 8, 4, 3, 2, 1, 2, 0, 6, 10, 12)
    (tmp_path / "data.idx").write_bytes(index)
    assert every_sample(open_dataset(tmp_path / "data"), tokenizer, seq_len=32)[0] == [[cls, 10, 11, 12, sep, 13, sep]]


def test_a_stray_id_or_pointer_names_the_dataset(tmp_path, tokenizer):
    with pytest.raises(UserError, match=r"stray.*outside the tokenizer's vocabulary"):
        every_sample(write_by_hand(tmp_path / "stray", [[[10, 509]]]), tokenizer)
    write_by_hand(tmp_path / "data", [[[10], [11], [12]]])
    with (tmp_path / "data.idx").open("r+b") as file:
        file.seek(34 + 4 * 3 + 8)
        file.write(struct.pack("<q", 1 << 40))
    with pytest.raises(UserError, match="not back to back"):
        every_sample(open_dataset(tmp_path / "data"), tokenizer)


@pytest.mark.slow
def test_five_billion_tokens(tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr(DatasetFile, "hash", lambda *_: "spares reading 10 GB")
    documents, size = 1_000_000, 5100
    write_index(tmp_path / "huge", np.full(documents, size), np.arange(documents + 1))
    marks = {2**30: 10, 2**31: 11, 2**32: 12, documents * size - 1: 13}  # past 2, 4 and 8 GiB, and the end
    with (tmp_path / "huge.bin").open("wb") as sparse:
        for offset, token in marks.items():
            sparse.seek(2 * offset)
            sparse.write(struct.pack("<H", token))
    config = DataConfig(train=str(tmp_path / "huge"), cache=str(tmp_path / "cache"))
    blend = build_training_dataset(config, tokenizer, seed=0)
    source = blend.sources[0]
    for offset, token in marks.items():  # the rest is pad, which is dropped
        sample = np.searchsorted(source.sample_index[:, 0], [offset], side="right") - 1
        assert read_samples(source, blend.packer, sample)[0][0, 1] == token
    assert len(source) == pytest.approx(documents * size / 510, rel=1e-3)
    assert blend.read(np.array([10**12])).ids.shape == (1, 512)


class TestCache:
    @pytest.fixture
    def read(self, tmp_path, tokenizer, monkeypatch):
        monkeypatch.setattr(packing, "CACHE_FROM_BYTES", 0)
        write_by_hand(tmp_path / "data", [[[10, 11], [12, 13, 14]]])
        defaults = {"seq_len": 6, "cache": str(tmp_path / "cache")}

        def read(**settings):
            samples = every_sample(open_dataset(tmp_path / "data"), tokenizer, **defaults | settings)[0]
            return [sample[1:-1] for sample in samples]

        return read

    def test_jobs_that_race_agree_and_later_ones_build_nothing(self, read, tmp_path, monkeypatch):
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(lambda _: read(), range(4))) == [[[10, 11], [12, 13, 14]]] * 4
        assert len(list((tmp_path / "cache").iterdir())) == 1
        monkeypatch.setattr(PackedDataset, "_build_index", None)
        assert read() == [[10, 11], [12, 13, 14]]

    def test_a_cut_off_index_is_built_again(self, read, tmp_path):
        expected = read()
        for size in (130, 20, 0):
            os.truncate(next((tmp_path / "cache").iterdir()), size)
            assert read() == expected

    def test_it_is_never_stale(self, read, tmp_path):
        assert read(seq_len=7) != read()
        write_by_hand(tmp_path / "data", [[[10, 11, 12], [13, 14]]])
        os.utime(tmp_path / "data.idx", ns=(1, 1))
        assert read() == [[10, 11, 12], [13, 14]]

    def test_without_a_writable_folder_it_says_so(self, read, tmp_path, caplog):
        assert read(cache=str(tmp_path / "data.bin" / "cache")) == [[10, 11], [12, 13, 14]]
        assert "Set data.cache" in caplog.text
