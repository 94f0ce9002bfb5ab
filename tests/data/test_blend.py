import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megabpdec.config import load_config
from megabpdec.data.blend import build_training_dataset, build_validation_dataset
from megabpdec.data.order import Position, SampleOrder
from megabpdec.errors import UserError
from tests.data.test_packing import write_by_hand


def locate(weights, sizes, seed, samples):
    """Each sample's dataset, its index there and its epoch."""
    offsets = {str(number): np.arange(size + 1) for number, size in enumerate(sizes)}
    return SampleOrder(offsets, weights, "any", False, Position(), {}).sampler(seed).locate(samples)[:3]


@given(size=st.integers(1, 3000), epoch=st.integers(0, 10**9), seed=st.integers(0, 2**63))
def test_every_epoch_has_each_sample_once(size, epoch, seed):
    _, samples, epochs = locate([1], [size], seed, np.arange(size) + epoch * size)
    assert sorted(samples) == list(range(size)) and set(epochs) == {epoch}


def test_each_epoch_and_seed_has_its_own_thorough_order():
    size = 10_000
    orders = [locate([1], [size], seed, np.arange(size) + first)[1] for seed, first in [(0, 0), (0, size), (1, 0)]]
    series = np.stack([np.arange(size), *orders, np.roll(orders[0], 1)])
    assert np.corrcoef(series) == pytest.approx(np.eye(5), abs=0.04)


@given(weights=st.lists(st.integers(1, 2**32), min_size=1, max_size=40), first=st.integers(0, 2**50))
def test_blends_hold_their_weights_in_any_window(weights, first):
    sources, _, _ = locate(weights, [7] * len(weights), 0, first + np.arange(10_000))
    expected = 10_000 * np.array(weights) / sum(weights)
    assert np.bincount(sources, minlength=len(weights)) == pytest.approx(expected, abs=4)


@given(sizes=st.lists(st.integers(1, 50), min_size=1, max_size=9))
def test_shards_weighted_by_size_make_exact_epochs(sizes):
    located = locate(sizes, sizes, 0, np.arange(sum(sizes)))[:2]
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
    ("settings", "sizes", "power"),
    [
        ("data.train=[a,b,s-*] data.temperature=0.5", [100, 20, 0, 40], 0.5),
        ("data.train=[a,b] data.temperature=0", [100, 20, 0, 0], 0),
        ("data.train=[a,b] data.temperature=1", [100, 20, 0, 0], 1),
        ("data.train=[9,a,1,b] data.temperature=0.3", [9, 1, 0, 0], 0.3),
        ("data.train=./[ab] data.temperature=0.7", [100, 20, 0, 0], 0.7),
    ],
)
def test_a_temperature_weights_each_entry_by_a_power_of_its_size(data, tokenizer, settings, sizes, power):
    tokens = tokens_of(build_training_dataset(data(*settings.split()), tokenizer, 0), 2000)
    weights = np.array([size**power if size else 0 for size in sizes])
    assert np.bincount(tokens // 100 - 1, minlength=4) / 2000 == pytest.approx(weights / weights.sum(), abs=0.002)


def test_with_a_temperature_a_globs_folders_are_its_sources(data, tokenizer, tmp_path):
    for name, first, size in [("en/0", 100, 45), ("en/1", 150, 45), ("fo/0", 200, 10)]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        write_by_hand(tmp_path / name, [[[first + index]] for index in range(size)])
    dataset = build_training_dataset(data("data.train=*/*", "data.temperature=0.5"), tokenizer, 0)
    assert {name: share for name, share, _ in dataset.entries()} == pytest.approx({"en": 0.75, "fo": 0.25})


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
