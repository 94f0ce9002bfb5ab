"""Whole words under each kind of tokenizer, against the `tokenizers` library's own word_ids."""

import random
from functools import cache
from pydoc_data.topics import topics

import numpy as np
import pytest
import tokenizers
from tokenizers import models

from megabpdec.data.tokenizer import Tokenizer, load_tokenizer
from megabpdec.data.tokenizer_formats import BERT_ROLES
from megabpdec.errors import UserError
from megabpdec.objectives.batch import NO_LABEL, Capacity
from megabpdec.preprocess.tokenizer_training import TokenizerSpec, train_tokenizer
from tests.jobs import rare, slow
from tests.objectives.samples import as_samples, flattened, objective

ENGLISH = " ".join(" ".join(topics.values()).split())[:60_000]
OTHERS = "Où êtes-vous né? Grüße aus Köln. Привет, как дела? It's 1,234.5 km, they'll say. " * 10
CHINESE = "".join(random.Random(0).choices("我们今天在北京学习中文这是一个很好的语言模型训练数据集", k=3000))
RELEASED = {
    "google-bert/bert-base-multilingual-cased": slow,
    "FacebookAI/roberta-base": slow,
    "FacebookAI/xlm-roberta-base": rare,
}

each_tokenizer = pytest.mark.parametrize(
    "kind", ["wordpiece", "bpe", "sentencepiece", *(marked(name) for name, marked in RELEASED.items())]
)


@cache
def tokenizer_of(kind):
    if kind in RELEASED:
        return load_tokenizer(kind)
    passages = [ENGLISH[start : start + 500] for start in range(0, len(ENGLISH), 500)]
    return train_tokenizer([*passages, OTHERS, CHINESE[:200]], TokenizerSpec(kind, 1000), kind)


def targets(tokenizer, ids, **settings):
    batch = objective(tokenizer=tokenizer, decoder={"layers": 0}, **settings)(as_samples(ids), Capacity())
    return (flattened(batch).labels != NO_LABEL).reshape(np.shape(ids))


def parted(tokenizer, ids):
    """Whether masking ever parts each token from the next. A break goes unseen with a chance of 2**-24."""
    return np.diff(targets(tokenizer, [ids] * 24, unit="word", rate=0.5)).any(0)


@each_tokenizer
@pytest.mark.parametrize("text", [ENGLISH[:20_000], OTHERS + "Kölner приветик"], ids=["english", "others"])
def test_words_are_the_tokenizers_own(kind, text):
    tokenizer = tokenizer_of(kind)
    encoding = tokenizer.backend.encode(text, add_special_tokens=False)
    words = np.array(encoding.word_ids)
    is_plain = ~np.isin(encoding.ids, list(tokenizer.special_ids)) & (np.bincount(words)[words] <= 32)
    judged = is_plain[1:] & is_plain[:-1]
    assert judged.mean() > 0.9 and (np.diff(words) == 0).any()
    wrong = np.flatnonzero(judged & (parted(tokenizer, encoding.ids) != (np.diff(words) > 0)))
    assert [encoding.tokens[place - 1 : place + 3] for place in wrong] == []


@each_tokenizer
def test_unspaced_chinese_parts_between_characters(kind):
    tokenizer = tokenizer_of(kind)
    encoding = tokenizer.backend.encode(CHINESE, add_special_tokens=False)
    starts, ends = np.array(encoding.offsets).T
    # Not the first, which may be a space that was put in; nor where an unknown token is, which is never masked.
    judged = 1 + np.flatnonzero(np.not_equal(encoding.ids[2:], tokenizer.id_of("unk_token")))
    assert len(judged) > 1000
    assert np.array_equal(parted(tokenizer, encoding.ids)[judged], starts[judged + 1] >= ends[judged])


@each_tokenizer
@pytest.mark.parametrize("text", [ENGLISH, CHINESE * 10], ids=["english", "chinese"])
def test_the_rate_holds_in_samples_that_start_anywhere(kind, text):
    tokenizer = tokenizer_of(kind)
    (ids,) = tokenizer.encode([text])
    samples = np.reshape(ids[: len(ids) // 126 * 126], (-1, 126))
    samples = np.pad(
        samples, ((0, 0), (1, 1)), constant_values=(tokenizer.id_of("cls_token"), tokenizer.id_of("sep_token"))
    )
    is_ordinary = ~np.isin(samples, list(tokenizer.special_ids))
    for unit in ("word", "ngram", "span"):
        assert targets(tokenizer, samples, unit=unit)[is_ordinary].mean() == pytest.approx(0.15, abs=0.004)
    assert np.array_equal(targets(tokenizer, samples, unit="word", rate=1), is_ordinary)


def with_pieces(model, pieces, **settings):
    vocabulary = {piece: index for index, piece in enumerate([*pieces, *BERT_ROLES.values()])}
    return Tokenizer("odd", tokenizers.Tokenizer(model(vocabulary, unk_token="[UNK]", **settings)), BERT_ROLES)


@pytest.mark.parametrize(
    ("tokenizer", "breaks"),
    [
        (with_pieces(models.BPE, ["a", "b</w>", "c</w>"], merges=[], end_of_word_suffix="</w>"), [0, 1, 1]),
        (with_pieces(models.WordPiece, ["a", "@@b", "##c"], continuing_subword_prefix="@@"), [0, 1, 1]),
        (with_pieces(models.WordLevel, ["a", "##b", "c"]), [1, 1, 1]),
        (with_pieces(models.BPE, ["\u2581a", "<0xC3>", "<0xA9>"], merges=[]), [0, 0, 1]),
        (with_pieces(models.BPE, ["<0xE4>", "<0xB8>", "<0xAD>", "\u2581"], merges=[]), [0, 0, 1]),
    ],
)
def test_rarer_ways_to_mark_words(tokenizer, breaks):
    assert parted(tokenizer, [0, 1, 2] * 20)[:3].tolist() == breaks


def test_pieces_that_show_no_words_are_refused():
    tokenizer = with_pieces(models.BPE, ["a", "b"], merges=[])
    assert targets(tokenizer, [[0, 1]], rate=1).all()
    with pytest.raises(UserError, match=r"odd don't show where words start. Set objective.unit=token"):
        targets(tokenizer, [[0, 1]], unit="word")
