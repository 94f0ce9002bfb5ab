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


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["google-bert/bert-base-uncased", "FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"]
)
def test_released_tokenizers_keep_their_ids_and_spell_out_special_tokens(name, tmp_path):
    from transformers import AutoTokenizer

    tokenizer, text = load_tokenizer(name), "Café naïve <b>東京</b>,  Привет\nмир! "
    tokenizer.save(tmp_path)
    for hf_tokenizer in map(AutoTokenizer.from_pretrained, (name, tmp_path)):
        assert tokenizer.encode([text]) == [hf_tokenizer(text, add_special_tokens=False).input_ids]
        assert hf_tokenizer.mask_token_id in hf_tokenizer(f"a {hf_tokenizer.mask_token}.").input_ids
    [ids] = tokenizer.encode([" and".join(tokenizer.roles.values())])
    assert not tokenizer.special_ids & set(ids)
