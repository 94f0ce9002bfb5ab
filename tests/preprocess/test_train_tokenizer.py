import gzip
import json
import random
import unicodedata
from pathlib import Path

import pytest
import sentencepiece

from megabpdec.data.indexed_dataset import open_dataset
from megabpdec.data.tokenizer import load_tokenizer
from megabpdec.errors import UserError
from megabpdec.preprocess import ReadOptions
from megabpdec.preprocess.subset import draw_subset
from megabpdec.preprocess.tokenizer_training import TokenizerSpec, train_tokenizer
from tests.datasets import ids_of

KINDS = ["wordpiece", "bpe", "sentencepiece"]
MIXED = "Café naïve Ångström, 東京は大きい。  Привет\nмир! The class ☃ "


def test_size_is_exact_and_sentinels_count_down_from_the_end(each_tokenizer):
    assert sorted(each_tokenizer.backend.get_vocab().values()) == list(range(800))
    assert [each_tokenizer.backend.token_to_id(f"<extra_id_{k}>") for k in range(4)] == [799, 798, 797, 796]
    assert each_tokenizer.special_ids == {0, 1, 2, 3, 4, 796, 797, 798, 799}
    assert [each_tokenizer.backend.id_to_token(i) for i in range(5)] in (
        ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"],
        ["<s>", "<pad>", "</s>", "<unk>", "<mask>"],
    )


def test_auto_tokenizer_gives_the_same_ids_and_adds_special_tokens(each_tokenizer, preprocess):
    from transformers import AutoTokenizer

    Path("in.jsonl").write_text(json.dumps({"text": [MIXED, "the class"]}))
    preprocess("in.jsonl", tokenizer=each_tokenizer.name)
    first, second = (ids_of(open_dataset("out"), i).tolist() for i in range(2))
    hf = AutoTokenizer.from_pretrained(each_tokenizer.name)
    cls, sep, mask = hf.cls_token_id, hf.sep_token_id, hf.mask_token_id
    assert hf(MIXED).input_ids == [cls, *first, sep]
    assert hf(MIXED, "the class").input_ids == [cls, *first, sep, *second, sep]
    assert hf.decode(second) == "the class"

    # The mask takes the place of exactly one word's token: no stray space before or after it.
    start, _, stop = hf("the class.", add_special_tokens=False).input_ids
    assert hf(f"the {hf.mask_token}.").input_ids == [cls, start, mask, stop, sep]


def test_special_tokens_written_in_text_stay_text(each_tokenizer):
    written = [*each_tokenizer.roles.values(), "<extra_id_0>"]
    texts = [*written, *(f"a{token}b {token}." for token in written)]
    found = {token for ids in each_tokenizer.encode(texts) for token in ids}
    assert found & each_tokenizer.special_ids <= {each_tokenizer.id_of("unk_token")}


def test_case_and_accents_are_kept_however_they_are_composed(each_tokenizer):
    text = "Café Ångström"
    composed, decomposed = each_tokenizer.encode([text, unicodedata.normalize("NFD", text)])
    assert composed == decomposed
    assert each_tokenizer.backend.decode(composed) == text


@pytest.mark.parametrize("kind", KINDS)
def test_lowercasing_and_stripping_accents_spare_the_marks_of_other_scripts(kind, passages):
    tokenizer = train_tokenizer(passages[-100:], TokenizerSpec(kind, 500, lowercase=True, strip_accents=True), kind)
    [ids] = tokenizer.encode(["Café किताब"])
    assert tokenizer.backend.decode(ids) == "cafe किताब"


@pytest.mark.parametrize("kind", KINDS)
def test_training_again_gives_the_same_tokenizer(kind, passages, tokenizer_folders):
    again = train_tokenizer(passages, TokenizerSpec(kind, 800, sentinels=4), kind)
    assert again.fingerprint == load_tokenizer(str(tokenizer_folders / kind)).fingerprint


def test_sentencepiece_normalizes_english_as_the_library_does(passages, tokenizer_folders):
    theirs = sentencepiece.SentencePieceNormalizer(rule_name="nmt_nfkc", remove_extra_whitespaces=True)
    ours = load_tokenizer(str(tokenizer_folders / "sentencepiece")).backend.normalizer
    for text in [*passages, MIXED, "  ﬁne\u00a0１２ x²\x01\x7f", "\u200bthe\ufeff\u200cend\r\n\u2028▁."]:
        assert ours.normalize_str(text).strip(" ") == theirs.normalize(text).replace("▁", " ").strip(" ")


@pytest.mark.slow
def test_rare_characters_do_not_crowd_out_english_words(shared_data):
    with gzip.open(shared_data / "corpus/wikipedia-valid.jsonl.gz") as lines:
        texts = [json.loads(line)["text"] for line in lines]
    tokenizer = train_tokenizer(texts, TokenizerSpec("wordpiece", 4096), "wiki")
    assert sum(len(token.removeprefix("##")) == 1 for token in tokenizer.backend.get_vocab()) < 410
    assert tokenizer.id_of("unk_token") not in tokenizer.encode(["Quiz: Zürich's café (50%)?"])[0]


@pytest.mark.parametrize("kind", ["wordpiece", "sentencepiece"])
def test_chinese_keeps_its_characters(kind):
    characters = [chr(0x4E00 + i) for i in range(3000)]
    draws = random.Random(0)
    texts = ["".join(draws.choices(characters, k=50)) for _ in range(1000)]
    tokenizer = train_tokenizer(texts, TokenizerSpec(kind, 4096), kind)
    assert len(set(characters) & set(tokenizer.backend.get_vocab())) > 2990
    with pytest.raises(UserError, match=r"--vocab-size 2000 is too small.*Use at least (299|300)\d"):
        train_tokenizer(texts, TokenizerSpec(kind, 2000), kind)


@pytest.mark.parametrize("kind", KINDS)
def test_command_reports_a_short_vocabulary_and_never_overwrites(kind, run):
    Path("a.txt").write_text("one two three\n" * 5)
    Path("b.txt").write_text("four five\n")
    command = ["tokenizer", "*.txt", "--kind", kind, "--vocab-size", 1000, "--sentinels", 2, "--output", "tok"]
    summary = run(*command)
    tokenizer = load_tokenizer("tok")
    assert f"only {tokenizer.vocab_size} of the 1,000" in summary["notes"]
    assert tokenizer.backend.token_to_id("<extra_id_0>") == tokenizer.vocab_size - 1
    assert list(summary["sources"]) == ["a.txt", "b.txt"]
    assert summary["sources"]["b.txt"]["tokens_per_word"] == len(tokenizer.encode(["four five"])[0]) / 2
    with pytest.raises(UserError, match="tok already exists"):
        run(*command)


def test_subset_is_bounded_seeded_and_even(tmp_path):
    (tmp_path / "a.txt").write_text("".join(f"{i:099}\n" for i in range(10_000)))
    subsets = (draw_subset([str(tmp_path)], ReadOptions(), 0.099, seed) for seed in (0, 0, 1))
    first, again, other = (subset.whole.passages() for subset in subsets)
    assert len(first) == 1000
    assert first == again
    assert len(set(first) & set(other)) < 200
    assert 440 < sum(int(line) < 5000 for line in first) < 560
