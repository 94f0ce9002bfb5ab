"""Between an architecture and the config.json of a stock `transformers` class."""

import logging
from typing import Any

from megabpdec.config.schema import MAX_LAYERS, MAX_LENGTH, MAX_WIDTH, Activation
from megabpdec.convert.pretrained import OWN_KEY, cannot_reproduce, require_assumed
from megabpdec.data.tokenizer import Tokenizer
from megabpdec.errors import UserError
from megabpdec.model.architecture import FAMILY_OF, Architecture
from megabpdec.preprocess import MAX_VOCAB_SIZE

log = logging.getLogger(__name__)

CLASSES = {
    "bert": "BertForMaskedLM",
    "roberta": "RobertaForMaskedLM",
    "xlm-roberta": "XLMRobertaForMaskedLM",
    "megatron-bert": "MegatronBertForMaskedLM",
    "modernbert": "ModernBertForMaskedLM",
}
WITH_PAIR_HEAD = {"bert": "BertForPreTraining", "megatron-bert": "MegatronBertForPreTraining"}
SIZES = {
    "layers": "num_hidden_layers",
    "hidden": "hidden_size",
    "heads": "num_attention_heads",
    "mlp": "intermediate_size",
    "vocab_size": "vocab_size",
}
# Checked first, since `transformers` and our model build lists and modules of these lengths.
LIMITS = {
    "num_hidden_layers": MAX_LAYERS,
    "hidden_size": MAX_WIDTH,
    "num_attention_heads": MAX_WIDTH,
    "intermediate_size": 4 * MAX_WIDTH,
    "vocab_size": MAX_VOCAB_SIZE,
    "max_position_embeddings": MAX_LENGTH,
    "type_vocab_size": MAX_WIDTH,
    "num_labels": MAX_LENGTH,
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
    "auto_map": None,  # code of its own
    "quantization_config": None,
}


def hf_class(architecture: Architecture, has_head: bool = True) -> str:
    if not has_head:
        return CLASSES[architecture.export_as].replace("ForMaskedLM", "Model")
    return (CLASSES | (WITH_PAIR_HEAD if architecture.has_pair_head else {}))[architecture.export_as]


def to_hf_config(architecture: Architecture, tokenizer: Tokenizer | None, dropout: float, **own: Any) -> dict[str, Any]:
    """`own` go under OWN_KEY, if they are set."""
    roles = ("pad_token", "cls_token", "sep_token")
    pad, cls, sep = map(tokenizer.id_of, roles) if tokenizer else (max(0, architecture.position_offset - 1), None, None)
    own = {key: value for key, value in own.items() if value}
    in_head = architecture.activation_in_head
    if not architecture.is_modern and in_head != _in_stock_head(architecture.export_as, architecture.activation):
        log.info("transformers gives this model's head the other form of GELU. The check bounds the difference.")
        own["head_activation"] = in_head
    common = {
        "architectures": [hf_class(architecture)],
        "model_type": architecture.export_as,
        "dtype": "float32",
        **{theirs: getattr(architecture, ours) for ours, theirs in SIZES.items()},
        "max_position_embeddings": architecture.position_offset + architecture.max_positions,
        "tie_word_embeddings": True,
        "pad_token_id": pad,
        "bos_token_id": cls,
        "eos_token_id": sep,
        **({OWN_KEY: own} if own else {}),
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
        "classifier_activation": in_head,
        # The spelling that transformers 4 and 5 both read.
        "global_attn_every_n_layers": 1,
        "global_rope_theta": architecture.rotary_base,
        "local_rope_theta": architecture.rotary_base,
        **dict.fromkeys(("embedding_dropout", "attention_dropout", "mlp_dropout"), dropout),
    }


def from_hf_config(content: dict[str, Any], name: str) -> Architecture:
    """Refuses a model that ours would not reproduce exactly."""
    from transformers import AutoConfig

    def refuse(difference: str) -> UserError:
        return cannot_reproduce(name, difference)

    model_type = str(content.get("model_type"))
    if model_type not in FAMILY_OF:
        raise refuse(f"its model type is {model_type}, and ours are {', '.join(FAMILY_OF)}")
    for key, most in LIMITS.items():
        size = content.get(key, 1)
        if type(size) is not int or not 1 <= size <= most:
            raise UserError(f"The config.json of {name} has {key}={size}. It should be a whole number, 1 to {most:,}.")
    try:
        stock = AutoConfig.for_model(**content).to_dict()  # fills in the class's defaults
    except Exception as error:  # its validators' errors share no base
        raise UserError(f"transformers refuses the config.json of {name}: {' '.join(str(error).split())}") from None
    require_assumed(name, stock, ASSUMED)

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
        head_activation = stock.get(OWN_KEY, {}).get("head_activation") or _in_stock_head(model_type, activation)
        details = {"norm_eps": stock["layer_norm_eps"], "token_types": stock["type_vocab_size"]}
    if activation not in ACTIVATIONS or head_activation not in ACTIVATIONS:
        raise refuse(f"its blocks use {activation} and its head {head_activation}, and we need a GELU for both")
    in_blocks, in_head = ACTIVATIONS[activation], ACTIVATIONS[head_activation]

    if stock["hidden_size"] % stock["num_attention_heads"]:
        raise refuse(f"num_attention_heads={stock['num_attention_heads']} doesn't divide its hidden_size")
    offset = 0
    if model_type.endswith("roberta"):
        if stock["pad_token_id"] not in range(stock["max_position_embeddings"] - 1):
            raise refuse(f"its positions start after pad_token_id={stock['pad_token_id']}, which leaves none")
        offset = stock["pad_token_id"] + 1
    return Architecture(
        export_as=model_type,
        decoder_layers=0,
        max_positions=stock["max_position_embeddings"] - offset,
        position_offset=offset,
        activation=in_blocks,
        head_activation=None if in_head == in_blocks else in_head,
        **{ours: stock[theirs] for ours, theirs in SIZES.items()},
        **details,
    )


def _in_stock_head(model_type: str, activation: str) -> str:
    return "gelu" if model_type.endswith("roberta") else activation
