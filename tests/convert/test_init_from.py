"""Starting from models that `transformers` itself wrote."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModel, AutoModelForMaskedLM

from megabpdec.convert.stock_config import from_stock
from megabpdec.convert.stock_model import StockModel
from megabpdec.errors import UserError
from tests.jobs import command

SHAPE = {
    "num_hidden_layers": 3,
    "hidden_size": 24,
    "num_attention_heads": 2,
    "intermediate_size": 40,
    "vocab_size": 512,
}
SPECIAL_IDS = {"pad_token_id": 0, "bos_token_id": 2, "cls_token_id": 2, "eos_token_id": 3, "sep_token_id": 3}
PLAIN_MLM = [
    "decoder.layers=0",
    "objective.hide=none",
    "model.dropout=0",
    "optimizer.lr=0",
    "train.steps=1",
    "train.precision=fp32",
]


def stock_model(model_type, kind=AutoModelForMaskedLM, **settings):
    torch.manual_seed(0)
    model = kind.from_config(AutoConfig.for_model(model_type, **SHAPE | SPECIAL_IDS | settings)).eval()
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return model


def assert_same_loss(model, settings, tmp_path, ranks=1, tolerance=1e-5):
    arguments = ["tiny", *PLAIN_MLM, "train.global_batch=4", f"run.dir={tmp_path}/run", *settings]
    command("train", *arguments, ranks=ranks).check()
    sequences = command("preview", *arguments, "--json").json()
    with torch.no_grad():
        logits = torch.cat([model(torch.tensor([sequence["input_ids"]])).logits[0] for sequence in sequences])
    expected = torch.nn.functional.cross_entropy(logits, torch.tensor([i for s in sequences for i in s["labels"]]))
    assert json.loads((tmp_path / "run/metrics.jsonl").read_text())["loss"] == pytest.approx(
        expected.item(), abs=tolerance
    )


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("bert", {"hidden_act": "gelu_new", "layer_norm_eps": 0.01}),
        ("roberta", {"max_position_embeddings": 65, "type_vocab_size": 1}),
        ("megatron-bert", {}),
        ("modernbert", {"global_attn_every_n_layers": 1}),
    ],
)
def test_our_first_loss_is_the_stock_models(manual, tmp_path, model_type, settings):
    model = stock_model(model_type, **settings)
    model.save_pretrained(tmp_path / "stock", max_shard_size="50KB")
    assert_same_loss(model, [f"data.train={manual}/all", f"model.init_from={tmp_path}/stock"], tmp_path)


@pytest.mark.slow
def test_bert_base_uncased_by_name_on_megatrons_own_dataset(shared_data, tmp_path):
    name = "google-bert/bert-base-uncased"
    data = [f"data.train={shared_data}/megatron/wiki200_uint16_text_sentence", "data.seq_len=512"]
    settings = [*data, f"model.init_from={name}", "parallel.tensor=2", "parallel.pipeline=2", "train.micro_batch=2"]
    assert_same_loss(AutoModelForMaskedLM.from_pretrained(name), settings, tmp_path, ranks=4, tolerance=1e-4)
    shutil.rmtree(tmp_path)


def test_a_bare_encoder_with_old_names_loads_and_says_its_head_is_new(tmp_path, caplog):
    model = stock_model("bert", AutoModel)
    model.save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    old = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): t for name, t in tensors.items()
    }
    save_file(old, tmp_path / "model.safetensors")
    assert torch.equal(StockModel(str(tmp_path), 0).read("embeddings.norm.bias"), model.embeddings.LayerNorm.bias)
    assert "no masked-LM head" in caplog.text

    del old["encoder.layer.1.output.dense.bias"]
    save_file(old, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=r"lacks the tensor bert\.encoder\.layer\.1\.output\.dense\.bias"):
        StockModel(str(tmp_path), 0)


def test_a_model_with_another_tokenizer_is_refused_naming_both(trainings, manual, tmp_path):
    command("tokenizer", manual / "text.jsonl", "--kind", "bpe", "--vocab-size", 509, "--output", tmp_path).check()
    stock_model("bert").save_pretrained(tmp_path)
    arguments = ["train", "tiny", f"data.train={manual}/all", f"model.init_from={tmp_path}", f"run.dir={tmp_path}/run"]
    for extra in ([], [f"data.tokenizer={manual}/tokenizer"]):
        error = command(*arguments, *extra).error()
        assert str(tmp_path) in error and f"{manual}/tokenizer" in error


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"model_type": "gpt2"}, "model type is gpt2"),
        ({"model_type": "bert", "position_embedding_type": "relative_key"}, "relative_key"),
        ({"model_type": "bert", "hidden_act": "relu"}, "relu"),
        ({"model_type": "bert", "tie_word_embeddings": False}, "tie_word_embeddings"),
        ({"model_type": "roberta", "hidden_act": "gelu_new"}, "gelu_new"),
        ({"model_type": "modernbert"}, "sliding-window"),
    ],
)
def test_what_we_cannot_reproduce_is_refused(content, message):
    with pytest.raises(UserError, match=message):
        from_stock(content, "it")


@pytest.mark.parametrize(
    ("model_type", "settings", "message"),
    [
        ("roberta", {"pad_token_id": 1}, "counts positions from the pad id 1"),
        ("bert", {"vocab_size": 999}, "999 and 509"),
    ],
)
def test_a_model_without_a_tokenizer_must_at_least_fit_ours(manual, tmp_path, model_type, settings, message):
    stock_model(model_type, **settings).save_pretrained(tmp_path)
    assert message in command("preview", "tiny", f"data.train={manual}/all", f"model.init_from={tmp_path}").error()
