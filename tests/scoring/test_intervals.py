"""The intervals, on simulated models whose true difference is known."""

import numpy as np
import pytest
from scipy import stats

from megabpdec.scoring.intervals import confidence_interval, estimate_of, paired_difference
from megabpdec.utils.jackknife import FOLDS, folds_of, jackknife


def estimate(values):
    """Of a score that is the mean over the examples."""
    folds = folds_of(len(values))
    return estimate_of(
        {"score": values.mean(), "jackknife": jackknife(len(values), lambda k: values[folds != k].mean())}
    )


def test_with_one_example_in_each_fold_it_is_the_paired_t_test():
    first, second = np.random.default_rng(0).normal(size=(2, FOLDS))
    found = paired_difference(*(dict.fromkeys([1, 2], estimate(each)) for each in (first, second)))
    expected = stats.ttest_rel(first, second).confidence_interval()
    assert (found.mean - found.margin, found.mean + found.margin) == pytest.approx(expected)


@pytest.mark.parametrize(("of_seeds", "of_examples"), [(0, 1), (0.1, 1), (1, 0.1)])
def test_equally_good_models_rarely_differ_and_a_clear_gap_shows(of_seeds, of_examples):
    """Each model is good at examples of its own, which no number of seeds averages away."""
    rng = np.random.default_rng(0)

    def verdict(gap):
        shared = 5 * rng.normal(size=100)
        models = (shared + shift + of_examples * rng.normal(size=100) for shift in (gap, 0))
        by_seed = ({seed: estimate(each + of_seeds * rng.normal()) for seed in range(3)} for each in models)
        return paired_difference(*by_seed).verdict(is_loss=False)

    assert 0.92 <= np.mean([verdict(0) == "noise" for _ in range(300)]) <= 0.99
    assert np.mean([verdict(0.6 * of_examples + 7 * of_seeds) == "better" for _ in range(50)]) >= 0.9


def test_too_few_seeds_or_examples_give_no_interval():
    few, enough = (estimate(np.arange(float(count))) for count in (FOLDS - 1, FOLDS))
    assert (
        confidence_interval([few, few]).verdict(False) == confidence_interval([enough]).verdict(False) == "can't tell"
    )
    assert confidence_interval([enough, enough]).verdict(is_loss=True) == "worse"
