"""Our tensors' names in `transformers`. One table serves import and export."""

import re

from megabpdec.model.architecture import Architecture

_QKV = "{}.attention.self.query {}.attention.self.key {}.attention.self.value"

# Several names on the right are stacked along the first dimension. {} is the layer.
_BERT = {
    "embeddings.words": "bert.embeddings.word_embeddings",
    "embeddings.positions": "bert.embeddings.position_embeddings",
    "embeddings.types": "bert.embeddings.token_type_embeddings",
    "embeddings.norm": "bert.embeddings.LayerNorm",
    "{}": "bert.encoder.layer.{}",
    "{}.attention.qkv": _QKV,
    "{}.attention.output": "{}.attention.output.dense",
    "{}.attention_norm": "{}.attention.output.LayerNorm",
    "{}.cross_attention.qkv": _QKV.replace("attention", "crossattention"),
    "{}.cross_attention.output": "{}.crossattention.output.dense",
    "{}.cross_attention_norm": "{}.crossattention.output.LayerNorm",
    "{}.mlp.up": "{}.intermediate.dense",
    "{}.mlp.output": "{}.output.dense",
    "{}.mlp_norm": "{}.output.LayerNorm",
    "head.dense": "cls.predictions.transform.dense",
    "head.norm": "cls.predictions.transform.LayerNorm",
    "head.vocabulary": "cls.predictions",
    "pair.pooler": "bert.pooler.dense",
    "pair.classifier": "cls.seq_relationship",
}
_ROBERTA = {ours: theirs.replace("bert.", "roberta.") for ours, theirs in _BERT.items() if "cls." not in theirs} | {
    "head.dense": "lm_head.dense",
    "head.norm": "lm_head.layer_norm",
    "head.vocabulary": "lm_head",
}
_MEGATRON = _BERT | {
    "{}.attention_norm": "{}.attention.ln",
    "{}.cross_attention_norm": "{}.crossattention.ln",
    "{}.mlp_norm": "{}.ln",
    "encoder_end.norm": "bert.encoder.ln",
}
_MODERN = {
    "embeddings.words": "model.embeddings.tok_embeddings",
    "embeddings.norm": "model.embeddings.norm",
    "{}": "model.layers.{}",
    "{}.attention.qkv": "{}.attn.Wqkv",
    "{}.attention.output": "{}.attn.Wo",
    "{}.attention_norm": "{}.attn_norm",
    "{}.cross_attention.qkv": "{}.cross_attn.Wqkv",  # no stock class has these three
    "{}.cross_attention.output": "{}.cross_attn.Wo",
    "{}.cross_attention_norm": "{}.cross_attn_norm",
    "{}.mlp.up": "{}.mlp.Wi",
    "{}.mlp.output": "{}.mlp.Wo",
    "{}.mlp_norm": "{}.mlp_norm",
    "encoder_end.norm": "model.final_norm",
    "head.dense": "head.dense",
    "head.norm": "head.norm",
    "head.vocabulary": "decoder",
}
MODERN_CAUSAL = _MODERN | {
    "{}.attention.qkv": "{}.attn.q_proj {}.attn.k_proj {}.attn.v_proj",
    "head.dense": "lm_head.dense",
    "head.norm": "lm_head.norm",
}
TABLES = {
    "bert": _BERT,
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "megatron-bert": _MEGATRON,
    "modernbert": _MODERN,
}


def stock_names(name: str, architecture: Architecture) -> list[str]:
    """The decoder has no stock class, so its blocks are `layer.<i>.` and then an encoder block's names."""
    if own := re.fullmatch(r"decoder\.(\d+)\.own\.(.+)", name):
        return [f"layer.{own[1]}.{own[2]}"]
    unmatched = {"head.decoder_norm": "final_norm", "{}.decoder_positions": "position_embeddings"}
    return translate(name, TABLES[architecture.export_as] | unmatched)


def knows(table: dict[str, str], name: str) -> bool:
    """For a tensor outside the blocks."""
    return name.rpartition(".")[0] in table


def translate(name: str, table: dict[str, str]) -> list[str]:
    module, _, kind = name.rpartition(".")
    layer = ""
    if block := re.fullmatch(r"(encoder|decoder)\.(\d+)(\..+)", module):
        layer = (table["{}"] if block[1] == "encoder" else "layer.{}").format(block[2])
        module = "{}" + block[3]
    return [f"{theirs.format(layer)}.{kind}" for theirs in table[module].split()]
