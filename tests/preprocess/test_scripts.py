"""The tokenizers that we train serve every script."""

import json
import random
import unicodedata
from functools import cache
from pathlib import Path

import pytest
import tokenizers

from megabpdec.data.tokenizer import Tokenizer, load_tokenizer
from megabpdec.errors import UserError
from megabpdec.objectives.words import word_ends
from megabpdec.preprocess.coverage import LostTextMeter
from megabpdec.preprocess.tokenizer_training import TokenizerSpec, train_tokenizer
from tests.transformers4 import run_in_transformers4

KINDS = ["wordpiece", "bpe", "sentencepiece"]
each_kind = pytest.mark.parametrize("kind", KINDS)

SPACED = {
    "hindi": "किसान सुबह खेतों में काम करते हैं और बच्चे विद्यालय जाते",
    "tamil": "தமிழ் மொழி பேசும் மக்கள் பள்ளிக்கு செல்கிறார்கள்",
    "persian": "می\u200cخواهم کتاب\u200cها را نمی\u200cدانم خانه\u200cای",
    "sinhala": "ශ්\u200dරී ලංකාව ප්\u200dරශ්නය විද්\u200dයාව",
    "malayalam": "അവന്\u200d പാല്\u200d മലയാളം വീട്",
    "arabic": "كَتَبَ الوَلَدُ دَرْسَهُ فِي البَيْتِ",
    "yoruba": unicodedata.normalize("NFC", "ọ̀rọ̀ ẹ̀kọ́ ilé ọmọ́"),
}
UNSPACED = {
    "thai": "วันนี้ ฝนตก น้ำ ทำงาน โรงเรียน ไม่ได้",
    "lao": "ມື້ນີ້ ຝົນຕົກ ນ້ຳ ໂຮງຮຽນ",
    "khmer": "ខ្ញុំ ស្រឡាញ់ ភាសា ខ្មែរ",
    "burmese": "မြန်မာ ဘာသာ ကျောင်း သွား",
    "tibetan": "བོད་ སྐད་ སློབ་ གྲྭ་",
    "japanese": "わたしは がっこうへ いきます コンピューター 東京",
    "chinese": "我们 今天 在 北京 学习",
    "protein": " ".join("ACDEFGHIKLMNPQRSTVWY"),
    "dna": "A C G T",
    "private use": "\ue000 \ue001\ue002 \U000f0000",
}


def lines_of(words, separator=" ", length=12, count=60):
    draws = random.Random(0)
    return [separator.join(draws.choices(words.split(" "), k=length)) for _ in range(count)]


@cache
def trained(kind, text, **options):
    return train_tokenizer(lines_of(text), TokenizerSpec(kind, 600, **options), kind)


@cache
def trained_on_unspaced(kind):
    passages = [line for words in UNSPACED.values() for line in lines_of(words, "", length=150, count=4)]
    return train_tokenizer(passages, TokenizerSpec(kind, 600), kind), passages


def normalized(tokenizer, text):
    return tokenizer.backend.normalizer.normalize_str(text)


@each_kind
@pytest.mark.parametrize("language", SPACED)
def test_a_word_with_marks_or_joiners_is_one_token(kind, language):
    text = SPACED[language]
    tokenizer = trained(kind, text)
    [ids] = tokenizer.encode([text])
    assert len(ids) == len(text.split(" "))
    assert tokenizer.backend.decode(ids) == text


@each_kind
def test_whole_word_masking_keeps_marks_and_joiners_in_their_word(kind):
    tokenizer = trained(kind, SPACED["persian"] + " " + SPACED["hindi"])
    heads, tails = word_ends(tokenizer)
    [ids] = tokenizer.encode(["خانه\u200cها\u200cمی खेमें کتاب\u200cای"])
    words, tail = 0, 0
    for token in ids:
        words += not heads[token] & tail
        tail = tails[token] or tail
    assert words == 3 < len(ids)


def test_whole_word_masking_of_other_byte_level_tokenizers_breaks_at_a_joiner():
    """As it did when their runs began."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "âĢĮ": 1}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(use_regex=False)
    heads, tails = word_ends(Tokenizer("theirs", backend, {}))
    assert heads[0] & tails[0] and not heads[1] & tails[0]


def test_a_zero_width_space_between_words_costs_no_token():
    words = UNSPACED["khmer"]
    tokenizer = train_tokenizer(lines_of(words, "\u200b"), TokenizerSpec("bpe", 600), "bpe")
    [ids] = tokenizer.encode([words.replace(" ", "\u200b")])
    assert len(ids) == 4


@each_kind
def test_long_words_and_unspaced_text_are_kept_whole(kind):
    tokenizer, passages = trained_on_unspaced(kind)
    assert LostTextMeter(tokenizer.backend).measure(passages).lost == 0
    for passage, ids in zip(passages, tokenizer.encode(passages), strict=True):
        assert tokenizer.backend.decode(ids).replace(" ", "") == passage


@each_kind
def test_a_rare_character_costs_only_itself(kind):
    tokenizer, _ = trained_on_unspaced(kind)
    lost = LostTextMeter(tokenizer.backend).measure(["ACGT" * 20 + "ж" + "ACGT" * 5000]).lost
    assert lost == (0 if kind == "bpe" else 1)


def test_an_alphabet_may_hold_any_character_that_a_pattern_treats_specially():
    text = "a-z [x] ^y\\ a&&b $|~ {1}"
    tokenizer = trained("wordpiece", text)
    assert LostTextMeter(tokenizer.backend).measure([text, "xmz"]).lost == 1


@each_kind
def test_turkish_is_lowercased_by_its_own_rules(kind, run):
    Path("tr.txt").write_text("İstanbul istanbul IŞIK ışık\n" * 20, encoding="utf-8")
    summary = run("tokenizer", "tr.txt", "--kind", kind, "--vocab-size", 300, "--lowercase", "--output", "tok")
    assert "looks Turkish" in summary["notes"] and summary["sources"]["tr.txt"]["lost_rate"] == 0
    upper = "İstanbul IŞIK ÎMA"
    tokenizer = load_tokenizer("tok")
    assert (
        normalized(tokenizer, upper)
        == normalized(tokenizer, unicodedata.normalize("NFD", upper))
        == "istanbul ışık îma"
    )


def test_casing_of_mixed_text_is_the_users_choice(run):
    Path("in.txt").write_text("It is in this big city, I think\n" * 20 + "IŞIK ışık İzmir\n", encoding="utf-8")
    command = ["tokenizer", "in.txt", "--kind", "wordpiece", "--vocab-size", 60]
    assert "Part of the text looks Turkish" in run(*command, "--lowercase", "--output", "auto")["notes"]
    assert normalized(load_tokenizer("auto"), "It İzmir") == "it izmir"
    assert "Turkish" not in run(*command, "--lowercase", "--casing", "turkish", "--output", "turkish")["notes"]
    assert normalized(load_tokenizer("turkish"), "It İzmir") == "ıt izmir"
    with pytest.raises(UserError, match="Add --lowercase"):
        run(*command, "--casing", "turkish", "--output", "cased")


@each_kind
def test_greek_capitals_lowercase_as_in_python(kind):
    text = "ΟΔΟΣ ΣΟΦΟΣ, ΚΟΣΜΟΣ Σ"
    tokenizer = trained(kind, text, lowercase=True)
    assert normalized(tokenizer, text) == text.lower()
    assert LostTextMeter(tokenizer.backend).measure([text]).lost == 0


@each_kind
def test_stripping_accents_keeps_letters_and_symbols(kind):
    text = "Việt ἄλφα мой ёж їжа ѓ за\u0301мок a≠b น้ำ がぎ"
    assert normalized(trained(kind, text, strip_accents=True), text).split() == [
        *("Viet", "αλφα", "мой", "ёж", "їжа", "ѓ", "замок", "a≠b", "น้ำ", "がぎ")
    ]


@pytest.mark.parametrize(
    ("text", "options", "warning"),
    [
        (SPACED["hindi"], ["--lowercase"], "--lowercase changes nothing"),
        ("мой किताब plain", ["--strip-accents"], "--strip-accents changes nothing"),
        ("tiếng Việt có dấu", ["--strip-accents"], "--strip-accents changes 29% of the letters"),
        ("plain", ["--seed", 1], "--seed chooses nothing"),
    ],
)
def test_options_that_do_nothing_or_do_harm_say_so(text, options, warning, run):
    Path("in.txt").write_text(text, encoding="utf-8")
    assert (
        warning in run("tokenizer", "in.txt", "--kind", "bpe", "--vocab-size", 300, "--output", "t", *options)["notes"]
    )


@pytest.mark.slow
def test_transformers_4_and_5_give_the_same_ids(tmp_path):
    from transformers import AutoTokenizer

    texts = [*SPACED.values(), "İstanbul IŞIK ışık ΟΔΟΣ мой café", "ACGT" * 99, UNSPACED["thai"].replace(" ", "") * 9]
    unseen = [*texts, "café☃s 東京\u200c"]
    expected = []
    for kind in KINDS:
        tokenizer = train_tokenizer(texts * 5, TokenizerSpec(kind, 700, 0, True, True, "turkish"), kind)
        tokenizer.save(tmp_path / kind)
        expected.append(tokenizer.encode(unseen))
        assert (
            AutoTokenizer.from_pretrained(tmp_path / kind)(unseen, add_special_tokens=False).input_ids == expected[-1]
        )
    script = (
        "import json, sys\n"
        "loaded = map(transformers.AutoTokenizer.from_pretrained, sys.argv[2:])\n"
        "print(json.dumps([each(json.loads(sys.argv[1]), add_special_tokens=False).input_ids for each in loaded]))"
    )
    assert (
        json.loads(run_in_transformers4(script, json.dumps(unseen), *(tmp_path / kind for kind in KINDS))) == expected
    )
