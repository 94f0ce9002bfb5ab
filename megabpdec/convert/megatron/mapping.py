"""Between an architecture and the arguments that a Megatron checkpoint records.

Our tensors' names and row orders in Megatron.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from megabpdec.config.schema import Activation
from megabpdec.convert.hf.model import translate
from megabpdec.convert.pretrained import cannot_reproduce, require_assumed
from megabpdec.errors import UserError
from megabpdec.model.architecture import Architecture

PADDING = 128  # the vocabulary is a multiple of this on each rank, by default
TANH: Activation = "gelu_pytorch_tanh"

# What our model assumes, wherever a checkpoint has the argument.
ASSUMED = {
    "apply_residual_connection_post_layernorm": False,
    "position_embedding_type": "learned_absolute",
    "use_rotary_position_embeddings": False,
    "add_position_embedding": True,
    "normalization": "LayerNorm",
    "add_bias_linear": True,
    "swiglu": False,
    "squared_relu": False,
    "quick_geglu": False,
    "qk_layernorm": False,
    "qk_l2_norm": False,
    "num_experts": None,
    "softmax_scale": None,
    "softmax_type": "vanilla",
    "window_size": None,
}
# What the tensors don't show, as Megatron-LM's 345M BERT has it.
UNSEEN = {
    "num_attention_heads": 16,
    "layernorm_epsilon": 1e-5,
    "bias_gelu_fusion": True,
    "openai_gelu": False,
    "apply_layernorm_1p": False,
}
# A release that doesn't record one of these doesn't have it.
OFF_IF_ABSENT = {"openai_gelu": False, "apply_layernorm_1p": False}
GIVEN = UNSEEN | {"average_copies": False}  # what the user may give; the last is ours
SYNONYMS = {"norm_epsilon": "layernorm_epsilon", "layernorm_zero_centered_gamma": "apply_layernorm_1p"}


def complete(recorded: Mapping[str, Any], given: Sequence[str], name: str) -> dict[str, Any]:
    """The arguments that the checkpoint records, under the user's `key=value` ones."""
    known = OFF_IF_ABSENT | {SYNONYMS.get(key, key): value for key, value in recorded.items()} if recorded else {}
    arguments = known | dict(map(_parse, given))
    require_assumed(name, arguments, ASSUMED)
    if missing := [key for key in UNSEEN if key not in arguments]:
        example = " ".join(f"{key}={json.dumps(UNSEEN[key])}" for key in missing)
        raise UserError(
            f"{name} doesn't record all of its arguments, and its tensors don't show them. Give `megabpdec import` "
            f"those that it was trained with. Megatron-LM's 345M example has {example}."
        )
    return arguments


def to_architecture(arguments: Mapping[str, Any], is_legacy: bool, name: str, **sizes: Any) -> Architecture:
    """`sizes` are those that the tensors show."""
    heads = arguments["num_attention_heads"]
    if not isinstance(heads, int) or heads < 1 or sizes["hidden"] % heads:
        raise cannot_reproduce(name, f"its width of {sizes['hidden']} can't be divided among {heads} heads")
    if arguments.get("num_layers", sizes["layers"]) != sizes["layers"]:
        raise UserError(f"{name} records {arguments['num_layers']} layers, but holds {sizes['layers']}.")
    in_head: Activation = TANH if is_legacy and arguments["openai_gelu"] else "gelu"  # core ignores the flag
    in_blocks = TANH if arguments["bias_gelu_fusion"] else in_head
    return Architecture(
        export_as="megatron-bert",
        decoder_layers=0,
        heads=heads,
        norm_eps=arguments["layernorm_epsilon"],
        activation=in_blocks,
        head_activation=None if in_head == in_blocks else in_head,
        **sizes,
    )


def trained_length(arguments: Mapping[str, Any], architecture: Architecture) -> int:
    length = arguments.get("seq_length") or arguments.get("encoder_seq_length")
    return length if isinstance(length, int) and 0 < length < architecture.max_positions else architecture.max_positions


def to_arguments(architecture: Architecture, seq_length: int) -> dict[str, Any]:
    recorded = {
        "num_layers": architecture.layers,
        "hidden_size": architecture.hidden,
        "ffn_hidden_size": architecture.mlp,
        "num_attention_heads": architecture.heads,
        "kv_channels": architecture.head_size,
        "max_position_embeddings": architecture.max_positions,
        "seq_length": seq_length,
        "vocab_size": architecture.vocab_size,
        "make_vocab_size_divisible_by": PADDING,
        "untie_embeddings_and_output_weights": False,
        "layernorm_epsilon": architecture.norm_eps,
        "norm_epsilon": architecture.norm_eps,
        "bias_gelu_fusion": architecture.activation == TANH,
    }
    return ASSUMED | OFF_IF_ABSENT | recorded


def _parse(text: str) -> tuple[str, Any]:
    key, _, written = text.partition("=")
    key = SYNONYMS.get(key, key)
    if key not in GIVEN:
        raise UserError(f"`{text}` is not an argument that can be given. Those are {', '.join(GIVEN)}.")
    try:
        value = json.loads(written.lower())
    except ValueError:
        value = None
    if type(value) is not type(GIVEN[key]) or not 0 <= value < 1e6:
        example = {bool: "true or false", int: "a whole number", float: "a number such as 1e-5"}[type(GIVEN[key])]
        raise UserError(f"{key} can't be `{written}`: it should be {example}.")
    return key, value


# megatron-core's, with its local layers.
CORE = {
    "embeddings.words": "embedding.word_embeddings",
    "embeddings.positions": "embedding.position_embeddings",
    "embeddings.types": "embedding.tokentype_embeddings",
    "{}": "encoder.layers.{}",
    "{}.attention_norm": "{}.input_layernorm",
    "{}.attention.qkv": "{}.self_attention.linear_qkv",
    "{}.attention.output": "{}.self_attention.linear_proj",
    "{}.mlp_norm": "{}.pre_mlp_layernorm",
    "{}.mlp.up": "{}.mlp.linear_fc1",
    "{}.mlp.output": "{}.mlp.linear_fc2",
    "encoder_end.norm": "encoder.final_layernorm",
    "head.dense": "lm_head.dense",
    "head.norm": "lm_head.layer_norm",
    "head.vocabulary": "output_layer",
    "pair.pooler": "pooler.dense",
    "pair.classifier": "binary_head",
}
TIED_COPY = "output_layer.weight"
TYPES = "embeddings.types.weight"

# Applied in order, these take every other spelling to that one.
RESPELLINGS = {
    r"^((model|module|language_model)\.)+": "",
    # Transformer Engine's layers, and every `torch_dist` checkpoint.
    r"self_attention\.linear_qkv\.layer_norm_": "input_layernorm.",
    r"mlp\.linear_fc1\.layer_norm_": "pre_mlp_layernorm.",
    # The legacy model, over the years.
    r"^transformer\.": "encoder.",
    r"\.attention\.": ".self_attention.",
    r"\.(input|final)_norm\.": r".\1_layernorm.",
    r"post_attention_(layer)?norm": "pre_mlp_layernorm",
    r"query_key_value": "linear_qkv",
    r"self_attention\.dense": "self_attention.linear_proj",
    r"dense_h_to_4h": "linear_fc1",
    r"dense_4h_to_h": "linear_fc2",
    r"^lm_head\.(layer)?norm": "lm_head.layer_norm",
    r"^lm_head\.bias": "output_layer.bias",
    r"^word_embeddings_for_head": "output_layer",
}

# How a shard's rows are ordered, slowest first, by checkpoint version: k is query, key or value,
# h the head and f the feature in it.
QKV_ORDERS = {0: "khf", 1: "hfk", 2: "hkf"}
OUR_ORDER, NEWEST_ORDER = "khf", QKV_ORDERS[2]


def core_name(ours: str) -> str:
    return translate(ours, CORE)[0]


def respelled(key: str) -> str:
    for pattern, replacement in RESPELLINGS.items():
        key = re.sub(pattern, replacement, key)
    return key


def reorder_qkv(rows: Tensor, head_size: int, before: str, after: str) -> Tensor:
    sizes = {"k": 3, "h": -1, "f": head_size}
    grouped = rows.unflatten(0, [sizes[axis] for axis in before])
    return grouped.movedim([before.index(axis) for axis in after], [0, 1, 2]).flatten(0, 2)
