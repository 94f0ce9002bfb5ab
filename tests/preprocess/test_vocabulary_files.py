import io
import shutil
from pathlib import Path

import pytest
import sentencepiece
from tokenizers import BertWordPieceTokenizer, ByteLevelBPETokenizer

from megabpdec.data.tokenizer import ROLES, load_tokenizer
from megabpdec.errors import UserError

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
    texts = [text.lstrip() for text in [*TEXTS, *passages[:200], "a <br> b<br>c </s> [MASK]", "<br> a"]]
    tokenizer = load_tokenizer(str(tmp_path / "spiece.model"))
    agrees_with_sentencepiece(tokenizer, model.getvalue(), texts)
    assert len(set(map(tokenizer.id_of, ROLES))) == 5


@pytest.mark.parametrize("name", ["vocab.txt", "tokenizer.json", "spiece.model"])
def test_a_file_that_is_no_vocabulary(name, tmp_path):
    (tmp_path / name).write_text("some notes\n")
    with pytest.raises(UserError, match=name):
        load_tokenizer(str(tmp_path / name))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "files"),
    [("google-bert/bert-base-uncased", ["vocab.txt"]), ("FacebookAI/roberta-base", ["merges.txt", "vocab.json"])],
)
def test_released_files_equal_their_hugging_face_tokenizer(name, files):
    from huggingface_hub import hf_hub_download

    paths = [hf_hub_download(name, file) for file in files]
    assert load_tokenizer(paths[-1]).fingerprint == load_tokenizer(name).fingerprint
