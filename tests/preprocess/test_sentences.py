import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megabpdec.preprocess.pieces import bounded_pieces
from megabpdec.preprocess.sentences import split_sentences

PUNCTUATED = st.text(alphabet='aA .!"。।\n東', max_size=40)


@pytest.mark.parametrize(
    "marked",
    [
        'It rained.| "Did it?"| Yes!| (It did.)| 3 days.',
        'Dr. J. R. Smith of the U.S. Navy paid 3.5 pounds, e.g. at No. 5.| "Why?" he asked.',
        "¿Qué pasa?| ¡Nada!| Él lo sabe…| Да.| Нет.",
        "今天下雨。|他说：“好！”|真的吗？|是的",
        "「はい。」|そうです。",
        "यह किताब है।| वह घर है॥| क्या?| हाँ",
        "یہ کتاب ہے۔| کیا؟| ہاں",
        "A title|\nA line that is\nwrapped.|\n\nlower case follows. \n",
    ],
)
def test_sentences_end_at_the_bars(marked):
    assert split_sentences(marked.replace("|", "")) == marked.split("|")


@given(PUNCTUATED, st.integers(2, 9))
def test_no_text_is_lost(text, limit):
    assert "".join(split_sentences(text)) == text
    pieces = list(bounded_pieces(text, limit))
    assert "".join(pieces) == text
    assert max(map(len, pieces)) <= limit


def test_most_of_wikipedias_sentences_are_found(shared_data):
    with gzip.open(shared_data / "megatron/wiki200.jsonl.gz") as lines:
        articles = [json.loads(line) for line in lines]
    ours = {sentence.strip() for article in articles for sentence in split_sentences(article["text"])}
    theirs = {sentence.strip() for article in articles for sentence in article["sentences"]}
    assert len(ours & theirs) > 0.9 * max(len(ours), len(theirs))
