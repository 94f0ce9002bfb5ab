"""A model's folder as people save it: `import` and `evaluate` give the model's own outputs, or say what differs."""

import json
import logging
import shutil
import zipfile
from argparse import Namespace
from collections import OrderedDict
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file, save_model

from megabpdec.convert.export import export, import_model
from megabpdec.convert.sources import open_model
from megabpdec.errors import UserError
from megabpdec.finetune.job import LOCAL
from megabpdec.finetune.models import Backbone, is_hf_model
from megabpdec.finetune.settings import load_settings
from megabpdec.finetune.tasks import find_task
from megabpdec.preprocess.tokenizer_training import TokenizerSpec, train_tokenizer
from tests.convert.helpers import hf_model

VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "The", "the", "mill", "##er"]
SMALL = {"num_hidden_layers": 2, "vocab_size": len(VOCABULARY), "max_position_embeddings": 16}
IDS = torch.tensor([[2, 5, 7, 8, 3]])
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0a\nsize 440449768\n"
QUERY = "bert.encoder.layer.0.attention.self.query"


def save(model, folder):
    model.save_pretrained(folder)
    (folder / "vocab.txt").write_text("\n".join(VOCABULARY) + "\n")
    (folder / "tokenizer_config.json").write_text('{"do_lower_case": false}')
    return folder


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    """A masked LM and a classifier, each with its folder."""
    kinds = (transformers.AutoModelForPreTraining, transformers.AutoModelForSequenceClassification)
    models = [hf_model("bert", kind, **SMALL) for kind in kinds]
    return [(model, save(model, tmp_path_factory.mktemp("original"))) for model in models]


def load_classifier(name):
    assert is_hf_model(str(name))
    head = find_task("classify").head(["a", "b"], load_settings([], {}))
    return Backbone(str(name), str(name)).load_for_evaluation(head, LOCAL).model.eval()


# Each of these changes a folder, and may return the path to give instead of it.


def config(*removed, file="config.json", encoding="utf-8", **changes):
    def change(folder):
        content = json.loads((folder / "config.json").read_text()) | changes
        (folder / "config.json").unlink()
        (folder / file).write_text(json.dumps({k: v for k, v in content.items() if k not in removed}), encoding)

    return change


def weights(edit=lambda tensors: tensors, file="pytorch_model.bin", named=False, **options):
    def change(folder):
        content = edit(load_file(folder / "model.safetensors"))
        if not named:
            (folder / "model.safetensors").unlink()
        (save_file if file.endswith(".safetensors") else torch.save)(content, folder / file, **options)
        return folder / file if named else None

    return change


def renamed(old, new, prefix=""):
    return lambda tensors: {prefix + key.replace(old, new): tensor for key, tensor in tensors.items()}


def prefixed(prefix):
    return renamed("", "", prefix)


def adding(more, file="pytorch_model.bin"):
    return weights(lambda tensors: tensors | more, file)


def files(*removed, **contents):
    """A double underscore in a name stands for a dot."""

    def change(folder):
        for name in removed:
            (folder / name).unlink()
        for name, text in contents.items():
            (folder / name.replace("__", ".")).write_text(text)

    return change


def moved_to(*subfolders):
    def change(folder):
        present = list(folder.iterdir())
        for subfolder in subfolders:
            (folder / subfolder).mkdir(parents=True)
            for file in present:
                shutil.copy(file, folder / subfolder)
        for file in present:
            file.unlink()

    return change


def both(*changes):
    return lambda folder: [change(folder) for change in changes][-1]


def spoiled(tensors):
    return {key: tensor + 1 for key, tensor in tensors.items()}


def training_state(tensors):
    optimizer = {"state": {0: {"exp_avg": torch.zeros(3)}}}
    return {"model": prefixed("module.")(tensors), "optimizer": optimizer, "args": Namespace(lr=np.float64(0.1))}


def hub_cache(folder):
    moved_to("snapshots/aaa", "snapshots/bbb")(folder)
    weights(spoiled)(folder / "snapshots/aaa")
    (folder / "refs").mkdir()
    (folder / "refs/main").write_text("bbb")


def shards(folder, stale=True):
    """An earlier save's shard is still there, and the first shard has a stale copy of the second's tensors."""
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    places = {key: f"model-0000{1 + index % 2}-of-00002.safetensors" for index, key in enumerate(tensors)}
    for file in set(places.values()):
        save_file(spoiled(tensors) | {key: tensors[key] for key in tensors if places[key] == file}, folder / file)
    if stale:
        save_file(spoiled(tensors), folder / "model-00003-of-00003.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


def stale_bin(folder):
    torch.save(spoiled(load_file(folder / "model.safetensors")), folder / "pytorch_model.bin")


def views_of_two_storages(tensors):
    """As DeepSpeed saves them: the matrices in one storage, and the vectors in another."""
    groups = [{key: tensor for key, tensor in tensors.items() if tensor.ndim == ndim} for ndim in (1, 2)]
    views = {}
    for group in groups:
        parts = torch.cat([t.t().flatten() for t in group.values()]).split([t.numel() for t in group.values()])
        views |= {key: part.view(group[key].shape[::-1]).t() for key, part in zip(group, parts, strict=True)}
    return {key: views[key] for key in tensors}


class AsInPython2(dict):
    def __reduce__(self):
        return OrderedDict, (list(map(list, self.items())),)


def without_checksums(folder):
    with torch.utils.serialization.config.patch("save.compute_crc32", False):
        weights()(folder)


BEFORE_ZIP = {"_use_new_zipfile_serialization": False}
TRAINER_FILES = files(optimizer__pt="", training_args__bin="", rng_state__pth="", scheduler__pt="")
READABLE = {
    "no model_type": config("model_type"),
    "Google's config": config("model_type", "architectures", "pad_token_id", "layer_norm_eps", file="bert_config.json"),
    "byte-order mark": config(encoding="utf-8-sig"),
    "UTF-16": config(encoding="utf-16"),
    "gamma and beta": weights(lambda t: renamed("Norm.weight", "Norm.gamma")(renamed("Norm.bias", "Norm.beta")(t))),
    "DDP around torch.compile": weights(prefixed("module._orig_mod."), "model.safetensors"),
    "compiled layers": weights(renamed("layer.1.", "layer.1._orig_mod.")),
    "the encoder under another name": weights(renamed("bert.", "backbone.")),
    "Lightning": weights(lambda t: {"epoch": 3, "state_dict": prefixed("model.")(t)}, "epoch=3.ckpt"),
    "a training loop's state": weights(training_state, "best.pt", named=True),
    "an average beside the model": weights(lambda tensors: tensors | prefixed("ema.")(spoiled(tensors))),
    "position_ids": adding({"bert.embeddings.position_ids": torch.arange(16)[None]}),
    "a variant": both(weights(file="model.fp32.safetensors"), TRAINER_FILES),
    "Trainer's only checkpoint": both(TRAINER_FILES, moved_to("checkpoint-500")),
    "the Hub's cache": hub_cache,
    "the config's path": lambda folder: folder / "config.json",
    "views, before PyTorch 1.6": weights(views_of_two_storages, **BEFORE_ZIP),
    "no checksums": without_checksums,
    "Python 2": weights(AsInPython2, **BEFORE_ZIP),
    "Parameters": weights(lambda tensors: {key: torch.nn.Parameter(value) for key, value in tensors.items()}),
    "stale shards": shards,
    "a stale .bin": stale_bin,
}


@pytest.mark.parametrize("case", READABLE)
def test_the_outputs_are_the_saved_models(originals, tmp_path, case):
    (masked_lm, first), (classifier, second) = originals
    first, second = (shutil.copytree(folder, tmp_path / folder.name) for folder in (first, second))
    import_model(str(READABLE[case](first) or first), tmp_path / "imported")
    imported = transformers.AutoModelForPreTraining.from_pretrained(tmp_path / "imported")
    torch.testing.assert_close(imported.state_dict(), masked_lm.state_dict(), rtol=0, atol=0)
    assert torch.equal(imported(IDS).prediction_logits, masked_lm(IDS).prediction_logits)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "imported")("The miller").input_ids == IDS[0].tolist()
    assert torch.equal(load_classifier(READABLE[case](second) or second)(IDS).logits, classifier(IDS).logits)


def without(part):
    return weights(lambda tensors: {key: tensor for key, tensor in tensors.items() if part not in key})


def dangling(folder):
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors").symlink_to("../../blobs/0a")


def big_endian(folder):
    with mock.patch("sys.byteorder", "big"):
        weights(dict)(folder)


def two_encoders(tensors):
    return prefixed("teacher.")(spoiled(tensors)) | prefixed("student.")(tensors)


SQUARE = torch.ones(24, 24)
UNTYPED = ("model_type", "architectures")
REFUSED = {
    'Add its type.*"model_type": "roberta"': config(*UNTYPED, pad_token_id=1),
    "named for roberta, but its model type is bert": both(config(*UNTYPED), weights(renamed("bert.", "roberta."))),
    "a model with a config.json": files("config.json"),
    r"config.json is not valid JSON": files(config__json='{"model_type": "bert",}'),
    "only config.json, tf_model.h5, .*from_tf=True": files("model.safetensors", tf_model__h5=""),
    "no model.safetensors": both(files("model.safetensors"), TRAINER_FILES),
    "several files of weights: a.pt, b.pt": files("model.safetensors", a__pt="", b__pt=""),
    "add the shards' index": both(shards, files("model.safetensors.index.json")),
    "model-00002-of-00002.safetensors is missing": both(shards, files("model-00002-of-00002.safetensors")),
    "model.safetensors is a Git LFS pointer": files(model__safetensors=LFS_POINTER),
    "tokenizer.json is a Git LFS pointer": files(tokenizer__json=LFS_POINTER),
    "links to a missing file": dangling,
    "big-endian": big_endian,
    "several models: .*checkpoint-1000, .*checkpoint-500": moved_to("checkpoint-1000", "checkpoint-500"),
    "PEFT adapter.*merge_and_unload": files("config.json", "model.safetensors", adapter_config__json="{}"),
    "holds a PEFT adapter": files(adapter_config__json="{}"),
    "more tensors in them.*lora_A.*merge": weights(
        lambda t: prefixed("base_model.model.")(
            renamed(QUERY, f"{QUERY}.base_layer")(t) | {f"{QUERY}.lora_A.default.weight": torch.ones(2, 24)}
        )
    ),
    "is quantized": config(quantization_config={"load_in_8bit": True}),
    "query.scale.*quantized": adding({f"{QUERY}.scale": torch.ones(24)}),
    "query.weight is stored as int8.*quantized": adding({f"{QUERY}.weight": SQUARE.char()}),
    "query.bias is stored as I32": adding({f"{QUERY}.bias": SQUARE[0].int()}, "model.safetensors"),
    "query.weight is stored as F8_E5M2": adding({f"{QUERY}.weight": SQUARE.to(torch.float8_e5m2)}, "model.safetensors"),
    "dense.weight is stored as float8_e5m2": adding({"bert.pooler.dense.weight": SQUARE.to(torch.float8_e5m2)}),
    "dense.weight is stored as meta_tensor": adding({"bert.pooler.dense.weight": SQUARE.to("meta")}),
    "a whole pickled model": weights(lambda _: torch.nn.Linear(2, 2), **BEFORE_ZIP),
    "add the config": both(lambda folder: shutil.copytree(folder, folder / "checkpoint-5"), files("config.json")),
    "several encoders, under `teacher.bert.`, `student.bert.`": weights(two_encoders),
    "holds no state dict": weights(lambda _: torch.nn.Linear(2, 2)),
    "more layers.*num_hidden_layers=1": config(num_hidden_layers=1),
    r"lacks the tensor bert.encoder.layer.2\..*num_hidden_layers=3": config(num_hidden_layers=3),
    "lacks the tensor bert.encoder.layer.1.output.dense.bias": without("layer.1.output.dense.bias"),
    "its tensors, which are net.weight": weights(lambda _: {"net.weight": torch.ones(2)}),
    r"is \(9, 24\), but config.json implies \(11, 24\). Check vocab_size\.": config(vocab_size=11),
    r"query.weight is \(0,\)": adding({f"{QUERY}.weight": torch.ones(0)}),
    "relative": config(position_embedding_type="relative_key"),
    "custom code": config(model_type="own", auto_map={"AutoConfig": "own.Config"}),
    "has a vocabulary of 9, but its tokenizer has 10": files(vocab__txt="\n".join([*VOCABULARY, "more"])),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_refusal_names_what_differs(originals, tmp_path, message):
    folder = shutil.copytree(originals[1][1], tmp_path / "model")
    REFUSED[message](folder)
    with pytest.raises(UserError, match=message):
        import_model(str(folder), tmp_path / "imported")
    with pytest.raises(UserError, match=message):
        load_classifier(folder)
    assert not (tmp_path / "imported").exists()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
def test_half_precision_weights_keep_their_values(originals, tmp_path, dtype, file):
    folder = shutil.copytree(originals[0][1], tmp_path / "model")
    expected = load_file(folder / "model.safetensors")[f"{QUERY}.weight"].to(dtype).float()
    weights(lambda tensors: {key: tensor.to(dtype) for key, tensor in tensors.items()}, file)(folder)
    assert torch.equal(open_model(str(folder)).read("encoder.0.attention.qkv.weight")[:24], expected)


def test_of_tied_tensors_safetensors_may_keep_only_the_heads(tmp_path):
    model = hf_model("roberta", **SMALL, tokenizer_class="BertTokenizer")
    folder = save(model, tmp_path / "model")
    save_model(model, folder / "model.safetensors")
    assert "roberta.embeddings.word_embeddings.weight" not in load_file(folder / "model.safetensors")
    import_model(str(folder), tmp_path / "imported")
    imported = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path / "imported")
    assert torch.equal(imported(IDS).logits, model(IDS).logits)
    head = find_task("classify").head(["a", "b"], load_settings([], {}))
    tuned = Backbone("it", str(folder)).load_for_training(head, ["a", "b"], 1, LOCAL).model.eval()
    assert torch.equal(tuned.roberta(IDS)[0], model.roberta(IDS)[0])


def test_the_old_layout_of_sentence_transformers_becomes_todays(tmp_path):
    model, folder = hf_model("bert", transformers.AutoModel, **SMALL), tmp_path / "model"
    save(model, folder / "0_Transformer")
    (folder / "1_Pooling").mkdir()
    modules = [
        {"idx": index, "name": str(index), "path": f"{index}_{kind}", "type": f"sentence_transformers.models.{kind}"}
        for index, kind in enumerate(["Transformer", "Pooling"])
    ]
    for name, content in {
        "config.json": {"__version__": "0.4.1"},
        "modules.json": modules,
        "0_Transformer/sentence_bert_config.json": {"max_seq_length": 12},
        "1_Pooling/config.json": {"word_embedding_dimension": 24, "pooling_mode_mean_tokens": True},
    }.items():
        (folder / name).write_text(json.dumps(content))
    import_model(str(folder), tmp_path / "imported")
    assert [module["path"] for module in json.loads((tmp_path / "imported/modules.json").read_text())] == [
        "",
        "1_Pooling",
    ]
    assert json.loads((tmp_path / "imported/sentence_bert_config.json").read_text()) == {"max_seq_length": 12}
    assert torch.equal(transformers.AutoModel.from_pretrained(tmp_path / "imported")(IDS)[0], model(IDS)[0])
    assert Backbone("it", str(folder)).trained_length == 12


def test_an_added_token_without_a_row_starts_from_its_pieces(originals, tmp_path):
    model, folder = originals[1][0], shutil.copytree(originals[1][1], tmp_path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["miller"])
    tokenizer.save_pretrained(folder)
    old = model.get_input_embeddings().weight
    expected = torch.cat([old, old[None, [7, 8]].mean(1)])

    import_model(str(folder), tmp_path / "imported")
    imported = transformers.AutoModel.from_pretrained(tmp_path / "imported")
    head = find_task("classify").head(["a", "b"], load_settings([], {}))
    tuned = Backbone("it", str(folder)).load_for_training(head, ["a", "b"], 1, LOCAL).model
    for result in (imported, tuned):
        torch.testing.assert_close(result.get_input_embeddings().weight, expected)
        assert result.config.vocab_size == 10
    with pytest.raises(UserError, match="has a vocabulary of 9, but its tokenizer has 10"):
        load_classifier(folder)


def test_evaluate_names_the_tensors_that_the_standard_head_leaves_out(originals, tmp_path, caplog):
    folder = shutil.copytree(originals[1][1], tmp_path / "model")
    adding({"crf.transitions": torch.ones(2, 2)})(folder)
    load_classifier(folder)
    assert "are not used: crf.transitions." in caplog.text


@pytest.mark.parametrize(("labels", "level"), [(["LABEL_0", "LABEL_1"], logging.WARNING), (["a", "b"], logging.INFO)])
def test_finetune_says_once_which_tensors_start_anew(originals, tmp_path, caplog, labels, level):
    folder = shutil.copytree(originals[1][1], tmp_path / "model")
    weights(lambda tensors: {key: tensor for key, tensor in tensors.items() if key.startswith("bert.")})(folder)
    backbone, head = Backbone("it", str(folder)), find_task("classify").head(labels, load_settings([], {}))
    caplog.set_level(logging.INFO, "megabpdec")
    for seed in (1, 2):
        backbone.load_for_training(head, labels, seed, LOCAL)
    said = [record.levelno for record in caplog.records if "anew: classifier.weight, classifier.bias" in record.message]
    assert said == [level]


def test_layers_that_the_tasks_class_never_has_are_no_error(tmp_path):
    sizes = {"d_model": 8, "n_head": 2, "d_head": 4, "d_inner": 8, "vocab_size": len(VOCABULARY)}
    model = transformers.FunnelForMaskedLM(transformers.FunnelConfig(block_sizes=[1, 1], **sizes))
    model.config.tokenizer_class = "BertTokenizer"
    head = find_task("classify").head(["a", "b"], load_settings([], {}))
    tuned = Backbone("it", str(save(model, tmp_path))).load_for_training(head, ["a", "b"], 1, LOCAL).model
    torch.testing.assert_close(tuned.funnel.encoder.state_dict(), model.funnel.encoder.state_dict(), rtol=0, atol=0)


def test_a_shared_storage_is_read_once(originals, tmp_path, monkeypatch):
    folder = shutil.copytree(originals[1][1], tmp_path / "model")
    weights(views_of_two_storages)(folder)
    names, read = [], zipfile.ZipFile.read
    monkeypatch.setattr(zipfile.ZipFile, "read", lambda archive, name: names.append(name) or read(archive, name))
    assert torch.equal(load_classifier(folder)(IDS).logits, originals[1][0](IDS).logits)
    assert [name for name in names if "/data/" in name] == ["pytorch_model/data/0", "pytorch_model/data/1"]


def test_what_was_assumed_or_had_no_effect_is_said(originals, tmp_path, caplog):
    folder = shutil.copytree(originals[0][1], tmp_path / "model")
    both(config(*UNTYPED), stale_bin)(folder)
    import_model(str(folder), tmp_path / "imported", tokenizer=str(originals[0][1]))
    export(tmp_path / "imported", tmp_path / "exported", as_encoder=True)
    for warning in (
        "read as BERT",
        "and not pytorch_model.bin",
        "--tokenizer isn't needed",
        "--as-encoder has no effect",
    ):
        assert caplog.text.count(warning) == 1


def test_a_tokenizer_that_ignores_add_prefix_space_is_pointed_out(tmp_path):
    tokenizer = train_tokenizer(["a mill, a miller"], TokenizerSpec("bpe", 270), "bpe")
    hf_model("bert", **SMALL | {"vocab_size": tokenizer.vocab_size}).save_pretrained(tmp_path)
    tokenizer.save(tmp_path)
    import_model(str(tmp_path), tmp_path / "imported")
    assert "put a space before each word" in (tmp_path / "imported/README.md").read_text()
