"""Our tensors under their names in `transformers`."""

import re
from functools import partial

from torch import Tensor

from megabpdec.convert.hf.base import is_seq2seq
from megabpdec.convert.hf.fit import hf_class_of
from megabpdec.convert.pretrained import NameMap, translate_name
from megabpdec.model.architecture import Architecture
from megabpdec.model.init import in_decoder

LOGIT_BIAS = "head.vocabulary.bias"
# For decoder.safetensors, where the class has no such modules.
DECODER_NAMES: NameMap = {
    "layer.cross_attention.qkv": "cross_attn.Wqkv",
    "layer.cross_attention.output": "cross_attn.Wo",
    "layer.cross_attention_norm": "cross_attn_norm",
    "layer.attention.relative.head_bias": "relative_attention_bias",
    "layer.attention.relative.embeddings.table": "rel_embeddings",
    "layer.attention.relative.embeddings.norm": "rel_embeddings_norm",
    "head.decoder_norm": "final_norm",
}


def hf_names(name: str, architecture: Architecture, is_causal: bool = False) -> list[str]:
    """The names in `transformers` of one of our tensors. A decoder that the class lacks is in decoder.safetensors."""
    in_custom_layer = re.fullmatch(r"decoder\.(\d+)\.own\.(.+)", name)
    if in_custom_layer:
        return [f"layer.{in_custom_layer[1]}.{in_custom_layer[2]}"]
    if name.endswith(".decoder_positions.weight"):
        return ["position_embeddings.weight"]
    hf_class = hf_class_of(architecture)
    if name == LOGIT_BIAS and hf_class.logit_bias_name:
        return [hf_class.logit_bias_name]
    if hf_class.seq2seq_class and is_seq2seq(architecture) and in_decoder(name):
        return translate_name(re.sub(r"^decoder\.", "encoder.", name), hf_class.decoder_name_map(architecture))
    name_map = DECODER_NAMES | hf_class.name_map(architecture) | (hf_class.causal_tensor_names if is_causal else {})
    module, _, parameter = name.rpartition(".")
    if module.startswith("encoder.") and module in name_map:
        return [f"{name_map[module]}.{parameter}"]
    return translate_name(name, name_map, partial(hf_class.layer_name, architecture))


def part_sizes(name: str, rows: int, parts: int, architecture: Architecture) -> list[int]:
    """The rows of each part, where `transformers` keeps one of our tensors as several."""
    if parts > 1 and ".qkv." in name:
        key_rows = architecture.num_kv_heads * architecture.head_size
        return [architecture.attention_width, key_rows, key_rows]
    return [rows // parts] * parts


def with_bias_copy(tensors: dict[str, Tensor], architecture: Architecture, prefix: str = "") -> dict[str, Tensor]:
    """Adds the output layer's copy of the head's bias. In an untied model, transformers 5 reads it and 4 the head's."""
    hf_class = hf_class_of(architecture)
    bias = tensors.get(f"{prefix}{hf_class.logit_bias_name}")
    if architecture.tie_embeddings or bias is None:
        return tensors
    return tensors | {f"{prefix}{hf_class.tensor_names['head.vocabulary']}.bias": bias.clone()}
