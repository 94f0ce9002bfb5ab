"""`megabpdec tokenizer --extend`: which words it adds, and that it changes nothing else."""

import gzip
import json
from collections import Counter
from itertools import pairwise
from pydoc_data.topics import topics

import pytest
import regex
import sentencepiece
import tokenizers
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer, BertTokenizer

from megabpdec.data.added_tokens import extends
from megabpdec.data.indexed_dataset import open_dataset
from megabpdec.data.tokenizer import Tokenizer, load_tokenizer
from megabpdec.data.tokenizer_formats import BERT_ROLES
from megabpdec.errors import UserError
from megabpdec.objectives.words import word_ends
from megabpdec.preprocess import ReadOptions
from megabpdec.preprocess.encode import WordCache
from megabpdec.preprocess.tokenizer_extension import extend_tokenizer
from megabpdec.preprocess.tokenizer_training import TokenizerSpec, train_tokenizer
from tests.jobs import command
from tests.transformers4 import run_in_transformers4

# One is a prefix of another, and one a suffix.
WORDS = ["zygomorph", "zygomorphic", "morph", "Quokka", "brca1"]
TEXT = "".join(f"a {word} is {word}, the\n" * count for word, count in zip(WORDS, (9, 4, 20, 7, 5), strict=True))
SPECS = {
    "cased": TokenizerSpec("wordpiece", 400, sentinels=2),
    "uncased": TokenizerSpec("wordpiece", 400, lowercase=True, strip_accents=True),
    "bpe": TokenizerSpec("bpe", 500, sentinels=2),
    "unigram": TokenizerSpec("sentencepiece", 400, sentinels=2),
}
FRAGMENTS = [*WORDS, *WORDS, "quokka", "ZYGOMORPH", "zygo", "s", "al", "the", "'s", "2", " ", " ", " ", " "]
FRAGMENTS += [
    *"_-,.()\n\t\u00a0\u2122\u00b0\u00b2\u00e9\u0301\u200d\u6771\U0001f600\u2581\u203f",
    " \x03",
    "<extra_id_0>",
]
texts = st.lists(st.sampled_from(FRAGMENTS), max_size=10).map("".join)


def extend(model, text, add, folder):
    folder.mkdir(exist_ok=True)
    (folder / "text.txt").write_text(text)
    facts = extend_tokenizer([str(folder / "text.txt")], ReadOptions(), str(model), add, folder / "new", 100, 0)
    return load_tokenizer(str(folder / "new")), facts


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    """For each kind: a tokenizer, and the same with five words more."""
    passages = [*(" ".join(text.split()) for text in list(topics.values())[:30]), "Q z k Z Y G \u00b0 \u00b2 " * 50]
    made = {}
    for kind, spec in SPECS.items():
        folder = tmp_path_factory.mktemp(kind)
        train_tokenizer(passages, spec, kind).save(folder / "old")
        made[kind] = load_tokenizer(str(folder / "old")), extend(folder / "old", TEXT, 5, folder)[0]
    return made


def added_words(old, new):
    return [new.backend.decode([index]).strip() for index in range(old.vocab_size, new.vocab_size)]


def assert_only_whole_words_change(old, new, text):
    """Each new token covers one whole word, and all other tokens are the old ones, at their old offsets.

    Returns each such word, with the text after it.
    """
    before, after = (t.backend.encode(text, add_special_tokens=False) for t in (old, new))
    spans = [span for index, span in zip(after.ids, after.offsets, strict=True) if index >= old.vocab_size]
    spelt = dict(zip(range(old.vocab_size, new.vocab_size), added_words(old, new), strict=True))
    expanded = []
    for index, token in zip(after.ids, after.tokens, strict=True):
        space = "" if isinstance(old.backend.model, tokenizers.models.BPE) and token[0] != "\u0120" else " "
        expanded += old.encode([space + spelt[index]])[0] if index in spelt else [index]
    assert expanded == before.ids
    kept = {span for index, span in zip(after.ids, after.offsets, strict=True) if index < old.vocab_size}
    assert kept <= set(before.offsets) and {end for _, end in spans} <= {end for _, end in before.offsets}
    return [(text[start:end].strip(), text[end:]) for start, end in spans]


@pytest.mark.parametrize("kind", SPECS)
def test_it_appends_the_words_that_save_the_most_and_keeps_every_id(pairs, kind):
    old, new = pairs[kind]
    hf_old, hf_new = (AutoTokenizer.from_pretrained(tokenizer.name) for tokenizer in (old, new))
    assert len(hf_new) == len(hf_old) + 5 and hf_old.get_vocab().items() <= hf_new.get_vocab().items()
    assert hf_new.all_special_ids == hf_old.all_special_ids and extends(new, old) and not extends(old, new)

    counts = Counter(regex.findall(r" (\p{L}+)" if kind == "bpe" else r" (\w+)", TEXT))
    savings = {word: count * (len(hf_old.tokenize(f" {word}")) - 1) for word, count in counts.items()}
    best = sorted(savings, key=lambda word: -savings[word])[:5]
    assert added_words(old, new) == [word.lower() if kind == "uncased" else word for word in best]
    assert [len(hf_new.tokenize(f" {word}")) for word in best] == [1] * 5


@pytest.mark.parametrize("kind", SPECS)
@settings(max_examples=250)
@given(text=texts)
def test_no_other_word_changes_its_pieces(pairs, kind, text):
    old, new = pairs[kind]
    if kind in ("cased", "uncased"):  # the one exception, which the manual names
        symbol = r"[^\w\s\p{P}<>]"
        assume(
            not regex.search(rf"(?i){symbol}({'|'.join(WORDS)}){symbol}", old.backend.normalizer.normalize_str(text))
        )
    assert not any(regex.match("[A-Za-z]", after) for _, after in assert_only_whole_words_change(old, new, text))
    assert new.backend.decode(new.encode([text])[0]) == old.backend.decode(old.encode([text])[0])


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("cased", ["zygomorph", "zygomorph", "zygomorphic", "Quokka"]),
        ("uncased", ["ZYGOMORPH", "zygomorph", "zygomorph", "zygomorphic", "Quokka"]),
        ("bpe", ["zygomorph", "zygomorph", "zygomorphic", "Quokka"]),  # a digit ends a word, and a space starts one
        ("unigram", ["zygomorph", "zygomorphic", "Quokka"]),
    ],
)
def test_a_new_word_is_found_beside_punctuation_with_its_offsets(pairs, kind, expected):
    text = "ZYGOMORPH zygomorph, (zygomorph) _zygomorph_ zygomorphs zygomorph2 amorph zygomorphic. Quokka's"
    assert [word for word, _ in assert_only_whole_words_change(*pairs[kind], text)] == expected


@pytest.mark.parametrize("kind", SPECS)
def test_the_word_cache_and_whole_word_masking_know_the_new_words(pairs, kind, tmp_path):
    old, new = pairs[kind]
    text = "zygomorph is a zygomorph, zygomorphs _morph_ morph\u00b0 morph\nQuokka"
    (tmp_path / "text.jsonl").write_text(json.dumps({"text": text}))
    command("preprocess", tmp_path / "text.jsonl", "--tokenizer", new.name, "--output", tmp_path / "data").check()
    assert WordCache(new).is_enabled and open_dataset(tmp_path / "data", None).tokens.tolist() == new.encode([text])[0]
    (heads, tails), ids = word_ends(new), new.encode(["the zygomorph Quokka the"])[0]
    assert sum(index >= old.vocab_size for index in ids) == 2
    joined = [bool(tails[left] & heads[right]) for left, right in pairwise(ids)]
    assert 1 + joined.count(False) == 4


@pytest.mark.slow
def test_both_versions_of_transformers_give_our_ids_and_the_text_back(pairs):
    text = "a zygomorph, the zygomorphs is morph"
    expected = [[new.encode([text])[0], text] for _, new in pairs.values()]
    script = """if True:
        import json, sys, transformers
        results = []
        for folder in sys.argv[2:]:
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
            ids = tokenizer(sys.argv[1], add_special_tokens=False).input_ids
            assert ids == tokenizer.convert_tokens_to_ids(tokenizer.tokenize(sys.argv[1]))
            results.append([ids, tokenizer.decode(ids)])
        print(json.dumps(results))
    """
    for (_, new), (ids, _) in zip(pairs.values(), expected, strict=True):
        loaded = AutoTokenizer.from_pretrained(new.name)
        assert loaded.convert_tokens_to_ids(loaded.tokenize(text)) == ids and loaded.decode(ids) == text
    assert BertTokenizer.from_pretrained(pairs["cased"][1].name).encode(text)[1:-1] == expected[0][0]
    assert json.loads(run_in_transformers4(script, text, *(new.name for _, new in pairs.values()))) == expected


@pytest.mark.parametrize("kind", SPECS)
def test_it_is_repeatable_and_can_extend_its_own_result(pairs, kind, tmp_path):
    old, once = pairs[kind]
    again, _ = extend(old.name, "".join(reversed(TEXT.splitlines(keepends=True))), 5, tmp_path / "again")
    assert again.backend.to_str() == once.backend.to_str()
    twice, _ = extend(once.name, "a zygomorphs, zygomorph wombat\n" * 9, 2, tmp_path / "twice")
    assert sorted(added_words(once, twice)) == ["wombat", "zygomorphs"] and extends(twice, old)
    changed = assert_only_whole_words_change(old, twice, "a wombat, zygomorph, zygomorphs. wombats zygomorphal")
    assert [word for word, _ in changed] == ["wombat", "zygomorph", "zygomorphs"]


@pytest.mark.parametrize("kind", ["cased", "unigram"])
def test_unknown_words_come_first_and_stop_being_lost(pairs, kind, tmp_path):
    old, _ = pairs[kind]
    new, facts = extend(old.name, "a \u0dbd\u0d82\u0d9a\u0dcf \u946b the morph\n" * 9, 2, tmp_path)
    assert added_words(old, new)[0] == "\u0dbd\u0d82\u0d9a\u0dcf"
    [fit] = facts["sources"].values()
    assert fit["unknown_rate"] < fit["unknown_rate_before"]
    assert new.encode(["\u0dbd\u0d82"]) == old.encode(["\u0dbd\u0d82"])


@pytest.mark.parametrize("kind", ["wordpiece", "bpe", "sentencepiece"])
def test_a_word_with_vowel_signs_is_added_whole(tmp_path, kind):
    train_tokenizer(["किसी ताल में नाव, कब राम भी"] * 20, TokenizerSpec(kind, 300), kind).save(tmp_path / "old")
    old, (new, _) = load_tokenizer(str(tmp_path / "old")), extend(tmp_path / "old", "में किताब, में किताब", 1, tmp_path)
    assert [word for word, _ in assert_only_whole_words_change(old, new, "में किताबें किताबी किताब, कब")] == ["किताब"]


def test_a_chinese_character_is_a_word_wherever_bert_meets_it(pairs, tmp_path):
    old, _ = pairs["cased"]
    new, _ = extend(old.name, "\u946b\u946b\u946b\n", 1, tmp_path)
    assert AutoTokenizer.from_pretrained(new.name).tokenize("a\u946b\u946ba") == ["a", "\u946b", "\u946b", "a"]


@pytest.mark.parametrize("kind", SPECS)
def test_tokens_that_the_user_added_keep_their_ids_and_their_matches(pairs, kind, tmp_path):
    loaded = AutoTokenizer.from_pretrained(pairs[kind][0].name)
    loaded.add_tokens(["zygo", "anti-wombat"])
    loaded.save_pretrained(tmp_path / "old")
    old, (new, _) = load_tokenizer(str(tmp_path / "old")), extend(tmp_path / "old", TEXT, 2, tmp_path)
    assert "zygo" not in "".join(added_words(old, new)) and extends(new, old)
    assert_only_whole_words_change(old, new, "zygomorph anti-wombat anti-wombats morph Quokka zygo")


@pytest.mark.parametrize("model_type", ["unigram", "bpe"])
@pytest.mark.parametrize("rule", ["add_dummy_prefix", "remove_extra_whitespaces", "byte_fallback"])
def test_a_sentencepiece_file_is_extended_whatever_its_rules(tmp_path, model_type, rule):
    lines = [" ".join(line.split()) for line in topics["assignment"].splitlines()]
    options = {"model_type": model_type, rule: rule == "byte_fallback", "vocab_size": 400, "hard_vocab_limit": False}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_prefix=tmp_path / "old", minloglevel=2, **options
    )
    old, (new, _) = (
        load_tokenizer(str(tmp_path / "old.model")),
        extend(tmp_path / "old.model", "a morph a morph", 1, tmp_path),
    )
    text = "a morph is  morphs morph"
    word = old.encode([" morph"], continued=True)[0]
    ids = new.encode([text])[0]
    assert ids.count(old.vocab_size) == 2 and extends(new, old)
    assert [piece for index in ids for piece in (word if index == old.vocab_size else [index])] == old.encode([text])[0]
    assert new.backend.decode(new.encode(["morph a"])[0]) == "morph a"


def test_a_text_with_too_few_words_says_so(pairs, tmp_path, caplog):
    _, facts = extend(pairs["cased"][0].name, "a zygomorph a zygomorph a wombat\n", 50, tmp_path)
    assert facts["added"] == 1 and "only 1 of the 50" in caplog.text
    with pytest.raises(UserError, match="nothing to add"):
        extend(pairs["cased"][0].name, "a a a wombat\n", 50, tmp_path / "none")
    assert not (tmp_path / "none/new").exists()


@pytest.mark.parametrize(
    ("model", "pre_tokenizer", "message"),
    [
        ("WordLevel", "Whitespace", "takes a WordPiece"),
        ("WordPiece", "WhitespaceSplit", "takes a WordPiece"),
        ("BPE", "ByteLevel", "no merge leads to its entry 'ab'"),
    ],
)
def test_a_tokenizer_whose_other_words_would_change_is_refused(tmp_path, model, pre_tokenizer, message):
    entries = [*BERT_ROLES.values(), *tokenizers.pre_tokenizers.ByteLevel.alphabet(), "ab"]
    merges = {"merges": []} if model == "BPE" else {}
    vocabulary = {entry: index for index, entry in enumerate(entries)}
    backend = tokenizers.Tokenizer(getattr(tokenizers.models, model)(vocabulary, unk_token="[UNK]", **merges))
    backend.pre_tokenizer = getattr(tokenizers.pre_tokenizers, pre_tokenizer)()
    backend.add_special_tokens(list(BERT_ROLES.values()))
    Tokenizer("old", backend, BERT_ROLES).save(tmp_path / "old")
    with pytest.raises(UserError, match=message):
        extend(tmp_path / "old", TEXT, 5, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["google-bert/bert-base-uncased", "FacebookAI/roberta-base"])
def test_released_tokenizers_change_only_the_new_words_of_held_out_text(shared_data, tmp_path, name):
    def start_of(corpus, documents):
        with gzip.open(shared_data / f"corpus/{corpus}.jsonl.gz", "rt") as lines:
            return "\n".join(json.loads(next(lines))["text"] for _ in range(documents))

    old, (new, _) = load_tokenizer(name), extend(name, start_of("novels-train", 40), 500, tmp_path)
    assert new.vocab_size == old.vocab_size + 500
    for corpus in ("wikipedia-valid", "novels-valid"):
        assert assert_only_whole_words_change(old, new, start_of(corpus, 10))
