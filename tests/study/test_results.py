"""Intervals and tables, from made-up scores."""

import pytest
from scipy import stats

from megabpdec.scoring.intervals import confidence_interval
from megabpdec.study.results import collect_results, result_lines
from tests.study.studies import made_up_study

SCORES = {
    "mlm": {1: 70.0, 2: 75.0, 3: 80.5},
    "steady": {1: 71.0, 2: 76.1, 3: 81.4},  # better only if the seeds are paired
    "partial": {2: 74.0, 3: 83.0},
    "single": {3: 60.0},
    "none": {},
}


def test_the_margin_has_the_printed_tables_t():
    assert confidence_interval([[1], [2], [3]]).margin == pytest.approx(4.303 / 3**0.5, abs=1e-3)


def test_scores_and_paired_differences_match_scipys_tests(tmp_path):
    results = collect_results(made_up_study(tmp_path, SCORES))
    cells = {row.arm: row.cells["sst2"] for row in results.tables[0].rows}
    for arm in ("steady", "partial"):
        own, baseline = list(SCORES[arm].values()), [SCORES["mlm"][seed] for seed in SCORES[arm]]
        paired = stats.ttest_rel(own, baseline)
        for found, test in ((cells[arm].score, stats.ttest_1samp(own, 0)), (cells[arm].difference, paired)):
            assert (found.mean - found.margin, found.mean + found.margin) == pytest.approx(test.confidence_interval())
        assert cells[arm].difference.excludes_zero == (paired.pvalue < 0.05) == (arm == "steady")
    assert (results.finished, results.runs, cells["mlm"].difference) == (9, 15, None)


def test_the_table_says_where_seeds_are_missing(tmp_path):
    lines = [line.split("|") for line in result_lines(collect_results(made_up_study(tmp_path, SCORES)))]
    shown = {cells[1].strip(): cells[4].strip() for cells in lines if len(cells) == 6}
    assert shown["steady"] == "76.17 ± 12.92 (+1.00 ± 0.25, better)" and shown["partial"].endswith(", noise) [n=2]")
    assert (shown["single"], shown["none"]) == ("60.00 (-20.50, can't tell) [n=1]", "-")
