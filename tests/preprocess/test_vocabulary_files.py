import io
import shutil
from pathlib import Path

import pytest
import sentencepiece
from tokenizers import BertWordPieceTokenizer, ByteLevelBPETokenizer
from transformers import AutoTokenizer, BertTokenizer

from megabpdec.data.tokenizer import ROLES, load_tokenizer
from megabpdec.errors import UserError
from tests.data import tokenizer_cases as cases

TEXTS = ["The Café's  naïve class, 東京 ☃ किताब.", " Ångström\nis 12 "]


@pytest.mark.parametrize(
    ("lowercase", "strip_accents", "said"),
    [(False, False, "case and accents are kept"), (True, True, "are stripped"), (True, False, "no capitals")],
)
def test_vocab_txt_shows_how_it_was_normalized(lowercase, strip_accents, said, passages, preprocess):
    original = BertWordPieceTokenizer(lowercase=lowercase, strip_accents=strip_accents)
    original.train_from_iterator(passages, vocab_size=500, show_progress=False)
    original.save_model(".")
    assert load_tokenizer("vocab.txt").encode(TEXTS) == [original.encode(text).ids for text in TEXTS]
    Path("in.txt").write_text("text")
    assert said in preprocess("in.txt", tokenizer="vocab.txt")["notes"]


def test_vocab_json_with_merges_gains_the_special_tokens_it_lacks(passages, tmp_path):
    original = ByteLevelBPETokenizer()
    original.train_from_iterator(passages, vocab_size=500, show_progress=False)
    original.save_model(str(tmp_path))
    for name in (tmp_path, tmp_path / "vocab.json", tmp_path / "merges.txt"):
        tokenizer = load_tokenizer(str(name))
        assert tokenizer.encode(TEXTS) == [original.encode(text).ids for text in TEXTS]
        assert sorted(map(tokenizer.id_of, ROLES)) == [500, 501, 502, 503, 504]
        assert "<mask>: added at the end" in tokenizer.assumptions[0]
    (tmp_path / "merges.txt").unlink()
    with pytest.raises(UserError, match=r"needs both .*merges\.txt"):
        load_tokenizer(str(tmp_path))


def test_bare_tokenizer_json(each_tokenizer, tmp_path):
    shutil.copy(Path(each_tokenizer.name) / "tokenizer.json", tmp_path)
    bare = load_tokenizer(str(tmp_path / "tokenizer.json"))
    assert (bare.fingerprint, bare.roles) == (each_tokenizer.fingerprint, each_tokenizer.roles)


@pytest.mark.parametrize(
    "settings",
    [
        {"model_type": "unigram"},
        {"model_type": "bpe"},
        {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity"},
        {"model_type": "unigram", "add_dummy_prefix": False, "remove_extra_whitespaces": False},
        {"model_type": "bpe", "add_dummy_prefix": False},
        {"model_type": "bpe", "remove_extra_whitespaces": False},
        {"model_type": "unigram", "user_defined_symbols": ["<br>"], "control_symbols": ["[MASK]"]},
    ],
)
def test_sentencepiece_models_give_their_own_ids(settings, passages, tmp_path, agrees_with_sentencepiece):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(passages[-200:]), model_writer=model, vocab_size=500, minloglevel=2, **settings
    )
    (tmp_path / "spiece.model").write_bytes(model.getvalue())
    texts = [*TEXTS, *passages[:200], "a <br> b<br>c </s> [MASK] <0x41>", "<br> a"]
    tokenizer = load_tokenizer(str(tmp_path / "spiece.model"))
    agrees_with_sentencepiece(tokenizer, model.getvalue(), texts)
    assert len(set(map(tokenizer.id_of, ROLES))) == 5


@pytest.mark.parametrize("dummy_prefix", [True, False])
def test_the_spaces_at_the_start_of_a_text_are_not_those_after_a_mask_or_a_cut(dummy_prefix, tmp_path):
    model = cases.train_sentencepiece(add_dummy_prefix=dummy_prefix, remove_extra_whitespaces=not dummy_prefix)
    (tmp_path / "spiece.model").write_bytes(model)
    reference = sentencepiece.SentencePieceProcessor(model_proto=model)
    texts = [" The miller. The café is open.", "The miller."]
    assert cases.dataset_ids(tmp_path / "spiece.model", texts[:1], tmp_path, "--split-sentences") == [
        reference.encode(" The miller."),
        reference.encode(texts[0])[len(reference.encode(" The miller.")) :],
    ]
    tokenizer = load_tokenizer(str(tmp_path / "spiece.model"))
    tokenizer.save(tmp_path / "saved")
    masked = AutoTokenizer.from_pretrained(tmp_path / "saved")("The <mask> miller.", add_special_tokens=False)
    start = reference.encode("The")
    assert masked.input_ids == [*start, tokenizer.id_of("mask_token"), *reference.encode(texts[1])[len(start) :]]


@pytest.mark.parametrize("kind", ["unigram", "bpe"])
def test_a_user_defined_symbol_escapes_case_folding(kind, tmp_path):
    options = {"normalization_rule_name": "nmt_nfkc_cf", "user_defined_symbols": ["[URL]"], "model_type": kind}
    (tmp_path / "spiece.model").write_bytes(model := cases.train_sentencepiece(**options))
    expected = sentencepiece.SentencePieceProcessor(model_proto=model).encode(["The[URL] Miller"])
    assert load_tokenizer(str(tmp_path / "spiece.model")).encode(["The[URL] Miller"]) == expected


SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]


@pytest.mark.parametrize(
    ("entries", "text", "ids"),
    [
        ("कुल कल फूल फल", "कुल कल फूल फल", [5, 6, 7, 8]),
        ("น้ำ นำ ที่ ท", "น้ำ นำ ที่ ท", [5, 6, 7, 8]),
        ("강 ##으로 간다", "강으로 간다", [5, 6, 7]),
        ("مَلِك ملك", "مَلِك ملك", [5, 6]),
        ("学校 学 校 で て", "学校で 校て", [6, 7, 8, 7, 9]),  # whole words would need "##校" and "##で"
        ("学校 学 校 ##学 ##校 ##で", "学校で 校学", [5, 10, 7, 8]),
        ("学校 図書館", "図書館 学校", [6, 5]),
        ("cafe ᄀ ##ᅡ", "Café 가", [5, 6, 7]),  # as in bert-base-uncased
    ],
)
def test_a_vocab_txt_gets_rules_under_which_its_entries_occur(entries, text, ids, tmp_path):
    (tmp_path / "vocab.txt").write_text("\n".join([*SPECIAL, *entries.split()]) + "\n")
    assert cases.dataset_ids(tmp_path / "vocab.txt", [text], tmp_path) == [ids]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", " \t\n"])
def test_the_lines_of_a_vocab_txt_are_those_that_transformers_reads(ending, encoding, tmp_path):
    text = "".join(entry + ending for entry in [*SPECIAL, "a", "\u2028", "x\x85y", "", "b", "a", "##\u2028", "c"])
    (tmp_path / "vocab.txt").write_bytes(text.encode())
    expected = BertTokenizer.from_pretrained(tmp_path).get_vocab()
    (tmp_path / "vocab.txt").write_bytes(text.encode(encoding))
    assert load_tokenizer(str(tmp_path / "vocab.txt")).backend.get_vocab() == expected
    (tmp_path / "config.json").write_bytes('{"model_type": "bert"}'.encode(encoding))
    tokenizer = load_tokenizer(str(tmp_path))
    assert (tokenizer.backend.get_vocab(), tokenizer.encode(["a b c"])) == (expected, [[10, 9, 12]])


def test_no_token_is_appended_with_an_id_that_is_taken(tmp_path):
    (tmp_path / "vocab.txt").write_text("\n".join([*SPECIAL[:4], "a", "a", "b"]))
    with pytest.raises(UserError, match=r"lacks \[MASK\], and repeats an entry"):
        load_tokenizer(str(tmp_path / "vocab.txt"))


def test_a_vocab_txt_follows_the_config_beside_it(tmp_path):
    (tmp_path / "vocab.txt").write_text("\n".join([*SPECIAL, "the"]))
    (tmp_path / "tokenizer_config.json").write_text('{"do_lower_case": false}')
    for name in (tmp_path, tmp_path / "vocab.txt"):
        assert load_tokenizer(str(name)).encode(["The the thé"]) == [[1, 5, 1]]


@pytest.mark.parametrize("name", ["vocab.txt", "tokenizer.json", "spiece.model"])
def test_a_file_that_is_no_vocabulary(name, tmp_path):
    (tmp_path / name).write_text("some notes\n")
    with pytest.raises(UserError, match=name):
        load_tokenizer(str(tmp_path / name))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("google-bert/bert-base-uncased", ["vocab.txt"]),
        ("google-bert/bert-base-multilingual-cased", ["vocab.txt"]),
        ("FacebookAI/roberta-base", ["merges.txt", "vocab.json"]),
    ],
)
def test_released_files_equal_their_hugging_face_tokenizer(name, files, tmp_path):
    from huggingface_hub import hf_hub_download

    paths = [shutil.copy(hf_hub_download(name, file), tmp_path) for file in files]
    bare, released = load_tokenizer(paths[-1]), load_tokenizer(name)
    assert (bare.fingerprint, bare.rules, released.assumptions) == (released.fingerprint, released.rules, [])
