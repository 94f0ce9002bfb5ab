"""A tokenizer's folder means what `transformers` takes it to mean, and so does the folder that we save."""

import json
import subprocess
import sys

import pytest
import tokenizers
from tokenizers import models, pre_tokenizers, processors
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from megabpdec.data.tokenizer import load_saved_tokenizer, load_tokenizer
from megabpdec.data.tokenizer_formats import BERT_ROLES, ROBERTA_ROLES
from megabpdec.data.tokenizer_saving import ignores_prefix_space
from megabpdec.errors import UserError
from tests.data import tokenizer_cases as cases
from tests.jobs import command
from tests.transformers4 import run_in_transformers4

LETTERS = [chr(code) for code in range(33, 127)]
ENTRIES = [*BERT_ROLES.values(), *LETTERS, *(f"##{letter}" for letter in LETTERS)]
URL = {"content": "[URL]", "lstrip": False, "rstrip": False, "normalized": False, "single_word": False, "special": True}


def write(folder, entries=None, **json_files):
    folder.mkdir(exist_ok=True)
    if entries:
        (folder / "vocab.txt").write_text("\n".join(entries) + "\n")
    for name, content in json_files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return str(folder)


def wordpiece():
    backend = tokenizers.Tokenizer(models.WordPiece({entry: i for i, entry in enumerate(ENTRIES)}, unk_token="[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.add_special_tokens(list(BERT_ROLES.values()))
    return backend


def byte_level():
    return cases.trained(tokenizers.ByteLevelBPETokenizer(), ROBERTA_ROLES)[0]


@pytest.mark.parametrize("class_name", ["BertTokenizer", "PreTrainedTokenizerFast", "TokenizersBackend"])
@pytest.mark.parametrize(
    ("config", "other_files"),
    [
        ({"additional_special_tokens": ["[URL]"]}, {}),
        ({"extra_special_tokens": ["[URL]"]}, {}),
        ({"extra_special_tokens": {"url_token": "[URL]"}}, {}),
        ({"url_token": "[URL]"}, {}),
        ({"eos_token": "[URL]"}, {}),
        ({"added_tokens_decoder": {"193": URL}}, {}),
        ({}, {"special_tokens_map": {"additional_special_tokens": ["[URL]"]}}),
        ({}, {"added_tokens": {"[URL]": 193}}),
    ],
)
def test_a_custom_token_has_its_id_wherever_it_is_stated(class_name, config, other_files, tmp_path):
    config = {"tokenizer_class": class_name, "do_lower_case": False, **BERT_ROLES, **config}
    name = write(tmp_path / "source", tokenizer_config=config, **other_files)
    wordpiece().save(f"{name}/tokenizer.json")
    tokenizer = load_tokenizer(name)
    tokenizer.save(tmp_path / "saved")
    expected = [[87, 167, 167, 193]]
    assert tokenizer.encode(["see [URL]"]) == expected
    for folder in (name, tmp_path / "saved"):
        assert AutoTokenizer.from_pretrained(folder)(["see [URL]"], add_special_tokens=False).input_ids == expected


def test_custom_special_tokens_are_matched_but_not_those_of_pretraining(tmp_path):
    custom = {"additional_special_tokens": ["[URL]", "[USER]", "<extra_id_0>"]}
    name = write(
        tmp_path / "model", ENTRIES, config={"model_type": "bert"}, tokenizer_config={"do_lower_case": False} | custom
    )
    posts, reserved = cases.dataset_ids(name, ["[USER] see [URL]", "[MASK] [SEP] <extra_id_0>"], tmp_path)
    assert posts == [194, 87, 167, 167, 193]
    assert min(reserved) > 4 and max(reserved) < 193
    assert load_tokenizer(name).special_ids == {0, 1, 2, 3, 4, 193, 194, 195}

    write(tmp_path / "model", tokenizer_config={"do_lower_case": False, "split_special_tokens": True} | custom)
    load_tokenizer(name).save(tmp_path / "saved")
    spelt = AutoTokenizer.from_pretrained(tmp_path / "saved")(["[URL]"], add_special_tokens=False).input_ids
    assert load_tokenizer(name).encode(["[URL]"]) == spelt == [[63, 57, 148, 142, 65]]


def test_the_older_file_of_roles_overrules_the_config(tmp_path):
    config = {"tokenizer_class": "PreTrainedTokenizerFast", **BERT_ROLES}
    name = write(tmp_path, tokenizer_config=config, special_tokens_map={"pad_token": "[SEP]"})
    wordpiece().save(f"{name}/tokenizer.json")
    assert load_tokenizer(name).id_of("pad_token") == AutoTokenizer.from_pretrained(name).pad_token_id == 3


def test_bpe_dropout_is_turned_off(tmp_path):
    backend = byte_level()
    expected = [encoding.ids for encoding in backend.encode_batch(cases.CORPUS)]
    backend.model.dropout = 0.5
    PreTrainedTokenizerFast(tokenizer_object=backend, **ROBERTA_ROLES).save_pretrained(tmp_path / "source")
    for name in (tmp_path / "source", tmp_path / "source/tokenizer.json"):
        tokenizer = load_tokenizer(str(name))
        assert tokenizer.encode(cases.CORPUS) == expected and "dropout" in tokenizer.assumptions[-1]
    tokenizer.save(tmp_path / "saved")
    assert (
        AutoTokenizer.from_pretrained(tmp_path / "saved")(cases.CORPUS, add_special_tokens=False).input_ids == expected
    )


def test_a_tokenizer_without_a_post_processor_is_saved_with_one(tmp_path):
    PreTrainedTokenizerFast(tokenizer_object=wordpiece(), **BERT_ROLES).save_pretrained(tmp_path / "source")
    assert load_tokenizer(str(tmp_path / "source"), keep_framing=True).backend.encode("a").ids == [69]
    tokenizer = load_tokenizer(str(tmp_path / "source"))
    assert "`[CLS] text [SEP]`" in tokenizer.assumptions[0]
    for loaded in (tokenizer, load_saved_tokenizer(tmp_path / "source")):  # as an earlier release stored it
        loaded.save(tmp_path / "saved")
        pair = AutoTokenizer.from_pretrained(tmp_path / "saved")("a", "b")
        assert (pair.input_ids, pair.token_type_ids) == ([2, 69, 3, 70, 3], [0, 0, 0, 1, 1])


def test_the_post_processor_names_the_roles_of_a_bare_file(tmp_path):
    names = ["<pad>", "<oov>", "<start>", "<end>", "<mask>"]
    backend = tokenizers.Tokenizer(models.WordLevel({name: i for i, name in enumerate([*names, "a"])}, "<oov>"))
    backend.add_special_tokens(names)
    backend.post_processor = processors.BertProcessing(("<end>", 3), ("<start>", 2))
    backend.save(str(tmp_path / "mine.json"))
    tokenizer = load_tokenizer(str(tmp_path / "mine.json"))
    assert (tokenizer.roles, tokenizer.vocab_size) == (dict(zip(BERT_ROLES, names, strict=True)), 6)


def test_a_tokenizer_without_an_unknown_token_serves_until_it_needs_one(tmp_path):
    backend, _ = cases.trained(tokenizers.SentencePieceUnigramTokenizer(), ROBERTA_ROLES)
    backend.save(str(tmp_path / "tokenizer.json"))
    assert cases.dataset_ids(tmp_path / "tokenizer.json", ["The miller"], tmp_path) == [
        backend.encode("The miller").ids
    ]
    with pytest.raises(UserError, match="has no unknown token"):
        load_tokenizer(str(tmp_path / "tokenizer.json")).encode(["☃"])


def test_entries_that_the_defaults_of_transformers_hide_are_reported(tmp_path):
    tokenizer = load_tokenizer(write(tmp_path, [*BERT_ROLES.values(), "कुल", "कल"], config={"model_type": "bert"}))
    assert tokenizer.encode(["कुल"]) == [[6]] and "set strip_accents to false" in tokenizer.assumptions[0]


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (
            {"tokenizer_class": "BertJapaneseTokenizer", "word_tokenizer_type": "mecab"},
            "needs another program|Japanese",
        ),
        ({"tokenizer_class": "PhobertTokenizer"}, "PhobertTokenizer, splits text with Python code"),
        ({"tokenizer_class": "BertJapaneseTokenizer"}, "BertJapaneseTokenizer, splits text with Python code"),
        ({"tokenizer_class": "Mine", "auto_map": {"AutoTokenizer": ["mine.Mine", None]}}, "its own code"),
    ],
)
def test_a_tokenizer_that_we_can_not_reproduce_is_refused(config, cause, tmp_path):
    (tmp_path / "bpe.codes").write_text("a b 1\n")
    with pytest.raises(UserError, match=cause):
        load_tokenizer(write(tmp_path, ["a 1", "b 1"], tokenizer_config=config))


def test_custom_code_is_not_run_where_transformers_does_without_it(tmp_path):
    (tmp_path / "mine.py").write_text("raise SystemExit")
    config = {"tokenizer_class": "BertTokenizer", "auto_map": {"AutoTokenizer": ["mine.Mine", None]}}
    tokenizer = load_tokenizer(write(tmp_path, [*BERT_ROLES.values(), "a"], tokenizer_config=config))
    assert tokenizer.encode(["A"]) == [[5]] and "never run" in tokenizer.assumptions[0]


def test_normalizers_may_be_nested(tmp_path):
    inner = {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "!"}, {"type": "Lowercase"}]}
    outer = {"type": "Sequence", "normalizers": [{"type": "NFC"}, inner]}
    write(tmp_path, tokenizer=json.loads(wordpiece().to_str()) | {"normalizer": outer})
    tokenizer = load_tokenizer(str(tmp_path))
    assert (tokenizer.encode(["A"]), tokenizer.encode(["A"], continued=True)) == ([[5, 69]], [[69]])


def test_a_few_added_words_do_not_stop_chinese_from_being_split(tmp_path):
    characters = [chr(0x4E00 + index) for index in range(20)]
    word = "".join(characters[:2])
    write(tmp_path, [*BERT_ROLES.values(), *characters, *(f"##{each}" for each in characters), word])
    assert load_tokenizer(str(tmp_path)).encode([characters[2] * 2]) == [[7, 7]]


@pytest.mark.parametrize("kind", ["Albert", "XLMRoberta", "Camembert", "DebertaV2"])
def test_a_class_gives_a_sentencepiece_model_its_own_order_of_ids(kind, tmp_path):
    name = write(tmp_path / "source", tokenizer_config={"tokenizer_class": f"{kind}Tokenizer"})
    file = {"Albert": "spiece.model", "DebertaV2": "spm.model"}.get(kind, "sentencepiece.bpe.model")
    (tmp_path / "source" / file).write_bytes(cases.train_sentencepiece(control_symbols=["[CLS]", "[SEP]", "[MASK]"]))
    load_tokenizer(name).save(tmp_path / "saved")
    expected = AutoTokenizer.from_pretrained(name)(cases.CORPUS).input_ids
    assert AutoTokenizer.from_pretrained(tmp_path / "saved")(cases.CORPUS).input_ids == expected
    assert load_tokenizer(name).encode(cases.CORPUS) == [ids[1:-1] for ids in expected]


SPLIT_WORDS = """
import json, sys, transformers

def look(folder):
    plain = transformers.AutoTokenizer.from_pretrained(folder)
    spaced = transformers.AutoTokenizer.from_pretrained(folder, add_prefix_space=True)
    words = spaced(["The", "miller"], is_split_into_words=True).input_ids
    return [len(plain), words, plain("The miller", "The[URL] miller").input_ids]
"""


@pytest.fixture
def saved_byte_level(tmp_path):
    """Folders saved from RoBERTa's files: as they are, after pretraining on pairs, and bare. Then what `look` gives."""
    backend, source = byte_level(), tmp_path / "source"
    write(source, config={"model_type": "roberta"}, added_tokens={"[URL]": 700})
    backend.model.save(str(source))
    load_tokenizer(str(source)).save(tmp_path / "plain")
    load_saved_tokenizer(tmp_path / "plain", has_pairs=True).save(tmp_path / "pairs")
    for name in ("plain", "pairs"):
        write(tmp_path / name, config={"model_type": "roberta"})
    first, words = backend.encode("The miller").ids, [0, *backend.encode(" The miller").ids, 2]
    second = [*backend.encode("The").ids, 700, *backend.encode(" miller").ids]
    return {
        str(source): [701, words, [0, *first, 2, 2, *second, 2]],
        str(tmp_path / "plain"): [701, words, [0, *first, 2, 2, *second, 2]],
        str(tmp_path / "pairs"): [701, words, [0, *first, 2, *second, 2]],
    }


def test_a_saved_byte_level_tokenizer_can_add_a_space_to_each_word(saved_byte_level):
    scope = {}
    exec(SPLIT_WORDS, scope)
    assert {folder: scope["look"](folder) for folder in saved_byte_level} == saved_byte_level


@pytest.mark.slow
def test_and_in_transformers_4(saved_byte_level):
    script = f"{SPLIT_WORDS}\nprint(json.dumps(dict((folder, look(folder)) for folder in sys.argv[1:])))"
    assert json.loads(run_in_transformers4(script, *saved_byte_level)) == saved_byte_level


def test_a_folder_that_we_saved_loads_without_transformers(saved_byte_level):
    script = "import sys; from megabpdec.data.tokenizer import load_tokenizer as load; [*map(load, sys.argv[1:])]\n"
    script += "assert 'transformers' not in sys.modules"
    subprocess.run([sys.executable, "-c", script, *list(saved_byte_level)[1:]], check=True)


def test_a_byte_level_pipeline_with_a_normalizer_is_saved_as_it_is(tmp_path):
    backend, _ = cases.trained(tokenizers.ByteLevelBPETokenizer(lowercase=True), ROBERTA_ROLES)
    backend.save(str(tmp_path / "mine.json"))
    load_tokenizer(str(tmp_path / "mine.json")).save(tmp_path / "saved")
    assert AutoTokenizer.from_pretrained(tmp_path / "saved")("The").input_ids == [0, *backend.encode("the").ids, 2]
    assert ignores_prefix_space(backend) and not ignores_prefix_space(byte_level())


def test_a_run_and_a_checkpoint_name_their_tokenizer(tmp_path):
    name = write(tmp_path / "source", ENTRIES)
    load_tokenizer(name).save(tmp_path / "run/checkpoints/step-00000002/tokenizer")
    for folder in ("run", "run/checkpoints/step-00000002"):
        assert load_tokenizer(str(tmp_path / folder)).rules == load_tokenizer(name).rules


@pytest.mark.slow
def test_a_run_on_a_newly_trained_tokenizer_is_exported_with_its_framing(tmp_path):
    backend, roles = cases.trained(tokenizers.BertWordPieceTokenizer(lowercase=False), BERT_ROLES)
    PreTrainedTokenizerFast(tokenizer_object=backend, **roles).save_pretrained(tmp_path / "source")
    [ids, *_] = cases.dataset_ids(tmp_path / "source", cases.CORPUS * 4, tmp_path)
    sizes = "data.seq_len=32 model.layers=1 model.hidden=16 model.heads=2 train.steps=1 train.global_batch=2"
    command("train", "tiny", f"data.train={tmp_path / 'data'}", f"run.dir={tmp_path / 'run'}", *sizes.split()).check()
    command("export", tmp_path / "run", "--output", tmp_path / "model").check()
    assert AutoTokenizer.from_pretrained(tmp_path / "model")(cases.CORPUS[0]).input_ids == [2, *ids, 3]
