"""Importing models that `transformers` itself wrote, and passing their untrained tensors through a run."""

import json
from pathlib import Path
from typing import ClassVar

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForMaskedLM, AutoModelForPreTraining

from megabpdec.convert.export import export, import_model
from megabpdec.convert.hf import classes
from megabpdec.convert.hf.classes import HF_CLASSES, HFRoberta
from megabpdec.convert.sources import open_model
from megabpdec.convert.verify import compare_encoders
from megabpdec.errors import UserError
from megabpdec.model.families import FAMILIES
from tests.convert.helpers import combinations, hf_model, prepared
from tests.jobs import command


def assert_identical(model, folder, kind=AutoModelForPreTraining):
    again, loading = kind.from_pretrained(folder, output_loading_info=True)
    assert not loading["missing_keys"]
    torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)


def save_pickled(model, folder, shards=1, **options):
    model.config.save_pretrained(folder)
    files = [f"pytorch_model-{shard}.bin" for shard in range(shards)] if shards > 1 else ["pytorch_model.bin"]
    places = {key: files[index % shards] for index, key in enumerate(model.state_dict())}
    for file in files:
        torch.save({key: t for key, t in model.state_dict().items() if places[key] == file}, folder / file, **options)
    if shards > 1:
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))


SAVERS = {
    "safetensors": lambda model, folder: model.save_pretrained(folder, max_shard_size="50KB"),
    "bin": save_pickled,
    "bin in shards": lambda model, folder: save_pickled(model, folder, shards=3),
    "bin before zip": lambda model, folder: save_pickled(model, folder, _use_new_zipfile_serialization=False),
}


@pytest.mark.parametrize(("model_type", "saver"), combinations(["bert", "xlm-roberta", "megatron-bert"], SAVERS))
def test_every_tensor_survives_import_and_export(tmp_path, caplog, model_type, saver):
    model = hf_model(model_type, AutoModelForPreTraining)
    SAVERS[saver](model, tmp_path / "source")
    facts = import_model(str(tmp_path / "source"), tmp_path / "imported")
    assert facts["largest_logit_difference"] < 1e-5 and "not used" not in caplog.text
    export(tmp_path / "imported", tmp_path / "exported")
    assert_identical(model, tmp_path / "exported")


def test_a_new_class_is_one_entry(tmp_path, monkeypatch):
    class HFData2VecText(HFRoberta):
        model_type, class_prefix, base_model_prefix = "data2vec-text", "Data2VecText", "data2vec_text"
        tensor_names: ClassVar = {
            ours: theirs.replace("roberta.", "data2vec_text.") for ours, theirs in HFRoberta.tensor_names.items()
        }

    monkeypatch.setitem(HF_CLASSES, "data2vec-text", HFData2VecText())
    monkeypatch.setitem(FAMILIES, "data2vec-text", FAMILIES["roberta"])
    model = hf_model("data2vec-text")
    model.save_pretrained(tmp_path / "source")
    facts = import_model(str(tmp_path / "source"), tmp_path / "imported")
    assert facts["class"] == "Data2VecTextForMaskedLM" and facts["largest_logit_difference"] < 1e-5
    assert_identical(model, tmp_path / "imported", AutoModelForMaskedLM)


@pytest.mark.slow
def test_the_pooler_and_nsp_head_outlast_training_a_resume_and_a_later_run(manual, tmp_path):
    model = hf_model("bert", AutoModelForPreTraining)
    model.save_pretrained(tmp_path / "source")
    importing = ["import", tmp_path / "source", "--tokenizer", manual / "tokenizer", "--output", tmp_path / "imported"]
    assert command(*importing, "--json").json()["carried"] == "classifier, pooler"

    def train(source, folder, *settings):
        common = [f"data.train={manual}/all", "train.steps=2", "train.global_batch=2", "checkpoint.keep=1"]
        return command("train", "tiny", *common, f"model.init_from={source}", f"run.dir={tmp_path / folder}", *settings)

    train(tmp_path / "imported", "first", "run.stop_step=1").check()
    train(tmp_path / "imported", "first").check()
    train(tmp_path / "first", "second").check()
    export(tmp_path / "second", tmp_path / "exported")
    again = AutoModelForPreTraining.from_pretrained(tmp_path / "exported").state_dict()
    same = {name for name, tensor in model.state_dict().items() if torch.equal(tensor, again[name])}
    assert same == {f"{m}.{kind}" for m in ("bert.pooler.dense", "cls.seq_relationship") for kind in ("weight", "bias")}

    last = tmp_path / "second/checkpoints/step-00000002"
    assert not any("pair" in name for file in last.glob("exp_avg*") for name in load_file(file))
    (last / "carried.safetensors").unlink()
    with pytest.raises(UserError, match=r"carried\.safetensors is missing"):
        export(last, tmp_path / "lost")


def test_a_bare_encoder_with_old_names_is_given_a_head_only_when_it_trains(manual, tmp_path, caplog):
    model = hf_model("bert", AutoModel)
    model.save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    old = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): t for name, t in tensors.items()
    }
    save_file(old, tmp_path / "model.safetensors", {"format": "pt"})
    facts = import_model(str(tmp_path), tmp_path / "imported")
    assert "largest_logit_difference" not in facts and facts["class"] == "BertModel"
    assert json.loads((tmp_path / "imported/config.json").read_text())["architectures"] == ["BertModel"]
    assert load_file(tmp_path / "imported/model.safetensors").keys() == tensors.keys()
    assert_identical(model, tmp_path / "imported", AutoModel)
    prepared(f"data.train={manual}/all", f"model.init_from={tmp_path}/imported")
    assert "no masked-LM head" in caplog.text

    del old["encoder.layer.1.output.dense.bias"]
    save_file(old, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=r"lacks the tensor bert\.encoder\.layer\.1\.output\.dense\.bias"):
        open_model(str(tmp_path))


@pytest.mark.parametrize(
    ("in_head", "in_output", "warning"),
    [(2, 1, "cls.predictions.bias isn't used"), (1, 0, "decoder.bias is all zeros"), (0, 1, ""), (None, 1, "")],
)
def test_the_output_layers_copy_of_the_bias_counts_unless_it_is_zero(tmp_path, caplog, in_head, in_output, warning):
    model, bias = hf_model("bert"), torch.linspace(-1, 1, 512)
    model.config.save_pretrained(tmp_path)
    tensors = model.state_dict() | {"cls.predictions.decoder.bias": in_output * bias}
    del tensors["cls.predictions.bias"]
    if in_head is not None:
        tensors["cls.predictions.bias"] = in_head * bias
    torch.save(tensors, tmp_path / "pytorch_model.bin")
    assert import_model(str(tmp_path), tmp_path / "out")["largest_logit_difference"] < 1e-5
    assert torch.equal(load_file(tmp_path / "out/model.safetensors")["cls.predictions.bias"], bias)
    assert warning in caplog.text if warning else "cls.predictions" not in caplog.text


def test_a_folder_as_another_trainer_leaves_it(tmp_path):
    model = hf_model("bert", return_dict=False)
    model.save_pretrained(tmp_path)
    (tmp_path / "checkpoints/epoch-1").mkdir(parents=True)
    import_model(str(tmp_path), tmp_path / "out")
    assert_identical(model, tmp_path / "out", AutoModelForMaskedLM)


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_the_check_catches_a_mix_up_that_a_round_trip_would_hide(tmp_path, monkeypatch, dtype):
    hf_model("bert").save_pretrained(tmp_path / "source")
    query, key, value = HF_CLASSES["bert"].tensor_names["layer.attention.qkv"].split()
    monkeypatch.setitem(HF_CLASSES["bert"].tensor_names, "layer.attention.qkv", f"{key} {query} {value}")
    with pytest.raises(UserError, match="outputs that differ by"):
        export(tmp_path / "source", tmp_path / "exported", dtype=dtype)
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


def test_the_check_catches_a_theta_that_barely_changes_short_inputs(tmp_path, monkeypatch):
    hf_model("eurobert", rope_theta=1e6).save_pretrained(tmp_path / "source")
    monkeypatch.setattr(classes, "_rope_to_config", lambda theta: {"rope_theta": theta + 1})
    with pytest.raises(UserError, match="another window or RoPE theta in layer 0"):
        export(tmp_path / "source", tmp_path / "exported")


def test_the_check_is_long_enough_to_catch_a_misread_window(tmp_path, monkeypatch):
    hf_model("modernbert", local_attention=1100).save_pretrained(tmp_path / "source")
    read = classes._layer_types_from_config
    monkeypatch.setattr(classes, "_layer_types_from_config", lambda *args, scale: read(*args, scale=2 * scale))
    model = open_model(str(tmp_path / "source"))
    with pytest.raises(UserError, match="outputs that differ by"):
        compare_encoders(model, model, torch.float32)


def test_weights_too_large_for_fp16_are_refused(tmp_path):
    model = hf_model("bert")
    model.bert.embeddings.position_embeddings.weight.data[5, 0] = 1e5
    model.save_pretrained(tmp_path)
    with pytest.raises(UserError, match="overflow"):
        export(tmp_path, tmp_path / "half", dtype="fp16")


def test_a_pickle_is_read_without_running_it(tmp_path):
    class Touches:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    model = hf_model("bert")
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict() | {"extra": Touches()}, tmp_path / "pytorch_model.bin")
    import_model(str(tmp_path), tmp_path / "out")
    assert_identical(model, tmp_path / "out", AutoModelForMaskedLM)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("saver", SAVERS)
def test_a_truncated_file_is_named(tmp_path, saver):
    SAVERS[saver](hf_model("bert"), tmp_path)
    path = max(tmp_path.iterdir(), key=lambda path: path.stat().st_size)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(UserError, match=f"{path} is truncated"):
        open_model(str(tmp_path))


def test_tensors_that_contradict_the_config_are_refused(tmp_path):
    model = hf_model("bert", AutoModelForMaskedLM, tie_word_embeddings=False)
    model.config.tie_word_embeddings = True
    save_pickled(model, tmp_path)
    with pytest.raises(UserError, match="output matrix differs"):
        open_model(str(tmp_path))
    model = hf_model("bert")
    model.config.intermediate_size = 41
    save_pickled(model, tmp_path)
    with pytest.raises(UserError, match=r"is \(40, 24\), but config.json implies \(41, 24\)\. Check intermediate_size"):
        open_model(str(tmp_path))
