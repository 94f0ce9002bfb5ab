"""XLNet's targets and order against its definition, over a million tokens."""

import random

import numpy as np
import pytest

from megabpdec.objectives.batch import NO_LABEL, Capacity
from megabpdec.objectives.preview import unpack_sequences
from tests.objectives.samples import CLS, SEP, as_samples, objective, samples_of, vocabulary
from tests.objectives.test_units import shares, text


def plain_windows(ids, budget, chance):
    taken, done = set(), 0
    while len(taken) < budget:
        length = min(chance.choices(range(1, 6), [1 / n for n in range(1, 6)])[0], budget - len(taken))
        before = chance.randrange(6 * length)
        first = next((place for place in range(done + before, len(ids)) if ids[place] % 2 == 0), len(ids))
        if first + length > len(ids):
            break
        taken |= set(range(first, first + length))
        done = first + length + 6 * length - before
    while len(taken) < budget:
        taken.add(chance.randrange(len(ids)))
    return np.isin(np.arange(len(ids)), list(taken))


def runs_in(is_target):
    edges = np.diff(np.pad(is_target, ((0, 0), (1, 1))).astype(int))
    return np.nonzero(edges == -1)[1] - np.nonzero(edges == 1)[1]


def test_a_sixth_of_the_tokens_are_targets_in_xlnets_runs():
    samples, chance = text(510), random.Random(0)
    sequences = unpack_sequences(objective(kind="permutation")(samples, Capacity()))
    inputs, labels = (np.array([sequence[name] for sequence in sequences]) for name in ("input_ids", "labels"))
    is_target = labels != NO_LABEL
    assert np.array_equal(inputs, samples.ids) and np.array_equal(labels[is_target], inputs[is_target])
    assert set(is_target.sum(1)) == {85}

    expected = np.array([plain_windows(ids, 85, chance) for ids in samples.ids.tolist()])
    assert shares(runs_in(is_target), 6) == pytest.approx(shares(runs_in(expected), 6), abs=0.01)
    assert (inputs[is_target] % 2).mean() == pytest.approx((inputs[expected] % 2).mean(), abs=0.006)


def test_targets_and_separators_follow_the_rest_in_a_uniform_order():
    samples = as_samples([[CLS, *range(10, 34, 2), SEP]] * 4000)
    turns_of_cls = []
    for sequence in unpack_sequences(objective(kind="permutation")(samples, Capacity())):
        order, is_permuted = np.array(sequence["order"]), np.array(sequence["labels"]) != NO_LABEL
        is_permuted[[0, -1]] = True
        assert sorted(order[is_permuted]) == [10, 11, 12, 13]
        turns_of_cls.append(order[0] - 10)
    assert np.bincount(turns_of_cls) / 4000 == pytest.approx([0.25] * 4, abs=0.025)


@pytest.mark.parametrize("pad", [0, 1, 199])
def test_special_tokens_are_never_targets(pad):
    samples = samples_of([[20, 9, 3]] * 20, 32)
    batch = objective(pad=pad, kind="permutation", rate=1)(samples, Capacity())
    is_ordinary = ~np.isin(samples.ids, list(vocabulary(pad).special_ids))
    assert sorted(batch.labels.tolist()) == sorted(samples.ids[is_ordinary].tolist())
