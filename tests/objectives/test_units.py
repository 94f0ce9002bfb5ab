"""Words, n-grams and spans against their definitions, over a million tokens."""

import random
from functools import cache
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megabpdec.objectives.batch import NO_LABEL, Capacity
from tests.objectives.samples import MASK, UNITS, as_samples, flattened, objective, vocabulary

NGRAM = np.array([6, 3, 2]) / 11
SPAN = 0.2 * 0.8 ** np.arange(10) / (1 - 0.8**10)


@cache
def text(width):
    """A piece goes on with its word one time in three. No id is special."""
    generator, shape = np.random.default_rng(0), (1_000_000 // width, width)
    return as_samples(2 * generator.integers(5, 70, shape) + (generator.random(shape) < 1 / 3))


def masked(samples, **settings):
    """Inputs, and where the targets are, in the samples' shape."""
    seen = flattened(objective(decoder={"layers": 0}, **settings)(samples, Capacity()))
    return seen.input_ids.reshape(samples.ids.shape), (seen.labels != NO_LABEL).reshape(samples.ids.shape)


def words_in_runs(samples, is_target):
    opens = is_target & ~np.pad(is_target, ((0, 0), (1, 0)))[:, :-1]
    run = opens.cumsum().reshape(opens.shape) - 1
    return np.bincount(run[is_target & (opens | (samples.ids % 2 == 0))])


def shares(lengths, longest):
    return np.bincount(np.minimum(lengths, longest), minlength=longest + 1)[1:] / len(lengths)


def plain_ngrams(words, budget, chance, lengths=NGRAM):
    taken = set()
    for first in chance.sample(range(len(words)), len(words)):
        if len(taken) == budget:
            break
        gram = words[first : first + chance.choices(range(1, len(lengths) + 1), lengths)[0]]
        while len(taken) + sum(map(len, gram)) > budget:
            gram.pop()
        pieces = {piece for word in gram for piece in word}
        if not pieces & taken:
            taken |= pieces
    return taken


def plain_words(words, budget, chance):
    return plain_ngrams(words, budget, chance, lengths=[1])


def plain_spans(words, budget, chance):
    taken, word_of = set(), [index for index, word in enumerate(words) for _ in word]
    while len(taken) < budget:
        anchor = chance.randrange(len(word_of))
        if anchor not in taken:
            span = words[word_of[anchor] :][: chance.choices(range(1, 11), SPAN)[0]]
            taken.update([piece for word in span for piece in word if piece not in taken][: budget - len(taken)])
    return taken


@pytest.mark.parametrize(
    ("unit", "plain"),
    [pytest.param("word", plain_words, marks=pytest.mark.slow), ("ngram", plain_ngrams), ("span", plain_spans)],
)
def test_against_a_plain_reading_of_the_definition(unit, plain):
    samples, chance = text(500), random.Random(0)
    inputs, is_target = masked(samples, unit=unit)
    expected = np.zeros_like(is_target)
    for sample, ids in enumerate(samples.ids):
        starts = [0, *(np.flatnonzero(ids[1:] % 2 == 0) + 1).tolist(), 500]
        expected[sample, list(plain([range(*ends) for ends in pairwise(starts)], 75, chance))] = True

    assert is_target.mean() == pytest.approx(0.15, abs=0.0001)
    ours, theirs = words_in_runs(samples, is_target), words_in_runs(samples, expected)
    assert shares(ours, 12) == pytest.approx(shares(theirs, 12), abs=0.01)
    assert ours.mean() == pytest.approx(theirs.mean(), rel=0.02)
    goes_on = samples.ids % 2 == 1
    assert goes_on[is_target].mean() == pytest.approx(goes_on[expected].mean(), abs=0.006), "long words are as likely"
    assert is_target.reshape(-1, 10, 50).mean((0, 2)) == pytest.approx(0.15, abs=0.015)

    cuts = (goes_on[:, 1:] & (is_target[:, 1:] != is_target[:, :-1])).sum(1)
    assert cuts.max() == (1 if unit == "span" else 0), "only the last span, at the budget, ends inside a word"

    kind = np.where(inputs == MASK, 0, np.where(inputs != samples.ids, 1, 2))
    assert np.bincount(kind[is_target]) / is_target.sum() == pytest.approx([0.8, 0.1, 0.1], abs=0.008)
    neighbours = is_target[:, 1:] & is_target[:, :-1]
    agree = ((kind[:, 1:] == 0) == (kind[:, :-1] == 0))[neighbours].mean()
    assert agree == (1 if unit == "span" else pytest.approx(0.8**2 + 0.2**2, abs=0.01)), "a span has one draw"


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"unit": "ngram"}, NGRAM),
        ({"unit": "ngram", "ngram_words": 2}, [2 / 3, 1 / 3]),
        ({"unit": "span"}, SPAN),
        ({"unit": "span", "span_p": 0.5, "span_words": 3}, [4 / 7, 2 / 7, 1 / 7]),
    ],
)
def test_drawn_lengths_where_runs_seldom_meet(settings, expected):
    samples = text(100_000)
    lengths = words_in_runs(samples, masked(samples, rate=0.02, **settings)[1])
    assert shares(lengths, len(expected)) == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("unit", UNITS)
@pytest.mark.parametrize(("rate", "mask_share", "random_share"), [(0.4, 1, 0), (0.9, 0.3, 0.5), (1, 0, 0)])
def test_any_rate_and_split(unit, rate, mask_share, random_share):
    samples = as_samples(text(500).ids.reshape(-1, 50)[:2000])
    inputs, is_target = masked(samples, unit=unit, rate=rate, mask_share=mask_share, random_share=random_share)
    assert is_target.mean() == pytest.approx(rate, abs=0.005)
    assert (inputs[is_target] == MASK).mean() == pytest.approx(mask_share, abs=0.03)
    assert ((inputs != MASK) & (inputs != samples.ids))[is_target].mean() == pytest.approx(random_share, abs=0.03)


@given(
    ids=st.lists(st.sampled_from([2, 3, 150, 10, 11, 13]), min_size=1, max_size=30),
    unit=st.sampled_from(["word", "ngram"]),
    rate=st.floats(0, 1),
    seed=st.integers(0, 2**63 - 1),
)
def test_words_stay_whole_and_none_that_fits_is_left(ids, unit, rate, seed):
    is_target = masked(as_samples([ids]), unit=unit, rate=rate, seed=seed)[1][0]
    words, special = [], vocabulary().special_ids
    for place, token in enumerate(ids):
        if token not in special:
            goes_on = token % 2 and place > 0 and ids[place - 1] not in special
            words += [] if goes_on else [[]]
            words[-1].append(is_target[place])
    assert all(len(set(word)) == 1 for word in words)
    unspent = int(rate * sum(map(len, words))) - is_target.sum()
    assert unspent >= -1 and all(len(word) > unspent for word in words if not word[0])


@pytest.mark.parametrize("unit", ["word", "ngram"])
def test_the_rate_holds_in_one_endless_word(unit):
    assert masked(as_samples(np.full((10, 100), 11)), unit=unit)[1].mean() == 0.15
