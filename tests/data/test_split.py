"""`data.split`. A token's id tells which document it is from."""

import hashlib
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megabpdec.config.schema import DataConfig
from megabpdec.data import packing
from megabpdec.data.blend import build_training_dataset, build_validation_dataset
from megabpdec.data.packing import PackingSpec
from megabpdec.errors import UserError
from tests.data.test_packing import packed_plainly, write_by_hand
from tests.data.test_pairs import FIRST, TOKENIZER, Text, one_epoch, pairs_in

FORMATS = {"full-sentences": "none", "doc-sentences": "none", "segment-pair": "nsp", "sentence-pair": "sop"}


def parts(train, split, seed=0, pair="none", **settings):
    config, spec = DataConfig(train=str(train), split=split, **settings), PackingSpec(pair=pair)
    return build_training_dataset(config, TOKENIZER, seed, spec), build_validation_dataset(config, TOKENIZER, spec)


def tokens_in(blend):
    ids = one_epoch(blend).ids
    return sorted(ids[ids >= FIRST].tolist())


def numbered(prefix, documents, first=0):
    write_by_hand(prefix, [[[FIRST + first + number]] for number in range(documents)], "<i4", code=4)
    return prefix


@given(
    documents=st.integers(100, 1000), valid=st.integers(2, 45), unread=st.integers(0, 45), seed=st.integers(0, 2**32)
)
def test_the_parts_are_exact_shares_evenly_spread_and_the_same_for_every_seed(documents, valid, unread, seed):
    split = [100 - valid - unread, valid, unread]
    with tempfile.TemporaryDirectory() as folder:
        prefix = numbered(Path(folder, "data"), documents)
        train, validation = map(tokens_in, parts(prefix, split, seed))
        assert [train, validation] == [*map(tokens_in, parts(prefix, split, seq_len=9))]
        assert [len(train), len(validation)] == [len(tokens_in(part)) for part in parts(prefix, split, split_by="end")]
    assert len({*train, *validation}) == len(train) + len(validation)
    for part in (train, validation):
        so_far = np.cumsum(np.isin(FIRST + np.arange(documents), part))
        assert np.abs(so_far - np.arange(1, documents + 1) * len(part) / documents).max() < np.log2(documents)


@pytest.mark.parametrize("period", [2, 4, 10])
def test_sources_that_take_turns_are_all_held_out(tmp_path, period):
    validation = np.array(tokens_in(parts(numbered(tmp_path / "data", 20_480), [9, 1])[1]))
    assert np.bincount(validation % period) / len(validation) == pytest.approx([1 / period] * period, abs=0.03)


def test_a_smaller_share_is_held_out_of_the_larger_one(tmp_path):
    """So a later phase with another split doesn't validate on what the first trained on."""
    prefix = numbered(tmp_path / "data", 999)
    assert set(tokens_in(parts(prefix, [99, 1])[1])) < set(tokens_in(parts(prefix, [9, 1])[1]))


@given(
    shape=st.lists(st.lists(st.integers(1, 14), min_size=2, max_size=4), min_size=8, max_size=30),
    length=st.integers(7, 70),
    form=st.sampled_from(list(FORMATS)),
)
def test_every_format_reads_its_part_and_nothing_else(shape, length, form):
    with tempfile.TemporaryDirectory() as folder:
        text = Text(folder, shape)
        wholes = [*map(tokens_in, parts(text.prefix, [5, 3, 2]))]
        datasets = parts(text.prefix, [5, 3, 2], pair=FORMATS[form], format=form, seq_len=length)
    for blend, whole in zip(datasets, wholes, strict=True):
        own, samples = sorted({text.document_of[token] for token in whole}), one_epoch(blend)
        if form.endswith("-pair"):
            assert {text.document_of[token] for token in tokens_in(blend)} == set(own)
            assert all(a and b for a, b, _ in pairs_in(samples))
        else:
            documents = [[ids for first, ids in text.sentences.items() if text.document_of[first] == d] for d in own]
            expected = packed_plainly(documents, length, form == "doc-sentences", cls=[2], sep=3)
            assert sorted(sample[sample > 0].tolist() for sample in samples.ids) == sorted(expected)


@pytest.mark.parametrize(("split_by", "expected"), [("end", "d871f5fa064b7a65"), ("spread", "1bed0145ff139d22")])
def test_samples_and_pairs_never_change_since_runs_resume_on_them(tmp_path, split_by, expected):
    """The digest for `end` is from before there was a choice."""
    text = Text(tmp_path, [[1 + (7 * d + s) % 23 for s in range(d % 7)] for d in range(200)])
    digest = hashlib.sha256()
    for form, pair in FORMATS.items():
        for blend in parts(text.prefix, [6, 3, 1], 5, pair, format=form, seq_len=64, split_by=split_by):
            digest.update(b"".join(array.tobytes() for array in one_epoch(blend)))
    assert digest.hexdigest()[:16] == expected


def test_identities_and_cached_indices_tell_the_two_ways_apart(tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "CACHE_FROM_BYTES", 0)
    prefix, settings = numbered(tmp_path / "data", 100), {"cache": str(tmp_path / "cache"), "seq_len": 3}
    ends, spreads = (parts(prefix, [9, 1], split_by=way, **settings) for way in ("end", "spread"))
    for end, spread in zip(ends, spreads, strict=True):
        assert end.matches(end.identity) and end.matches(end.sampled_identity) and spread.matches(spread.identity)
        assert not (end.matches(spread.identity) or spread.matches(end.identity))
        assert not spread.matches(end.sampled_identity)
    assert tokens_in(ends[1]) == list(range(FIRST + 90, FIRST + 100)) != tokens_in(spreads[1])
    assert sorted(tokens_in(spreads[0]) + tokens_in(spreads[1])) == list(range(FIRST, FIRST + 100))
    whole = parts(prefix, None, **settings)[0]
    assert whole.matches(parts(prefix, None, split_by="end", **settings)[0].identity)
    assert whole.matches(whole.sampled_identity)


def test_a_shard_too_small_for_a_share_is_only_trained_on(tmp_path):
    numbered(tmp_path / "s-1", 100), numbered(tmp_path / "s-2", 3, first=100)
    assert [len(tokens_in(part)) for part in parts(tmp_path / "s-*", [9, 1])] == [93, 10]


def test_shards_that_hold_out_one_document_each_pair_it_with_another_s(tmp_path):
    for shard in range(3):
        documents = [[[FIRST + 10 * shard + number]] * 40 for number in range(10)]
        write_by_hand(tmp_path / f"s-{shard}", documents, "<i4", code=4)
    train, valid = parts(tmp_path / "s-*", [9, 1], pair="nsp", format="sentence-pair")
    assert {(label, a == b, len(b)) for a, b, label in pairs_in(one_epoch(valid))} == {(0, True, 1), (1, False, 1)}
    assert not set(tokens_in(train)) & set(tokens_in(valid))
    with pytest.raises(UserError, match="one document for validation"):
        parts(tmp_path / "s-0", [9, 1], pair="nsp", format="sentence-pair")
