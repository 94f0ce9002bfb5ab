"""Starting from models that `transformers` itself wrote."""

import pytest

from tests.convert.helpers import assert_same_loss, hf_model
from tests.jobs import command


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("bert", {"hidden_act": "gelu_new", "layer_norm_eps": 0.01}),
        ("roberta", {"max_position_embeddings": 65, "type_vocab_size": 1, "hidden_act": "gelu_new"}),
        ("megatron-bert", {}),
        ("modernbert", {"global_attn_every_n_layers": 1}),
    ],
)
def test_our_first_loss_is_the_hf_models(manual, tmp_path, model_type, settings):
    model = hf_model(model_type, **settings)
    model.save_pretrained(tmp_path / "reference", max_shard_size="50KB")
    assert_same_loss(model, [f"data.train={manual}/all", f"model.init_from={tmp_path}/reference"], tmp_path)


def test_a_model_with_another_tokenizer_is_refused_naming_both(trainings, manual, tmp_path):
    command("tokenizer", manual / "text.jsonl", "--kind", "bpe", "--vocab-size", 509, "--output", tmp_path).check()
    hf_model("bert").save_pretrained(tmp_path)
    arguments = ["train", "tiny", f"data.train={manual}/all", f"model.init_from={tmp_path}", f"run.dir={tmp_path}/run"]
    for extra in ([], [f"data.tokenizer={manual}/tokenizer"]):
        error = command(*arguments, *extra).error()
        assert str(tmp_path) in error and f"{manual}/tokenizer" in error


@pytest.mark.parametrize(
    ("model_type", "settings", "message"),
    [
        ("roberta", {"pad_token_id": 1}, "counts positions from the pad id 1"),
        ("bert", {"vocab_size": 999}, "999 and 509"),
    ],
)
def test_a_model_without_a_tokenizer_must_at_least_fit_ours(manual, tmp_path, model_type, settings, message):
    hf_model(model_type, **settings).save_pretrained(tmp_path)
    assert message in command("preview", "tiny", f"data.train={manual}/all", f"model.init_from={tmp_path}").error()
