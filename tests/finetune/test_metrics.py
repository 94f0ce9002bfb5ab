import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from seqeval import metrics as seqeval
from sklearn import metrics as sklearn

from megabpdec.finetune.settings import Settings, load_settings
from megabpdec.finetune.tasks.base import answer_scores
from megabpdec.finetune.tasks.classification import Classes, LabelSets, Numbers
from megabpdec.finetune.tasks.ner import Entities
from megabpdec.finetune.tasks.qa import Answer, AnswersOrNone, Found

pytestmark = pytest.mark.filterwarnings("ignore")  # the libraries warn wherever a score is undefined


def two_columns(values, **sizes):
    return st.lists(st.tuples(values, values), **{"min_size": 2} | sizes).map(
        lambda rows: [*map(list, zip(*rows, strict=True))]
    )


def times_100(**scores):
    return pytest.approx({name: 100 * np.nan_to_num(value) for name, value in scores.items()}, abs=1e-9)


@pytest.mark.parametrize("labels", ["01", "abcd"])
@given(data=st.data())
def test_classes_agree_with_scikit_learn(labels, data):
    both = data.draw(two_columns(st.sampled_from(labels)))
    macro = sklearn.f1_score(*both, average="macro")
    assert Classes(list(labels), Settings()).scores(*both) == times_100(
        accuracy=sklearn.accuracy_score(*both),
        f1=sklearn.f1_score(*both, pos_label="1") if labels == "01" else macro,
        macro_f1=macro,
        matthews=sklearn.matthews_corrcoef(*both),
    )


@given(two_columns(st.sets(st.sampled_from("abc"))))
def test_label_sets_agree_with_scikit_learn(both):
    both[0][0] = set("abc")
    marked = [[[label in labels for label in "abc"] for labels in column] for column in both]
    precision, recall, f1, _ = sklearn.precision_recall_fscore_support(*marked, average="micro")
    assert LabelSets(list("abc"), Settings()).scores(*both) == times_100(
        precision=precision,
        recall=recall,
        f1=f1,
        macro_f1=sklearn.f1_score(*marked, average="macro"),
        accuracy=sklearn.accuracy_score(*marked),
    )


@given(two_columns(st.integers(0, 10).map(lambda tenths: tenths / 2)))
def test_correlations_agree_with_scipy_on_ties_too(both):
    expected = times_100(pearson=stats.pearsonr(*both)[0], spearman=stats.spearmanr(*both)[0])
    assert Numbers([], Settings()).scores(*both) == expected


@given(st.lists(two_columns(st.sampled_from(["O", "B-a", "I-a", "E-a", "S-a", "B-b-c", "I-b-c"])), min_size=1))
def test_entities_agree_with_seqeval_on_ill_formed_tags_too(sentences):
    both = [list(column) for column in zip(*sentences, strict=True)]
    assert Entities([], Settings()).scores(*both) == times_100(
        f1=seqeval.f1_score(*both), precision=seqeval.precision_score(*both), recall=seqeval.recall_score(*both)
    )


@pytest.mark.parametrize(
    ("golds", "predicted", "exact_match", "f1"),
    [
        (["The  Cat."], "a cat", 100, 100),
        (["the-end"], "end", 0, 0),  # punctuation goes before articles do
        (["it’s"], "its", 0, 0),  # and only ASCII's
        (["red red fox"], "red red red", 0, 200 / 3),
        (["dog", "big red fox"], "fox", 0, 50),
        (["cat", "the"], "", 0, 0),
        ([], "", 100, 100),
        ([], "the", 100, 100),
        ([], "cat", 0, 0),
    ],
)
def test_answers_are_scored_by_squads_rules(golds, predicted, exact_match, f1):
    assert answer_scores(golds, predicted) == pytest.approx((exact_match, f1))


@given(st.lists(st.tuples(st.sampled_from(["", "x", "x y"]), st.sampled_from("xyz"), st.integers(-3, 3)), min_size=1))
def test_the_best_null_threshold_gives_the_best_f1_and_none_gives_more(questions):
    golds = [[Answer(gold, 0)] if gold else [] for gold, _, _ in questions]
    found = [Found(text, odds) for _, text, odds in questions]

    def scores_at(threshold):
        return AnswersOrNone([], load_settings([f"answer.null_threshold={threshold}"], {})).scores(golds, found)

    best = scores_at(0)
    assert scores_at(best["best_null_threshold"])["f1"] == pytest.approx(best["best_f1"])
    assert max(scores_at(threshold)["f1"] for threshold in range(-4, 4)) == pytest.approx(best["best_f1"])
