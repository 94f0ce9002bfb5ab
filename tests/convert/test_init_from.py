"""Starting from models that `transformers` itself wrote."""

import pytest

from megabpdec.errors import UserError
from tests.convert.helpers import assert_same_loss, hf_model, make_tokenizer, prepared


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("bert", {"hidden_act": "gelu_new", "layer_norm_eps": 0.01}),
        ("roberta", {"max_position_embeddings": 65, "type_vocab_size": 1, "hidden_act": "gelu_new"}),
        ("megatron-bert", {}),
        ("modernbert", {"global_attn_every_n_layers": 1}),
    ],
)
def test_our_first_loss_is_that_of_transformers(manual, tmp_path, model_type, settings):
    model = hf_model(model_type, **settings)
    model.save_pretrained(tmp_path / "source", max_shard_size="50KB")
    assert_same_loss(model, [f"data.train={manual}/all", f"model.init_from={tmp_path}/source"], tmp_path)


def test_a_model_with_another_tokenizer_is_refused_naming_both(manual, tmp_path):
    hf_model("bert").save_pretrained(make_tokenizer(manual, "bpe", 509, tmp_path))
    for extra in ([], [f"data.tokenizer={manual}/tokenizer"]):
        with pytest.raises(UserError) as refusal:
            prepared(f"data.train={manual}/all", f"model.init_from={tmp_path}", *extra)
        assert str(tmp_path) in str(refusal.value) and f"{manual}/tokenizer" in str(refusal.value)


@pytest.mark.parametrize(
    ("model_type", "settings", "message"),
    [
        ("roberta", {"pad_token_id": 1}, "counts positions from the pad id 1"),
        ("bert", {"vocab_size": 999}, "999 and 509"),
    ],
)
def test_a_model_without_a_tokenizer_must_at_least_fit_ours(manual, tmp_path, model_type, settings, message):
    hf_model(model_type, **settings).save_pretrained(tmp_path)
    with pytest.raises(UserError, match=message):
        prepared(f"data.train={manual}/all", f"model.init_from={tmp_path}")
