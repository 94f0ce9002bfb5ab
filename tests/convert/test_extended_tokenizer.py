"""Continuing a model with a tokenizer that extends its own, and models whose tokenizer outgrew their embeddings."""

import gzip
import json
import shutil

import pytest
import torch
from transformers import AutoModelForMaskedLM, AutoTokenizer, pipeline

from megabpdec.config import load_config
from megabpdec.convert.adapt import VOCAB_TENSORS, adapted
from megabpdec.convert.export import export
from megabpdec.convert.sources import open_model
from megabpdec.data.indexed_dataset import open_dataset
from megabpdec.data.tokenizer import load_tokenizer
from megabpdec.errors import UserError
from megabpdec.planner.plan import architecture_of
from megabpdec.preprocess import ReadOptions
from megabpdec.preprocess.tokenizer_extension import extend_tokenizer
from tests.convert.helpers import PLAIN_MLM, hf_model, make_tokenizer, prepared, write_run
from tests.data.tokenizer_cases import dataset_ids
from tests.jobs import command
from tests.lookalikes import LOOKALIKES, saved_encoder

TEXT = "A zygomorph grows by the wombat, and the zygomorph is old.\n" * 50
WORDS = ["zygomorph", "wombat"]
SIZE = 509


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    return tmp_path / "text.txt"


@pytest.fixture(scope="module")
def folders(manual, tmp_path_factory):
    made = {
        kind: make_tokenizer(manual, kind, SIZE, tmp_path_factory.mktemp(kind)) for kind in ("bpe", "sentencepiece")
    }
    return made | {"wordpiece": manual / "tokenizer"}


def saved_model(tokenizer, folder, rows=SIZE):
    """Returns the tensors that have a row for each token."""
    model = hf_model("bert", vocab_size=rows)
    model.save_pretrained(shutil.copytree(tokenizer, folder))
    return [model.get_input_embeddings().weight.data, model.get_output_embeddings().bias.data]


def add_tokens(source, folder, tokens=WORDS):
    tokenizer = AutoTokenizer.from_pretrained(source)
    tokenizer.add_tokens(tokens)
    tokenizer.save_pretrained(folder)
    return folder


def adapt(model, tokenizer, *settings):
    config = load_config("tiny", [f"model.init_from={model}", *settings])
    result = adapted(open_model(str(model)), load_tokenizer(str(tokenizer)), config)
    return [result.read(name) for name in VOCAB_TENSORS if name in result.encoder_names()]


def assert_grown(before, after, old_tokenizer, texts):
    """The old rows are untouched, and each new one is the mean of the pieces that `transformers` gave its text."""
    old = AutoTokenizer.from_pretrained(old_tokenizer)
    for old_rows, new_rows in zip(before, after, strict=True):
        assert len(new_rows) == max(len(old_rows), len(old) + len(texts))
        assert torch.equal(new_rows[: len(old)], old_rows[: len(old)])
        for index, text in enumerate(texts, len(old)):
            pieces = old.encode(text, add_special_tokens=False)
            assert len(pieces) > 1
            torch.testing.assert_close(new_rows[index], old_rows[pieces].mean(0))


@pytest.mark.parametrize("rows", [SIZE, SIZE + 1, 640])
@pytest.mark.parametrize("kind", ["wordpiece", "bpe", "sentencepiece"])
def test_new_words_start_from_their_pieces_and_replace_any_padding(folders, text, tmp_path, kind, rows):
    before = saved_model(folders[kind], tmp_path / "model", rows)
    extend_tokenizer([str(text)], ReadOptions(), str(tmp_path / "model"), 2, tmp_path / "new", 100, 0)
    new = AutoTokenizer.from_pretrained(tmp_path / "new")
    words = [" " + new.decode([index]).strip() for index in (SIZE, SIZE + 1)]
    assert words[0] == " zygomorph"
    assert_grown(before, adapt(tmp_path / "model", tmp_path / "new"), folders[kind], words)


@pytest.mark.parametrize("settings", [[], ["model.new_tokenizer=true"]])
@pytest.mark.parametrize("where", ["model", "elsewhere"])
@pytest.mark.parametrize("kind", ["wordpiece", "bpe", "sentencepiece"])
def test_tokens_added_by_transformers_get_rows(folders, tmp_path, caplog, kind, where, settings):
    before = saved_model(folders[kind], tmp_path / "model")
    tokenizer = add_tokens(tmp_path / "model", tmp_path / where)
    assert_grown(before, adapt(tmp_path / "model", tokenizer, *settings), folders[kind], WORDS)
    assert ("no embeddings for 2 of its tokenizer's tokens: 'zygomorph'" in caplog.text) == (where == "model")


@pytest.mark.parametrize(("kind", "model_type"), [("bpe", "roberta"), ("sentencepiece", "xlm-roberta")])
def test_the_export_gives_the_extended_ids_although_its_class_would_rebuild_a_tokenizer(
    folders, text, tmp_path, kind, model_type
):
    model = hf_model(model_type, vocab_size=SIZE, pad_token_id=1, type_vocab_size=1)
    model.save_pretrained(shutil.copytree(folders[kind], tmp_path / "model"))
    extend_tokenizer([str(text)], ReadOptions(), str(tmp_path / "model"), 2, tmp_path / "new", 100, 0)
    command("preprocess", text, "--tokenizer", tmp_path / "new", "--output", tmp_path / "data").check()
    write_run(tmp_path / "run", [*PLAIN_MLM, f"data.train={tmp_path}/data", f"model.init_from={tmp_path}/model"])
    ids = open_dataset(tmp_path / "data", None).tokens.tolist()
    (tmp_path / "data.idx").unlink()  # spares measuring a loss for the card
    export(tmp_path / "run", tmp_path / "export")
    found = AutoTokenizer.from_pretrained(tmp_path / "export").encode(TEXT.splitlines()[0], add_special_tokens=False)
    assert found * 50 == ids and max(ids) == SIZE + 1
    assert AutoModelForMaskedLM.from_pretrained(tmp_path / "export")(torch.tensor([found])).logits.shape[-1] == SIZE + 2


def vocabulary_tensors(folder):
    """The embeddings, the output matrix, which may be tied to them, and the output bias, if there is one."""
    model = AutoModelForMaskedLM.from_pretrained(folder)
    return [
        weight.data for weight in (model.get_input_embeddings().weight, *model.get_output_embeddings().parameters())
    ]


@pytest.mark.parametrize("name", LOOKALIKES)
def test_todays_encoders_are_exported_with_new_words(tmp_path, name):
    model, sentence = saved_encoder(name, tmp_path / "model"), "the interclass of the interclass"
    (tmp_path / "text.txt").write_text(f"{sentence}\n" * 9)
    extend_tokenizer([str(tmp_path / "text.txt")], ReadOptions(), model, 1, tmp_path / "new", 100, 0)
    ids, *_ = dataset_ids(tmp_path / "new", [sentence] * 99, tmp_path)
    write_run(tmp_path / "run", [f"data.train={tmp_path}/data", f"model.init_from={model}", "objective.unit=word"])
    (tmp_path / "data.idx").unlink()  # spares measuring a loss for the card
    export(tmp_path / "run", tmp_path / "export")

    assert AutoTokenizer.from_pretrained(tmp_path / "export").encode(sentence, add_special_tokens=False) == ids
    pieces = AutoTokenizer.from_pretrained(model).encode(" interclass", add_special_tokens=False)
    for before, after in zip(vocabulary_tensors(model), vocabulary_tensors(tmp_path / "export"), strict=True):
        assert len(pieces) > 1 and ids[-1] == len(before)
        torch.testing.assert_close(after, torch.cat([before, before[pieces].mean(0, keepdim=True)]))


def test_an_unresized_model_can_move_to_another_tokenizer(folders, tmp_path):
    saved_model(folders["wordpiece"], tmp_path / "model")
    expected = adapt(tmp_path / "model", folders["bpe"], "model.new_tokenizer=true")
    add_tokens(tmp_path / "model", tmp_path / "model")
    torch.testing.assert_close(adapt(tmp_path / "model", folders["bpe"], "model.new_tokenizer=true"), expected)


def edited(source, folder, edit):
    path = shutil.copytree(source, folder, dirs_exist_ok=True) / "tokenizer.json"
    pipeline = json.loads(path.read_text())
    edit(pipeline)
    path.write_text(json.dumps(pipeline))
    return folder


def append_entries(pipeline):
    pipeline["model"]["vocab"] |= {"zygo": SIZE, "##morph": SIZE + 1}


def test_entries_appended_to_the_vocabulary_are_spelt_in_its_notation(folders, tmp_path):
    before = saved_model(folders["wordpiece"], tmp_path / "model")
    after = adapt(tmp_path / "model", edited(folders["wordpiece"], tmp_path / "new", append_entries))
    old = AutoTokenizer.from_pretrained(folders["wordpiece"])
    first, *morph = old.encode("9morph", add_special_tokens=False)
    assert old.decode(first) == "9"
    torch.testing.assert_close(after[0][SIZE + 1], before[0][morph].mean(0))

    # In the model's own folder they may as well be the end of another model's vocabulary.
    edited(folders["wordpiece"], tmp_path / "model", append_entries)
    with pytest.raises(UserError, match=r"vocabulary of 509, but its tokenizer has 511.*a separate folder"):
        adapt(tmp_path / "model", tmp_path / "model")


def lowercase(pipeline):
    pipeline["normalizer"] = {"type": "Lowercase"}


def swap_two_ids(pipeline):
    vocabulary = pipeline["model"]["vocab"]
    vocabulary["y"], vocabulary["z"] = vocabulary["z"], vocabulary["y"]


def drop_merges(pipeline):
    pipeline["model"]["merges"] = []


def drop_late_merges(pipeline):
    del pipeline["model"]["merges"][-5:]


def drop_dots(pipeline):
    dotless = {"type": "Replace", "pattern": {"String": "I"}, "content": "\u0131"}
    pipeline["normalizer"]["normalizers"].insert(0, dotless)


def limit_words(pipeline):
    pipeline["model"]["max_input_chars_per_word"] = 20


@pytest.mark.parametrize(
    ("kind", "edit"),
    [
        *(("wordpiece", edit) for edit in (lowercase, swap_two_ids, drop_dots, limit_words)),
        *(("bpe", edit) for edit in (drop_merges, drop_late_merges)),
    ],
)
def test_a_larger_tokenizer_with_other_ids_or_rules_is_refused(folders, tmp_path, kind, edit):
    saved_model(folders[kind], tmp_path / "model")
    other = edited(add_tokens(folders[kind], tmp_path / "added"), tmp_path / "other", edit)
    with pytest.raises(UserError, match=r"has another tokenizer.*model\.new_tokenizer=true"):
        adapt(tmp_path / "model", other)


def test_a_dataset_whose_larger_tokenizer_is_no_extension_or_is_gone_gets_the_right_advice(folders, text, tmp_path):
    saved_model(folders["wordpiece"], tmp_path / "model")
    other = edited(add_tokens(folders["wordpiece"], tmp_path / "added"), tmp_path / "other", drop_dots)
    command("preprocess", text, "--tokenizer", other, "--output", tmp_path / "data").check()
    settings = [f"data.train={tmp_path}/data", f"model.init_from={tmp_path}/model"]
    with pytest.raises(UserError, match=r"has another tokenizer.*model\.new_tokenizer=true"):
        prepared(*settings)
    shutil.rmtree(other)
    with pytest.raises(UserError, match="other doesn't exist"):
        prepared(*settings)


def test_new_tokenizer_is_called_needless_only_if_the_rules_are_the_same_too(folders, tmp_path, caplog):
    saved_model(folders["wordpiece"], tmp_path / "model")
    adapt(tmp_path / "model", edited(folders["wordpiece"], tmp_path / "other", drop_dots), "model.new_tokenizer=true")
    assert "isn't needed" not in caplog.text
    adapt(tmp_path / "model", folders["wordpiece"], "model.new_tokenizer=true")
    assert "isn't needed" in caplog.text


def test_a_run_continues_on_its_extended_tokenizer_with_no_setting_and_resumes(trainings, text, tmp_path):
    first = trainings.once()
    command("tokenizer", text, "--extend", first.folder, "--add", 1, "--output", tmp_path / "new").check()
    command("preprocess", text, "--tokenizer", tmp_path / "new", "--output", tmp_path / "data").check()
    settings = [f"data.train={tmp_path}/data", f"model.init_from={first.folder}", "model.init_with=decoder,optimizer"]
    settings += ["optimizer.lr=0", "train.steps=2", "train.validate_every=0"]
    assert architecture_of(load_config("tiny", [*trainings.settings, *settings]), None)[0].vocab_size == SIZE + 1
    moments = prepared(*trainings.settings, *settings).start.optimizer_state["exp_avg_sq"]
    old_tokenizer, names = first.checkpoint() / "tokenizer", first.tensors().keys() & VOCAB_TENSORS
    assert_grown(map(first.tensors("exp_avg_sq").get, names), map(moments, names), old_tokenizer, ["zygomorph"])

    trainings.run([*settings, "run.stop_step=1"], folder=tmp_path / "run").outcome.check()
    shutil.rmtree(tmp_path / "new")  # a resumed run has its own copy
    second = trainings.run(settings, folder=tmp_path / "run")
    assert_grown(map(first.tensors().get, names), map(second.tensors().get, names), old_tokenizer, ["zygomorph"])


@pytest.mark.slow
def test_bert_with_500_words_of_the_novels_is_continued_and_loads_in_transformers(shared_data, tmp_path):
    bert, corpus = "google-bert/bert-base-uncased", shared_data / "corpus"
    options = ["--extend", bert, "--add", 500, "--output", tmp_path / "tokenizer", "--json"]
    [fit] = command("tokenizer", corpus / "novels-train.jsonl.gz", *options).json()["sources"].values()
    assert fit["tokens_per_word"] < fit["tokens_per_word_before"] - 0.02

    with gzip.open(corpus / "novels-train.jsonl.gz", "rt") as lines:
        (tmp_path / "text.jsonl").write_text(line := next(lines))
    command(
        "preprocess", tmp_path / "text.jsonl", "--tokenizer", tmp_path / "tokenizer", "--output", tmp_path / "d"
    ).check()
    ids = open_dataset(tmp_path / "d", None).tokens.tolist()
    settings = f"model.init_from={bert} data.train={tmp_path}/d run.dir={tmp_path}/run data.seq_len=32 train.steps=2"
    command("train", "continue", *settings.split(), "train.global_batch=2", "train.precision=fp32", timeout=900).check()
    (tmp_path / "d.idx").unlink()  # spares measuring a loss for the card
    export(tmp_path / "run", tmp_path / "model")

    model, loading = AutoModelForMaskedLM.from_pretrained(tmp_path / "model", output_loading_info=True)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "model")
    assert model.config.vocab_size == len(tokenizer) == 31_022 and not loading["missing_keys"]
    assert tokenizer.encode(json.loads(line)["text"], add_special_tokens=False) == ids and max(ids) >= 30_522
    filled = pipeline("fill-mask", model, tokenizer=tokenizer)("Esmond went to Paris, the capital of [MASK].")
    assert filled[0]["sequence"] == "esmond went to paris, the capital of france."
    shutil.rmtree(tmp_path)  # gigabytes
