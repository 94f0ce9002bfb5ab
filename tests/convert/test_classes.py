"""Each `transformers` class with odd settings: what is imported, what comes back out, and what is refused."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModel, AutoModelForMaskedLM, AutoModelForSequenceClassification

from megabpdec.config import load_config
from megabpdec.convert.export import export, import_model
from megabpdec.convert.hf.config import complete_config, from_hf_config
from megabpdec.convert.hf.fit import check_exportable
from megabpdec.errors import UserError
from megabpdec.model.architecture import new_encoder
from tests.convert.helpers import ODD_SETTINGS, odd_model, write_run

SLIDING, FULL = "sliding_attention", "full_attention"
UNTIED = {"tie_word_embeddings": False}
VARIANTS = [
    *((model_type, {}) for model_type in ODD_SETTINGS),
    ("bert", UNTIED | {"hidden_act": "swish"}),
    ("albert", UNTIED | {"embedding_size": 32, "num_hidden_groups": 3, "inner_group_num": 1}),
    ("modernbert", UNTIED | {"decoder_bias": False, "mlp_bias": False, "layer_types": [SLIDING] * 3 + [FULL]}),
    ("modernbert", {"local_attention": 7, "sparse_prediction": True, "attention_dropout": 0.2, "norm_bias": False}),
    ("eurobert", {"tie_word_embeddings": True, "mlp_bias": False, "num_key_value_heads": 1, "mask_token_id": 4}),
    ("ultrabert", {"tie_word_embeddings": True, "layer_types": [SLIDING] * 4, "classifier_pooling": "mean"}),
    ("electra", UNTIED | {"embedding_size": 32}),
    (
        "deberta-v2",
        UNTIED | {"share_att_key": False, "norm_rel_ebd": "none", "conv_kernel_size": 5, "conv_act": "gelu"},
    ),
    (
        "deberta-v2",
        {"pos_att_type": "p2c", "position_buckets": -1, "position_biased_input": True, "type_vocab_size": 2},
    ),
    ("mpnet", UNTIED),
]


@pytest.mark.parametrize(("model_type", "settings"), VARIANTS)
def test_an_import_has_its_sources_weights_logits_and_settings(tmp_path, caplog, model_type, settings):
    model, ids = odd_model(model_type, **settings), torch.arange(5, 65)[None]
    model.save_pretrained(tmp_path / "source")
    facts = import_model(str(tmp_path / "source"), tmp_path / "out")
    assert facts["largest_logit_difference"] < 1e-4 and "not used" not in caplog.text

    again, loading = AutoModelForMaskedLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert type(again) is type(model) and not any(loading.values())
    assert torch.equal(again(ids).logits, model(ids).logits)
    unread = ("cls.predictions.bias", "predictions.bias", "lm_head.bias")  # an untied model reads the output layer's
    assert all(
        torch.equal(again.state_dict()[key], value) for key, value in model.state_dict().items() if key not in unread
    )
    changed = {key for key, value in model.config.to_dict().items() if again.config.to_dict().get(key, value) != value}
    assert changed <= {"_name_or_path", "sinusoidal_pos_embds", "global_attn_every_n_layers", "rope_parameters"}


@pytest.mark.parametrize("model_type", ODD_SETTINGS)
@pytest.mark.parametrize("kind", [AutoModel, AutoModelForSequenceClassification])
def test_a_model_without_a_masked_lm_head_gives_its_encoder(tmp_path, model_type, kind):
    model = odd_model(model_type, kind)
    model.save_pretrained(tmp_path / "source")
    assert import_model(str(tmp_path / "source"), tmp_path / "out")["class"] == type(model.base_model).__name__
    torch.testing.assert_close(
        load_file(tmp_path / "out/model.safetensors"), model.base_model.state_dict(), rtol=0, atol=0
    )


def test_a_run_passes_on_its_sources_settings_but_not_its_code(trainings, manual, tmp_path):
    auto_map = {"AutoModel": "EuroBERT/EuroBERT-210m--modeling_eurobert.EuroBertModel"}
    odd_model("eurobert", auto_map=auto_map, classifier_pooling="bos").save_pretrained(tmp_path / "source")
    write_run(
        tmp_path / "run", [f"data.train={manual}/all", f"model.init_from={tmp_path}/source", "model.rope_theta=5e4"]
    )
    export(tmp_path / "run", tmp_path / "out", with_decoder=True)
    assert "auto_map" not in json.loads((tmp_path / "out/config.json").read_text())
    config = AutoConfig.from_pretrained(tmp_path / "out")
    assert (config.classifier_pooling, config.mask_token_id, config.rope_parameters["rope_theta"]) == ("bos", 4, 5e4)
    assert load_file(tmp_path / "out/decoder.safetensors")["layer.0.self_attn.k_proj.weight"].shape == (16, 32)


def read(model_type, **config):
    return from_hf_config(complete_config({"model_type": model_type, **config}, "it"), "it")


@pytest.mark.parametrize(
    ("model_type", "config", "thetas"),
    [
        ("modernbert", {}, (160_000, 10_000)),
        ("modernbert", {"position_embedding_type": "sans_pos", "local_rope_theta": 160_000}, (160_000, 160_000)),
        ("modernbert", {"global_rope_theta": 500, "local_rope_theta": None}, (500, 500)),
        ("eurobert", {"rope_theta": 250_000, "rope_scaling": None, "clf_pooling": "late"}, (250_000, 250_000)),
        ("ultrabert", {"num_hidden_layers": 2, "attention_windows": [9, 0], "rope_theta": [50, 70]}, (70, 50)),
    ],
)
def test_older_keys_are_understood(model_type, config, thetas):
    architecture = read(model_type, **config)
    assert (architecture.rope_theta, architecture.local_rope_theta) == thetas


@pytest.mark.parametrize(
    ("model_type", "config", "message"),
    [
        ("gpt2", {}, "model type is gpt2"),
        ("bert", {"position_embedding_type": "relative_key"}, "relative_key"),
        ("bert", {"hidden_act": "mish"}, "mish"),
        ("bert", {"auto_map": {"AutoModel": "modeling_bert.BertModel"}}, "auto_map"),
        ("bert", {"hidden_size": "wide"}, "hidden_size"),
        ("bert", {"num_attention_heads": 7}, "num_attention_heads=7"),
        ("roberta", {"pad_token_id": 10**12}, "pad_token_id=1000000000000"),
        ("albert", {"num_hidden_layers": 2, "num_hidden_groups": 3}, "num_hidden_groups=3"),
        ("modernbert", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, "linear RoPE scaling"),
        ("modernbert", {"rope_scaling": {"type": "linear", "factor": 2.0}}, "linear RoPE scaling"),
        ("modernbert", {"local_attention": -1}, "local_attention=-1"),
        ("modernbert", {"global_rope_theta": -5}, "rope_theta of -5"),
        ("modernbert", {"mlp_dropout": 1.5}, "dropout of 1.5"),
        ("modernbert", {"is_causal": True}, "is_causal"),
        ("modernbert", {"hidden_size": 36}, "even head size"),
        ("eurobert", {"auto_map": {"AutoModel": "modeling.Other"}}, "auto_map"),
        ("eurobert", {"head_dim": 32}, "head_dim=32"),
        ("eurobert", {"num_key_value_heads": 5}, "num_key_value_heads=5"),
        ("deberta-v2", {"embedding_size": 128}, "embedding_size=128"),
        ("deberta-v2", {"conv_kernel_size": 3, "conv_groups": 2}, "conv_groups=2"),
        ("deberta-v2", {"conv_kernel_size": 3, "conv_act": "mish"}, "mish"),
        ("deberta-v2", {"pos_att_type": "c2p"}, "relative_attention=false"),
        ("mpnet", {"relative_attention_num_buckets": 64}, "relative_attention_num_buckets=64"),
        ("t5", {"feed_forward_proj": "gated-mish"}, "mish"),
        ("t5", {"relative_attention_max_distance": 4}, "a distance of at least 17"),
        ("ultrabert", {"num_hidden_layers": 1, "layer_types": ["chunked_attention"]}, "layer_types"),
    ],
)
def test_what_we_cannot_reproduce_is_refused(model_type, config, message):
    with pytest.raises(UserError, match=message):
        read(model_type, **config)


def checked(settings, pad_id=1):
    model = load_config("tiny", ["model.family=null", *(f"model.{setting}" for setting in settings.split())]).model
    return check_exportable(new_encoder(model, 32, 512, pad_id), class_is_given=model.export_as is not None)


@pytest.mark.parametrize(
    ("settings", "export_as"),
    [
        ("export_as=camembert activation=silu tie_embeddings=false", "camembert"),
        ("family=modern window=22 layer_types=local norm_bias=true logit_bias=false", "modernbert"),
        ("family=eurobert kv_heads=1 mlp_bias=true logit_bias=true", "eurobert"),
        ("family=albert layer_groups=0", "albert"),
        ("pre_norm=true embedding_norm=false", "megatron-bert"),
        ("embedding_size=16 layer_groups=1", "albert"),
        ("token_types=0", "distilbert"),
        ("family=deberta conv_kernel=3 relative_buckets=0 relative_terms=c2p", "deberta-v2"),
        ("family=electra embedding_size=16", "electra"),
        ("family=mpnet", "mpnet"),
        ("family=t5 head_dim=8 gated_mlp=true activation=gelu tie_embeddings=false scale_logits=false", "t5"),
        ("norm=rms_norm export_as=none", "none"),
    ],
)
def test_a_class_that_fits_is_found(settings, export_as):
    assert checked(settings).export_as == export_as


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ("norm=rms_norm", "norm export_as"),
        ("window=23", "window export_as"),
        ("token_types=0 mlp_bias=false", "mlp_bias token_types export_as"),
        ("family=deberta relative_terms=bias,c2p", "relative_terms export_as"),
        ("family=mpnet relative_buckets=16", "relative_buckets export_as"),
        ("family=t5 tie_embeddings=false", "scale_logits export_as"),
        ("head_activation=gelu_pytorch_tanh", "head_activation export_as"),
        ("family=modern kv_heads=1 positions=learned", "kv_heads positions export_as"),
        ("family=eurobert mlp_bias=true", "logit_bias export_as"),
        ("family=albert embedding_size=0", "embedding_size export_as"),
        ("family=roberta", "family export_as"),
        ("export_as=bert embedding_size=16", "embedding_size export_as"),
    ],
)
def test_a_mix_that_no_class_has_is_refused_by_its_settings(settings, named):
    with pytest.raises(UserError) as refusal:
        checked(settings)
    assert re.findall(r"model\.(\w+)=", str(refusal.value)) == named.split()


def test_mpnet_is_refused_with_a_tokenizer_that_would_shift_its_positions():
    with pytest.raises(UserError, match="tokenizer whose padding has the id 1"):
        checked("family=mpnet", pad_id=0)
