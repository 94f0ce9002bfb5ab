"""Reading and writing checkpoints of Megatron-LM's BERT: tensor names, QKV order, `args` and sharding.

Reading accepts any tensor- and pipeline-parallel layout, from megatron-core or from the legacy model. Writing produces
the `torch` format with the names of megatron-core's local layers, which its `BertModel` loads.
"""

import json
import logging
import math
import re
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megabpdec.checkpoint.format import TOKENIZER
from megabpdec.config.schema import Activation
from megabpdec.convert.hf.base import TANH_GELU
from megabpdec.convert.hf.fit import differences
from megabpdec.convert.megatron.files import TRACKER_FILE, Shards, Tensors, rank_file, read_files
from megabpdec.convert.pretrained import Pretrained, cannot_reproduce, read_provenance, require_settings, translate_name
from megabpdec.convert.torch_files import report_damage
from megabpdec.data.hf_folder import VOCABULARY_FILES, HFFolder
from megabpdec.data.tokenizer import load_tokenizer
from megabpdec.distributed.tensor_parallel import sharding_of
from megabpdec.errors import UserError
from megabpdec.model.architecture import Architecture
from megabpdec.model.families import FAMILIES, PROPERTIES
from megabpdec.model.init import pair_shapes, random_weights, shapes
from megabpdec.model.model import WORD_EMBEDDINGS
from megabpdec.utils.logging import list_some

log = logging.getLogger(__name__)

MODEL_TYPE = "megatron-bert"  # our export_as for the architecture of Megatron's BERT
VOCAB_MULTIPLE = 128  # by default, Megatron pads each tensor rank's share of the vocabulary to a multiple of this
APPENDED_TOKENS = 2  # Megatron's WordPiece tokenizer adds these before the padding
PADDING_LOGIT = -1e4  # gives a padding row no probability, and is finite in fp16
ITERATION = "release"  # Megatron starts such a checkpoint at step 0, and looks for no optimizer state in it

# The names in megatron-core, with its local layers.
CORE_NAMES = {
    "embeddings.words": "embedding.word_embeddings",
    "embeddings.positions": "embedding.position_embeddings",
    "embeddings.types": "embedding.tokentype_embeddings",
    "layer": "encoder.layers",
    "layer.attention_norm": "input_layernorm",
    "layer.attention.qkv": "self_attention.linear_qkv",
    "layer.attention.output": "self_attention.linear_proj",
    "layer.mlp_norm": "pre_mlp_layernorm",
    "layer.mlp.up": "mlp.linear_fc1",
    "layer.mlp.output": "mlp.linear_fc2",
    "encoder_end.norm": "encoder.final_layernorm",
    "head.dense": "lm_head.dense",
    "head.norm": "lm_head.layer_norm",
    "head.vocabulary": "output_layer",
    "pair.pooler": "pooler.dense",
    "pair.classifier": "binary_head",
}
TIED_COPY = "output_layer.weight"
TOKEN_TYPES = "embeddings.types.weight"

# Applied in order, these substitutions turn the names of every other Megatron version into those above.
NAME_UPDATES = {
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

# The order of the rows in a shard of the fused QKV matrix, by checkpoint version. The letters are its axes, outermost
# first: k chooses query, key or value; h is the head; f is the feature within the head.
QKV_ORDERS = {0: "khf", 1: "hfk", 2: "hkf"}
OUR_ORDER, NEWEST_ORDER = "khf", QKV_ORDERS[2]

NOT_WEIGHTS = re.compile(r"_extra_state|optimizer\.|rng_state|rerun_state")
LAYER_INDEX = re.compile(r"(?<=^encoder\.layers\.)\d+")

# A checkpoint that has one of these arguments with another value can't be imported.
FIXED_ARGUMENTS: dict[str, Any] = {
    "apply_residual_connection_post_layernorm": False,
    "position_embedding_type": "learned_absolute",
    "use_rotary_position_embeddings": False,
    "add_position_embedding": True,
    "normalization": "LayerNorm",
    "add_bias_linear": True,
    **dict.fromkeys(("swiglu", "squared_relu", "quick_geglu", "qk_layernorm", "qk_l2_norm"), False),
    "num_experts": None,
    "softmax_scale": None,
    "softmax_type": "vanilla",
    "window_size": None,
}
# Arguments that can't be inferred from the tensors, with their values in Megatron-LM's 345M BERT.
NEEDED_ARGUMENTS = {
    "num_attention_heads": 16,
    "layernorm_epsilon": 1e-5,
    "bias_gelu_fusion": True,
    "openai_gelu": False,
    "apply_layernorm_1p": False,
}
# A Megatron version that doesn't record one of these lacks the feature.
OFF_IF_ABSENT = {"openai_gelu": False, "apply_layernorm_1p": False}
USER_ARGUMENTS = NEEDED_ARGUMENTS | {"average_copies": False}  # for `import`; Megatron has no average_copies
SYNONYMS = {"norm_epsilon": "layernorm_epsilon", "layernorm_zero_centered_gamma": "apply_layernorm_1p"}


def read_megatron(path: Path, given_arguments: Sequence[str] = ()) -> Pretrained:
    """Opens a checkpoint, whose shards are joined as they are read. `given_arguments` are `key=value` strings."""
    name, files = str(path), read_files(path)
    stored_names = {key for chunk in files.chunks for key in chunk[0]}
    if not any("query_key_value" in key or "linear_qkv" in key for key in stored_names):
        remedy = "If it holds a `transformers` model's weights, put that model's config.json beside it"
        raise UserError(f"{name} has none of Megatron's attention tensors. {remedy}.")
    arguments = _complete_arguments(files.arguments, given_arguments, name)
    is_legacy = any("query_key_value" in key for key in stored_names)
    tp_size = len(files.chunks[0])
    shards = _shards_by_core_name(files.chunks)
    architecture = _to_architecture(shards, arguments, is_legacy, name)
    _check_shards(shards, architecture, tp_size, name)
    qkv_order = QKV_ORDERS[min(2, int(files.version))] if is_legacy else NEWEST_ORDER
    # apply_layernorm_1p stores each norm's gain minus 1, except in the head of the versions that use this name.
    plain_gains = ["head.norm.weight"] if "lm_head.layernorm.weight" in stored_names else []
    averaged: set[str] = set()

    def join(ours: str, key: str) -> Tensor:
        with report_damage(path):
            parts = [shard.read() for shard in shards[key]]
        if ".qkv." in ours:
            whole = torch.cat([_reorder_qkv(part, architecture.head_size, qkv_order, "hkf") for part in parts])
            return _reorder_qkv(whole, architecture.head_size, "hkf", OUR_ORDER)
        sharding = sharding_of(ours, architecture)
        if sharding:
            return torch.cat(parts, sharding.dimension)
        if all(torch.allclose(parts[0], part, rtol=0, atol=0, equal_nan=True) for part in parts[1:]):
            return parts[0]
        if not arguments.get("average_copies"):
            remedy = "To take their mean, give `megabpdec import` average_copies=true"
            raise cannot_reproduce(name, f"the tensor ranks' copies of {key} have drifted apart. {remedy}")
        averaged.add(key)
        return torch.stack(parts).mean(0)

    def read(ours: str) -> Tensor:
        if ours == TOKEN_TYPES and _core_name(ours) not in shards:
            return torch.zeros(shapes(architecture)[ours])
        is_gain_minus_one = arguments["apply_layernorm_1p"] and ours.endswith("norm.weight") and ours not in plain_gains
        return join(ours, _core_name(ours)) + 1 if is_gain_minus_one else join(ours, _core_name(ours))

    if TIED_COPY in shards and not torch.equal(join(WORD_EMBEDDINGS, TIED_COPY), read(WORD_EMBEDDINGS)):
        raise cannot_reproduce(name, "its output matrix differs from its word embeddings, and ours are tied")
    for ours in shapes(architecture):
        if tp_size > 1 and not sharding_of(ours, architecture):
            read(ours)  # checks the copies now, so that all ranks of a run refuse the checkpoint together
    if arguments.get("average_copies") and not averaged:
        log.warning("average_copies=true has no effect: no tensor of %s differs between tensor ranks.", name)
    folder = HFFolder(name, path)
    vocabularies = folder.find(*VOCABULARY_FILES, within=path / TOKENIZER) + folder.find(*VOCABULARY_FILES)
    saved_tp_size = arguments.get("tensor_model_parallel_size", tp_size)  # torch_dist files don't show it
    vocab_multiple = arguments.get("make_vocab_size_divisible_by", VOCAB_MULTIPLE) * saved_tp_size
    length = arguments.get("seq_length") or arguments.get("encoder_seq_length")
    if not isinstance(length, int) or not 0 < length < architecture.max_positions:
        length = architecture.max_positions
    return Pretrained(
        name,
        architecture,
        read,
        passthrough={ours: read(ours) for ours in pair_shapes(architecture) if _core_name(ours) in shards},
        tokenizer=load_tokenizer(str(vocabularies[0].parent)) if vocabularies else None,
        dropout=arguments.get("hidden_dropout", 0.1),
        max_vocab_padding=vocab_multiple + APPENDED_TOKENS,
        provenance=read_provenance(folder, {}, length).model_copy(update={"trained_length": length}),
    )


def _complete_arguments(recorded: Mapping[str, Any], given: Sequence[str], name: str) -> dict[str, Any]:
    """The checkpoint's recorded arguments, overridden by those that the user gave."""
    known = OFF_IF_ABSENT | {SYNONYMS.get(key, key): value for key, value in recorded.items()} if recorded else {}
    overrides = dict(map(_parse_argument, given))
    for key, value in overrides.items():
        if known.get(key) == value:
            log.warning("%s=%s has no effect: %s already has that value.", key, json.dumps(value), name)
    arguments = known | overrides
    require_settings(name, arguments, FIXED_ARGUMENTS)
    missing = [key for key in NEEDED_ARGUMENTS if key not in arguments]
    if missing:
        example = " ".join(f"{key}={json.dumps(NEEDED_ARGUMENTS[key])}" for key in missing)
        raise UserError(
            f"{name} doesn't record all of its arguments, and they can't be inferred. Give `megabpdec import` "
            f"the values that it was trained with. Megatron-LM's 345M example has {example}."
        )
    return arguments


def _parse_argument(text: str) -> tuple[str, Any]:
    key, _, written = text.partition("=")
    key = SYNONYMS.get(key, key)
    if key not in USER_ARGUMENTS:
        raise UserError(f"`{text}` is not an argument that `import` takes. It takes {', '.join(USER_ARGUMENTS)}.")
    try:
        value = json.loads(written.lower())
    except ValueError:
        value = None
    expected_type = type(USER_ARGUMENTS[key])
    if type(value) is not expected_type or not 0 <= value < 1e6:
        example = {bool: "true or false", int: "a whole number", float: "a number such as 1e-5"}[expected_type]
        raise UserError(f"{key} can't be `{written}`: it should be {example}.")
    return key, value


def _to_architecture(shards: Shards, arguments: Mapping[str, Any], is_legacy: bool, name: str) -> Architecture:
    def size(ours: str, is_sharded: bool = False) -> int:
        """The rows of one of the tensors."""
        if _core_name(ours) not in shards:
            raise UserError(f"{name} has no {_core_name(ours)}, so it isn't a checkpoint of Megatron's BERT.")
        parts = shards[_core_name(ours)]
        return parts[0].shape[0] * (len(parts) if is_sharded else 1)

    hidden, heads, layers = size("head.dense.weight"), arguments["num_attention_heads"], _count_layers(shards)
    if not isinstance(heads, int) or heads < 1 or hidden % heads:
        raise cannot_reproduce(name, f"its hidden size of {hidden} can't be divided among {heads} heads")
    if arguments.get("num_layers", layers) != layers:
        raise UserError(f"{name} records {arguments['num_layers']} layers, but holds {layers}.")
    in_head: Activation = TANH_GELU if is_legacy and arguments["openai_gelu"] else "gelu"  # core ignores the flag
    in_layers = TANH_GELU if arguments["bias_gelu_fusion"] else in_head
    return Architecture(
        export_as=MODEL_TYPE,
        pre_norm=True,
        embedding_norm=False,
        layers=layers,
        decoder_layers=0,
        hidden=hidden,
        heads=heads,
        vocab_size=size(WORD_EMBEDDINGS, is_sharded=True),
        mlp=size("encoder.0.mlp.up.weight", is_sharded=True),
        max_positions=size("embeddings.positions.weight"),
        token_types=size(TOKEN_TYPES) if _core_name(TOKEN_TYPES) in shards else 2,
        norm_eps=arguments["layernorm_epsilon"],
        activation=in_layers,
        head_activation=None if in_head == in_layers else in_head,
    )


def _count_layers(shards: Shards) -> int:
    return len({index for key in shards for index in LAYER_INDEX.findall(key)})


def _shards_by_core_name(chunks: list[list[Tensors]]) -> Shards:
    """Collects the shards of each tensor. Every pipeline stage numbers its layers from 0, so they are renumbered."""
    shards: Shards = {}
    for chunk in chunks:
        first = _count_layers(shards)
        for tensors in chunk:
            for key in (key for key in tensors if not NOT_WEIGHTS.search(key)):
                core = key
                for pattern, replacement in NAME_UPDATES.items():
                    core = re.sub(pattern, replacement, core)
                layer = LAYER_INDEX.search(core)
                if layer:
                    core = LAYER_INDEX.sub(str(first + int(layer[0])), core)
                shards.setdefault(core, []).append(tensors[key])
    return shards


def _check_shards(shards: Shards, architecture: Architecture, tp_size: int, name: str) -> None:
    """Checks that the checkpoint has every tensor that we need, in the right shape, and no others."""
    our_shapes = shapes(architecture) | pair_shapes(architecture)
    expected = {_core_name(ours): (ours, shape) for ours, shape in our_shapes.items()}
    expected[TIED_COPY] = expected[_core_name(WORD_EMBEDDINGS)]
    unknown = sorted(shards.keys() - expected.keys())
    if unknown:
        raise cannot_reproduce(name, f"our model has no counterpart to its tensor {unknown[0]}")
    if architecture.heads % tp_size:
        raise cannot_reproduce(name, f"its {architecture.heads} heads can't be divided among its {tp_size} ranks")
    optional = {TIED_COPY, *map(_core_name, [TOKEN_TYPES, *pair_shapes(architecture)])}
    for key, (ours, whole) in expected.items():
        if key not in shards and key in optional:
            continue
        if len(shards.get(key, ())) != tp_size:
            raise UserError(f"{name} lacks the tensor {key}, or a shard of it.")
        sharding = sharding_of(ours, architecture)
        sharded_axis = sharding.dimension if sharding else None
        share = tuple(size // tp_size if axis == sharded_axis else size for axis, size in enumerate(whole))
        for shard in shards[key]:
            if shard.shape != share:
                raise cannot_reproduce(name, f"its {key} has the shape {shard.shape}, and we expect {share}")


class MegatronLayout(NamedTuple):
    """The tensor- and pipeline-parallel sizes that an exported checkpoint is sharded for."""

    tensor: int = 1
    pipeline: int = 1


def write_megatron(model: Pretrained, folder: Path, layout: MegatronLayout, dtype: torch.dtype) -> None:
    architecture = model.architecture
    _check_exportable(model, layout)
    pair = _pair_head(model)
    multiple = VOCAB_MULTIPLE * layout.tensor
    padded = math.ceil(architecture.vocab_size / multiple) * multiple
    arguments: dict[str, Any] = FIXED_ARGUMENTS | OFF_IF_ABSENT
    arguments |= {
        "num_layers": architecture.layers,
        "hidden_size": architecture.hidden,
        "ffn_hidden_size": architecture.mlp,
        "num_attention_heads": architecture.heads,
        "kv_channels": architecture.head_size,
        "max_position_embeddings": architecture.max_positions,
        "seq_length": model.trained_length,
        "vocab_size": architecture.vocab_size,
        "make_vocab_size_divisible_by": VOCAB_MULTIPLE,
        "untie_embeddings_and_output_weights": False,
        "layernorm_epsilon": architecture.norm_eps,
        "norm_epsilon": architecture.norm_eps,
        "bias_gelu_fusion": architecture.activation == TANH_GELU,
        "padded_vocab_size": padded,
        "bert_binary_head": bool(pair),
        "tensor_model_parallel_size": layout.tensor,
        "pipeline_model_parallel_size": layout.pipeline,
        "hidden_dropout": model.dropout,
        "attention_dropout": model.dropout,
        "params_dtype": dtype,
    }

    def shards(ours: str) -> list[Tensor]:
        whole = pair[ours] if ours in pair else model.read(ours)
        if ".qkv." in ours:
            whole = _reorder_qkv(whole, architecture.head_size, OUR_ORDER, NEWEST_ORDER)
        if ours in (WORD_EMBEDDINGS, "head.vocabulary.bias"):
            padding = 0 if ours == WORD_EMBEDDINGS else PADDING_LOGIT
            whole = torch.cat([whole, torch.full((padded - len(whole), *whole.shape[1:]), padding)])
        sharding = sharding_of(ours, architecture.encoder_only())  # a custom decoder can't be built here
        parts = whole.chunk(layout.tensor, sharding.dimension) if sharding else [whole] * layout.tensor
        return [part.to(dtype, copy=True, memory_format=torch.contiguous_format) for part in parts]

    names = [name for name in model.encoder_names() if pair or name != TOKEN_TYPES] + list(pair)
    for stage in range(layout.pipeline):
        tensors = {key: shards(ours) for key, ours in _on_stage(names, stage, layout.pipeline, architecture.layers)}
        for rank in range(layout.tensor):
            weights = {key: parts[rank] for key, parts in tensors.items()}
            content = {"args": Namespace(**arguments), "checkpoint_version": 3.0, "iteration": 0, "model": weights}
            path = folder / ITERATION / rank_file(rank, stage, layout.pipeline)
            path.parent.mkdir(parents=True)
            try:
                torch.save(content, path)
            except RuntimeError as error:
                raise UserError(f"Can't write {path}. Is the disk full? ({error})") from None
    (folder / TRACKER_FILE).write_text(ITERATION)
    if model.tokenizer:
        model.tokenizer.save(folder / TOKENIZER, model_max_length=model.trained_length)


def _check_exportable(model: Pretrained, layout: MegatronLayout) -> None:
    architecture = model.architecture
    theirs = {name: getattr(FAMILIES[MODEL_TYPE], name) for name in PROPERTIES}
    theirs |= {"position_offset": 0, "norm_eps": architecture.norm_eps, "token_types": architecture.token_types}
    if {architecture.activation, architecture.activation_in_head} <= {"gelu", TANH_GELU}:
        theirs |= {"activation": architecture.activation, "head_activation": architecture.head_activation}
    misfits = differences(architecture, replace(architecture, **theirs))
    if misfits:
        raise UserError(
            f"{model.name} doesn't fit Megatron's BERT, which can't have {list_some(misfits)}. "
            "Only model.family=megatron can be exported to it, and only with that family's usual properties."
        )
    if not model.has_head or architecture.token_types != 2:
        raise UserError(f"Megatron's BERT needs a masked-LM head and 2 token types, which {model.name} doesn't have.")
    for option, parts, what, size in (
        ("--tensor", layout.tensor, "heads", architecture.heads),
        ("--tensor", layout.tensor, "MLP features", architecture.mlp),
        ("--pipeline", layout.pipeline, "layers", architecture.layers),
    ):
        if size % parts:
            raise UserError(f"Megatron needs equal shards, and {option} {parts} doesn't divide the {size} {what}.")
    if architecture.activation_in_head == TANH_GELU:
        log.info("megatron-core uses the exact form of GELU in this model's head, so its logits will differ slightly.")


def _pair_head(model: Pretrained) -> dict[str, Tensor]:
    """The pooler and the binary head, if needed: Megatron has them and token types together, or none of the three."""
    if not model.passthrough and not model.read(TOKEN_TYPES).any():
        return {}
    names, fresh = pair_shapes(model.architecture), random_weights(model.architecture.encoder_only(), seed=0)
    missing = sorted({name.split(".")[1] for name in names if name not in model.passthrough})
    if missing:
        log.warning("Megatron needs a sentence-pair head, so it gets a random %s.", " and ".join(missing))
    return {name: fresh(name) for name in names} | model.passthrough


def _on_stage(names: list[str], stage: int, stages: int, layers: int) -> Iterator[tuple[str, str]]:
    """Megatron's name and ours for each tensor of a pipeline stage. A stage numbers its layers from 0."""
    for ours in names:
        part, index, *rest = ours.split(".")
        if part == "encoder":
            owner, local = divmod(int(index), layers // stages)
            renumbered = ".".join([part, str(local), *rest])
        else:
            owner = 0 if part == "embeddings" else stages - 1
            renumbered = ours
        if owner == stage:
            yield _core_name(renumbered), ours
    if stages > 1 and stage == stages - 1:
        yield TIED_COPY, WORD_EMBEDDINGS


def _core_name(ours: str) -> str:
    return translate_name(ours, CORE_NAMES)[0]


def _reorder_qkv(rows: Tensor, head_size: int, before: str, after: str) -> Tensor:
    sizes = {"k": 3, "h": -1, "f": head_size}
    grouped = rows.unflatten(0, [sizes[axis] for axis in before])
    return grouped.movedim([before.index(axis) for axis in after], [0, 1, 2]).flatten(0, 2)
