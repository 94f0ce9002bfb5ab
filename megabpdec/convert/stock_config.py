"""Between an architecture and the config.json of a stock `transformers` class."""

from typing import Any

from megabpdec.config.schema import Activation
from megabpdec.data.tokenizer import Tokenizer
from megabpdec.errors import UserError
from megabpdec.model.architecture import FAMILY_OF, Architecture

CLASSES = {
    "bert": "BertForMaskedLM",
    "roberta": "RobertaForMaskedLM",
    "xlm-roberta": "XLMRobertaForMaskedLM",
    "megatron-bert": "MegatronBertForMaskedLM",
    "modernbert": "ModernBertForMaskedLM",
}
SIZES = {
    "layers": "num_hidden_layers",
    "hidden": "hidden_size",
    "heads": "num_attention_heads",
    "mlp": "intermediate_size",
    "vocab_size": "vocab_size",
}
ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_new": "gelu_pytorch_tanh",
    "gelu_fast": "gelu_pytorch_tanh",
    "gelu_pytorch_tanh": "gelu_pytorch_tanh",
}
# What our model assumes, wherever a config has the key.
ASSUMED = {
    "tie_word_embeddings": True,
    "is_decoder": False,
    "add_cross_attention": False,
    "position_embedding_type": "absolute",
    "attention_bias": False,
    "mlp_bias": False,
    "norm_bias": False,
    "classifier_bias": False,
    "decoder_bias": True,
}


def to_stock(architecture: Architecture, tokenizer: Tokenizer, dropout: float) -> dict[str, Any]:
    cls, sep = tokenizer.id_of("cls_token"), tokenizer.id_of("sep_token")
    common = {
        "architectures": [CLASSES[architecture.export_as]],
        "model_type": architecture.export_as,
        "dtype": "float32",
        **{theirs: getattr(architecture, ours) for ours, theirs in SIZES.items()},
        "max_position_embeddings": architecture.position_offset + architecture.max_positions,
        "tie_word_embeddings": True,
        "pad_token_id": tokenizer.id_of("pad_token"),
        "bos_token_id": cls,
        "eos_token_id": sep,
    }
    if not architecture.is_modern:
        return common | {
            "type_vocab_size": architecture.token_types,
            "layer_norm_eps": architecture.norm_eps,
            "hidden_act": architecture.activation,
            "hidden_dropout_prob": dropout,
            "attention_probs_dropout_prob": dropout,
        }
    return common | {
        "cls_token_id": cls,
        "sep_token_id": sep,
        "norm_eps": architecture.norm_eps,
        "hidden_activation": architecture.activation,
        "classifier_activation": architecture.activation,
        # The spelling that transformers 4 and 5 both read.
        "global_attn_every_n_layers": 1,
        "global_rope_theta": architecture.rotary_base,
        "local_rope_theta": architecture.rotary_base,
        **dict.fromkeys(("embedding_dropout", "attention_dropout", "mlp_dropout"), dropout),
    }


def from_stock(content: dict[str, Any], name: str) -> Architecture:
    """Refuses a model that ours would not reproduce exactly."""
    from transformers import AutoConfig

    def refuse(difference: str) -> UserError:
        return UserError(f"Can't start from {name}: {difference}.")

    model_type = content.get("model_type")
    if model_type not in FAMILY_OF:
        raise refuse(f"its model type is {model_type}, and ours are {', '.join(FAMILY_OF)}")
    stock = AutoConfig.for_model(**content).to_dict()  # fills in the class's defaults
    for key, assumed in ASSUMED.items():
        if stock.get(key, assumed) != assumed:
            raise refuse(f"it has {key}={stock[key]}, and we need {assumed}")

    if model_type == "modernbert":
        rotary = stock["rope_parameters"]["full_attention"]
        if set(stock["layer_types"]) != {"full_attention"}:
            raise refuse("it uses sliding-window attention, which key limits can't express")
        if rotary["rope_type"] != "default":
            raise refuse(f"it uses {rotary['rope_type']} rotary scaling")
        activation, head_activation = stock["hidden_activation"], stock["classifier_activation"]
        details = {"norm_eps": stock["norm_eps"], "rotary_base": rotary["rope_theta"]}
    else:
        activation = stock["hidden_act"]
        head_activation = "gelu" if model_type.endswith("roberta") else activation
        details = {"norm_eps": stock["layer_norm_eps"], "token_types": stock["type_vocab_size"]}
    if activation not in ACTIVATIONS or ACTIVATIONS[activation] != ACTIVATIONS.get(head_activation):
        raise refuse(f"its blocks use {activation} and its head {head_activation}, and we need one GELU for both")

    offset = stock["pad_token_id"] + 1 if model_type.endswith("roberta") else 0
    return Architecture(
        export_as=model_type,
        decoder_layers=0,
        max_positions=stock["max_position_embeddings"] - offset,
        position_offset=offset,
        activation=ACTIVATIONS[activation],
        **{ours: stock[theirs] for ours, theirs in SIZES.items()},
        **details,
    )
