"""A dataset goes only with the rules that made it, including a dataset from before those were recorded."""

import json

import pytest

from megabpdec.config.schema import DataConfig
from megabpdec.data.blend import build_training_dataset, load_data_tokenizer
from megabpdec.data.dataset_tokenizer import merged_entry
from megabpdec.data.old_datasets import _earlier_reading
from megabpdec.data.tokenizer import load_saved_tokenizer, load_tokenizer
from megabpdec.errors import UserError
from tests.data import tokenizer_cases as cases

TEXT = "कुल कल फूल फल"


@pytest.fixture
def folders(tmp_path):
    """One vocabulary: bare, and under the rules that earlier releases guessed for it."""
    for name in ("bare", "stripping"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "vocab.txt").write_text("\n".join(f"[PAD] [UNK] [CLS] [SEP] [MASK] {TEXT}".split()))
    (tmp_path / "stripping/tokenizer_config.json").write_text('{"do_lower_case": true}')
    return str(tmp_path / "bare/vocab.txt"), str(tmp_path / "stripping")


def make_dataset(folder, tokenizer, old_name=None):
    """With `old_name`, it is as an earlier release wrote it, which had read that name as `tokenizer`."""
    folder.mkdir()
    cases.dataset_ids(tokenizer, [TEXT] * 4, folder, "--max-lost", 1)
    if old_name:
        metadata = json.loads((folder / "data.json").read_text())
        del metadata["tokenizer"]["rules"]
        metadata["tokenizer"]["name"] = old_name
        (folder / "data.json").write_text(json.dumps(metadata))
    return str(folder / "data")


def first_ids(stored=None, **settings):
    config = DataConfig(seq_len=8, **settings)
    tokenizer = load_data_tokenizer(config, stored)
    build_training_dataset(config, tokenizer, seed=0)
    return tokenizer.encode([TEXT])[0]


def test_rules_that_the_fingerprint_misses_are_compared(folders, tmp_path):
    bare, stripping = folders
    assert load_tokenizer(bare).fingerprint == load_tokenizer(stripping).fingerprint
    data = make_dataset(tmp_path / "new", bare)
    assert first_ids(train=data) == [5, 6, 7, 8]
    with pytest.raises(UserError, match="split some text differently"):
        first_ids(train=data, tokenizer=stripping)


def test_the_hashes_are_those_that_datasets_hold(folders):
    tokenizer = load_tokenizer(folders[0])
    assert (tokenizer.fingerprint, tokenizer.rules) == ("c978950080246250", "de9f79a3494cfa0c")


def test_an_old_dataset_keeps_the_rules_that_made_it(folders, tmp_path, capsys):
    bare, stripping = folders
    old = make_dataset(tmp_path / "old", stripping, old_name=bare)
    assert first_ids(train=old) == first_ids(train=f"{old}.idx", tokenizer=bare) == [6, 6, 8, 8]
    assert "preprocess the text again" in capsys.readouterr().err

    load_tokenizer(stripping).save(tmp_path / "stored")
    stored = load_saved_tokenizer(tmp_path / "stored")
    assert load_data_tokenizer(DataConfig(train=old, tokenizer=bare), stored) is stored

    with pytest.raises(UserError, match="read them differently"):
        first_ids(train=[make_dataset(tmp_path / "new", bare), old])


def test_an_old_run_resumes_unless_its_tokenizer_has_become_another(folders, tmp_path, capsys):
    bare, stripping = folders
    config = DataConfig(train=make_dataset(tmp_path / "old", stripping, old_name=bare), tokenizer=bare)
    stored = load_tokenizer(stripping)
    (tmp_path / "bare/vocab.txt").write_text("[UNK]")
    assert load_data_tokenizer(config, stored).fingerprint != stored.fingerprint
    (tmp_path / "bare/vocab.txt").write_text("unreadable")
    assert load_data_tokenizer(config, stored) is stored and "its own copy" in capsys.readouterr().err


@pytest.mark.parametrize(("model_type", "added"), [("unigram", []), ("bpe", ["\ufb01ne", "[URL]"])])
def test_an_old_dataset_keeps_its_reading_of_user_defined_symbols(model_type, added, tmp_path):
    file = tmp_path / "spiece.model"
    file.write_bytes(cases.train_sentencepiece(model_type=model_type, user_defined_symbols=["\ufb01ne", "[URL]"]))
    earlier = _earlier_reading(file)
    assert [token.content for token in earlier.custom_tokens] == added
    assert earlier.backend.token_to_id("[URL]") in earlier.encode(["a[URL]"])[0]


def test_an_old_dataset_is_said_to_spell_out_custom_special_tokens(folders, tmp_path, capsys):
    _, name = folders
    (tmp_path / "stripping/special_tokens_map.json").write_text('{"additional_special_tokens": ["[URL]"]}')
    (tmp_path / "stripping/config.json").write_text('{"model_type": "bert"}')
    first_ids(train=make_dataset(tmp_path / "new", name))
    assert "[URL]" not in capsys.readouterr().err
    first_ids(train=make_dataset(tmp_path / "old", name, old_name=name))
    assert "spelt out special tokens such as [URL]" in capsys.readouterr().err


def test_merged_datasets_share_their_rules():
    old = {"name": "vocab.txt", "fingerprint": "f"}
    one, other = old | {"rules": "1"}, old | {"rules": "2"}
    assert (merged_entry({"a": one, "b": one}), merged_entry({"a": one, "b": old})) == (one, old)
    with pytest.raises(UserError, match=r"b was made with vocab.txt \(rules 1\), but c with"):
        merged_entry({"a": old, "b": one, "c": other})
