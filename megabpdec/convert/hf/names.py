"""Our tensors under their names in `transformers`."""

import re
from functools import partial

from torch import Tensor

from megabpdec.convert.hf.fit import hf_class_of
from megabpdec.convert.pretrained import NameMap, translate_name
from megabpdec.model.architecture import Architecture

LOGIT_BIAS = "head.vocabulary.bias"
# For decoder.safetensors, where the class has no such modules.
DECODER_NAMES: NameMap = {
    "layer.cross_attention.qkv": "cross_attn.Wqkv",
    "layer.cross_attention.output": "cross_attn.Wo",
    "layer.cross_attention_norm": "cross_attn_norm",
    "head.decoder_norm": "final_norm",
}


def hf_names(name: str, architecture: Architecture, is_causal: bool = False) -> list[str]:
    """The names in `transformers` of one of our tensors. The decoder's are those of decoder.safetensors."""
    in_custom_layer = re.fullmatch(r"decoder\.(\d+)\.own\.(.+)", name)
    if in_custom_layer:
        return [f"layer.{in_custom_layer[1]}.{in_custom_layer[2]}"]
    if name.endswith(".decoder_positions.weight"):
        return ["position_embeddings.weight"]
    hf_class = hf_class_of(architecture)
    if name == LOGIT_BIAS and hf_class.logit_bias_name:
        return [hf_class.logit_bias_name]
    name_map = DECODER_NAMES | hf_class.tensor_names | (hf_class.causal_tensor_names if is_causal else {})
    return translate_name(name, name_map, partial(hf_class.layer_name, architecture))


def part_sizes(name: str, rows: int, parts: int, architecture: Architecture) -> list[int]:
    """The rows of each part, where `transformers` keeps one of our tensors as several."""
    if parts > 1 and ".qkv." in name:
        key_rows = architecture.num_kv_heads * architecture.head_size
        return [architecture.hidden, key_rows, key_rows]
    return [rows // parts] * parts


def with_bias_copy(tensors: dict[str, Tensor], architecture: Architecture, prefix: str = "") -> dict[str, Tensor]:
    """Adds the output layer's copy of the head's bias. In an untied model, transformers 5 reads it and 4 the head's."""
    hf_class = hf_class_of(architecture)
    bias = tensors.get(f"{prefix}{hf_class.logit_bias_name}")
    if architecture.tie_embeddings or bias is None:
        return tensors
    return tensors | {f"{prefix}{hf_class.tensor_names['head.vocabulary']}.bias": bias.clone()}
