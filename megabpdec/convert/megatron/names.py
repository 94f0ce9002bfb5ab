"""Our tensors' names and row orders in Megatron."""

import re

from torch import Tensor

from megabpdec.convert.names import translate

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
