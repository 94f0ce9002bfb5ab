import gzip
import json
import random
from collections import Counter

import numpy as np
import pytest
import tokenizers
from tokenizers import AddedToken, normalizers

from megabpdec.data.tokenizer import Tokenizer, load_tokenizer
from megabpdec.preprocess import encode
from megabpdec.preprocess.encode import Text, WordCache

FRAGMENTS = [*"    \n\t\r.'\x01\u00a0\u200b\ufeff\u0301\u037a´▁Σ東。1_ि", "the", "'s", "is", "<mask>", "x" * 120]


def awkward_texts():
    draws = random.Random(0)
    return ["".join(draws.choices(FRAGMENTS, k=draws.randrange(12))) for _ in range(3000)]


def assert_same_ids(cache, texts):
    for start in range(0, len(texts), 100):
        batch = texts[start : start + 100]
        for continued in (False, True):
            encoded = cache.encode([Text(text, continued) for text in batch], Counter())
            assert [np.frombuffer(ids, np.int32).tolist() for ids in encoded] == cache.tokenizer.encode(
                batch, continued
            )


def test_ids_are_the_tokenizers_and_memory_is_bounded(each_tokenizer, passages, monkeypatch):
    monkeypatch.setattr(encode, "MAX_CACHED_WORDS", 500)
    cache = WordCache(each_tokenizer)
    assert cache.is_enabled
    assert_same_ids(cache, passages + awkward_texts())
    assert len(cache.ids_by_word) < 1000


@pytest.mark.parametrize(
    "change",
    [
        lambda backend: backend.add_tokens(["the class"]),
        lambda backend: backend.add_tokens([AddedToken("class", rstrip=True)]),
        lambda backend: backend.add_special_tokens([AddedToken("class", rstrip=True)]),
        lambda backend: backend.add_special_tokens(["of a"]),
        lambda backend: setattr(backend, "normalizer", normalizers.Prepend(" ")),
        lambda backend: setattr(backend, "normalizer", normalizers.Strip()),
        lambda backend: setattr(backend, "normalizer", normalizers.Replace(" @-@ ", "-")),
        lambda backend: setattr(backend, "normalizer", normalizers.Replace(tokenizers.Regex(" (?=[,;])"), "")),
    ],
)
def test_tokenizers_that_look_across_words_get_whole_texts(change, bpe):
    backend = tokenizers.Tokenizer.from_str(bpe.backend.to_str())
    change(backend)
    assert_same_ids(WordCache(Tokenizer("changed", backend, bpe.roles)), ["it is the class of a thing , a co @-@ op"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["google-bert/bert-base-uncased", "FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"]
)
def test_released_tokenizers(name, shared_data):
    with gzip.open(shared_data / "megatron/wiki200.jsonl.gz") as lines:
        texts = [json.loads(line)["text"] for line in lines]
    cache = WordCache(load_tokenizer(name))
    assert cache.is_enabled
    assert_same_ids(cache, texts + awkward_texts())
