"""Models that others made: what their outputs mean, and what is wrong with them."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from megabpdec.errors import UserError
from megabpdec.finetune.job import evaluate, finetune
from megabpdec.finetune.models import Backbone
from tests.convert.helpers import write_run

GENERIC = "LABEL_0 LABEL_1"
DEV = {
    "sst2": "sentence\tlabel\nthe\t1\nof\t1\nis\t1\nto\t0\n",
    "classify": "text\tlabel\nthe\tSpam\nof\tSpam\nis\tSpam\nto\tHam\n",
    "rte": "sentence1\tsentence2\tlabel\n" + "the\tof\tentailment\n" * 3 + "the\tof\tnot_entailment\n",
    "mnli": "sentence1\tsentence2\tgold_label\n" + "the\tof\tentailment\n" * 3 + "the\tof\tneutral\n",
    "stsb": "sentence1\tsentence2\tscore\nthe\tof\t1.5\n",
    "ner": "the\tB-person\n",
}


@pytest.fixture
def accuracy(small_model, tmp_path):
    """Of a model that always chooses its last output."""

    def accuracy(task, names, *overrides, head="ForSequenceClassification", **options):
        model = small_model(head, id2label=dict(enumerate(names.split())), **options)
        tensors = load_file(f"{model}/model.safetensors")
        save_file(tensors | {"classifier.bias": 100.0 * torch.arange(len(names.split()))}, f"{model}/model.safetensors")
        (tmp_path / "dev.tsv").write_text(DEV[task])
        return evaluate(task, model, tmp_path / "dev.tsv", None, overrides)["accuracy"]

    return accuracy


@pytest.mark.parametrize(
    ("task", "names", "overrides", "expected"),
    [
        ("sst2", "NEGATIVE POSITIVE", [], 75),
        ("sst2", "positive negative", [], 25),
        ("sst2", GENERIC, [], 75),
        ("sst2", "good bad", ["model.labels=1,0"], 25),
        ("mnli", "contradiction neutral ENTAILMENT", [], 75),
        ("mnli", "entailment contradiction neutral", [], 25),
        ("rte", GENERIC, ["model.labels=not_entailment,entailment"], 75),
        ("classify", "ham spam", [], 75),
        ("classify", "spam ham other", [], 0),
    ],
)
def test_outputs_are_matched_to_labels_by_name(accuracy, task, names, overrides, expected):
    assert accuracy(task, names, *overrides) == expected


@pytest.mark.parametrize(
    ("task", "names", "options", "message"),
    [
        ("rte", GENERIC, {}, "named 'LABEL_0', 'LABEL_1', .* are 'entailment', 'not_entailment'.*model.labels"),
        ("mnli", f"{GENERIC} LABEL_2", {}, "model.labels"),
        ("sst2", "not_equivalent equivalent", {}, "model.labels"),
        ("sst2", "negative neutral positive", {}, "has 3 outputs .* sst2 needs 2"),
        ("stsb", GENERIC, {}, "has 2 outputs .* stsb needs 1"),
        ("classify", GENERIC, {}, "line 2: the label 'Spam' is not among 'LABEL_0', 'LABEL_1'.*model.labels"),
        ("classify", "ham spam", {"problem_type": "multi_label_classification"}, "has no head for classify"),
        ("sst2", "negative positive", {"head": "ForTokenClassification"}, "has no head for sst2"),
        ("sst2", "negative positive", {"head": "ForMaskedLM"}, "has no head for sst2.*megabpdec finetune"),
        ("ner", "O B-PER I-PER", {"head": "ForTokenClassification"}, "'B-person' is not among 'O', 'B-PER'"),
    ],
)
def test_outputs_of_unknown_meaning_are_refused(accuracy, task, names, options, message):
    with pytest.raises(UserError, match=message):
        accuracy(task, names, **options)


def drop_a_tensor(folder):
    tensors = load_file(folder / "model.safetensors")
    del tensors["bert.encoder.layer.0.output.dense.weight"]
    save_file(tensors, folder / "model.safetensors")


def ask_for_its_own_code(folder):
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    (folder / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (drop_a_tensor, "lacks the tensor bert.encoder.layer.0.output.dense.weight"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut"), "truncated or damaged"),
        (lambda folder: [path.unlink() for path in folder.glob("tokenizer*")], "holds no tokenizer"),
        (lambda folder: (folder / "config.json").unlink(), "is not a run"),
        (ask_for_its_own_code, "needs custom code"),
    ],
)
def test_a_damaged_model_is_refused(small_model, toy_data, damage, message):
    folder = Path(small_model())
    damage(folder)
    with pytest.raises(UserError, match=message):
        finetune("classify", str(folder), toy_data("classify"), None)
    assert not (folder / "ran").exists()


def test_robertas_positions_start_after_its_padding_id(small_model):
    folder = small_model()
    transformers.RobertaConfig(max_position_embeddings=34, pad_token_id=1, num_hidden_layers=1).save_pretrained(folder)
    assert Backbone(folder, folder).max_positions == 32


def test_positions_that_a_run_did_not_train_are_used_only_on_request(trainings, tmp_path, caplog):
    run = str(write_run(tmp_path / "run", trainings.settings, "data.seq_len=32 model.max_positions=512").folder)
    for split in ("train", "dev"):
        (tmp_path / f"{split}.csv").write_text("text,label\n" + f"{'the ' * 300},0\n{'of ' * 300},1\n" * 2)
    for length, overrides in ((32, []), (64, ["data.seq_len=64"])):
        caplog.clear()
        finetune("classify", run, tmp_path, tmp_path / str(length), ["train.steps=1", *overrides])
        assert json.loads((tmp_path / f"{length}/finetune.json").read_text())["seq_len"] == length
        assert ("trained on at most 32 tokens" in caplog.text) == (length > 32)
        assert f"4 of 4 examples are cut to data.seq_len={length}" in caplog.text


def test_a_config_chooses_neither_the_kernel_nor_the_outputs(small_model, toy_data, tmp_path):
    config = Path(small_model()) / "config.json"
    wishes = {"attn_implementation": "flash_attention_2", "return_dict": False}
    config.write_text(json.dumps(json.loads(config.read_text()) | wishes))
    finetune("classify", str(config.parent), toy_data("classify"), tmp_path, ["train.steps=1"])
    assert (tmp_path / "model.safetensors").stat().st_mode == (tmp_path / "config.json").stat().st_mode


def test_a_full_disk_leaves_nothing(backbone, toy_data, tmp_path, monkeypatch):
    def fail(*_, **__):
        raise SafetensorError("No space left on device")

    monkeypatch.setattr(transformers.PreTrainedModel, "save_pretrained", fail)
    with pytest.raises(UserError, match=r"Can't write .* No space left"):
        finetune("classify", backbone, toy_data("classify"), tmp_path / "model", ["train.steps=1"])
    assert list(tmp_path.iterdir()) == []
