import gzip
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megabpdec.data.indexed_dataset import open_dataset
from megabpdec.preprocess.sentences import bounded_pieces, split_sentences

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
        "He bought 5 lbs. of tea, 3 oz. of salt, etc. and left.",
        "iPhones sold well.| It weighs 5 oz. in all.",
        'the mill stood.| was it whole?| "yes."| so do i.| they said no.| "why?" he asked... and left',
        "mr. j. smith of the u.s. navy paid 3.5 pounds, e.g. at noon.| he left.",
        "the mill stood .| I saw <UNK> there .| was it whole ?| yes",
        "the mill stood by the river|\nnobody had used it for years|\nwas the wheel whole?|\nask mr. smith",
        "a title|\na line of some length that has to be wrapped\nbefore its end.|\n\nlast|\n\nof all.",
        "I went to the mill|\nnobody was there",
        "мельница стояла.| кто там?| никого.",
        "ეს წიგნია.| ის სახლია.",
        "Πού είσαι;| Εδώ.| Ναι",
        "Սա գիրք է։| Դա տուն է։",
        "قال د. أحمد ذلك.| هل أنت هنا؟| نعم",
        "डॉ. शर्मा आए थे।| वह घर है.| हाँ",
        "किसान सुबह खेतों में काम करते हैं और बच्चे\nविद्यालय जाते हैं।|\nनदी के किनारे मंदिर है।",
        "किसान सुबह खेतों में काम करते हैं|\nबच्चे विद्यालय जाते हैं",
        "真的吗?|是的!|好．|价格是３．５元",
        "「はい。」と言った。|そうです。",
        "비가 온다.| 정말?| 네",
        "วันนี้ฝนตกหนักมาก| ฉันจึงไม่ได้ไปโรงเรียน| พรุ่งนี้จะไปซื้อ ส้ม กล้วย",
        "བོད་སྐད་ཡིན། །|དེ་རིང་ཆར་པ་བབས།| ཡིན།",
    ],
)
def test_sentences_end_at_the_bars(marked):
    assert split_sentences(marked.replace("|", "")) == marked.split("|")


def test_a_bar_is_a_danda_only_after_indic_letters():
    assert split_sentences("वह घर है | हाँ a | b") == ["वह घर है |", " हाँ a | b"]


def test_the_option_says_when_it_did_nothing(preprocess):
    Path("in.txt").write_text("the mill stood by the river\nnobody had used it\n\n" * 50)
    assert "--documents block" in preprocess("in.txt", "--split-sentences")["notes"]
    assert open_dataset("out").metadata["split_sentences"]
    summary = preprocess("in.txt", "--split-sentences", "--documents", "block", output="blocks")
    assert (summary["documents"], summary["sequences"], summary["notes"]) == (50, 100, "")
    Path("in.txt").write_text("the mill stood by the river\n" * 99 + "It fell. Why?")
    assert "almost no sentence boundaries" in preprocess("in.txt", "--split-sentences", output="few")["notes"]
    Path("in.jsonl").write_text(json.dumps({"text": ["One. Two.", " Three."]}))
    assert "--split-sentences did nothing" in preprocess("in.jsonl", "--split-sentences", output="lists")["notes"]


@given(PUNCTUATED, st.integers(2, 9))
def test_no_text_is_lost(text, limit):
    assert "".join(split_sentences(text)) == text
    pieces = list(bounded_pieces(text, limit))
    assert "".join(pieces) == text
    assert max(map(len, pieces)) <= limit


@pytest.mark.parametrize("case", [str, str.lower])
def test_most_of_wikipedias_sentences_are_found(case, shared_data):
    with gzip.open(shared_data / "megatron/wiki200.jsonl.gz") as lines:
        articles = [json.loads(line) for line in lines]
    ours = {sentence.strip() for article in articles for sentence in split_sentences(case(article["text"]))}
    theirs = {case(sentence).strip() for article in articles for sentence in article["sentences"]}
    assert len(ours & theirs) > 0.9 * max(len(ours), len(theirs))


@pytest.mark.parametrize(
    "sentences",
    [
        ["We grew E. coli, S. aureus and B. subtilis.", " They died."],
        ["Strains of E. coli, S. aureus and B. subtilis grew"],
        ["mRNA of E. coli rose.", " p53 fell."],
        ["Цена 5 тыс. руб. за шт. без налога."],
        ["ደህና ነኝ፡፡", " ሰላም ነው::", " አዎ"],
    ],
)
def test_unlisted_abbreviations_and_typed_stops(sentences):
    assert split_sentences("".join(sentences)) == sentences
