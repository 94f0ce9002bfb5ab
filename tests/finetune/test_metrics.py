"""Every metric against values worked out by hand, or against a library that the code doesn't use."""

import statistics
import warnings

import pytest
from hypothesis import given
from hypothesis import strategies as st
from seqeval import metrics as seqeval
from sklearn.metrics import matthews_corrcoef

from megabpdec.finetune.settings import DataSettings, FinetuneSettings, load_settings
from megabpdec.finetune.tasks import TASKS
from megabpdec.finetune.tasks.classification import ClassificationHead, MultiLabelHead, RegressionHead
from megabpdec.finetune.tasks.ner import NERHead
from megabpdec.finetune.tasks.qa import SpanPrediction, Squad2Head, answer_scores, is_unspaced
from megabpdec.finetune.tasks.squad import Answer

pytestmark = pytest.mark.filterwarnings("error")  # an undefined metric is 0, with no warning


def two_columns(values, **sizes):
    return st.lists(st.tuples(values, values), **{"min_size": 2} | sizes).map(
        lambda rows: [*map(list, zip(*rows, strict=True))]
    )


def times_100(**scores):
    return pytest.approx({name: 100 * value for name, value in scores.items()}, abs=1e-9)


@pytest.mark.parametrize(
    ("classes", "labels", "predictions", "accuracy", "f1", "macro_f1", "matthews"),
    [
        # 2 true positives, 2 false negatives, 1 false positive and 3 true negatives.
        ("01", "11110000", "11001000", 5 / 8, 4 / 7, (4 / 7 + 6 / 9) / 2, (2 * 3 - 1 * 2) / (3 * 4 * 4 * 5) ** 0.5),
        ("10", "1100", "0011", 0, 0, 0, -1),
        ("01", "1100", "1111", 1 / 2, 4 / 6, (4 / 6 + 0) / 2, 0),
        ("01", "000", "000", 1, 0, 1, 0),
        ("01", "1", "0", 0, 0, 0, 0),
        # The F1s of a, b and c are 4/6, 2/4 and 0. Nothing is d, so d is left out of their mean.
        ("abcd", "aaabbc", "aabbca", 3 / 6, None, (4 / 6 + 2 / 4 + 0) / 3, (6 * 3 - 14) / (36 - 14)),
    ],
)
def test_classification(classes, labels, predictions, accuracy, f1, macro_f1, matthews):
    scores = ClassificationHead(list(classes), FinetuneSettings()).scores(list(labels), list(predictions))
    assert scores == times_100(
        accuracy=accuracy, f1=macro_f1 if f1 is None else f1, macro_f1=macro_f1, matthews=matthews
    )


@given(two_columns(st.sampled_from("abcd")))
def test_matthews_agrees_with_scikit_learn(both):
    found = ClassificationHead(list("abcd"), FinetuneSettings()).scores(*both)["matthews"]
    with warnings.catch_warnings(action="ignore"):
        expected = matthews_corrcoef(*both)
    assert found == pytest.approx(100 * expected, abs=1e-9)


def test_a_class_for_each_example_gives_no_warning():
    classes = [str(number) for number in range(30)]
    assert ClassificationHead(classes, FinetuneSettings()).scores(classes, classes)["macro_f1"] == 100


@pytest.mark.parametrize(
    ("labels", "predictions", "expected"),
    [
        # 3 of 4 predicted labels are right, of 5 true ones. The F1s of a, b and c are 4/4, 2/3 and 0, and d is unused.
        (["ab", "ab", "c", ""], ["ab", "a", "", "c"], (3 / 4, 3 / 5, 6 / 9, (1 + 2 / 3 + 0) / 3, 1 / 4)),
        (["a", ""], ["", ""], (0, 0, 0, 0, 1 / 2)),
        (["", ""], ["", ""], (0, 0, 0, 0, 1)),
        (["b"], ["b"], (1, 1, 1, 1, 1)),
    ],
)
def test_multi_label(labels, predictions, expected):
    scores = MultiLabelHead(list("abcd"), FinetuneSettings()).scores([*map(set, labels)], [*map(set, predictions)])
    names = ["precision", "recall", "f1", "macro_f1", "accuracy"]
    assert scores == times_100(**dict(zip(names, expected, strict=True)))


@given(two_columns(st.integers(0, 10).map(lambda tenths: tenths / 2), min_size=1))
def test_correlations_agree_with_pythons_on_ties_too_and_are_0_for_a_constant(both):
    def correlation(xs, ys):
        return statistics.correlation(xs, ys) if min(len(set(xs)), len(set(ys))) > 1 else 0

    ranks = [[sum(other < value for other in each) + each.count(value) / 2 for value in each] for each in both]
    expected = times_100(pearson=correlation(*both), spearman=correlation(*ranks))
    assert RegressionHead([], FinetuneSettings()).scores(*both) == expected


@pytest.mark.filterwarnings("ignore:.*seems not to be NE tag")
@pytest.mark.parametrize("tags", ["O B-a I-a E-a S-a B-b-c I-b-c", "O B-a I-a M-a L-a U-a U-b", "O B I E S"])
@given(st.data())
def test_entities_agree_with_seqeval_on_ill_formed_tags_too(tags, data):
    sentences = data.draw(st.lists(two_columns(st.sampled_from(tags.split())), min_size=1, max_size=4))
    both = [list(column) for column in zip(*sentences, strict=True)]
    iobes = [[[tag.translate(str.maketrans("MLU", "IES")) for tag in tags] for tags in column] for column in both]
    expected = {
        name: getattr(seqeval, f"{name}_score")(*iobes, zero_division=0) for name in ("f1", "precision", "recall")
    }
    assert NERHead([], FinetuneSettings()).scores(*both) == times_100(**expected)


@given(st.lists(two_columns(st.sampled_from(["O", "B-a", "I-a", "B-b", "I-b"])), min_size=1, max_size=4))
def test_scores_by_type_agree_with_seqevals_report(sentences):
    labels, predictions = ([*column, ["B-a", "B-b"]] for column in zip(*sentences, strict=True))
    head, report = NERHead(["O", "B-a", "B-b"], FinetuneSettings()), seqeval.classification_report
    found, expected = head.scores(labels, predictions), report(labels, predictions, output_dict=True)
    for kind in "ab":
        ours = [found[f"{metric}/{kind}"] / 100 for metric in ("f1", "precision", "recall")]
        assert ours == pytest.approx([expected[kind][metric] for metric in ("f1-score", "precision", "recall")])
        assert head.counts(labels)[f"entities/{kind}"] == expected[kind]["support"]


@pytest.mark.parametrize(
    ("labels", "predicted", "exact_match", "f1"),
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
def test_answers_are_scored_by_squads_rules(labels, predicted, exact_match, f1):
    assert answer_scores(labels, predicted) == pytest.approx((exact_match, f1))


@pytest.mark.parametrize(
    ("label", "predicted", "exact_match", "f1"),
    [
        ("青石河北", "青石河北岸", 0, 800 / 9),
        ("《红楼梦》", "红楼梦。", 100, 100),
        ("1998年 5月", "1998 年", 0, 400 / 6),  # a number or a Latin word counts once
        ("维生素A", "维生素", 0, 600 / 7),  # and is never an article
        ("東京タワー", "タワー", 0, 75),
        ("กรุงเทพ", "กรุงเทพมหานคร", 0, 70),
        ("ភ្នំ\u200bពេញ។", "ភ្នំពេញ", 100, 100),
        ("ວຽງຈັນ", "ວຽງ", 0, 600 / 9),
        ("ရန်ကုန်", "ရန်", 0, 60),
    ],
)
def test_unspaced_answers_are_scored_by_character(label, predicted, exact_match, f1):
    assert is_unspaced(label + predicted)
    assert answer_scores([label], predicted, by_character=True) == pytest.approx((exact_match, f1))


@pytest.mark.parametrize(
    ("passage", "expected"),
    [
        ("iPhone 4 是 Apple 在 2010 年发布的手机。", True),
        ("The Yuan dynasty (Chinese: 元朝) was an empire.", False),
        ("서울은 대한민국의 수도이다.", False),
        ("", False),
    ],
)
def test_a_passage_is_unspaced_if_most_of_it_is(passage, expected):
    assert is_unspaced(passage) == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dev-v1.1", "dev-v2.0"])
def test_all_of_english_squad_is_scored_by_words_though_it_quotes_chinese(shared_data, name):
    examples = list(TASKS["squad2"].read(shared_data / f"squad/{name}.json.gz", DataSettings(), True))
    assert any(answer.text == "元朝" for example in examples for answer in example.label)
    assert not any(is_unspaced(example.texts[1]) for example in examples)


@given(st.lists(st.tuples(st.sampled_from(["", "x", "x y"]), st.sampled_from("xyz"), st.integers(-3, 3)), min_size=1))
def test_the_best_null_threshold_gives_the_best_f1_and_none_gives_more(questions):
    labels = [[Answer(label, 0)] if label else [] for label, _, _ in questions]
    found = [SpanPrediction(text, odds) for _, text, odds in questions]

    def scores_at(threshold):
        return Squad2Head([], load_settings([f"answer.null_threshold={threshold}"], {})).scores(labels, found)

    best = scores_at(0)
    assert scores_at(best["best_null_threshold"])["f1"] == pytest.approx(best["best_f1"])
    assert max(scores_at(threshold)["f1"] for threshold in range(-4, 4)) == pytest.approx(best["best_f1"])
