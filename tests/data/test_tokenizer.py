import pytest
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers

from megabpdec.data.tokenizer import Tokenizer, load_tokenizer
from megabpdec.errors import UserError


def unigram(lowercase=False):
    pieces = [("<unk>", 0.0), ("<mask>", 0.0), *((letter, -5.0) for letter in "▁<>masktT")]
    backend = tokenizers.Tokenizer(models.Unigram(pieces, 0))
    backend.normalizer = normalizers.Sequence([normalizers.Lowercase()] if lowercase else [])
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.add_special_tokens(["<unk>", "<mask>"])
    return Tokenizer("letters", backend, {"unk_token": "<unk>", "mask_token": "<mask>"})


def test_a_unigram_model_spells_out_special_tokens():
    tokenizer = unigram()
    [ids] = tokenizer.encode(["a<mask>"])
    assert list(map(tokenizer.backend.id_to_token, ids)) == list("▁a<mask>")


def test_saving_and_loading_changes_nothing(tmp_path):
    tokenizer = unigram()
    tokenizer.save(tmp_path)
    loaded = load_tokenizer(str(tmp_path))
    assert (loaded.backend.to_str(), loaded.roles) == (tokenizer.backend.to_str(), tokenizer.roles)


def test_fingerprint_covers_the_rules_as_well_as_the_vocabulary():
    assert unigram().fingerprint == unigram().fingerprint != unigram(lowercase=True).fingerprint


def test_what_is_missing_is_named(tmp_path):
    with pytest.raises(UserError, match="letters has no pad_token"):
        unigram().id_of("pad_token")
    with pytest.raises(UserError, match="absent doesn't exist"):
        load_tokenizer(str(tmp_path / "absent"))
    with pytest.raises(UserError, match="holds no tokenizer"):
        load_tokenizer(str(tmp_path))
