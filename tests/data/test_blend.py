import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megabpdec import _native
from megabpdec.config import load_config
from megabpdec.data.blend import build_training_dataset, build_validation_dataset
from megabpdec.errors import UserError
from tests.data.test_packing import write_by_hand


@given(size=st.integers(1, 3000), epoch=st.integers(0, 10**9), seed=st.integers(0, 2**63))
def test_every_epoch_has_each_sample_once(size, epoch, seed):
    _, samples, epochs = _native.Sampler([1], [size], seed).locate(np.arange(size) + epoch * size)
    assert sorted(samples) == list(range(size)) and set(epochs) == {epoch}


def test_each_epoch_and_seed_has_its_own_thorough_order():
    size = 10_000
    orders = [
        _native.Sampler([1], [size], seed).locate(np.arange(size) + first)[1]
        for seed, first in [(0, 0), (0, size), (1, 0)]
    ]
    series = np.stack([np.arange(size), *orders, np.roll(orders[0], 1)])
    assert np.corrcoef(series) == pytest.approx(np.eye(5), abs=0.04)


@given(weights=st.lists(st.integers(1, 2**32), min_size=1, max_size=40), first=st.integers(0, 2**50))
def test_blends_hold_their_weights_in_any_window(weights, first):
    sources, _, _ = _native.Sampler(weights, [7] * len(weights), 0).locate(first + np.arange(10_000))
    expected = 10_000 * np.array(weights) / sum(weights)
    assert np.bincount(sources, minlength=len(weights)) == pytest.approx(expected, abs=4)


@given(sizes=st.lists(st.integers(1, 50), min_size=1, max_size=9))
def test_shards_weighted_by_size_make_exact_epochs(sizes):
    located = _native.Sampler(sizes, sizes, 0).locate(np.arange(sum(sizes)))[:2]
    assert sorted(zip(*located, strict=True)) == [(s, sample) for s, size in enumerate(sizes) for sample in range(size)]


@pytest.fixture
def data(tmp_path, monkeypatch, tokenizer):
    """Datasets with a sample for each document, whose one token tells which it is."""
    monkeypatch.chdir(tmp_path)
    for name, first, size in [
        ("a", 100, 100),
        ("b", 200, 20),
        ("my data", 300, 60),
        ("s-1", 400, 30),
        ("s-2", 430, 10),
    ]:
        write_by_hand(tmp_path / name, [[[first + index]] for index in range(size)])
    return lambda *settings: load_config("tiny", ["data.seq_len=3", *settings]).data


def tokens_of(dataset, samples):
    return dataset.read(np.arange(samples)).ids[:, 1]


@pytest.mark.parametrize(
    ("blend", "shares"),
    [
        ("a", [1, 0, 0, 0]),
        ("a.bin", [1, 0, 0, 0]),
        ("my data", [0, 0, 1, 0]),
        ("a b", [100 / 120, 20 / 120, 0, 0]),
        ("[b, my data]", [0, 0.25, 0.75, 0]),
        ("30 a 70 b", [0.3, 0.7, 0, 0]),
        ("0.3 a 0.7 'my data'", [0.3, 0, 0.7, 0]),
        ("[1, a, 3, b]", [0.25, 0.75, 0, 0]),
        ("{a: 1, s-*: 4}", [0.2, 0, 0, 0.8]),
    ],
)
def test_ways_to_write_a_blend(data, tokenizer, blend, shares):
    tokens = tokens_of(build_training_dataset(data(f"data.train={blend}"), tokenizer, 0), 1200)
    assert np.bincount(tokens // 100 - 1, minlength=4) / 1200 == pytest.approx(shares, abs=0.002)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["data.train=30 a b 70"], "`b` where a positive weight belongs"),
        (["data.train=0 a 1 b"], "`0` where a positive weight belongs"),
        (["data.train=30 a 70"], "30.idx doesn't exist"),
        (["data.train=x-*"], "no file matches"),
        (["data.train=b", "data.split=999,1"], "none of the 20 documents"),
    ],
)
def test_blends_that_cannot_work(data, tokenizer, settings, message):
    with pytest.raises(UserError, match=message):
        build_training_dataset(data(*settings), tokenizer, 0)
        build_validation_dataset(data(*settings), tokenizer)


def test_a_split_takes_documents_from_every_source(data, tokenizer):
    config = data("data.train=a b", "data.split=80,15,5", "data.split_by=end")
    train, valid = build_training_dataset(config, tokenizer, 0), build_validation_dataset(config, tokenizer)
    assert sorted(tokens_of(train, train.size)) == [*range(100, 180), *range(200, 216)]
    assert sorted(tokens_of(valid, valid.size)) == [*range(180, 195), *range(216, 219)]
