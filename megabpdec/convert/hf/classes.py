"""The `transformers` classes that we import and export: their tensor names, their config.json and their heads.

To support another one, subclass `HFClass` and add it to `HF_CLASSES`. Its `model_type` must be among the `hf_types` of
a family in `model/architecture.py`.
"""

import logging
import re
from typing import Any, ClassVar

from megabpdec.config.schema import MAX_LAYERS, MAX_LENGTH, MAX_WIDTH, Activation
from megabpdec.convert.hf.checks import build_config
from megabpdec.convert.pretrained import EXTRA_CONFIG_KEY, NameMap, cannot_reproduce, require_settings, translate_name
from megabpdec.data.hf_folder import HFConfig
from megabpdec.data.tokenizer import Tokenizer
from megabpdec.errors import UserError
from megabpdec.model.architecture import Architecture
from megabpdec.model.families import FAMILIES, PROPERTIES
from megabpdec.preprocess import MAX_VOCAB_SIZE

log = logging.getLogger(__name__)

FINETUNE_INSTEAD = "`megabpdec finetune` can take the model as it is"

TANH_GELU: Activation = "gelu_pytorch_tanh"
ACTIVATIONS: dict[str, Activation] = {"gelu": "gelu", **dict.fromkeys(("gelu_new", "gelu_fast", TANH_GELU), TANH_GELU)}


class HFClass:
    """One model type of `transformers`, with its …Model, …ForMaskedLM and other classes. The defaults describe BERT."""

    model_type = "bert"  # as in config.json, and in the setting model.export_as
    class_prefix = "Bert"  # as in BertModel and BertForMaskedLM
    base_model_prefix = "bert"  # the masked-LM class's attribute that holds the bare encoder
    tied_output_layer = "cls.predictions.decoder"  # the module whose weight is a copy of the word embeddings
    dropout_setting = "hidden_dropout_prob"  # an imported model's dropout is read from this
    fixed_head_activation: str | None = None  # set if the head ignores hidden_act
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
        "head.vocabulary": "cls.predictions",
        "pair.pooler": "bert.pooler.dense",
        "pair.classifier": "cls.seq_relationship",
    }

    # The class that can `generate`, if there is one, and how its config and its tensor names differ.
    causal_class: str | None = "BertLMHeadModel"
    causal_settings: ClassVar[HFConfig] = {"is_decoder": True}
    causal_tensor_names: ClassVar[NameMap] = {}
    has_cross_attention = True  # whether the causal class can be the decoder of an EncoderDecoderModel

    # The setting for each of `Architecture`'s sizes.
    size_settings: ClassVar[dict[str, str]] = {
        "layers": "num_hidden_layers",
        "hidden": "hidden_size",
        "heads": "num_attention_heads",
        "mlp": "intermediate_size",
        "vocab_size": "vocab_size",
    }
    # A model that has one of these settings with another value can't be imported.
    required_settings: ClassVar[HFConfig] = {
        "tie_word_embeddings": True,
        "is_decoder": False,
        "add_cross_attention": False,
        "position_embedding_type": "absolute",
        **dict.fromkeys(("attention_bias", "mlp_bias", "norm_bias", "classifier_bias"), False),
        "decoder_bias": True,
    }

    def to_config(self, architecture: Architecture, dropout: float, common: HFConfig) -> HFConfig:
        """The settings that this class needs besides the `common` ones, which `to_hf_config` writes."""
        return {
            "type_vocab_size": architecture.token_types,
            "layer_norm_eps": architecture.norm_eps,
            "hidden_act": architecture.activation,
            "hidden_dropout_prob": dropout,
            "attention_probs_dropout_prob": dropout,
        }

    def from_config(self, config: HFConfig, name: str) -> dict[str, Any]:
        """`Architecture`'s fields besides the sizes, with both activations as `transformers` names them."""
        recorded_by_us = config.get(EXTRA_CONFIG_KEY, {}).get("head_activation")
        return {
            "token_types": config["type_vocab_size"],
            "norm_eps": config["layer_norm_eps"],
            "activation": config["hidden_act"],
            "head_activation": recorded_by_us or self.fixed_head_activation or config["hidden_act"],
        }

    def head_activation(self, architecture: Architecture) -> str:
        """The activation that this class will use in the exported model's head."""
        return self.fixed_head_activation or architecture.activation

    def has_tensor(self, name: str) -> bool:
        """Whether this class has a counterpart to one of our passthrough tensors, such as the pooler's weight."""
        return name.rpartition(".")[0] in self.tensor_names

    def bare_name(self, key: str) -> str:
        """A tensor's name in the class without a head."""
        return key.removeprefix(f"{self.base_model_prefix}.")

    def class_name(self, architecture: Architecture, has_head: bool = True) -> str:
        if not has_head:
            return f"{self.class_prefix}Model"
        with_pair_head = architecture.has_pair_head and self.has_tensor("pair.classifier.weight")
        return self.class_prefix + ("ForPreTraining" if with_pair_head else "ForMaskedLM")

    def size_limits(self) -> dict[str, int]:
        """The largest value allowed for each setting that decides how much is allocated."""
        sizes = {"layers": MAX_LAYERS, "mlp": 4 * MAX_WIDTH, "vocab_size": MAX_VOCAB_SIZE}
        limits = {setting: sizes.get(field, MAX_WIDTH) for field, setting in self.size_settings.items()}
        return limits | {"max_position_embeddings": MAX_LENGTH, "type_vocab_size": MAX_WIDTH, "num_labels": MAX_LENGTH}


class HFRoberta(HFClass):
    model_type = "roberta"
    class_prefix = "Roberta"
    base_model_prefix = "roberta"
    tied_output_layer = "lm_head.decoder"
    causal_class = "RobertaForCausalLM"
    fixed_head_activation = "gelu"
    tensor_names: ClassVar[NameMap] = {
        ours: theirs.replace("bert.", "roberta.")
        for ours, theirs in HFClass.tensor_names.items()
        if "cls." not in theirs
    } | {"head.dense": "lm_head.dense", "head.norm": "lm_head.layer_norm", "head.vocabulary": "lm_head"}

    def from_config(self, config: HFConfig, name: str) -> dict[str, Any]:
        pad_id = config["pad_token_id"]
        if pad_id not in range(config["max_position_embeddings"] - 1):
            raise cannot_reproduce(name, f"its positions start after pad_token_id={pad_id}, which leaves none")
        return super().from_config(config, name) | {"position_offset": pad_id + 1}


class HFXLMRoberta(HFRoberta):
    model_type = "xlm-roberta"
    class_prefix = "XLMRoberta"
    causal_class = "XLMRobertaForCausalLM"


class HFMegatronBert(HFClass):
    model_type = "megatron-bert"
    class_prefix = "MegatronBert"
    causal_class = "MegatronBertForCausalLM"
    has_cross_attention = False  # it fails unless the source and the target have the same length
    tensor_names: ClassVar[NameMap] = HFClass.tensor_names | {
        "layer.attention_norm": "attention.ln",
        "layer.cross_attention_norm": "crossattention.ln",
        "layer.mlp_norm": "ln",
        "encoder_end.norm": "bert.encoder.ln",
    }


class HFModernBert(HFClass):
    model_type = "modernbert"
    class_prefix = "ModernBert"
    base_model_prefix = "model"
    tied_output_layer = "decoder"
    dropout_setting = "mlp_dropout"
    tensor_names: ClassVar[NameMap] = {
        "embeddings.words": "model.embeddings.tok_embeddings",
        "embeddings.norm": "model.embeddings.norm",
        "layer": "model.layers",
        "layer.attention.qkv": "attn.Wqkv",
        "layer.attention.output": "attn.Wo",
        "layer.attention_norm": "attn_norm",
        "layer.cross_attention.qkv": "cross_attn.Wqkv",  # these three are only for decoder.safetensors
        "layer.cross_attention.output": "cross_attn.Wo",
        "layer.cross_attention_norm": "cross_attn_norm",
        "layer.mlp.up": "mlp.Wi",
        "layer.mlp.output": "mlp.Wo",
        "layer.mlp_norm": "mlp_norm",
        "encoder_end.norm": "model.final_norm",
        "head.dense": "head.dense",
        "head.norm": "head.norm",
        "head.vocabulary": "decoder",
    }
    causal_class = "ModernBertDecoderForCausalLM"
    has_cross_attention = False
    causal_settings: ClassVar[HFConfig] = {"model_type": "modernbert-decoder"}
    causal_tensor_names: ClassVar[NameMap] = {
        "layer.attention.qkv": "attn.q_proj attn.k_proj attn.v_proj",
        "head.dense": "lm_head.dense",
        "head.norm": "lm_head.norm",
    }

    def to_config(self, architecture: Architecture, dropout: float, common: HFConfig) -> HFConfig:
        return {
            "cls_token_id": common["bos_token_id"],
            "sep_token_id": common["eos_token_id"],
            "norm_eps": architecture.norm_eps,
            "hidden_activation": architecture.activation,
            "classifier_activation": architecture.activation_in_head,
            # The RoPE and window settings, under the names that transformers 4 and 5 both read.
            "global_attn_every_n_layers": 1,
            "global_rope_theta": architecture.rope_theta,
            "local_rope_theta": architecture.rope_theta,
            **dict.fromkeys(("embedding_dropout", "attention_dropout", "mlp_dropout"), dropout),
        }

    def from_config(self, config: HFConfig, name: str) -> dict[str, Any]:
        rope = config["rope_parameters"]["full_attention"]
        if set(config["layer_types"]) != {"full_attention"}:
            raise cannot_reproduce(
                name, f"pretraining doesn't support its sliding-window attention. {FINETUNE_INSTEAD}"
            )
        if rope["rope_type"] != "default":
            raise cannot_reproduce(name, f"it uses {rope['rope_type']} RoPE scaling, which isn't supported")
        return {
            "rope_theta": rope["rope_theta"],
            "norm_eps": config["norm_eps"],
            "activation": config["hidden_activation"],
            "head_activation": config["classifier_activation"],
        }

    def head_activation(self, architecture: Architecture) -> str:
        return architecture.activation_in_head


HF_CLASSES = {cls.model_type: cls() for cls in (HFClass, HFRoberta, HFXLMRoberta, HFMegatronBert, HFModernBert)}


def hf_class_of(architecture: Architecture) -> HFClass:
    if architecture.export_as not in HF_CLASSES:
        raise UserError(
            f"A model of the {architecture.family} family can't be exported: there is no transformers class for its "
            f"model type, {architecture.export_as}. Add one to HF_CLASSES in megabpdec/convert/hf/classes.py."
        )
    return HF_CLASSES[architecture.export_as]


def hf_names(name: str, architecture: Architecture, is_causal: bool = False) -> list[str]:
    """The names in `transformers` of one of our tensors. The decoder's are those of decoder.safetensors."""
    in_custom_layer = re.fullmatch(r"decoder\.(\d+)\.own\.(.+)", name)
    if in_custom_layer:
        return [f"layer.{in_custom_layer[1]}.{in_custom_layer[2]}"]
    if name.endswith(".decoder_positions.weight"):
        return ["position_embeddings.weight"]
    hf_class = hf_class_of(architecture)
    name_map = hf_class.tensor_names | (hf_class.causal_tensor_names if is_causal else {})
    return translate_name(name, name_map | {"head.decoder_norm": "final_norm"})


def to_hf_config(architecture: Architecture, tokenizer: Tokenizer | None, dropout: float, **extra: Any) -> HFConfig:
    """The config.json of the masked-LM class. Any `extra` values that are set go under EXTRA_CONFIG_KEY."""
    hf_class = hf_class_of(architecture)
    roles = ("pad_token", "cls_token", "sep_token")
    pad, cls, sep = map(tokenizer.id_of, roles) if tokenizer else (max(0, architecture.position_offset - 1), None, None)
    extra = {key: value for key, value in extra.items() if value}
    if hf_class.head_activation(architecture) != architecture.activation_in_head:
        log.info("transformers uses the other form of GELU in this model's head, so its logits will differ slightly.")
        extra["head_activation"] = architecture.activation_in_head
    common = {
        "architectures": [hf_class.class_name(architecture)],
        "model_type": hf_class.model_type,
        "dtype": "float32",
        **{setting: getattr(architecture, field) for field, setting in hf_class.size_settings.items()},
        "max_position_embeddings": architecture.position_offset + architecture.max_positions,
        "tie_word_embeddings": True,
        "pad_token_id": pad,
        "bos_token_id": cls,
        "eos_token_id": sep,
        **({EXTRA_CONFIG_KEY: extra} if extra else {}),
    }
    return common | hf_class.to_config(architecture, dropout, common)


def from_hf_config(config: HFConfig, name: str) -> Architecture:
    """The architecture that a config.json describes. Refuses a model that ours would not reproduce exactly."""
    model_type = config["model_type"]
    if config.get("auto_map"):
        remedy = "If that code is the same as the standard class, remove auto_map from the config"
        raise cannot_reproduce(name, f"its config has an auto_map, which names custom code that is never run. {remedy}")
    if model_type not in HF_CLASSES:
        remedy = "`megabpdec finetune` can take other encoders as they are"
        raise cannot_reproduce(
            name, f"its model type is {model_type}, and we support {', '.join(HF_CLASSES)}. {remedy}"
        )
    hf_class = HF_CLASSES[model_type]
    for setting, limit in hf_class.size_limits().items():  # before AutoConfig, which builds lists of these lengths
        size = config.get(setting, 1)
        if type(size) is not int or not 1 <= size <= limit:
            raise UserError(f"The config of {name} has {setting}={size!r}. Expected an integer, 1 to {limit:,}.")
    config = build_config(config, name).to_dict()
    require_settings(name, config, hf_class.required_settings)

    fields = {name: getattr(FAMILIES[model_type], name) for name in PROPERTIES}
    fields |= {field: config[setting] for field, setting in hf_class.size_settings.items()}
    fields |= hf_class.from_config(config, name)
    if fields["hidden"] % fields["heads"]:
        raise cannot_reproduce(name, f"{hf_class.size_settings['heads']}={fields['heads']} doesn't divide its width")
    in_layers, in_head = fields.pop("activation"), fields.pop("head_activation")
    if in_layers not in ACTIVATIONS or in_head not in ACTIVATIONS:
        difference = f"its layers use {in_layers!r} and its head {in_head!r}, and we have only {', '.join(ACTIVATIONS)}"
        raise cannot_reproduce(name, f"{difference}. {FINETUNE_INSTEAD}")
    return Architecture(
        export_as=model_type,
        decoder_layers=0,
        max_positions=config["max_position_embeddings"] - fields.get("position_offset", 0),
        activation=ACTIVATIONS[in_layers],
        head_activation=None if ACTIVATIONS[in_head] == ACTIVATIONS[in_layers] else ACTIVATIONS[in_head],
        **fields,
    )
