"""The `transformers` classes that we import and export: their tensor names and the keys of their config.json.

To support another one, add its row to FAMILIES in `model/families.py`, and a subclass of `HFClass` to HF_CLASSES.
"""

import logging
from typing import Any, ClassVar

import torch

from megabpdec.config.fields import MAX_LAYERS
from megabpdec.convert.hf.base import ACTIVATIONS, SIZE_KEYS, TANH_GELU, HFClass, is_seq2seq
from megabpdec.convert.hf.weights import Tensors
from megabpdec.convert.pretrained import EXTRA_CONFIG_KEY, NameMap
from megabpdec.data.hf_folder import HFConfig
from megabpdec.model.architecture import Architecture

log = logging.getLogger(__name__)

GLOBAL, LOCAL = "full_attention", "sliding_attention"  # the layer types in config.json
# In place of a number that only transformers 4 reads, so that it fails rather than computes something else.
NEEDS_VERSION_5 = "this model needs transformers 5"


class HFBert(HFClass):
    model_type, class_prefix, base_model_prefix = "bert", "Bert", "bert"
    tensor_names: ClassVar[NameMap] = {
        "embeddings.words": "bert.embeddings.word_embeddings",
        "embeddings.positions": "bert.embeddings.position_embeddings",
        "embeddings.types": "bert.embeddings.token_type_embeddings",
        "embeddings.norm": "bert.embeddings.LayerNorm",
        "layer": "bert.encoder.layer",
        "layer.attention.qkv": "attention.self.query attention.self.key attention.self.value",
        "layer.attention.output": "attention.output.dense",
        "layer.attention_norm": "attention.output.LayerNorm",
        "layer.cross_attention.qkv": "crossattention.self.query crossattention.self.key crossattention.self.value",
        "layer.cross_attention.output": "crossattention.output.dense",
        "layer.cross_attention_norm": "crossattention.output.LayerNorm",
        "layer.mlp.up": "intermediate.dense",
        "layer.mlp.output": "output.dense",
        "layer.mlp_norm": "output.LayerNorm",
        "head.dense": "cls.predictions.transform.dense",
        "head.norm": "cls.predictions.transform.LayerNorm",
        "head.vocabulary": "cls.predictions.decoder",
        "pair.pooler": "bert.pooler.dense",
        "pair.classifier": "cls.seq_relationship",
    }
    logit_bias_name: str | None = "cls.predictions.bias"
    config_keys: ClassVar = SIZE_KEYS | {
        "token_types": "type_vocab_size",
        "norm_eps": "layer_norm_eps",
        "activation": "hidden_act",
    }
    dropout_keys = ("hidden_dropout_prob", "attention_probs_dropout_prob")
    required_values: ClassVar[HFConfig] = {"position_embedding_type": "absolute", "add_cross_attention": False}
    causal_class: str | None = "BertLMHeadModel"
    has_cross_attention = True

    def to_config(self, architecture: Architecture) -> HFConfig:
        return super().to_config(architecture) | {"type_vocab_size": max(1, architecture.token_types)}


class HFRoberta(HFBert):
    model_type, class_prefix, base_model_prefix = "roberta", "Roberta", "roberta"
    tensor_names: ClassVar[NameMap] = {
        ours: theirs.replace("bert.", "roberta.")
        for ours, theirs in HFBert.tensor_names.items()
        if "cls." not in theirs
    } | {"head.dense": "lm_head.dense", "head.norm": "lm_head.layer_norm", "head.vocabulary": "lm_head.decoder"}
    logit_bias_name = "lm_head.bias"
    causal_class = "RobertaForCausalLM"

    def to_config(self, architecture: Architecture) -> HFConfig:
        offset = max(1, architecture.position_offset)
        positions = {"pad_token_id": offset - 1, "max_position_embeddings": offset + architecture.max_positions}
        return super().to_config(architecture) | positions

    def from_config(self, config: HFConfig) -> dict[str, Any]:
        pad_id, rows = config["pad_token_id"], config["max_position_embeddings"]
        if pad_id not in range(rows - 1):
            raise ValueError(f"its positions start after pad_token_id={pad_id}, which leaves none")
        return super().from_config(config) | {"position_offset": pad_id + 1, "max_positions": rows - pad_id - 1}


class HFXLMRoberta(HFRoberta):
    model_type, class_prefix, causal_class = "xlm-roberta", "XLMRoberta", "XLMRobertaForCausalLM"


class HFCamembert(HFRoberta):
    model_type, class_prefix, causal_class = "camembert", "Camembert", "CamembertForCausalLM"


class HFMegatronBert(HFBert):
    model_type, class_prefix, causal_class = "megatron-bert", "MegatronBert", "MegatronBertForCausalLM"
    tensor_names: ClassVar[NameMap] = HFBert.tensor_names | {
        "layer.attention_norm": "attention.ln",
        "layer.cross_attention_norm": "crossattention.ln",
        "layer.mlp_norm": "ln",
        "encoder_end.norm": "bert.encoder.ln",
    }
    has_cross_attention = False  # it fails unless the source and the target have the same length

    def to_config(self, architecture: Architecture) -> HFConfig:
        """Megatron may use one form of GELU in the layers and the other in the head, which this class can't."""
        config = super().to_config(architecture)
        if {architecture.activation, architecture.head_activation} == {"gelu", TANH_GELU}:
            config[EXTRA_CONFIG_KEY] = {"head_activation": architecture.head_activation}
        return config

    def from_config(self, config: HFConfig) -> dict[str, Any]:
        recorded = config.get(EXTRA_CONFIG_KEY, {}).get("head_activation")
        return super().from_config(config) | {"head_activation": recorded or config["hidden_act"]}


class HFAlbert(HFBert):
    model_type, class_prefix, base_model_prefix = "albert", "Albert", "albert"
    tensor_names: ClassVar[NameMap] = {
        "embeddings.words": "albert.embeddings.word_embeddings",
        "embeddings.positions": "albert.embeddings.position_embeddings",
        "embeddings.types": "albert.embeddings.token_type_embeddings",
        "embeddings.norm": "albert.embeddings.LayerNorm",
        "embeddings.projection": "albert.encoder.embedding_hidden_mapping_in",
        "layer": "albert.encoder.albert_layer_groups",
        "layer.attention.qkv": "attention.query attention.key attention.value",
        "layer.attention.output": "attention.dense",
        "layer.attention_norm": "attention.LayerNorm",
        "layer.mlp.up": "ffn",
        "layer.mlp.output": "ffn_output",
        "layer.mlp_norm": "full_layer_layer_norm",
        "head.dense": "predictions.dense",
        "head.norm": "predictions.LayerNorm",
        "head.vocabulary": "predictions.decoder",
        "pair.pooler": "albert.pooler",
        "pair.classifier": "sop_classifier.classifier",
    }
    logit_bias_name = "predictions.bias"
    config_keys: ClassVar = HFBert.config_keys | {
        "embedding_size": "embedding_size",
        "layer_groups": "num_hidden_groups",
        "layers_per_group": "inner_group_num",
    }
    causal_class, has_cross_attention = None, False

    def to_config(self, architecture: Architecture) -> HFConfig:
        """This class counts a whole group as one layer."""
        repeats = architecture.layers // architecture.layers_per_group
        return super().to_config(architecture) | {
            "num_hidden_layers": repeats,
            "num_hidden_groups": architecture.layer_groups or repeats,
            "embedding_size": architecture.embedding_width,
        }

    def from_config(self, config: HFConfig) -> dict[str, Any]:
        repeats, groups = config["num_hidden_layers"], config["num_hidden_groups"]
        if groups > repeats:
            raise ValueError(f"with num_hidden_layers={repeats}, some of its num_hidden_groups={groups} are never used")
        return super().from_config(config) | {"layers": repeats * config["inner_group_num"]}

    def layer_name(self, architecture: Architecture, index: int) -> str:
        group, index_in_group = architecture.weight_set(index)
        return f"{group}.albert_layers.{index_in_group}"


class HFDistilBert(HFClass):
    model_type, class_prefix, base_model_prefix = "distilbert", "DistilBert", "distilbert"
    tensor_names: ClassVar[NameMap] = {
        "embeddings.words": "distilbert.embeddings.word_embeddings",
        "embeddings.positions": "distilbert.embeddings.position_embeddings",
        "embeddings.norm": "distilbert.embeddings.LayerNorm",
        "layer": "distilbert.transformer.layer",
        "layer.attention.qkv": "attention.q_lin attention.k_lin attention.v_lin",
        "layer.attention.output": "attention.out_lin",
        "layer.attention_norm": "sa_layer_norm",
        "layer.mlp.up": "ffn.lin1",
        "layer.mlp.output": "ffn.lin2",
        "layer.mlp_norm": "output_layer_norm",
        "head.dense": "vocab_transform",
        "head.norm": "vocab_layer_norm",
        "head.vocabulary": "vocab_projector",
    }
    config_keys: ClassVar = {
        "layers": "n_layers",
        "hidden": "dim",
        "heads": "n_heads",
        "mlp": "hidden_dim",
        "activation": "activation",
    }
    dropout_keys = ("dropout", "attention_dropout")
    constant_values: ClassVar = {"sinusoidal_pos_embds": False}  # the files hold the table, and a run trains it


class HFModernBert(HFClass):
    model_type, class_prefix, base_model_prefix = "modernbert", "ModernBert", "model"
    tensor_names: ClassVar[NameMap] = {
        "embeddings.words": "model.embeddings.tok_embeddings",
        "embeddings.norm": "model.embeddings.norm",
        "layer": "model.layers",
        "layer.attention.qkv": "attn.Wqkv",
        "layer.attention.output": "attn.Wo",
        "layer.attention_norm": "attn_norm",
        "layer.mlp.up": "mlp.Wi",
        "layer.mlp.output": "mlp.Wo",
        "layer.mlp_norm": "mlp_norm",
        "encoder_end.norm": "model.final_norm",
        "head.dense": "head.dense",
        "head.norm": "head.norm",
        "head.vocabulary": "decoder",
    }
    config_keys: ClassVar = SIZE_KEYS | {
        "norm_eps": "norm_eps",
        "activation": "hidden_activation",
        "head_activation": "classifier_activation",
        "attention_bias": "attention_bias",
        "mlp_bias": "mlp_bias",
        "norm_bias": "norm_bias",
        "lm_head_bias": "classifier_bias",
        "logit_bias": "decoder_bias",
    }
    dropout_keys = ("mlp_dropout", "attention_dropout", "embedding_dropout")
    causal_class = "ModernBertDecoderForCausalLM"
    causal_tensor_names: ClassVar[NameMap] = {
        "layer.attention.qkv": "attn.q_proj attn.k_proj attn.v_proj",
        "head.dense": "lm_head.dense",
        "head.norm": "lm_head.norm",
    }

    def to_config(self, architecture: Architecture) -> HFConfig:
        config = super().to_config(architecture) | _layer_types_to_config(architecture)
        window = {"local_attention": architecture.window} if architecture.window else {}
        return config | window | modernbert_version_4_config(config)

    def from_config(self, config: HFConfig) -> dict[str, Any]:
        return super().from_config(config) | _layer_types_from_config(config, "local_attention", scale=1)

    def causal_config(self, architecture: Architecture) -> HFConfig:
        config: HFConfig = {"model_type": "modernbert-decoder"}
        if architecture.window:  # this class counts the query itself in its half of the window
            config["local_attention"] = architecture.window + 2
        if architecture.local_rope_theta != architecture.rope_theta:  # version 4 gives every layer the global theta
            config["global_rope_theta"] = NEEDS_VERSION_5
        return config | {"global_attn_every_n_layers": None}  # both versions of this class go by `layer_types`


class HFEuroBert(HFClass):
    model_type, class_prefix, base_model_prefix = "eurobert", "EuroBert", "model"
    tensor_names: ClassVar[NameMap] = {
        "embeddings.words": "model.embed_tokens",
        "layer": "model.layers",
        "layer.attention.qkv": "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
        "layer.attention.output": "self_attn.o_proj",
        "layer.attention_norm": "input_layernorm",
        "layer.mlp.up": "mlp.gate_proj mlp.up_proj",
        "layer.mlp.output": "mlp.down_proj",
        "layer.mlp_norm": "post_attention_layernorm",
        "encoder_end.norm": "model.norm",
        "head.vocabulary": "lm_head",
    }
    config_keys: ClassVar = SIZE_KEYS | {
        "kv_heads": "num_key_value_heads",
        "norm_eps": "rms_norm_eps",
        "activation": "hidden_act",
        "attention_bias": "attention_bias",
        "mlp_bias": "mlp_bias",
    }
    dropout_keys = ("attention_dropout",)
    was_remote_code = True

    def to_config(self, architecture: Architecture) -> HFConfig:
        return super().to_config(architecture) | {"rope_parameters": _rope_to_config(architecture.rope_theta)}

    def from_config(self, config: HFConfig) -> dict[str, Any]:
        theta = _rope_from_config(config["rope_parameters"])
        return super().from_config(config) | {"rope_theta": theta, "logit_bias": config["mlp_bias"]}


class HFUltraBert(HFClass):
    model_type, class_prefix, base_model_prefix = "ultrabert", "Ultrabert", "ultrabert"
    tensor_names: ClassVar[NameMap] = {
        ours: theirs.replace("model.", "ultrabert.") for ours, theirs in HFEuroBert.tensor_names.items()
    } | {"head.dense": "head.linear1", "head.second_dense": "head.linear2", "head.vocabulary": "cls"}
    other_tensor_names: ClassVar = {"head.decoder.weight": "cls.weight"}  # `from_pretrained` renames it
    config_keys: ClassVar = HFEuroBert.config_keys | {"lm_head_size": "prediction_head_size"}
    dropout_keys = ("attention_dropout",)
    was_remote_code = True

    def to_config(self, architecture: Architecture) -> HFConfig:
        window = {"sliding_window": architecture.window // 2} if architecture.window else {}
        return super().to_config(architecture) | _layer_types_to_config(architecture) | window

    def from_config(self, config: HFConfig) -> dict[str, Any]:
        return super().from_config(config) | _layer_types_from_config(config, "sliding_window", scale=2)


def _like_bert(prefix: str, *parts: str) -> NameMap:
    """BERT's names for our modules that begin with one of `parts`, under another prefix."""
    names = HFBert.tensor_names.items()
    return {ours: theirs.replace("bert.", f"{prefix}.") for ours, theirs in names if ours.startswith(parts)}


class HFElectra(HFBert):
    model_type, class_prefix, base_model_prefix = "electra", "Electra", "electra"
    tensor_names: ClassVar[NameMap] = _like_bert("electra", "embeddings", "layer") | {
        "embeddings.projection": "electra.embeddings_project",
        "head.dense": "generator_predictions.dense",
        "head.norm": "generator_predictions.LayerNorm",
        "head.vocabulary": "generator_lm_head",
        "detector.dense": "discriminator_predictions.dense",
        "detector.classifier": "discriminator_predictions.dense_prediction",
    }
    logit_bias_name = None
    config_keys: ClassVar = HFBert.config_keys | {"embedding_size": "embedding_size"}
    discriminator_class = "ElectraForPreTraining"
    causal_class, has_cross_attention = "ElectraForCausalLM", False

    def to_config(self, architecture: Architecture) -> HFConfig:
        return super().to_config(architecture) | {"embedding_size": architecture.embedding_width}

    def from_config(self, config: HFConfig) -> dict[str, Any]:
        """This class has a projection only if the widths differ."""
        width = config["embedding_size"]
        return super().from_config(config) | {"embedding_size": 0 if width == config["hidden_size"] else width}


class HFDeberta(HFClass):
    """DeBERTa-v2 and v3. Its config class doesn't declare every key that the model reads, so those may be missing."""

    model_type, class_prefix, base_model_prefix = "deberta-v2", "DebertaV2", "deberta"
    tensor_names: ClassVar[NameMap] = _like_bert("deberta", "embeddings", "layer", "head") | {
        "encoder.0.attention.relative.embeddings.table": "deberta.encoder.rel_embeddings",
        "encoder.0.attention.relative.embeddings.norm": "deberta.encoder.LayerNorm",
        "encoder.0.conv": "deberta.encoder.conv.conv",
        "encoder.0.conv.norm": "deberta.encoder.conv.LayerNorm",
        "layer.attention.qkv": "attention.self.query_proj attention.self.key_proj attention.self.value_proj",
        "layer.attention.relative.query": "attention.self.pos_query_proj",
        "layer.attention.relative.key": "attention.self.pos_key_proj",
        "detector.norm": "mask_predictions.LayerNorm",
        "detector.dense": "mask_predictions.dense",
        "detector.classifier": "mask_predictions.classifier",
    }
    logit_bias_name = HFBert.logit_bias_name
    config_keys: ClassVar = HFBert.config_keys
    dropout_keys = HFBert.dropout_keys
    # Both heads compute the same, but transformers 4 ties the wrong matrix of the one that isn't `legacy`.
    constant_values: ClassVar = {"legacy": True}
    can_hide_keys = False  # its attention mask also zeroes the token's embedding, and hides all keys from it

    def to_config(self, architecture: Architecture) -> HFConfig:
        terms = [term for term in ("p2c", "c2p") if term in architecture.relative_terms]
        config = super().to_config(architecture) | {
            "position_biased_input": architecture.has_position_table,
            "relative_attention": bool(terms),
            "pos_att_type": terms or None,
        }
        if terms:
            distance = architecture.relative_distance
            config |= {
                "position_buckets": architecture.relative_buckets or -1,
                "max_relative_positions": -1 if distance == architecture.max_positions else distance,
                "norm_rel_ebd": "layer_norm" if architecture.relative_norm else "none",
                "share_att_key": architecture.share_relative_projections,
            }
        if architecture.conv_kernel:
            config |= {"conv_kernel_size": architecture.conv_kernel, "conv_act": architecture.conv_activation}
        return config

    def from_config(self, config: HFConfig) -> dict[str, Any]:
        hidden, heads = config["hidden_size"], config["num_attention_heads"]
        for key, only in {"embedding_size": hidden, "attention_head_size": hidden // heads, "conv_groups": 1}.items():
            if config.get(key, only) != only:
                raise ValueError(f"it has {key}={config[key]}, and only {only} is supported")
        terms = tuple(term for term in ("c2p", "p2c") if term in (config["pos_att_type"] or ()))
        if terms and not config["relative_attention"]:
            raise ValueError("its pos_att_type scales the scores for terms that relative_attention=false leaves out")
        sizes = {key: config.get(key, -1) for key in ("conv_kernel_size", "position_buckets", "max_relative_positions")}
        for key, size in sizes.items():
            if type(size) is not int:
                raise ValueError(f"its {key}={size!r} isn't an integer")
        (kernel, buckets, distance), activation = sizes.values(), str(config.get("conv_act", "tanh"))
        if kernel > 0 and kernel % 2 == 0:
            raise ValueError(f"its conv_kernel_size={kernel} isn't odd")
        norms = map(str.strip, str(config.get("norm_rel_ebd")).lower().split("|"))
        return super().from_config(config) | {
            "tie_embeddings": config["tie_word_embeddings"] or not config["legacy"],
            "positions": "learned" if config["position_biased_input"] else "none",
            "relative_terms": terms,
            "relative_buckets": max(0, buckets),
            "relative_distance": distance if distance > 0 else config["max_position_embeddings"],
            "relative_norm": "layer_norm" in norms,
            "share_relative_projections": bool(config.get("share_att_key")),
            "conv_kernel": max(0, kernel),
            "conv_activation": ACTIVATIONS.get(activation, activation) if kernel > 0 else "gelu",
        }

    def usual_tensors(self, stored: Tensors, config: HFConfig) -> Tensors:
        """Microsoft's files also hold what only pretraining used.

        Each `_weight` has been added to its table already. Unused positions were for the enhanced mask decoder.
        """
        unneeded = ("._weight", *(() if config["position_biased_input"] else (".position_embeddings.weight",)))
        weights = {
            key: each for key, each in super().usual_tensors(stored, config).items() if not key.endswith(unneeded)
        }
        prefix = "lm_predictions.lm_head."
        head = {key.removeprefix(prefix): weights[key] for key in weights if key.startswith(prefix)}
        is_discriminator = "mask_predictions.dense.weight" in weights
        if not head or is_discriminator or (config["legacy"] and self.logit_bias_name in weights):
            return weights
        if config["legacy"] and not config["position_biased_input"]:
            log.warning(
                "This DeBERTa's masked-LM head, which transformers leaves out, was trained behind the enhanced mask "
                "decoder. It is kept, but predicts worse without that decoder until it is trained further."
            )
        return {key: each for key, each in weights.items() if not key.startswith((prefix, "cls."))} | {
            f"cls.predictions.{'' if key == 'bias' else 'transform.'}{key}": each for key, each in head.items()
        }


class HFMPNet(HFClass):
    """Whatever its config says, this class has 32 buckets, and takes the id 1 for padding when it counts positions."""

    model_type, class_prefix, base_model_prefix = "mpnet", "MPNet", "mpnet"
    tensor_names: ClassVar[NameMap] = _like_bert("mpnet", "embeddings", "layer", "pair.pooler") | {
        "encoder.0.attention.relative.head_bias": "mpnet.encoder.relative_attention_bias",
        "layer.attention.qkv": "attention.attn.q attention.attn.k attention.attn.v",
        "layer.attention.output": "attention.attn.o",
        "layer.attention_norm": "attention.LayerNorm",
        **{ours: theirs for ours, theirs in HFRoberta.tensor_names.items() if ours.startswith("head.")},
    }
    logit_bias_name = HFRoberta.logit_bias_name
    config_keys: ClassVar = SIZE_KEYS | {"norm_eps": "layer_norm_eps", "activation": "hidden_act"}
    dropout_keys = HFBert.dropout_keys
    required_values: ClassVar = {"relative_attention_num_buckets": 32}
    constant_values: ClassVar = required_values | {"pad_token_id": 1}

    def to_config(self, architecture: Architecture) -> HFConfig:
        return super().to_config(architecture) | {"max_position_embeddings": 2 + architecture.max_positions}

    def from_config(self, config: HFConfig) -> dict[str, Any]:
        rows = config["max_position_embeddings"]
        return super().from_config(config) | {"position_offset": 2, "max_positions": rows - 2}


class HFT5(HFClass):
    """T5 1.0 ties its output matrix to its embeddings and scales the logits. T5 1.1 does neither."""

    model_type, class_prefix, base_model_prefix = "t5", "T5", "transformer"
    tensor_names: ClassVar[NameMap] = {
        "embeddings.words": "transformer.shared",
        "layer": "transformer.encoder.block",
        "layer.attention.qkv": " ".join(f"layer.0.SelfAttention.{part}" for part in "qkv"),
        "layer.attention.output": "layer.0.SelfAttention.o",
        "layer.attention.relative.head_bias": "layer.0.SelfAttention.relative_attention_bias",
        "layer.attention_norm": "layer.0.layer_norm",
        "encoder_end.norm": "transformer.encoder.final_layer_norm",
        "head.vocabulary": "lm_head",
    }
    config_keys: ClassVar = {
        "layers": "num_layers",
        "hidden": "d_model",
        "heads": "num_heads",
        "head_dim": "d_kv",
        "mlp": "d_ff",
        "max_positions": "n_positions",  # only a record of the trained length
        "norm_eps": "layer_norm_epsilon",
        "relative_buckets": "relative_attention_num_buckets",
        "relative_distance": "relative_attention_max_distance",
        "activation": "dense_act_fn",
        "gated_mlp": "is_gated_act",
    }
    dropout_keys = ("dropout_rate",)
    has_masked_lm, seq2seq_class = False, "T5ForConditionalGeneration"

    def to_config(self, architecture: Architecture) -> HFConfig:
        activation = "gelu_new" if architecture.activation == TANH_GELU else architecture.activation
        gated = {"gelu_new": "gelu", "gelu": "gelu_python"}.get(activation, activation)  # `gated-gelu` is the tanh form
        return super().to_config(architecture) | {
            "feed_forward_proj": f"gated-{gated}" if architecture.gated_mlp else activation,
            "dense_act_fn": activation,
            "scale_decoder_outputs": architecture.tie_embeddings,
            "num_decoder_layers": architecture.decoder_layers if is_seq2seq(architecture) else architecture.layers,
        }

    def from_config(self, config: HFConfig) -> dict[str, Any]:
        """transformers 5 always sets tie_word_embeddings, and unties the matrices if the files' differ."""
        is_tied, layers = config["scale_decoder_outputs"], config["num_decoder_layers"]
        if layers > MAX_LAYERS:
            raise ValueError(f"its num_decoder_layers of {layers} is out of range")
        fields = super().from_config({"n_positions": 512} | config)
        fields["activation"] = ACTIVATIONS.get(fields["activation"], fields["activation"])
        decoder = {"decoder_kind": "cross", "decoder_layers": layers} if layers > 0 else {}
        return fields | decoder | {"tie_embeddings": is_tied, "scale_logits": is_tied}

    def name_map(self, architecture: Architecture) -> NameMap:
        return self.tensor_names | self._mlp_names(architecture, "layer.1")

    def decoder_name_map(self, architecture: Architecture) -> NameMap:
        return self.tensor_names | {
            "layer": "transformer.decoder.block",
            "layer.cross_attention.qkv": " ".join(f"layer.1.EncDecAttention.{part}" for part in "qkv"),
            "layer.cross_attention.output": "layer.1.EncDecAttention.o",
            "layer.cross_attention_norm": "layer.1.layer_norm",
            **self._mlp_names(architecture, "layer.2"),
            "head.decoder_norm": "transformer.decoder.final_layer_norm",
        }

    def _mlp_names(self, architecture: Architecture, sublayer: str) -> NameMap:
        mlp = f"{sublayer}.DenseReluDense"
        up = f"{mlp}.wi_0 {mlp}.wi_1" if architecture.gated_mlp else f"{mlp}.wi"
        return {"layer.mlp.up": up, "layer.mlp.output": f"{mlp}.wo", "layer.mlp_norm": f"{sublayer}.layer_norm"}

    def usual_tensors(self, stored: Tensors, config: HFConfig) -> Tensors:
        weights = {self.bare_name(key): tensor for key, tensor in stored.items()}
        weights.pop("decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight", None)  # never used
        for key in ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight"):
            copy = weights.pop(key, None)
            if copy and not torch.equal(copy.read(), weights.setdefault("shared.weight", copy).read()):
                raise ValueError(f"its {key} differs from its shared.weight")
        is_whole = self.seq2seq_class in (config["architectures"] or ())
        if is_whole and "shared.weight" in weights and not config["scale_decoder_outputs"]:
            weights.setdefault("lm_head.weight", weights["shared.weight"])  # as transformers 5 does
        return weights

    def class_name(self, architecture: Architecture, has_head: bool = True) -> str:
        return "T5EncoderModel"


HF_CLASSES = {
    cls.model_type: cls()
    for cls in (
        HFBert,
        HFRoberta,
        HFXLMRoberta,
        HFCamembert,
        HFMegatronBert,
        HFAlbert,
        HFDistilBert,
        HFModernBert,
        HFEuroBert,
        HFUltraBert,
        HFElectra,
        HFDeberta,
        HFMPNet,
        HFT5,
    )
}


def modernbert_version_4_config(config: HFConfig) -> HFConfig:
    """What transformers 4 reads instead of `layer_types` and `rope_parameters`. Its global layers are every nth."""
    is_global = [kind == GLOBAL for kind in config["layer_types"]]
    layers = range(len(is_global))
    periods = (n for n in range(1, len(layers) + 1) if is_global == [index % n == 0 for index in layers])
    return {
        "global_attn_every_n_layers": next(periods, NEEDS_VERSION_5),
        "global_rope_theta": config["rope_parameters"][GLOBAL]["rope_theta"],
        "local_rope_theta": config["rope_parameters"][LOCAL]["rope_theta"],
    }


def _layer_types_to_config(architecture: Architecture) -> HFConfig:
    thetas = {GLOBAL: architecture.rope_theta, LOCAL: architecture.local_rope_theta}
    return {
        "layer_types": [LOCAL if architecture.is_local(index) else GLOBAL for index in range(architecture.layers)],
        "rope_parameters": {kind: _rope_to_config(theta) for kind, theta in thetas.items()},
    }


def _layer_types_from_config(config: HFConfig, window_key: str, scale: int) -> dict[str, Any]:
    """Our window is `scale` times the config's `window_key`."""
    kinds, rope = config["layer_types"], config["rope_parameters"]
    if not set(kinds) <= {GLOBAL, LOCAL}:
        raise ValueError(f"its layer_types has others than {GLOBAL} and {LOCAL}")
    global_theta = _rope_from_config(rope.get(GLOBAL) if GLOBAL in kinds or rope.get(GLOBAL) else rope.get(LOCAL))
    if LOCAL not in kinds:
        return {"window": 0, "rope_theta": global_theta}
    if config[window_key] * scale < 2:
        raise ValueError(f"with {window_key}={config[window_key]}, its local layers attend to no other token")
    return {
        "window": config[window_key] * scale,
        "layer_types": tuple("local" if kind == LOCAL else "global" for kind in kinds),
        "rope_theta": global_theta,
        "local_rope_theta": _rope_from_config(rope.get(LOCAL)),
    }


def _rope_to_config(theta: float) -> HFConfig:
    return {"rope_type": "default", "rope_theta": theta}


def _rope_from_config(parameters: HFConfig | None) -> float:
    if not parameters or parameters.get("rope_theta") is None:
        raise ValueError("its rope_parameters lack a rope_theta")
    for kind in (parameters.get("rope_type"), parameters.get("type", "default")):  # `type` is the older key
        if kind != "default":
            raise ValueError(f"it uses {kind} RoPE scaling, which isn't supported")
    return parameters["rope_theta"]
