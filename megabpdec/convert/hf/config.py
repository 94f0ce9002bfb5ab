"""Reading and writing config.json, for any of the classes."""

import dataclasses
import logging
from typing import Any

from pydantic import ValidationError

from megabpdec.config.fields import MAX_LAYERS, MAX_LENGTH, MAX_WIDTH
from megabpdec.config.schema import ModelConfig
from megabpdec.convert.hf.base import ACTIVATIONS, DECODER_START, HFClass
from megabpdec.convert.hf.checks import build_config
from megabpdec.convert.hf.classes import HF_CLASSES
from megabpdec.convert.hf.fit import hf_class_of
from megabpdec.convert.pretrained import EXTRA_CONFIG_KEY, cannot_reproduce, require_settings
from megabpdec.data.hf_folder import HFConfig
from megabpdec.data.tokenizer import Tokenizer
from megabpdec.errors import UserError
from megabpdec.model.architecture import Architecture, bucket_fault
from megabpdec.model.families import FAMILIES
from megabpdec.preprocess import MAX_VOCAB_SIZE

log = logging.getLogger(__name__)

FINETUNE_INSTEAD = "If transformers can run it, `megabpdec finetune` can take it as it is"
TOKEN_ROLES = {  # by the key of the token's id
    "pad_token_id": "pad_token",
    "bos_token_id": "cls_token",
    "eos_token_id": "sep_token",
    "cls_token_id": "cls_token",
    "sep_token_id": "sep_token",
    "mask_token_id": "mask_token",
}
# The largest value of each field that decides how much is allocated.
SIZE_LIMITS = {
    **dict.fromkeys(("layers", "layer_groups", "layers_per_group"), MAX_LAYERS),
    **dict.fromkeys(("hidden", "heads", "token_types", "embedding_size"), MAX_WIDTH),
    **dict.fromkeys(("mlp", "lm_head_size"), 4 * MAX_WIDTH),
    "vocab_size": MAX_VOCAB_SIZE,
    "max_positions": MAX_LENGTH,
}


def to_hf_config(
    architecture: Architecture,
    tokenizer: Tokenizer | None,
    dropout: float,
    source: HFConfig | None = None,
    **extra: Any,
) -> HFConfig:
    """The config.json of the masked-LM class. Any `extra` values that are set go under EXTRA_CONFIG_KEY.

    `source` has the settings of the model that this one came from. They are kept wherever they still hold.
    """
    hf_class = hf_class_of(architecture)
    config: HFConfig = {"architectures": [hf_class.class_name(architecture)], "model_type": hf_class.model_type}
    config |= {"dtype": "float32"} | hf_class.to_config(architecture)
    if EXTRA_CONFIG_KEY in config:
        log.info("transformers uses the other form of GELU in this model's head, so its logits will differ slightly.")
    extra = config.pop(EXTRA_CONFIG_KEY, {}) | {key: value for key, value in extra.items() if value}
    if extra:
        config[EXTRA_CONFIG_KEY] = extra
    if tokenizer:
        config |= {key: tokenizer.id_of(role) for key, role in TOKEN_ROLES.items() if role in tokenizer.roles}
    if source and "head_dim" in source:  # a grown model may have another
        source = source | {"head_dim": architecture.head_size}
    return _with_source_settings(config, source or {}, hf_class, dropout)


def _with_source_settings(config: HFConfig, source: HFConfig, hf_class: HFClass, dropout: float) -> HFConfig:
    """Another class might refuse the source's values, so only its own class gets them."""
    is_same_class = source.get("model_type", hf_class.model_type) == hf_class.model_type
    kept = plain_settings(source | {"model_type": hf_class.model_type}) if source and is_same_class else {}
    is_same_dropout = kept.get(hf_class.dropout_keys[0]) == dropout
    rates = {} if is_same_dropout else dict.fromkeys(hf_class.dropout_keys, dropout)
    synonyms = {key: name for key, name in kept.items() if name in ACTIVATIONS and ACTIVATIONS[name] == config.get(key)}
    return {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": None} | kept | config | rates | synonyms


def plain_settings(config: HFConfig) -> HFConfig:
    """The numbers and names that the config's class declares, and the token ids. None of them names code or a path."""
    from transformers import CONFIG_MAPPING, PreTrainedConfig

    declared, inherited = map(dataclasses.fields, (CONFIG_MAPPING[config["model_type"]], PreTrainedConfig))
    keys = {field.name for field in declared} - {field.name for field in inherited}
    keys |= {"model_type", DECODER_START, *TOKEN_ROLES}
    return {key: value for key, value in config.items() if key in keys and isinstance(value, int | float | str)}


def complete_config(config: HFConfig, name: str) -> HFConfig:
    """A config.json with its class's defaults, and today's keys for older ones. Refuses a class that we don't have."""
    model_type = config["model_type"]
    hf_class = HF_CLASSES.get(model_type)
    if config.get("auto_map") and not (hf_class and _names_only(hf_class, config["auto_map"])):
        remedy = "If that code is the same as the standard class, remove auto_map from the config"
        raise cannot_reproduce(name, f"its config has an auto_map, which names custom code that is never run. {remedy}")
    if not hf_class:
        remedy = "`megabpdec finetune` can take other encoders as they are"
        raise cannot_reproduce(
            name, f"its model type is {model_type}, and we support {', '.join(HF_CLASSES)}. {remedy}"
        )
    limits = {key: SIZE_LIMITS[field] for field, key in hf_class.keys.items() if field in SIZE_LIMITS}
    for key, limit in (limits | {"num_labels": MAX_LENGTH}).items():  # AutoConfig builds lists of these lengths
        size, least = config.get(key, 1), 0 if key == "type_vocab_size" and not FAMILIES[model_type].token_types else 1
        if type(size) is not int or not least <= size <= limit:
            raise UserError(f"The config of {name} has {key}={size!r}. Expected an integer, {least} to {limit:,}.")
    if config.get("auto_map"):
        log.info("The code that %s comes with is never run: transformers has a class for it.", name)
    return build_config(config, name).to_dict()


def _names_only(hf_class: HFClass, auto_map: Any) -> bool:
    """Whether an auto_map names only the code that the class replaced, as in `modeling_eurobert.EuroBertModel`."""
    names = auto_map.values() if isinstance(auto_map, dict) else [auto_map]
    prefix = hf_class.class_prefix.lower()
    return hf_class.was_remote_code and all(str(name).rpartition(".")[2].lower().startswith(prefix) for name in names)


def from_hf_config(config: HFConfig, name: str) -> Architecture:
    """The architecture that a `complete_config` describes. Refuses a model that ours would not reproduce exactly."""
    hf_class = HF_CLASSES[config["model_type"]]
    require_settings(name, config, {"is_decoder": False, "is_causal": False} | hf_class.required_values)
    try:
        fields = hf_class.from_config(config)
        for field in fields.keys() & {"activation", "head_activation"}:
            if fields[field] not in ACTIVATIONS:
                raise ValueError(f"it uses {fields[field]}, and we have only {', '.join(ACTIVATIONS)}")
            fields[field] = ACTIVATIONS[fields[field]]
        _require_valid_settings(fields | {"dropout": config[hf_class.dropout_keys[0]]}, hf_class)
        architecture = hf_class.architecture(fields)
        _require_whole_heads(architecture, config, hf_class)
        if fault := bucket_fault(architecture):
            raise ValueError(f"its relative positions need {fault}")
    except ValueError as error:
        raise cannot_reproduce(name, f"{error}. {FINETUNE_INSTEAD}") from None
    return architecture


def _require_valid_settings(fields: dict[str, Any], hf_class: HFClass) -> None:
    """A run stores these fields as its settings, so they have the same limits."""
    settings = {field: value for field, value in fields.items() if field in ModelConfig.model_fields}
    try:
        ModelConfig.model_validate(settings)
    except ValidationError as error:
        field = str(error.errors()[0]["loc"][0])
        raise ValueError(f"its {hf_class.keys.get(field, field)} of {fields[field]} is out of range") from None


def _require_whole_heads(architecture: Architecture, config: HFConfig, hf_class: HFClass) -> None:
    heads = f"{hf_class.keys['heads']}={architecture.heads}"
    if architecture.hidden % architecture.heads and not architecture.head_dim:
        raise ValueError(f"{heads} doesn't divide its width")
    if architecture.heads % architecture.num_kv_heads:
        raise ValueError(f"{hf_class.keys['kv_heads']}={architecture.kv_heads} doesn't divide {heads}")
    if config.get("head_dim") not in (None, architecture.head_size):
        raise ValueError(f"its head_dim={config['head_dim']} isn't its width divided by {heads}")
    if architecture.has_rope and architecture.head_size % 2:
        raise ValueError(f"RoPE needs an even head size, and {heads} gives {architecture.head_size}")
